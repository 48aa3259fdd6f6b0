// The two ends of the Hopper kernels: the threads that feed a ring of stages through TMA, and the way out for results.
//
// A stage holds 128 bytes of k for TILE_M rows of A and then for TILE_N columns of B. An operand whose lines run along m
// or n (A_MN, B_MN) lies there in panels of A_LINE or B_LINE bytes.

constexpr int A_BYTES = TILE_M * 128, STAGE_BYTES = A_BYTES + TILE_N * 128;

struct PipelineParams {
  TensorMap a[2], b[2], out;
  ProductParams product;
  Schedule schedule;
  u64 streams;  // Whether the output is too large to stay in L2.
};

// The stages, and each one's "full" and "empty" barrier.
struct Stages {
  u32 data, barriers;
  DEVICE u32 a(u32 stage) const { return data + stage * STAGE_BYTES; }
  DEVICE u32 b(u32 stage) const { return a(stage) + A_BYTES; }
  DEVICE u32 full(u32 stage) const { return barriers + 16 * stage; }
  DEVICE u32 empty(u32 stage) const { return full(stage) + 8; }

  // For one thread. `readers` warps of each block use each stage.
  DEVICE void init(const PipelineParams &p, u32 readers) const {
    UNROLL for (int i = 0; i < 2; i++) prefetch_map(p.a + i), prefetch_map(p.b + i);
    if (STORE_LINE) prefetch_map(&p.out);
    UNROLL for (int stage = 0; stage < STAGES; stage++) {
      barrier_init(full(stage), 2);
      barrier_init(empty(stage), readers * CLUSTER);
    }
    fence_barrier_init();
  }

  // For a whole warp. Every block of the cluster writes into the stage, and so must hear that it is free.
  DEVICE void release(u32 stage) const {
    if (CLUSTER == 1 && lane_index() == 0) barrier_arrive(empty(stage));
    if (CLUSTER > 1 && lane_index() < CLUSTER) barrier_arrive_in(empty(stage), lane_index());
  }
};

DEVICE u32 block_rank() { return CLUSTER > 1 ? cluster_rank() : 0; }
DEVICE u32 first_item() { return block_index() / CLUSTER; }
DEVICE u32 item_stride() { return block_count() / CLUSTER; }

// A or B for one tile, of which this block loads one of SHARERS parts.
//
// TMA takes eight times as long to fill a line with zeros as to load it, so what lies outside the output is not asked
// for, and its place in the stage stays arbitrary. For lines along k, the second map's box has just the lines of the
// last box that exist. For lines along m or n, the second map has longer lines, and serves all steps but the last.
template <int MN, int EXTENT, int LINE, int SHARERS> struct Source {
  static constexpr int PART = (MN ? TILE_K : EXTENT) / SHARERS, PANEL = LINE / IN_BYTES;
  const TensorMap *maps;
  i32 first, existing, k, z, w;

  DEVICE Source(const TensorMap *maps, const Matrix &matrix, Entry entry, i32 first, i32 extent, i32 k)
      : maps(maps), first(first), existing(max(0, min(extent - first, EXTENT))), k(k),
        z(matrix.batch[1] ? entry.inner : 0), w(matrix.batch[0] ? entry.outer : 0) {}

  // What all sharers load in one step.
  DEVICE u32 bytes() const { return (MN ? (existing + PANEL - 1) / PANEL * PANEL : existing) * 128; }

  // Calls `copy(offset, map, corner)` for each of this block's boxes.
  template <typename Copy> DEVICE void each_box(i32 term, Copy copy) const {
    const i32 skipped = block_rank() % SHARERS * PART;
    if (!MN && skipped < existing) {
      copy(skipped * 128, maps + (skipped + PART > existing), Corner{term, first + skipped, z, w});
    }
    const TensorMap *map = maps + (term + TILE_K + 8 <= k);
    UNROLL for (int at = 0; MN && at < EXTENT; at += PANEL) {
      if (at < existing) copy(at * 128 + skipped * LINE, map, Corner{first + at, term + skipped, z, w});
    }
  }

  DEVICE void load(u32 to, i32 term, u32 barrier) const {
    each_box(term, [&](u32 offset, const TensorMap *map, Corner at) {
      SHARERS > 1 ? tma_multicast(to + offset, map, at, barrier, 3) : tma_load(to + offset, map, at, barrier);
    });
  }

  // Asks L2 for every `gap`th step from `step` on, below `end`.
  DEVICE void prefetch(u32 step, u32 gap, u32 end) const {
    _Pragma("unroll 1") for (; step < end; step += gap) {
      each_box(step * TILE_K, [](u32, const TensorMap *map, Corner at) { tma_prefetch(map, at); });
    }
  }
};

template <int SIDE> DEVICE auto source_of(const PipelineParams &p, const Work &work) {
  const ProductParams &q = p.product;
  if constexpr (SIDE == 0) return Source<A_MN, TILE_M, A_LINE, CLUSTER_N>(p.a, q.a, work.entry, work.top, q.m, q.k);
  else return Source<B_MN, TILE_N, B_LINE, CLUSTER_M>(p.b, q.b, work.entry, work.left, q.n, q.k);
}

// For one thread: loads A (side 0) or B (side 1) for every step of every item of this block.
template <int SIDE> DEVICE void produce(const PipelineParams &p, const Stages &stages) {
  const Schedule &s = p.schedule;
  // Asking L2 for the first steps is harmless even if the previous kernel is still writing them. The tiles that share
  // the operand take turns, so that nothing is asked for twice.
  Work work = work_at(s, first_item(), block_rank());
  const u32 turn = SIDE == 0 ? work.left / (TILE_N * CLUSTER_N) : work.top / (TILE_M * CLUSTER_M);
  source_of<SIDE>(p, work).prefetch(turn, SIDE == 0 ? s.cols : s.rows, s.ahead);
  wait_for_predecessor();
  release_successor();

  Ring<STAGES> ring;
  _Pragma("unroll 1") for (u32 item = first_item(); item < s.items; work = work_at(s, item += item_stride(), block_rank())) {
    const auto source = source_of<SIDE>(p, work);
    _Pragma("unroll 1") for (u32 step = 0; step < work.steps; step++, ring.advance()) {
      const u32 full = stages.full(ring.stage), to = SIDE == 0 ? stages.a(ring.stage) : stages.b(ring.stage);
      barrier_wait(stages.empty(ring.stage), ring.parity ^ 1);
      barrier_expect(full, source.bytes());
      source.load(to, work.first_term + step * TILE_K, full);
    }
  }
  // The block must outlive the last arrival from its partner.
  _Pragma("unroll 1") for (int i = 0; CLUSTER > 1 && i < STAGES; i++, ring.advance()) {
    barrier_wait(stages.empty(ring.stage), ring.parity ^ 1);
  }
}

// For the warps that load. A thread takes so long over a step that each operand needs its own.
DEVICE void load_operands(const PipelineParams &p, const Stages &stages, u32 warp) {
  if (warp == 0 && elect_one()) produce<0>(p, stages);
  if (warp == 1 && elect_one()) produce<1>(p, stages);
}

// One warp's way to the output, through STAGING bytes of its own: by TMA in boxes of 16 lines of STORE_LINE bytes, or
// by `store_strip` if that is zero.
struct Outlet {
  u32 staging, next = 0;
  DEVICE Outlet(u32 staging) : staging(staging) {}

#if STORE_LINE
  static constexpr int BOX_COLS = STORE_LINE / OUT_BYTES, BOX_BYTES = 16 * STORE_LINE, BOXES = STAGING / BOX_BYTES;

  static DEVICE void fill(u32 box, const u32 *words) {
    const u32 lane = lane_index();
    if (OUT_BYTES == 2) {
      UNROLL for (int i = 0; i < BOX_COLS / 16; i++) {
        const u32 *w = words + 8 * i, offset = swizzled<STORE_LINE>(lane % 16 * STORE_LINE + 32 * i + (lane & 16));
        store_matrices(box + offset, round_results(w), round_results(w + 2), round_results(w + 4), round_results(w + 6));
      }
      return;
    }
    // Neighbouring rows would meet in one bank, so the odd ones take their columns in another order.
    constexpr int TWIST = STORE_LINE == 128 ? 2 : 0;
    const bool odd = lane & 4;
    UNROLL for (int i = 0; i < BOX_COLS / 4; i++) {
      const u32 *own = words + 2 * i, *other = words + 2 * (i ^ 2 * TWIST);
      const u32 offset = (i % 2 * 8 + lane / 4) * STORE_LINE + (i / 2 ^ (odd ? TWIST : 0)) * 32 + lane % 4 * 8;
      shared_at<uint2>(box + swizzled<STORE_LINE>(offset)) = {odd ? other[0] : own[0], odd ? other[1] : own[1]};
    }
  }

  template <typename Finisher>
  DEVICE void store(const PipelineParams &p, const Work &work, const Finisher &finisher, const Sum *sums, int strip) {
    const i32 top = finisher.top + 64 * strip;
    UNROLL for (int first = 0; first < TILE_N; first += BOX_COLS) {
      if (top >= finisher.m || work.left + first >= finisher.n) break;
      u32 words[BOX_COLS / 2];
      UNROLL for (int col = 0; col < BOX_COLS; col += 8) finisher.run(words + col / 2, sums, strip, first + col);
      const u32 box = staging + next * BOX_BYTES;
      next = next + 1 == BOXES ? 0 : next + 1;
      tma_wait_read<BOXES - 1>();
      __syncwarp();
      fill(box, words);
      fence_async_shared();
      __syncwarp();
      if (elect_one()) {
        const Corner at = {work.left + first, top, (i32)work.out.inner, (i32)work.out.outer};
        p.streams ? tma_store_streaming(&p.out, at, box) : tma_store(&p.out, at, box);
        tma_commit();
      }
    }
  }

  DEVICE void close() { tma_wait_read<0>(); }
#else
  template <typename Finisher>
  DEVICE void store(const PipelineParams &, const Work &, const Finisher &finisher, const Sum *sums, int strip) {
    store_strip(finisher, sums, strip, staging);
  }

  DEVICE void close() {}
#endif
};
