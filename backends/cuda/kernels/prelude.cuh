// The names that portable kernel source needs, in CUDA C++. It comes before every kernel, and includes nothing.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

// A kernel that wants at least this many blocks on a multiprocessor defines it, which caps its registers.
#ifdef MIN_BLOCKS
#define BOUNDS __launch_bounds__(THREADS, MIN_BLOCKS)
#else
#define BOUNDS __launch_bounds__(THREADS)
#endif

#define KERNEL(name, Params) extern "C" __global__ void BOUNDS name(const __grid_constant__ Params p)
#define DEVICE __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define UNROLL _Pragma("unroll")

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }

DEVICE float bits_to_f32(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 f32_to_bits(float value) { return __float_as_uint(value); }

DEVICE float f16_to_f32(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 f32_to_f16(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE u16 f32_to_bf16(float value) {
  u16 bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

// Single instructions that are off by at most two units in the last place, and flush subnormals.
#define HAS_QUICK_MATH
DEVICE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u64 mul_hi_u64(u64 a, u64 b) { return __umul64hi(a, b); }
DEVICE u64 atomic_add_u64(u64 *address, u64 value) { return atomicAdd(address, value); }
DEVICE u32 atomic_add_u32(u32 *address, u32 value) { return atomicAdd(address, value); }
DEVICE u32 atomic_max_u32(u32 *address, u32 value) { return atomicMax(address, value); }
DEVICE u32 atomic_exchange_u32(u32 *address, u32 value) { return atomicExch(address, value); }
DEVICE u32 atomic_cas_u32(u32 *address, u32 expected, u32 value) { return atomicCAS(address, expected, value); }
DEVICE u32 local_add_u32(u32 *address, u32 value) { return atomicAdd(address, value); }
DEVICE u32 local_max_u32(u32 *address, u32 value) { return atomicMax(address, value); }
DEVICE u32 local_cas_u32(u32 *address, u32 expected, u32 value) { return atomicCAS(address, expected, value); }
DEVICE u32 trailing_zeros(u32 word) { return __ffs(word) - 1; }

// A kernel that is launched with `Grid::early_start` calls this before it touches memory that any other kernel uses.
DEVICE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets a successor with `Grid::early_start` begin its set-up once every block has come here or ended.
DEVICE void release_successor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}
