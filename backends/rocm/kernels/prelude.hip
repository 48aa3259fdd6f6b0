// The names that portable kernel source needs, in HIP. It comes before every kernel, and includes nothing.

typedef signed char i8;
typedef unsigned char u8;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef long long i64;
typedef unsigned long long u64;

#define VECTOR(length) __attribute__((ext_vector_type(length)))
// HIP's own `uint4` is a class, which cannot be copied from another address space.
typedef u32 Words VECTOR(4);
#define uint4 Words

// Asking for two waves on each SIMD caps a lane at 256 registers, which keeps matrix sums in the ordinary ones.
#define KERNEL(name, Params) extern "C" __global__ void __launch_bounds__(THREADS, 2) name(const Params p)
#define DEVICE __device__ inline __attribute__((always_inline))
// A plain address from an integer gives flat loads, which hold up a product's waits for shared memory. Only products
// get the qualifier, because C++ cannot copy a struct that has it.
#ifdef IN_TYPE
#define GLOBAL __attribute__((address_space(1)))
#else
#define GLOBAL
#endif
#define LOCAL
#define SHARED __shared__
#define UNROLL _Pragma("unroll")

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE u32 block_count() { return gridDim.x; }
DEVICE void sync_block() { __syncthreads(); }

DEVICE float bits_to_f32(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 f32_to_bits(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float f16_to_f32(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 f32_to_f16(float value) { return __builtin_bit_cast(u16, (_Float16)value); }

DEVICE u16 f32_to_bf16(float value) {
  const u32 bits = f32_to_bits(value);
  // Rounding could carry a NaN's fraction away, so a NaN only gets its quiet bit.
  return value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE u64 mul_hi_u64(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
DEVICE u32 trailing_zeros(u32 word) { return __builtin_ctz(word); }

#define ON_DEVICE __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT
#define IN_BLOCK __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP
DEVICE u64 atomic_add_u64(GLOBAL u64 *at, u64 value) { return __hip_atomic_fetch_add(at, value, ON_DEVICE); }
DEVICE u32 atomic_add_u32(GLOBAL u32 *at, u32 value) { return __hip_atomic_fetch_add(at, value, ON_DEVICE); }
DEVICE u32 atomic_max_u32(GLOBAL u32 *at, u32 value) { return __hip_atomic_fetch_max(at, value, ON_DEVICE); }
DEVICE u32 atomic_exchange_u32(GLOBAL u32 *at, u32 value) { return __hip_atomic_exchange(at, value, ON_DEVICE); }
DEVICE u32 local_add_u32(u32 *at, u32 value) { return __hip_atomic_fetch_add(at, value, IN_BLOCK); }
DEVICE u32 local_max_u32(u32 *at, u32 value) { return __hip_atomic_fetch_max(at, value, IN_BLOCK); }

DEVICE u32 local_cas_u32(u32 *at, u32 expected, u32 value) {
  __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, IN_BLOCK);
  return expected;
}

DEVICE u32 atomic_cas_u32(GLOBAL u32 *at, u32 expected, u32 value) {
  __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, ON_DEVICE);
  return expected;
}

// A kernel never starts before its predecessor has finished.
DEVICE void wait_for_predecessor() {}
DEVICE void release_successor() {}
