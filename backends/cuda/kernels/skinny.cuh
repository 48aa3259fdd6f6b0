// Products of at most 32 rows on Hopper, such as a language model's decoding, at the speed that B can be read.
//
// It computes the transposed product, so that B's columns fill the tensor core's 16 rows. A block takes COLS columns,
// which TMA streams through shared memory TILE_K terms at a time; its warps divide the columns and the terms. The
// SPLIT blocks of a cluster divide k, and add their sums in a fixed order through each other's shared memory.

constexpr int WARPS_N = COLS / 16, WARPS_K = THREADS / 32 / WARPS_N, SUM_PITCH = COLS + 4;
// Elements of one swizzled line.
constexpr int LINE = 128 / IN_BYTES;

struct SkinnyParams {
  TensorMap a, b;
  ProductParams product;
};

// One stage of an operand: panels of LINES lines of 128 bytes, side by side along the contiguous axis. A copy takes its
// thread longer than a small panel takes to arrive, so one copy brings all panels if the map has an axis for them
// (JOINED), and otherwise the warps share the copies out.
template <int SIDE, bool K_MAJOR> struct Staged {
  static constexpr bool WHOLE = JOINED && K_MAJOR;
  static constexpr int LINES = K_MAJOR ? SIDE : TILE_K, PANELS = (K_MAJOR ? TILE_K : SIDE) / LINE;
  static constexpr int BYTES = PANELS * LINES * 128, COPIES = WHOLE ? 1 : PANELS;

  static DEVICE u32 offset(int line, int byte) { return byte / 128 * LINES * 128 + swizzled<128>(line * 128 + byte % 128); }

  static DEVICE Corner corner(const Matrix &matrix, Entry entry, int side, int term, int panel) {
    const int inner = matrix.batch[1] ? entry.inner : 0, outer = matrix.batch[0] ? entry.outer : 0;
    if (WHOLE) return {0, side, term / LINE, inner};
    return {(K_MAJOR ? term : side) + panel * LINE, K_MAJOR ? side : term, inner, outer};
  }

  static DEVICE void fragment(u32 (&r)[4], u32 stage, int side, int term) {
    load_fragment<K_MAJOR, SIDE>(r, side, term, [&](int line, int byte) { return stage + offset(line, byte); });
  }
};

typedef Staged<ROWS, true> A;
typedef Staged<COLS, B_K_MAJOR> B;
constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
static_assert(STAGES * STAGE_BYTES + 1024 <= SHARED_BYTES && WARPS_K * ROWS * SUM_PITCH * sizeof(Sum) + 1024 <= SHARED_BYTES);

// An A that TMA cannot read goes through registers, so that its loads overlap the wait for B.
struct Gathered {
  static constexpr int COUNT = (ROWS * TILE_K + THREADS - 1) / THREADS;
  Bits<IN_BYTES>::Type held[COUNT];

  DEVICE void load(const ProductParams &p, u64 address, int first) {
    UNROLL for (int i = 0; i < COUNT; i++) {
      const int slot = i * THREADS + thread_index(), row = slot / TILE_K, term = first + slot % TILE_K;
      held[i] = row < p.m && term < p.k ? AT(const Bits<IN_BYTES>::Type, address, row * p.a.row + term * p.a.col) : 0;
    }
  }

  DEVICE void store(u32 stage) const {
    UNROLL for (int i = 0; i < COUNT; i++) {
      const int slot = i * THREADS + thread_index(), row = slot / TILE_K;
      if (row < ROWS) *(Bits<IN_BYTES>::Type *)__cvta_shared_to_generic(stage + A::offset(row, slot % TILE_K * IN_BYTES)) = held[i];
    }
  }
};

// Adds the sums of the cluster's warps, and stores them. Each block stores every SPLITth run of 32.
DEVICE void reduce(const ProductParams &p, Entry entry, u32 memory, int left) {
  const Targets at = targets_at(&p.epilogue, entry);
  const int first = (thread_index() / 32 * SPLIT + block_index() % SPLIT) * 32 + lane_index();
  for (int index = first; index < p.m * COLS; index += THREADS * SPLIT) {
    const int row = index / COLS, col = index % COLS;
    const Sum *const own = (const Sum *)__cvta_shared_to_generic(memory) + row * SUM_PITCH + col;
    Sum sum = 0;
    UNROLL for (int part = 0; part < SPLIT; part++) {
      const Sum *theirs = own;
      if (SPLIT > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(theirs) : "r"(part));
      UNROLL for (int warp = 0; warp < WARPS_K; warp++) sum = add_product(1, theirs[warp * ROWS * SUM_PITCH], sum);
    }
    if (left + col < p.n) store_result(&p.epilogue, &at, row, left + col, sum);
  }
}

KERNEL(skinny, SkinnyParams) {
  __shared__ u64 full[STAGES];
  const ProductParams &q = p.product;
  const u32 memory = swizzle_aligned_shared(), warp = uniform_warp(), warp_col = warp % WARPS_N * 16, warp_k = warp / WARPS_N;
  const u32 part = block_index() % SPLIT, tiles = ((u32)q.n + COLS - 1) / COLS, tile = block_index() / SPLIT;
  const Entry entry = entry_at(&q, tile / tiles);
  const u32 left = tile % tiles * COLS, all_steps = ((u32)q.k + TILE_K - 1) / TILE_K;
  const u32 first = part * all_steps / SPLIT, steps = (part + 1) * all_steps / SPLIT - first;
  const auto term_of = [&](u32 step) { return (first + step) * TILE_K; };
  const auto request = [&](u32 step) {
    const u32 stage = memory + step % STAGES * STAGE_BYTES, barrier = shared_offset(full + step % STAGES);
    // Copies may finish before this, but the phase cannot: it also waits for this thread's arrival.
    if (warp == 0) barrier_expect(barrier, A_GATHERED ? B::BYTES : STAGE_BYTES);
    for (int copy = warp; copy < B::COPIES + (A_GATHERED ? 0 : A::COPIES); copy += THREADS / 32) {
      const int panel = copy - B::COPIES;
      if (panel < 0) tma_load_streaming(stage + copy * B::LINES * 128, &p.b, B::corner(q.b, entry, left, term_of(step), copy), barrier);
      else tma_load(stage + B::BYTES + panel * A::LINES * 128, &p.a, A::corner(q.a, entry, 0, term_of(step), panel), barrier);
    }
  };

  const bool requests = elect_one();
  if (requests && warp == 0) {
    prefetch_map(&p.b);
    if (!A_GATHERED) prefetch_map(&p.a);
    UNROLL for (int stage = 0; stage < STAGES; stage++) barrier_init(shared_offset(full + stage), 1);
    fence_barrier_init();
  }
  // Memory would idle while the predecessor ends. Asking L2 for more than one step would hold up its last loads.
  for (int copy = warp; requests && steps > 0 && copy < B::COPIES; copy += THREADS / 32) {
    tma_prefetch(&p.b, B::corner(q.b, entry, left, term_of(0), copy));
  }
  sync_block();
  wait_for_predecessor();
  release_successor();
  if (requests) {
    for (u32 step = 0; step < min(steps, STAGES - 1); step++) request(step);
  }

  const u64 a = matrix_at(&q.a, entry, IN_BYTES);
  Gathered gathered;
  if (A_GATHERED && steps > 0) gathered.load(q, a, term_of(0));
  Sum sums[ROWS / 8][4] = {};
  Ring<STAGES> ring;
  for (u32 step = 0; step < steps; step++, ring.advance()) {
    const u32 stage = memory + ring.stage * STAGE_BYTES;
    if (A_GATHERED) {
      gathered.store(stage + B::BYTES);
      if (step + 1 < steps) gathered.load(q, a, term_of(step + 1));
    }
    // Every warp is done with the previous stage, which can be filled again.
    sync_block();
    if (requests && step + STAGES - 1 < steps) request(step + STAGES - 1);
    barrier_wait(shared_offset(full + ring.stage), ring.parity);
    __syncwarp();
    UNROLL for (int slice = 0; slice < TILE_K / MMA_K / WARPS_K; slice++) {
      const int term = (slice * WARPS_K + warp_k) * MMA_K;
      u32 columns[4], rows[4];
      B::fragment(columns, stage, warp_col, term);
      UNROLL for (int i = 0; i < ROWS / 8; i++) {
        if (i % 2 == 0) A::fragment(rows, stage + B::BYTES, 8 * i, term);
        mma(sums[i], columns, rows[i % 2], rows[i % 2 + 2]);
      }
    }
  }

  sync_block();
  UNROLL for (int i = 0; i < ROWS / 8; i++) {
    UNROLL for (int j = 0; j < 4; j++) {
      const int row = 8 * i + lane_index() % 4 * 2 + j % 2, col = warp_col + lane_index() / 4 + j / 2 * 8;
      ((Sum *)__cvta_shared_to_generic(memory))[(warp_k * ROWS + row) * SUM_PITCH + col] = sums[i][j];
    }
  }
  if (SPLIT > 1) sync_cluster();
  else sync_block();
  reduce(q, entry, memory, left);
  // A block's shared memory must stay until the others have read it.
  if (SPLIT > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
