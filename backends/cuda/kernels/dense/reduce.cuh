// Adds up the sums of the splits of k, always in the same order, and applies the epilogue. `reduce.rs` mirrors the struct.
//
// Four neighbouring columns are shared by 2^`sharing` lanes, each of which takes every so-manyth split.

struct ReduceParams {
  ProductParams product;
  u64 sums;  // [split][entry][row][quad]
  Divisor row_quads, rows;
  u32 quads, splits, sharing, reserved;
};

struct alignas(16) Quad {
  Sum sums[4];
};

DEVICE Sum add_sums(Sum a, Sum b) { return add_product(a, 1, b); }

KERNEL(reduce, ReduceParams) {
  const u32 lane = thread_index() % 32, warp_quads = 32 >> p.sharing, share = lane >> 5 - p.sharing;
  const u32 quad = (block_index() * THREADS + thread_index()) / 32 * warp_quads + (lane & warp_quads - 1);
  u32 index = quad;
  const u32 col = 4 * take(index, p.row_quads), row = take(index, p.rows);
  const bool exists = quad < p.quads && col < p.product.n;
  wait_for_predecessor();
  release_successor();

  Quad total = {};
  _Pragma("unroll 4") for (u32 split = share; exists && split < p.splits; split += 1 << p.sharing) {
    const Quad part = AT(const Quad, p.sums, split * p.quads + quad);
    UNROLL for (int i = 0; i < 4; i++) total.sums[i] = add_sums(total.sums[i], part.sums[i]);
  }
  for (u32 distance = warp_quads; distance < 32; distance *= 2) {
    UNROLL for (int i = 0; i < 4; i++) total.sums[i] = add_sums(total.sums[i], __shfl_xor_sync(~0u, total.sums[i], distance));
  }
  if (!exists || share > 0) return;
  const Targets at = targets_at(&p.product.epilogue, entry_at(&p.product, index));
  UNROLL for (int i = 0; i < 4; i++) {
    if (col + i < p.product.n) store_result(&p.product.epilogue, &at, row, col + i, total.sums[i]);
  }
}
