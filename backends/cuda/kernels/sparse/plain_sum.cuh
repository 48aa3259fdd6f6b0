// One element of the product, term by term, for the few that a faster way could get wrong.
DEVICE Real plain_sum(const ProductParams &q, u64 crow, u64 col, Entry entry, i64 row, i64 column) {
  const u64 dense = matrix_at(&q.b, entry, IN_BYTES) + column * q.b.col * IN_BYTES;
  Real sum = 0;
  _Pragma("unroll 1") for (u32 block = AT(const u32, crow, row / BLOCK_M); block < AT(const u32, crow, row / BLOCK_M + 1); block++) {
    const i64 values = block * q.a.batch[1] + row % BLOCK_M * q.a.row, first = (i64)AT(const u32, col, block) * BLOCK_K;
    _Pragma("unroll 2") for (int term = 0; term < BLOCK_K; term++) {
      sum = fma(load_real(q.a.address, values + term * q.a.col, IN_TYPE), load_real(dense, (first + term) * q.b.row, IN_TYPE), sum);
    }
  }
  return sum;
}
