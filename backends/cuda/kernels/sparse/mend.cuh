// Mends a product that took absent blocks for zeros, which do not hide NaN and infinity in B.
//
// Such an element of B makes NaN of its column in every row that lacks its block, and so in one of the `probes` rows.
// A thread block looks at those for 32 columns. Only if it finds NaN does it sum each NaN of its columns again.

struct MendParams {
  ProductParams product;
  u64 crow, col, probes;
  u32 probe_count, panels;
};

KERNEL(bsr_mend, MendParams) {
  constexpr u32 WARPS = THREADS / 32;
  const ProductParams &q = p.product;
  const Entry entry = entry_at(&q, blockIdx.x / p.panels);
  const Targets at = targets_at(&q.epilogue, entry);
  const i64 column = blockIdx.x % p.panels * 32ll + lane_index();
  const auto is_nan = [&](i64 row) {
    return column < q.n && isnan(load_real(at.out, row * q.epilogue.out.row + column * q.epilogue.out.col, OUT_TYPE));
  };
  const auto probe = [&](u32 index) { return index < p.probe_count ? AT(const u32, p.probes, index) : 0; };
  u32 row = probe(threadIdx.x / 32);
  wait_for_predecessor();
  release_successor();

  bool found = false;
  for (u32 index = threadIdx.x / 32; index < p.probe_count; row = probe(index += WARPS)) found |= is_nan(row);
  if (!__syncthreads_or(found)) return;
  for (row = threadIdx.x / 32; row < q.m; row += WARPS) {
    if (is_nan(row)) store_result(&q.epilogue, &at, row, column, plain_sum(q, p.crow, p.col, entry, row, column));
  }
}
