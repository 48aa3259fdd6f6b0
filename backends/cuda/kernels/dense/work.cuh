// Which block computes which tile. `schedule.rs` mirrors the struct.
//
// An item is one split of k for the tiles of one cluster, which has CLUSTER_M x CLUSTER_N blocks. Items go down the
// columns of a band of rows, so that those that run at the same time share their operands in L2.

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;

struct Schedule {
  Divisor tiles, splits, inner;
  Divisor band_tiles, band_rows, last_band_rows;
  u32 rows, cols, items;
  u32 steps;    // Of TILE_K terms, in a split and in all of k.
  u32 all_steps;
  u32 ahead;    // The steps that are fetched into L2 while the previous kernel ends.
  u32 reserved;
  u32 partial;  // Whether the output is one matrix of sums for each split (outer axis) and entry (inner axis).
};

struct Work {
  i32 top, left, first_term;
  u32 steps;
  Entry entry, out;
};

DEVICE Work work_at(const Schedule &s, u32 item, u32 rank) {
  u32 band = take(item, s.tiles);
  const u32 split = take(item, s.splits), flat = item, inner = take(item, s.inner);
  u32 col = take(band, s.band_tiles), row = band * s.band_rows.value;
  row += row + s.band_rows.value <= s.rows ? take(col, s.band_rows) : take(col, s.last_band_rows);
  // Every other band goes backwards, and so starts on the columns that are still cached.
  if (band & 1) col = s.cols - 1 - col;
  Work work;
  work.top = (row * CLUSTER_M + rank % CLUSTER_M) * TILE_M;
  work.left = (col * CLUSTER_N + rank % CLUSTER_N) * TILE_N;
  work.first_term = split * s.steps * TILE_K;
  // A split that lies past the end of k takes one step, of zeros.
  work.steps = max(1, min((i32)s.steps, (i32)(s.all_steps - split * s.steps)));
  work.entry = {item, inner};
  work.out = {s.partial ? split : item, s.partial ? flat : inner};
  return work;
}
