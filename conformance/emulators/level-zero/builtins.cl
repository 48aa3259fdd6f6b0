// A model of the Intel GPU builtins that the CPU runtime lacks, from these Khronos documents:
// cl_intel_subgroup_matrix_multiply_accumulate, cl_intel_subgroup_2d_block_io and SPV_INTEL_2d_block_io.
//
// SUB_GROUP is the device's smallest sub-group, or 0 if it has no matrix units. Only what such a device has is defined,
// so a module that uses anything else does not link.

#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define BUILTIN __attribute__((overloadable, noinline))

// The number of the last rule that a kernel broke. `opencl.rs` has the text of each.
global int broken_rule;

kernel void take_broken_rule(ulong address) {
  *(global int *)address = broken_rule;
  broken_rule = 0;
}

static void require(bool kept, int rule) {
  if (!kept) broken_rule = rule;
}

#if SUB_GROUP != 0
static void require_all_lanes() {
  require(get_max_sub_group_size() == SUB_GROUP && sub_group_reduce_add(1) == SUB_GROUP, 1);
}

// Each lane has 16 / SUB_GROUP neighbouring terms of each row of A, all 16 terms of a column of B, and that column's
// sums. A word holds the earlier of two terms in its low half.
#if SUB_GROUP == 16
typedef short8 Rows;
#define ROW_TERMS(a, k) intel_sub_group_shuffle(convert_int8(a), k)
#else
typedef int8 Rows;
#define ROW_TERMS(a, k) (intel_sub_group_shuffle(a, (k) / 2) >> (k) % 2 * 16)
#endif

static float8 widen(int8 bits, bool is_f16) {
  return is_f16 ? convert_float8(as_half8(convert_ushort8(bits & 0xffff))) : as_float8(bits << 16);
}

static float8 matrix_mad(Rows a, int8 b, float8 sums, bool is_f16) {
  require_all_lanes();
  _Pragma("unroll 1") for (int k = 0; k < 16; k += 2) {
    sums += widen(ROW_TERMS(a, k), is_f16) * widen(b.s0, is_f16).s0;
    sums += widen(ROW_TERMS(a, k + 1), is_f16) * widen(b.s0 >> 16, is_f16).s0;
    b = b.s12345670;
  }
  return sums;
}

BUILTIN float8 intel_sub_group_f16_f16_matrix_mad_k16(Rows a, int8 b, float8 sums) {
  return matrix_mad(a, b, sums, true);
}

BUILTIN float8 intel_sub_group_bf16_bf16_matrix_mad_k16(Rows a, int8 b, float8 sums) {
  return matrix_mad(a, b, sums, false);
}
#endif

#if SUB_GROUP == 16
#define SURFACE global void *base, int width, int height, int pitch, int2 at

static bool is_uniform(int value) { return sub_group_broadcast(value, 0) == value; }

static void require_rules(SURFACE, int element_bytes) {
  require_all_lanes();
  require((ulong)base % 64 == 0, 2);
  require(width >= 64 && width <= 1 << 24 && width % 4 == 0, 3);
  require(height > 0 && height <= 1 << 24, 4);
  require(pitch >= width && pitch % 16 == 0, 5);
  require(at.x * element_bytes % 4 == 0, 6);
  require(is_uniform((int)(ulong)base) & is_uniform(width) & is_uniform(height) & is_uniform(pitch) & is_uniform(at.x) &
              is_uniform(at.y), 7);
}

// The 16 bits in column `at.x` and row `at.y`, or zero outside the surface.
static uint element(SURFACE) {
  const bool inside = at.x >= 0 && at.x < width / 2 && at.y >= 0 && at.y < height;
  return inside ? *(global const ushort *)((ulong)base + (long)at.y * pitch + 2 * at.x) : 0;
}

#define ELEMENT(x, y) element(base, width, height, pitch, (int2)(x, y))

// Blocks lie side by side, and come one after the other. A lane gets one column of each.
#define READ_ROWS(rows)                                                                            \
  BUILTIN void intel_sub_group_2d_block_read_16b_##rows##r16x2c(SURFACE, private ushort *to) {      \
    require_rules(base, width, height, pitch, at, 2);                                              \
    _Pragma("unroll 1") for (int i = 0; i < 2 * rows; i++) {                                       \
      to[i] = ELEMENT(at.x + i / rows * 16 + get_sub_group_local_id(), at.y + i % rows);           \
    }                                                                                              \
  }
READ_ROWS(8)
READ_ROWS(16)
READ_ROWS(32)

// The same, with each two rows in a word and the upper row in its low half.
BUILTIN void intel_sub_group_2d_block_read_transform_16b_32r16x2c(SURFACE, private uint *to) {
  require_rules(base, width, height, pitch, at, 2);
  _Pragma("unroll 1") for (int i = 0; i < 32; i++) {
    const int x = at.x + i / 16 * 16 + get_sub_group_local_id(), y = at.y + i % 16 * 2;
    to[i] = ELEMENT(x, y) | ELEMENT(x, y + 1) << 16;
  }
}

// A lane gets one row of words, and `at.x` counts words.
BUILTIN void intel_sub_group_2d_block_read_transpose_32b_16r8x1c(SURFACE, private uint *to) {
  require_rules(base, width, height, pitch, at, 4);
  _Pragma("unroll 1") for (int i = 0; i < 8; i++) {
    const int x = 2 * (at.x + i), y = at.y + get_sub_group_local_id();
    to[i] = ELEMENT(x, y) | ELEMENT(x + 1, y) << 16;
  }
}

BUILTIN void intel_sub_group_2d_block_prefetch_16b_8r16x2c(SURFACE) {
  require_rules(base, width, height, pitch, at, 2);
}
#endif
