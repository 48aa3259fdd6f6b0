// What the kernels share in which a thread block sums one run of a block row's blocks, for ROWS of its rows and COLUMNS
// columns. `sparse/runs.rs` cuts long rows into runs.

// The blocks from `first` on. If the row has several `parts`, their sums meet in the slots from `slot` on.
struct alignas(16) Run {
  u32 block_row, first, blocks, part, parts, slot, padding[2];
};

struct RunParams {
  ProductParams product;
  u64 crow, col, runs, counters, partials;
  u32 run_count, panels, tiles, padding;
};

constexpr u32 STRIPS = (BLOCK_M + ROWS - 1) / ROWS;
// Terms in 16 bytes.
constexpr int VECTOR = 16 / IN_BYTES;

struct Tile {
  Run run;
  Entry entry;
  // The first row inside the block, and the number of the panel among those of the whole batch.
  u32 top, panel;
  i64 left;
  // Row `top` of the run's first block, and column `left` of B.
  u64 values, dense;
};

DEVICE Tile tile_at(const RunParams &p, u32 index) {
  const ProductParams &q = p.product;
  Tile tile;
  tile.top = index % STRIPS * ROWS;
  tile.panel = index / STRIPS / p.run_count;
  tile.run = ((const Run *)p.runs)[index / STRIPS - tile.panel * p.run_count];
  const u32 entry = tile.panel / p.panels;
  tile.entry = {entry / (u32)q.inner, entry % (u32)q.inner};
  tile.left = (i64)(tile.panel - entry * p.panels) * COLUMNS;
  tile.values = q.a.address + (tile.run.first * q.a.batch[1] + tile.top * q.a.row) * IN_BYTES;
  tile.dense = matrix_at(&q.b, tile.entry, IN_BYTES) + tile.left * q.b.col * IN_BYTES;
  return tile;
}

// The row of B that a run's `term` multiplies.
DEVICE i32 dense_row_inside(const RunParams &p, const Run &run, u32 term) {
  return __ldg((const u32 *)p.col + run.first + term / BLOCK_K) * BLOCK_K + term % BLOCK_K;
}

// The same, or -1 past the run's end.
DEVICE i32 dense_row(const RunParams &p, const Run &run, u32 term) {
  return term / BLOCK_K < run.blocks ? dense_row_inside(p, run, term) : -1;
}

DEVICE i64 value_row_bytes(const RunParams &p) { return (PACKED ? BLOCK_K : p.product.a.row) * IN_BYTES; }

// The address of a run's `term` in a row of a tile.
DEVICE u64 value_address(const RunParams &p, const Tile &tile, u32 row, u32 term) {
  const i64 block_stride = PACKED ? BLOCK_M * BLOCK_K : p.product.a.batch[1];
  const i64 inside = term % BLOCK_K * (PACKED ? 1 : p.product.a.col);
  return tile.values + (term / BLOCK_K * block_stride + inside) * IN_BYTES + row * value_row_bytes(p);
}

DEVICE Sum add(Sum a, Sum b) { return IN_TYPE == I8 ? (Sum)((u32)a + (u32)b) : a + b; }

// An element of a tile: a thread's own first of a batch, and a constant distance from there.
struct Element {
  u32 first_row, first_column, down, across;

  DEVICE u32 row() const { return first_row + down; }
  DEVICE u32 column() const { return first_column + across; }
  DEVICE u32 index() const { return OUT_ROWS ? row() * COLUMNS + column() : column() * ROWS + row(); }
};

// Calls `use(element, get(element))` for the elements of a tile. Neighbouring threads follow its rows if OUT_ROWS.
// Several are got before the first is used, because the compiler moves no load past a store or a branch.
template <typename Get, typename Use> DEVICE void for_each(const RunParams &p, const Tile &tile, Get get, Use use) {
  constexpr u32 LINE = OUT_ROWS ? COLUMNS : ROWS, LINES = OUT_ROWS ? ROWS : COLUMNS;
  constexpr u32 WIDTH = LINE < THREADS ? LINE : THREADS, STEP = THREADS / WIDTH;
  constexpr u32 BATCH = LINES >= 8 * STEP ? 8 : (LINES + STEP - 1) / STEP;
  const u32 rows = BLOCK_M % ROWS == 0 ? ROWS : min(ROWS, BLOCK_M - tile.top);
  const u32 columns = min(p.product.n - tile.left, (i64)COLUMNS);
  const u32 length = OUT_ROWS ? columns : rows, lines = OUT_ROWS ? rows : columns;
  _Pragma("unroll 1") for (u32 inside = threadIdx.x % WIDTH; inside < length; inside += WIDTH) {
    _Pragma("unroll 1") for (u32 line = threadIdx.x / WIDTH; line < lines; line += BATCH * STEP) {
      const auto element = [&](u32 further) { return OUT_ROWS ? Element{line, inside, further, 0} : Element{inside, line, 0, further}; };
      if (line + (BATCH - 1) * STEP < lines) {
        Sum sums[BATCH];
        UNROLL for (u32 i = 0; i < BATCH; i++) sums[i] = get(element(i * STEP));
        UNROLL for (u32 i = 0; i < BATCH; i++) use(element(i * STEP), sums[i]);
      } else {
        _Pragma("unroll 1") for (u32 further = 0; line + further < lines; further += STEP) use(element(further), get(element(further)));
      }
    }
  }
}

// Writes a tile whose whole sums are `sum_of(element)`.
template <typename SumOf> DEVICE void finish_tile(const RunParams &p, const Tile &tile, SumOf sum_of) {
  const Epilogue *const e = &p.product.epilogue;
  const i64 top = (i64)tile.run.block_row * BLOCK_M + tile.top;
  const Targets at = targets_from(e, targets_at(e, tile.entry), top, tile.left);
  const auto near = [&](Element element) { return targets_from(e, at, element.first_row, element.first_column); };
  const auto result = [&](Element element) {
    Sum sum = sum_of(element);
#if THREE_TERMS
    sum *= UNSCALE;
    if (!isfinite(sum)) sum = plain_sum(p.product, p.crow, p.col, tile.entry, top + element.row(), tile.left + element.column());
#endif
    const Targets from = near(element);
    return result_of(e, &from, element.down, element.across, sum);
  };
  for_each(p, tile, result, [&](Element element, Sum result) {
    const Targets from = near(element);
    put_result(e, &from, element.down, element.across, result);
  });
}

// Writes a tile whose sums are `own(element)`. Of a row's runs, the last to finish adds all of them in their own
// order, so the result does not depend on which one that is.
template <typename Own> DEVICE void store_tile(const RunParams &p, const Tile &tile, Own own) {
  if (!SPLIT || tile.run.parts == 1) return finish_tile(p, tile, own);

  const u32 per_slot = p.tiles / p.run_count, place = tile.run.slot * per_slot + tile.panel * STRIPS + tile.top / ROWS;
  Sum *const partials = (Sum *)p.partials + (u64)place * (ROWS * COLUMNS);
  const u64 part_stride = (u64)per_slot * (ROWS * COLUMNS);
  for_each(p, tile, own, [&](Element element, Sum sum) { partials[tile.run.part * part_stride + element.index()] = sum; });
  __threadfence();
  sync_block();
  // The increment wraps to zero at the last part, as the workspace's counters must.
  const u32 last = tile.run.parts - 1;
  if (!__syncthreads_or(threadIdx.x == 0 && atomicInc((u32 *)p.counters + place, last) == last)) return;
  __threadfence();
  finish_tile(p, tile, [&](Element element) {
    Sum sum = 0;
    for (u32 part = 0; part <= last; part++) sum = add(sum, __ldcg(partials + part * part_stride + element.index()));
    return sum;
  });
}
