// The three matrix units behind one interface. UNIT picks one, and IN_TYPE the operands' type.
//
// Each instruction multiplies 16 x 16 by 16 x 16. The columns of B go in as its first operand and the rows of A as its
// second, so it gives the transposed product. That leaves lane `l` with row `l % 16` of the output, and in it the
// LANE_SUMS neighbouring columns from `l / 16 * LANE_SUMS`.
//
// A lane supplies one line (a row of A or a column of B) in chunks of 8 terms. The order of a sum's terms is free, as
// long as both operands use the same.

// The codes of `Unit`.
#define MFMA 0
#define WMMA_11 1
#define WMMA_12 2

#if UNIT == MFMA
#define WAVE 64
// The 16 lanes of each quarter hold different terms, so one chunk from every lane is 32 terms: two instructions.
#define PASS_CHUNKS 4
#define LANE_CHUNKS 1
#elif UNIT == WMMA_11
#define WAVE 32
// Every lane holds all 16 terms, and the upper half of the wave must repeat the lower.
#define PASS_CHUNKS 2
#define LANE_CHUNKS 2
#else
#define WAVE 32
// Each half of the wave holds 8 of the 16 terms.
#define PASS_CHUNKS 2
#define LANE_CHUNKS 1
#endif
#define LANE_SUMS (16 * 16 / WAVE)

#if IN_TYPE == F16
typedef _Float16 Term;
#else
typedef short Term;
#endif
typedef Term Terms4 VECTOR(4);
typedef Term Terms8 VECTOR(8);
typedef Term Terms16 VECTOR(16);
typedef float Sums VECTOR(LANE_SUMS);

// One lane's share of 16 lines and PASS_CHUNKS chunks.
struct Fragment {
  Words chunks[LANE_CHUNKS];
};

// The first of a lane's chunks among those of a pass.
DEVICE int first_chunk(int lane) { return UNIT == WMMA_11 ? 0 : lane / 16; }

// Which of 16 rows of A a lane supplies.
DEVICE int supplied_row(int lane) { return lane % 16; }

// Which of 16 columns of B a lane supplies. On gfx11 the results of the even lanes' lines go to the lower half of the
// wave and those of the odd ones to the upper, so the even lanes supply the first 8 columns.
DEVICE int supplied_column(int lane) { return UNIT == WMMA_11 ? lane % 2 * 8 + lane % 16 / 2 : lane % 16; }

#if IN_TYPE == F16
#define BY_TYPE(f16, bf16) __builtin_amdgcn_##f16
#else
#define BY_TYPE(f16, bf16) __builtin_amdgcn_##bf16
#endif

// Adds the product of 16 rows and 16 columns. Every lane of the wave must take part.
DEVICE Sums multiply(Fragment rows, Fragment columns, Sums sums) {
#if UNIT == MFMA
  const Terms8 first = __builtin_bit_cast(Terms8, columns), second = __builtin_bit_cast(Terms8, rows);
  sums = BY_TYPE(mfma_f32_16x16x16f16, mfma_f32_16x16x16bf16_1k)(first.lo, second.lo, sums, 0, 0, 0);
  return BY_TYPE(mfma_f32_16x16x16f16, mfma_f32_16x16x16bf16_1k)(first.hi, second.hi, sums, 0, 0, 0);
#elif UNIT == WMMA_11
  const Terms16 first = __builtin_bit_cast(Terms16, columns), second = __builtin_bit_cast(Terms16, rows);
  return BY_TYPE(wmma_f32_16x16x16_f16_w32, wmma_f32_16x16x16_bf16_w32)(first, second, sums);
#else
  const Terms8 first = __builtin_bit_cast(Terms8, columns), second = __builtin_bit_cast(Terms8, rows);
  return BY_TYPE(wmma_f32_16x16x16_f16_w32_gfx12, wmma_f32_16x16x16_bf16_w32_gfx12)(first, second, sums);
#endif
}
