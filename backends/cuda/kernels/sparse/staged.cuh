// The block-sparse product on `mma` and asynchronous copies, for sm_80 and newer, any alignment of B and true f32.
//
// A stage has DEPTH bytes of a run's terms, which may span blocks. Each of four warps has a quarter of the columns; if
// there are eight, the others take the second half of each stage.
// B comes in pieces of DENSE_PIECE bytes. With SHIFTED, its rows are contiguous but start anywhere: each is copied
// from the multiple of 16 bytes before it, and read element by element. THREE_TERMS means true f32, as in terms.cuh.

constexpr int FRAGMENTS = COLUMNS / 64, TEAMS = THREADS / 128;
constexpr int SHIFTED_PITCH = COLUMNS * IN_BYTES + 16;
constexpr int VALUE_BYTES = ROWS * DEPTH;
constexpr int STAGE_BYTES = (VALUE_BYTES + (SHIFTED ? TERMS * SHIFTED_PITCH : COLUMNS * DEPTH) + 1023) / 1024 * 1024;
// The pitch of the finished sums in shared memory, in elements.
constexpr int SUM_PITCH = OUT_ROWS ? COLUMNS + 4 : ROWS + 8, SUM_COUNT = SUM_PITCH * (OUT_ROWS ? ROWS : COLUMNS);

// Terms that are sure to lie in one block. Lane s looks up the row of B for a stage's `s`th segment.
constexpr int SEGMENT = BLOCK_K % TERMS == 0 ? TERMS : BLOCK_K & -BLOCK_K;

DEVICE i32 segment_row(const RunParams &p, const Run &run, u32 step) {
  return dense_row(p, run, step * TERMS + lane_index() % (TERMS / SEGMENT) * SEGMENT);
}

DEVICE void load_values(const RunParams &p, const Tile &tile, u32 stage, u32 step) {
  constexpr u32 ACROSS = DEPTH / 16, DOWN = THREADS / ACROSS;
  const u32 row = threadIdx.x / ACROSS, byte = threadIdx.x % ACROSS * 16, term = step * TERMS + byte / IN_BYTES;
  const u64 from = value_address(p, tile, row, term);
  UNROLL for (u32 down = 0; down < ROWS; down += DOWN) {
    const bool exists = term / BLOCK_K < tile.run.blocks && (BLOCK_M % ROWS == 0 || tile.top + row + down < BLOCK_M);
    const u32 to = stage + swizzled<DEPTH>(row * DEPTH + byte) + down * DEPTH;
    if (ROWS >= DOWN || row < ROWS) copy_async<16>(to, from + down * value_row_bytes(p), exists ? 16 : 0);
  }
}

// How many of 16 bytes exist, if `bytes` do from their start on.
DEVICE u32 within_vector(i32 bytes) { return min(max(bytes, 0), 16); }

DEVICE void load_dense_tile(const RunParams &p, const Tile &tile, u8 *dense, i32 segment) {
  const i64 row_bytes = p.product.b.row * IN_BYTES, column_bytes = p.product.b.col * IN_BYTES;
  const i32 columns = min(p.product.n - tile.left, 2ll * COLUMNS);
  // The row of B for a term of the stage; negative past the run's end.
  const auto row_of = [&](u32 term) {
    return (i32)((SEGMENT == TERMS ? segment : __shfl_sync(~0u, segment, term / SEGMENT)) | term % SEGMENT);
  };
  if constexpr (DENSE_K && DENSE_PIECE == 16) {
    constexpr u32 ACROSS = DEPTH / 16;
    const u32 term = threadIdx.x % ACROSS * VECTOR, first = threadIdx.x / ACROSS;
    const i32 row = row_of(term), left = row < 0 ? 0 : columns - first;
    // Even a copy of no bytes has to be aligned.
    u64 from = tile.dense + first * column_bytes + (u64)max(row, 0) * IN_BYTES;
    UNROLL for (int column = 0; column < COLUMNS; column += THREADS / ACROSS, from += THREADS / ACROSS * column_bytes) {
      copy_async<16>(shared_offset(dense) + dense_offset(term, first) + column * DEPTH, from, column < left ? 16 : 0);
    }
  } else if constexpr (SHIFTED || DENSE_PIECE == 16) {
    const u64 end = tile.dense + max((p.product.k - 1) * row_bytes, 0ll) + (p.product.n - tile.left) * IN_BYTES;
    const auto copy = [&](u32 to, bool exists, u64 start, u32 byte) {
      const u32 shift = SHIFTED ? start % 16 : 0, valid = exists ? within_vector(columns * IN_BYTES + shift - byte) : 0;
      copy_before_end(shared_offset(dense) + to, start - shift + byte, valid, end - (start - shift + byte));
    };
    constexpr u32 ACROSS = COLUMNS / VECTOR, DOWN = THREADS / ACROSS;
    const u32 byte = threadIdx.x % ACROSS * 16;
    i32 row;
    u64 start;
    UNROLL for (u32 down = 0; down < TERMS; down += DOWN) {
      const u32 term = threadIdx.x / ACROSS + down;
      if (down % SEGMENT == 0) row = row_of(term), start = tile.dense + (u32)row * row_bytes;
      else start += DOWN * row_bytes;
      if (DOWN > TERMS && term >= TERMS) break;
      copy(SHIFTED ? term * SHIFTED_PITCH + byte : dense_offset(term, byte / IN_BYTES), row >= 0, start, byte);
    }
    if (SHIFTED && threadIdx.x / 32 * 32 < TERMS) {
      row = row_of(threadIdx.x % TERMS);
      if (threadIdx.x < TERMS) copy((threadIdx.x + 1) * SHIFTED_PITCH - 16, row >= 0, tile.dense + (u32)row * row_bytes, 16 * ACROSS);
    }
  } else {
    constexpr int SIZE = DENSE_PIECE / IN_BYTES, ACROSS = (DENSE_K ? TERMS : COLUMNS) / SIZE;
    copy_pieces<DENSE_PIECE, COLUMNS * DEPTH / DENSE_PIECE / THREADS>([&](int i) {
      const u32 line = (i * THREADS + threadIdx.x) / ACROSS, inside = (i * THREADS + threadIdx.x) % ACROSS * SIZE;
      const u32 term = DENSE_K ? inside : line, column = DENSE_K ? line : inside;
      const i32 row = row_of(term);
      const u64 from = tile.dense + max(row, 0) * row_bytes + column * column_bytes;
      return Piece{dense + dense_offset(term, column), from, row >= 0 && (i32)column < columns ? DENSE_PIECE : 0};
    });
  }
}

// The fragment of 16 columns and the `step`th MMA_K terms of a shifted tile. A row's shift depends only on its number
// modulo VECTOR, which is the same in the stage as in B.
DEVICE void load_shifted(u32 (&fragment)[4], const u8 *dense, u32 first_shift, u32 row_shift, int column, int step) {
  constexpr int PER_WORD = 4 / IN_BYTES;
  UNROLL for (int i = 0; i < 4; i++) {
    fragment[i] = 0;
    UNROLL for (int e = 0; e < PER_WORD; e++) {
      const u32 inside = lane_index() % 4 * PER_WORD + e, term = step * MMA_K + i / 2 * VECTOR + inside;
      const u8 *row = dense + term * SHIFTED_PITCH + (first_shift + inside * row_shift) % 16;
      fragment[i] |= (u32)((const typename Bits<IN_BYTES>::Type *)row)[column + i % 2 * 8 + lane_index() / 4] << e * IN_BYTES * 8;
    }
  }
}

DEVICE void split_pair(u32 first, u32 second, u32 (&terms)[3]) {
  split({bits_to_f32(first), bits_to_f32(second)}, terms[0], terms[1], terms[2]);
}

DEVICE void round_operands(u32 (&r)[4]) {
  if constexpr (IN_TYPE == F32 && !THREE_TERMS) {
    UNROLL for (int i = 0; i < 4; i++) r[i] = round_to_tf32(r[i]);
  }
}

// The values of 8 rows and 64 bytes of terms. `values` is this lane's address for the first 8 rows.
DEVICE void load_rows(u32 (&r)[4], u32 values, int eighth) {
  load_matrices<false>(r, values + eighth * 8 * DEPTH);
  round_operands(r);
}

// Adds the products of 64 bytes of terms. `dense` has B's fragments.
DEVICE void multiply(Sum (&sums)[FRAGMENTS][ROWS / 8][4], const u32 (&dense)[FRAGMENTS][2][4], u32 values) {
#if THREE_TERMS
  u32 a[FRAGMENTS][4][3];
  UNROLL for (int f = 0; f < FRAGMENTS; f++) {
    UNROLL for (int i = 0; i < 4; i++) split_pair(dense[f][i / 2][i % 2], dense[f][i / 2][i % 2 + 2], a[f][i]);
  }
  // Each product waits for the one before it, so several chains of them go side by side.
  constexpr int CHAINS = ROWS / 8 < 4 / FRAGMENTS ? ROWS / 8 : 4 / FRAGMENTS;
  UNROLL for (int first = 0; first < ROWS / 8; first += CHAINS) {
    u32 r[4], b[CHAINS][2][3];
    UNROLL for (int j = 0; j < CHAINS; j++) {
      load_rows(r, values, first + j);
      UNROLL for (int i = 0; i < 2; i++) split_pair(r[2 * i], r[2 * i + 1], b[j][i]);
    }
    // Tensor cores truncate as they add, so they only add these few.
    float parts[FRAGMENTS * CHAINS][4] = {};
    UNROLL for (int product = 0; product < 6; product++) {
      UNROLL for (int chain = 0; chain < FRAGMENTS * CHAINS; chain++) {
        const int f = chain / CHAINS, j = chain % CHAINS, s = term_in(product, 0), t = term_in(product, 1);
        mma<BF16>(parts[chain], {a[f][0][s], a[f][1][s], a[f][2][s], a[f][3][s]}, b[j][0][t], b[j][1][t]);
      }
    }
    UNROLL for (int chain = 0; chain < FRAGMENTS * CHAINS; chain++) {
      UNROLL for (int i = 0; i < 4; i++) sums[chain / CHAINS][first + chain % CHAINS][i] += parts[chain][i];
    }
  }
#else
  UNROLL for (int j = 0; j < ROWS / 8; j++) {
    u32 r[4];
    load_rows(r, values, j);
    UNROLL for (int step = 0; step < 2; step++) {
      UNROLL for (int f = 0; f < FRAGMENTS; f++) mma(sums[f][j], dense[f][step], r[2 * step], r[2 * step + 1]);
    }
  }
#endif
}

KERNEL(bsr_staged, RunParams) {
  u8 *const stages = (u8 *)__cvta_shared_to_generic(swizzle_aligned_shared());
  const u32 lane = lane_index(), left = threadIdx.x / 32 % 4 * (COLUMNS / 4), team = TEAMS > 1 ? threadIdx.x / 128 : 0;
  const Tile tile = tile_at(p, blockIdx.x);
  const u32 steps = (tile.run.blocks * BLOCK_K + TERMS - 1) / TERMS;
  i32 segment = segment_row(p, tile.run, 0);
  wait_for_predecessor();
  release_successor();

  Sum sums[FRAGMENTS][ROWS / 8][4] = {};
  // The first turns only load.
  _Pragma("unroll 1") for (u32 turn = 0; turn < steps + STAGES - 1; turn++) {
    wait_copies<STAGES - 2>();
    sync_block();
    if (turn < steps) {
      u8 *const stage = stages + turn % STAGES * STAGE_BYTES;
      load_values(p, tile, shared_offset(stage), turn);
      load_dense_tile(p, tile, stage + VALUE_BYTES, segment);
    }
    commit_copies();
    segment = segment_row(p, tile.run, turn + 1);
    if (turn < STAGES - 1) continue;
    const u8 *const stage = stages + (turn + 1) % STAGES * STAGE_BYTES, *const dense = stage + VALUE_BYTES;
    UNROLL for (int own = 0; own < DEPTH / 64; own += TEAMS) {
      const int half = own + team;
      u32 fragments[FRAGMENTS][2][4];
      UNROLL for (int f = 0; f < FRAGMENTS; f++) {
        UNROLL for (int step = 0; step < 2; step++) {
          u32(&fragment)[4] = fragments[f][step];
          if (SHIFTED) load_shifted(fragment, dense, tile.dense, p.product.b.row * IN_BYTES, left + f * 16, half * 2 + step);
          else load_dense(fragment, shared_offset(dense) + dense_lane_offset(left + f * 16), half * 2 + step);
          round_operands(fragment);
        }
      }
      multiply(sums, fragments, shared_offset(stage) + swizzled<DEPTH>(lane % 8 * DEPTH + half * 64 + lane / 8 * 16));
    }
  }

  sync_block();
  Sum *const finished = (Sum *)stages;
  const auto place = [](u32 row, u32 column) { return OUT_ROWS ? row * SUM_PITCH + column : column * SUM_PITCH + row; };
  UNROLL for (int f = 0; f < FRAGMENTS; f++) {
    UNROLL for (int j = 0; j < ROWS / 8; j++) {
      UNROLL for (int i = 0; i < 4; i++) {
        const u32 column = left + f * 16 + (PAIRED_COLUMNS && !SHIFTED ? lane / 4 * 2 + i / 2 : i / 2 * 8 + lane / 4);
        finished[team * SUM_COUNT + place(j * 8 + lane % 4 * 2 + i % 2, column)] = sums[f][j][i];
      }
    }
  }
  sync_block();
  store_tile(p, tile, [&](Element element) {
    const Sum *const sum = finished + place(element.row(), element.column());
    return TEAMS > 1 ? add(sum[0], sum[SUM_COUNT]) : sum[0];
  });
}
