// A tile of B in shared memory, read as the left operand of the transposed product. It follows hopper.cuh and warp.cuh.
//
// The block-sparse kernels compute out^T = B^T * A^T, because the matrix instructions allow their right operand to be
// as narrow as 8. A tile has DEPTH bytes of terms for each column, and is swizzled as TMA does it. With DENSE_K a line
// is DENSE_LINE bytes of a column. Without, a line is 128 bytes of one term, and all terms' lines make a panel.

constexpr int TERMS = DEPTH / IN_BYTES;
constexpr int PANEL_COLUMNS = 128 / IN_BYTES;
// `ldmatrix` transposes pairs of bytes, so a lane then holds columns 2g and 2g + 1 of 16, instead of g and g + 8.
constexpr bool PAIRED_COLUMNS = !DENSE_K && IN_BYTES == 1;

// Where an element lies in a tile.
DEVICE u32 dense_offset(u32 term, u32 column) {
  if (DENSE_K) return swizzled<DENSE_LINE>(column * DENSE_LINE + term * IN_BYTES);
  return column / PANEL_COLUMNS * (TERMS * 128) + swizzled<128>(term * 128 + column % PANEL_COLUMNS * IN_BYTES);
}

// What this lane adds to a tile's address to read the 16 columns from `column` with `load_dense`.
DEVICE u32 dense_lane_offset(u32 column) {
  const u32 lane = lane_index();
  if (DENSE_K) return dense_offset(lane / 16 * (MMA_K / 2), column + lane % 16);
  if (IN_BYTES == 4) return dense_offset(lane % 4, column + lane / 4);
  if (IN_BYTES == 2) return dense_offset(lane / 16 * 8 + lane % 8, column + (lane & 8));
  // Two matrices give a lane its four terms. The later rows swap matrices, which keeps each free of bank conflicts.
  return dense_offset((lane & 16) + (lane & 6) * 2 + ((lane >> 2 ^ lane >> 1) & 2) + lane % 2, column);
}

DEVICE u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

// The fragment of the `step`th MMA_K terms. `address` is a tile's, a multiple of 1024, plus `dense_lane_offset`.
DEVICE void load_dense(u32 (&fragment)[4], u32 address, int step) {
  if constexpr (DENSE_K) {
    load_matrices<false>(fragment, address ^ step * 32);
  } else if constexpr (IN_BYTES == 2) {
    load_matrices<true>(fragment, address + step * MMA_K * 128);
  } else if constexpr (IN_BYTES == 4) {
    UNROLL for (int i = 0; i < 4; i++) fragment[i] = load_shared((address ^ i * 32) + (step * 2 + i / 2) * 512);
  } else {
    u32 pairs[4];
    load_matrices<true>(pairs, address + step * MMA_K * 128);
    const u32 even = lane_index() & 2 ? 0x2064 : 0x6420;
    UNROLL for (int i = 0; i < 4; i++) fragment[i] = __byte_perm(pairs[i & 2], pairs[i | 1], even + i % 2 * 0x1111);
  }
}
