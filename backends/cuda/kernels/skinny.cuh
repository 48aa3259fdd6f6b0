// Products of at most 32 rows, such as a language model's decoding, at the speed that B can be read.
//
// It computes the transposed product, so that B's columns fill the tensor core's 16 rows. A block takes COLS columns,
// and streams them through shared memory TILE_K terms at a time; its warps divide the columns and the terms. The
// SPLIT blocks of a cluster divide k, and add their sums in a fixed order through each other's shared memory.

constexpr int WARPS_N = COLS / 16, WARPS_K = THREADS / 32 / WARPS_N, SUM_PITCH = COLS + 4;

// One stage of an operand in shared memory. A line runs along the contiguous axis, and comes in pieces of VECTOR bytes.
template <int SIDE, bool K_MAJOR, int VECTOR> struct Staged {
  static constexpr int LINES = K_MAJOR ? SIDE : TILE_K, WIDTH = (K_MAJOR ? TILE_K : SIDE) * IN_BYTES;
  static constexpr int PITCH = WIDTH + 16, BYTES = LINES * PITCH;

  // Terms that do not exist become zero. Rows and columns that do not exist reach no stored sum, and are left out.
  static DEVICE void copy(u8 *memory, u64 address, i64 side_stride, i64 term_stride, int sides, int terms) {
    constexpr u32 PIECES = WIDTH / VECTOR;
    copy_pieces<VECTOR, (LINES * PIECES + THREADS - 1) / THREADS>([&](int step) {
      const u32 slot = step * THREADS + thread_index();
      const int line = slot / PIECES, along = slot % PIECES * (VECTOR / IN_BYTES);
      const int side = K_MAJOR ? line : along, term = K_MAJOR ? along : line;
      const int valid = K_MAJOR ? terms - term : term < terms ? sides - side : 0;
      u8 *const to = line < LINES && side < sides ? memory + line * PITCH + along * IN_BYTES : nullptr;
      return Piece{to, address + (side * side_stride + term * term_stride) * IN_BYTES, valid * IN_BYTES};
    });
  }
};

typedef Staged<ROWS, true, A_VECTOR> A;
typedef Staged<COLS, B_K_MAJOR, B_VECTOR> B;
constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
static_assert(STAGES * STAGE_BYTES <= SHARED_BYTES && WARPS_K * ROWS * SUM_PITCH * sizeof(Sum) <= SHARED_BYTES);

// Asks L2 for the start of a block's part of B. L2 is coherent, so this is safe while the previous kernel still runs,
// and keeps the memory busy through that kernel's tail.
DEVICE void prefetch(u64 address, i64 line_stride, int cols, i64 terms) {
#if __CUDA_ARCH__ >= 900 && B_VECTOR == 16
  const int first_terms = min(terms, (i64)AHEAD * TILE_K), lines = B_K_MAJOR ? cols : first_terms;
  const int bytes = (B_K_MAJOR ? first_terms : cols) * IN_BYTES / 16 * 16;
  for (int line = thread_index(); line < lines && bytes > 0; line += THREADS) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + line * line_stride * IN_BYTES), "r"(bytes));
  }
#endif
}

DEVICE void sync_split() {
#if SPLIT > 1
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  sync_block();
#endif
}

// The same place in the shared memory of one of the cluster's blocks.
DEVICE const Sum *in_block(const Sum *pointer, int part) {
#if SPLIT > 1
  asm("mapa.u64 %0, %0, %1;" : "+l"(pointer) : "r"(part));
#endif
  return pointer;
}

KERNEL(skinny, ProductParams) {
  extern __shared__ __align__(16) u8 shared[];
  const int warp = thread_index() / 32, warp_col = warp % WARPS_N * 16, warp_k = warp / WARPS_N;
  const u32 part = block_index() % SPLIT, tiles = (p.n + COLS - 1) / COLS, tile = block_index() / SPLIT;
  const Entry entry = entry_at(&p, tile / tiles);
  const i64 left = (i64)(tile % tiles) * COLS, share = (p.k + SPLIT * TILE_K - 1) / (SPLIT * TILE_K) * TILE_K;
  const i64 first = part * share, terms = min(share, p.k - first), b_offset = (left * p.b.col + first * p.b.row) * IN_BYTES;
  const int cols = min(p.n - left, (i64)COLS), steps = (terms + TILE_K - 1) / TILE_K;

  if (AHEAD > 0 && !p.b.indirect && terms > 0) {
    prefetch(matrix_at(&p.b, entry, IN_BYTES) + b_offset, B_K_MAJOR ? p.b.col : p.b.row, cols, terms);
  }
  wait_for_predecessor();
  release_successor();

  const u64 a = matrix_at(&p.a, entry, IN_BYTES) + first * p.a.col * IN_BYTES, b = matrix_at(&p.b, entry, IN_BYTES) + b_offset;
  Sum sums[ROWS / 8][4] = {};
  // Each turn starts the copy of one stage, and multiplies the one whose copy was started STAGES - 1 turns before.
  for (int turn = 0; turn < steps + STAGES - 1; turn++) {
    const int ready = turn - (STAGES - 1);
    if (ready >= 0) {
      wait_copies<STAGES - 2>();
      sync_block();
    }
    if (turn < steps) {
      u8 *const stage = shared + turn % STAGES * STAGE_BYTES;
      const i64 done = (i64)turn * TILE_K;
      const int rest = min(terms - done, (i64)TILE_K);
      B::copy(stage, b + done * p.b.row * IN_BYTES, p.b.col, p.b.row, cols, rest);
      A::copy(stage + B::BYTES, a + done * p.a.col * IN_BYTES, p.a.row, p.a.col, p.m, rest);
    }
    commit_copies();
    if (ready < 0) continue;
    const u32 stage = shared_offset(shared) + ready % STAGES * STAGE_BYTES;
    UNROLL for (int slice = 0; slice < TILE_K / MMA_K / WARPS_K; slice++) {
      const int term = (slice * WARPS_K + warp_k) * MMA_K;
      u32 columns[4], rows[4];
      load_fragment<B_K_MAJOR>(columns, stage, B::PITCH, warp_col, term);
      UNROLL for (int i = 0; i < ROWS / 8; i++) {
        if (i % 2 == 0) load_fragment<true, ROWS>(rows, stage + B::BYTES, A::PITCH, 8 * i, term);
        mma(sums[i], columns, rows[i % 2], rows[i % 2 + 2]);
      }
    }
  }

  sync_block();
  Sum *const parked = (Sum *)shared;
  UNROLL for (int i = 0; i < ROWS / 8; i++) {
    UNROLL for (int j = 0; j < 4; j++) {
      const int row = 8 * i + lane_index() % 4 * 2 + j % 2, col = warp_col + lane_index() / 4 + j / 2 * 8;
      parked[(warp_k * ROWS + row) * SUM_PITCH + col] = sums[i][j];
    }
  }
  sync_split();
  const Targets at = targets_at(&p.epilogue, entry);
  for (int index = thread_index() / 32 * 32 * SPLIT + part * 32 + lane_index(); index < p.m * COLS; index += THREADS * SPLIT) {
    const int row = index / COLS, col = index % COLS;
    Sum sum = 0;
    UNROLL for (int other = 0; other < SPLIT; other++) {
      const Sum *theirs = in_block(parked + row * SUM_PITCH + col, other);
      UNROLL for (int w = 0; w < WARPS_K; w++) sum = add_product(1, theirs[w * ROWS * SUM_PITCH], sum);
    }
    if (col < cols) store_result(&p.epilogue, &at, row, left + col, sum);
  }
  // A block's shared memory must stay until the others have read it.
  if (SPLIT > 1) sync_split();
}
