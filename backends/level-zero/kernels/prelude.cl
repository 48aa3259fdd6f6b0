// The names that portable kernel source needs, in OpenCL C 3.0. It comes before every kernel.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable

typedef char i8;
typedef uchar u8;
typedef ushort u16;
typedef int i32;
typedef uint u32;
typedef long i64;
typedef ulong u64;

// On f64, which is type 1, the compiler would take sub-groups of 32 and spill. Every device has those of 16.
#if IN_TYPE == 1
#define SUB_GROUP 16
#endif

// A kernel that depends on the size of its sub-groups defines it.
#ifdef SUB_GROUP
#define SIZES __attribute__((reqd_work_group_size(THREADS, 1, 1), intel_reqd_sub_group_size(SUB_GROUP)))
#else
#define SIZES __attribute__((reqd_work_group_size(THREADS, 1, 1)))
#endif

#define KERNEL(name, Params) kernel SIZES void name(const Params p)
#define DEVICE static inline __attribute__((always_inline))
#define GLOBAL global
#define LOCAL local
#define SHARED local
#define UNROLL _Pragma("unroll")
// Declares a builtin that this compiler does not know, and the translator or the driver does.
#define OVERLOADED __attribute__((overloadable))

DEVICE u32 thread_index() { return get_local_id(0); }
DEVICE u32 block_index() { return get_group_id(0); }
DEVICE u32 block_count() { return get_num_groups(0); }
DEVICE void sync_block() { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }

DEVICE float bits_to_f32(u32 bits) { return as_float(bits); }
DEVICE u32 f32_to_bits(float value) { return as_uint(value); }
DEVICE float f16_to_f32(u16 bits) { return as_half(bits); }
DEVICE u16 f32_to_f16(float value) { return as_ushort((half)value); }

// Older devices have no instruction for this.
DEVICE u16 f32_to_bf16(float value) {
  const u32 bits = as_uint(value);
  return isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE u64 mul_hi_u64(u64 a, u64 b) { return mul_hi(a, b); }
DEVICE u32 trailing_zeros(u32 word) { return ctz(word); }

// SPIR-V's own atomics, because those of OpenCL 1 are translated with the scope of one work-group, and those of
// OpenCL 2 lose the address space.
#define DEVICE_SCOPE 1
#define RELAXED 0
u64 OVERLOADED __spirv_AtomicIAdd(global u64 *address, int scope, int order, u64 value);
u32 OVERLOADED __spirv_AtomicIAdd(global u32 *address, int scope, int order, u32 value);
u32 OVERLOADED __spirv_AtomicUMax(global u32 *address, int scope, int order, u32 value);
u32 OVERLOADED __spirv_AtomicExchange(global u32 *address, int scope, int order, u32 value);
u32 OVERLOADED __spirv_AtomicCompareExchange(global u32 *to, int scope, int equal, int unequal, u32 value, u32 old);

DEVICE u64 atomic_add_u64(global u64 *to, u64 value) { return __spirv_AtomicIAdd(to, DEVICE_SCOPE, RELAXED, value); }
DEVICE u32 atomic_add_u32(global u32 *to, u32 value) { return __spirv_AtomicIAdd(to, DEVICE_SCOPE, RELAXED, value); }
DEVICE u32 atomic_max_u32(global u32 *to, u32 value) { return __spirv_AtomicUMax(to, DEVICE_SCOPE, RELAXED, value); }

DEVICE u32 atomic_exchange_u32(global u32 *address, u32 value) {
  return __spirv_AtomicExchange(address, DEVICE_SCOPE, RELAXED, value);
}

DEVICE u32 atomic_cas_u32(global u32 *address, u32 expected, u32 value) {
  return __spirv_AtomicCompareExchange(address, DEVICE_SCOPE, RELAXED, RELAXED, value, expected);
}

DEVICE u32 local_add_u32(local u32 *address, u32 value) { return atomic_add(address, value); }
DEVICE u32 local_max_u32(local u32 *address, u32 value) { return atomic_max(address, value); }
DEVICE u32 local_cas_u32(local u32 *at, u32 expected, u32 value) { return atomic_cmpxchg(at, expected, value); }

// No kernel starts before its predecessor has finished.
DEVICE void wait_for_predecessor() {}
DEVICE void release_successor() {}
