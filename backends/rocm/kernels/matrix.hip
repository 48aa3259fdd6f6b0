// The product of f16 or bf16 on the matrix units, dense or block-sparse, at any alignment.
//
// A block sums a TILE_M x TILE_N tile in steps of TILE_K terms. While it multiplies one step from shared memory, the
// next is on its way into registers, and then goes to the other half of shared memory: one barrier a step.
// The launch has a block for each tile, because a loop over tiles would keep every parameter in a register.

#define WAVES_M (TILE_M >= 64 ? 2 : 1)
#define WAVES_N (THREADS / WAVE / WAVES_M)
// The waves take turns at the rows, so one row of fragments from each of them is a slab of neighbouring rows.
#define SLAB (16 * WAVES_M)
#define SLABS (TILE_M / SLAB)
#define STRIPS (TILE_N / WAVES_N / 16)
// Floats from one row of a slab in shared memory to the next. The padding spreads a column over the banks.
#define PITCH (TILE_N + 4)
#define STAGE ((TILE_M + TILE_N) * CHUNKS)
// Tiles are numbered down bands of this many, so that those which run together share operands in the cache.
#define BAND 8

static_assert(STRIPS * WAVES_N * 16 == TILE_N && SLABS * SLAB == TILE_M, "the waves cover the tile");
static_assert(SLAB * PITCH * sizeof(float) <= 2 * STAGE * sizeof(Words), "a slab fits in the stages");

typedef float Floats VECTOR(4);
typedef Floats LooseFloats __attribute__((aligned(4)));

DEVICE int lane() { return thread_index() % WAVE; }
// A wave's first row in a slab, and its first column in the tile.
DEVICE int wave_top() { return thread_index() / WAVE / WAVES_N * 16; }
DEVICE int wave_left() { return thread_index() / WAVE % WAVES_N * STRIPS * 16; }

DEVICE Fragment read_fragment(const Words *tile, int line, int pass) {
  Fragment fragment;
  UNROLL for (int i = 0; i < LANE_CHUNKS; i++) {
    fragment.chunks[i] = tile[chunk_at(line, pass * PASS_CHUNKS + first_chunk(lane()) + i)];
  }
  return fragment;
}

DEVICE void multiply_step(const Words *a, const Words *b, Sums (&sums)[SLABS][STRIPS]) {
  UNROLL for (int pass = 0; pass < CHUNKS / PASS_CHUNKS; pass++) {
    Fragment columns[STRIPS];
    UNROLL for (int j = 0; j < STRIPS; j++) {
      columns[j] = read_fragment(b, wave_left() + j * 16 + supplied_column(lane()), pass);
    }
    UNROLL for (int i = 0; i < SLABS; i++) {
      const Fragment rows = read_fragment(a, i * SLAB + wave_top() + supplied_row(lane()), pass);
      UNROLL for (int j = 0; j < STRIPS; j++) sums[i][j] = multiply(rows, columns[j], sums[i][j]);
    }
  }
}

DEVICE void park(float *slab, const Sums (&sums)[STRIPS]) {
  float *row = slab + (wave_top() + lane() % 16) * PITCH + wave_left() + lane() / 16 * LANE_SUMS;
  UNROLL for (int j = 0; j < STRIPS; j++) {
    UNROLL for (int i = 0; i < LANE_SUMS; i += 4) {
      *(Floats *)&row[j * 16 + i] = Floats{sums[j][i], sums[j][i + 1], sums[j][i + 2], sums[j][i + 3]};
    }
  }
}

DEVICE u32 pack(float low, float high) {
  if (IN_TYPE == F16) return f32_to_f16(low) | (u32)f32_to_f16(high) << 16;
  return f32_to_bf16(low) | (u32)f32_to_bf16(high) << 16;
}

// Finishes and stores the first `rows` x `cols` sums of a slab, in runs of 4 across the rows, or with STORE_DOWN
// down the columns, which must then be contiguous.
DEVICE void store_slab(const Epilogue *e, const Targets *at, const float *slab, i64 top, i64 left, int rows, int cols) {
  constexpr int down = STORE_DOWN, across = !down;
  _Pragma("unroll 1") for (int run = thread_index(); run < SLAB * TILE_N / 4; run += THREADS) {
    const int row = down ? run % (SLAB / 4) * 4 : run / (TILE_N / 4);
    const int col = down ? run / (SLAB / 4) : run % (TILE_N / 4) * 4;
    if (row >= rows || col >= cols) continue;
    const int length = down ? rows - row : cols - col;
    const float *sums = slab + row * PITCH + col;
    constexpr int next = down ? PITCH : 1;
    if (length < 4 || (across && e->out.col != 1)) {
      _Pragma("unroll 1") for (int step = 0; step < at_most(length, 4); step++) {
        store_result(e, at, top + row + step * down, left + col + step * across, sums[step * next]);
      }
      continue;
    }
    Floats values;
    UNROLL for (int step = 0; step < 4; step++) {
      const i64 i = top + row + step * down, j = left + col + step * across;
      values[step] = finish(e, sums[step * next], row_factor(e, at, i) * col_factor(e, at, j), input_at(e, at, i, j));
    }
    const i64 first = down ? top + row + (left + col) * e->out.col : (top + row) * e->out.row + left + col;
    if (out_type(e) == F32) *(GLOBAL LooseFloats *)(at->out + first * 4) = values;
    else *(GLOBAL LooseQuad *)(at->out + first * 2) = Quad{pack(values.x, values.y), pack(values.z, values.w)};
  }
}

template <bool VALUE> struct Constant {
  static constexpr bool value = VALUE;
};

KERNEL(matrix, TiledParams) {
  SHARED Words stages[2 * STAGE];

  const ProductParams *q = &p.product;
  const u32 parts = (p.block_m + TILE_M - 1) / TILE_M, tiles_n = (q->n + TILE_N - 1) / TILE_N;
  const u32 tiles_m = SPARSE ? q->m / p.block_m * parts : parts, tile = block_index() % (tiles_m * tiles_n);
  const Entry entry = entry_at(q, block_index() / (tiles_m * tiles_n));
  const u32 band = tile / (BAND * tiles_n), inside = tile % (BAND * tiles_n);
  const u32 height = at_most((int)(tiles_m - band * BAND), BAND);
  const u32 tile_row = band * BAND + inside % height, block_row = SPARSE ? tile_row / parts : 0;
  const i64 top = (i64)(tile_row - block_row * parts) * TILE_M, left = (i64)(inside / height) * TILE_N;
  // `ahead` counts the terms that are not fetched yet.
#if SPARSE
  const u32 first = AT(const u32, p.crow, block_row), end = AT(const u32, p.crow, block_row + 1);
  i64 ahead = (end - first) * p.block_k;
  const u64 values = q->a.address;
#else
  const u32 first = 0, end = 1;
  i64 ahead = q->k;
  const u64 values = matrix_at(&q->a, entry, 2);
#endif
  const Lines a = {values + top * q->a.row * 2, q->a.row * 2, q->a.col * 2, at_most(p.block_m - top, TILE_M)};
  const Lines b = {matrix_at(&q->b, entry, 2) + left * q->b.col * 2, q->b.col * 2, q->b.row * 2,
                   at_most(q->n - left, TILE_N)};

  Share<TILE_M, A_TERMS_CONTIGUOUS> a_share;
  Share<TILE_N, B_TERMS_CONTIGUOUS> b_share;
  Cursor a_cursor(p, first, end, a_share.term()), b_cursor(p, first, end, b_share.term());
  Sums sums[SLABS][STRIPS] = {};
  // Where the stage that holds the previous step starts, once there is one.
  int ready = -1;
  // The first round only fetches, and the last only multiplies.
  const auto round = [&](auto whole) __attribute__((always_inline)) {
    constexpr bool WHOLE = decltype(whole)::value;
    if (WHOLE || ahead > 0) {
      const i64 in_a = a_cursor.in_a(p), in_b = b_cursor.in_b(p);
      a_cursor.advance(p, TILE_K);
      b_cursor.advance(p, TILE_K);
      b_share.template fetch<WHOLE>(b, in_b, at_most(ahead, TILE_K));
      a_share.template fetch<WHOLE>(a, in_a, at_most(ahead, TILE_K));
    }
    if (ready >= 0) multiply_step(stages + ready, stages + ready + TILE_M * CHUNKS, sums);
    ready = ready == 0 ? STAGE : 0;
    if (WHOLE || ahead > 0) {
      a_share.store(a, stages + ready);
      b_share.store(b, stages + ready + TILE_M * CHUNKS);
    }
    sync_block();  // The stages change places.
    ahead -= TILE_K;
  };
  // Checks on the loads would make the compiler wait for them before it multiplies, so most rounds go without.
  if (a_share.are_whole(a) && b_share.are_whole(b)) {
    while (ahead >= TILE_K) round(Constant<true>());
  }
  while (ahead > -TILE_K) round(Constant<false>());

  // The sums leave through shared memory, so that stores are wide and neighbouring in either layout.
  const Targets at = targets_at(&q->epilogue, entry);
  _Pragma("unroll 1") for (int slab = 0; slab * SLAB < a.count; slab++) {
    UNROLL for (int i = 0; i < SLABS; i++) {
      if (i == slab) park((float *)stages, sums[i]);
    }
    sync_block();
    const i64 slab_top = block_row * p.block_m + top + slab * SLAB;
    store_slab(&q->epilogue, &at, (float *)stages, slab_top, left, a.count - slab * SLAB, b.count);
    sync_block();
  }
}
