// From a warp's f64 sums to the output, in place of `results.cuh`.

// Finishes and stores STRIPS strips of 32 columns. They pass through the warp's part of `shared`, so that each lane
// gets a column, and the long epilogue can be a loop.
template <int STRIPS>
DEVICE void store_doubles(const ProductParams &p, Entry entry, const double (&sums)[STRIPS][4][4], i32 top, i32 left, u32 shared) {
  constexpr int ROWS = 16 * STRIPS, PITCH = 32 * 8 + 16, AT_ONCE = 8;
  const u32 lane = lane_index(), staging = shared + thread_index() / 32 * ROWS * PITCH;
  UNROLL for (int i = 0; i < 8 * STRIPS; i++) {
    const double *pair = sums[i / 8][i % 4] + i / 4 % 2 * 2;
    shared_at<double2>(staging + (i / 4 * 8 + lane / 4) * PITCH + i % 4 * 64 + lane % 4 * 16) = {pair[0], pair[1]};
  }
  __syncwarp();
  const i32 col = left + lane, rows = min((i32)p.m - top, ROWS);
  if (col >= p.n) return;
  const Epilogue *e = &p.epilogue;
  const Targets at = targets_at(e, entry);
  const double right = col_factor(e, &at, col);
  _Pragma("unroll 1") for (i32 first = 0; first < rows; first += AT_ONCE) {
    double results[AT_ONCE];
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      const i32 row = top + min(first + i, rows - 1);
      const double sum = shared_at<double>(staging + (first + i) * PITCH + lane * 8);
      results[i] = finish(e, sum, row_factor(e, &at, row) * right, input_at(e, &at, row, col));
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) {
      if (first + i < rows) AT(double, at.out, (top + first + i) * e->out.row + col) = results[i];
    }
  }
}
