// Products so small that the launch is most of their time. Four lanes share each result, and each has all of its loads
// under way at once. Nothing but the type is fixed at compile time, so one kernel serves every layout and epilogue.

constexpr int SHARERS = 4;

KERNEL(tiny, ProductParams) {
  const u32 thread = block_index() * THREADS + thread_index(), part = thread % SHARERS, each = p.m * p.n;
  // Lanes past the end repeat the last result, because all take part in the shuffles.
  const u32 results = each * (u32)p.count, result = min(thread / SHARERS, results - 1);
  const u32 row = result % each / (u32)p.n, col = result % (u32)p.n;
  const Entry entry = entry_at(&p, result / each);
  wait_for_predecessor();
  release_successor();

  const u64 a = matrix_at(&p.a, entry, TYPE_BYTES(IN_TYPE)), b = matrix_at(&p.b, entry, TYPE_BYTES(IN_TYPE));
  const Targets at = targets_at(&p.epilogue, entry);
  Sum left[MOST_TERMS / SHARERS], right[MOST_TERMS / SHARERS], sum = 0;
  UNROLL for (int i = 0; i < MOST_TERMS / SHARERS; i++) {
    const int term = i * SHARERS + part;
    left[i] = term < p.k ? load_operand(a, row * p.a.row + term * p.a.col) : 0;
    right[i] = term < p.k ? load_operand(b, term * p.b.row + col * p.b.col) : 0;
  }
  UNROLL for (int i = 0; i < MOST_TERMS / SHARERS; i++) sum = add_product(left[i], right[i], sum);
  UNROLL for (int distance = 1; distance < SHARERS; distance *= 2) sum = add_product(1, __shfl_xor_sync(~0u, sum, distance), sum);
  if (part == 0 && thread / SHARERS < results) store_result(&p.epilogue, &at, row, col, sum);
}
