// True f32 products on Hopper's bf16 units, from the terms of `terms.cuh`.
//
// Two threads load f32 tiles. One warpgroup splits B into three planes in shared memory. Two split their 64 rows of A in
// registers, and multiply. The tensor core truncates when it adds, so it sums only one step, smallest products first,
// and the steps are added up outside it.

constexpr int PLANE_BYTES = TILE_N * 64, PLANE_SETS = 2;
constexpr int CONSUMER_WARPS = 8, SPLITTER_WARPS = 4;

// The sets of three planes, and each one's "full" and "empty" barrier. A plane's line is the step's 32 terms of a column.
struct Planes {
  u32 data, barriers;
  DEVICE u32 at(u32 set, int plane) const { return data + (3 * set + plane) * PLANE_BYTES; }
  DEVICE u32 full(u32 set) const { return barriers + 16 * set; }
  DEVICE u32 empty(u32 set) const { return full(set) + 8; }
};

// The first of the two terms that quarter `q` of a row's lanes holds for half `h` of instruction `i`. Any order will do
// that A and B agree on; these are the ones in which A is read without bank conflicts.
DEVICE u32 term_of(u32 i, u32 h, u32 q) { return A_MN ? 16 * i + 8 * h + 2 * q : 8 * q + 4 * i + 2 * h; }

// The terms of instruction `i` of a row of A or a column of B, by half and by quarter from `first` on.
template <int MN, int QUARTERS> DEVICE void read_terms(float2 (&pairs)[2][QUARTERS], u32 tile, u32 line, u32 i, u32 first = 0) {
  UNROLL for (int j = 0; j < 2 * QUARTERS; j++) {
    const int h = j / QUARTERS, q = j % QUARTERS;
    const u32 term = term_of(i, h, first + q);
    if (MN) {
      const u32 offset = line / 32 * (TILE_K * 128) + term * 128 + line % 32 * 4;
      pairs[h][q] = {shared_at<float>(tile + swizzled<128>(offset)), shared_at<float>(tile + swizzled<128>(offset + 128))};
    } else if (A_MN ? q % 2 == 0 : h == 0) {
      // Unless it is volatile, the load is cut in halves, which meet bank conflicts.
      float2 &low = pairs[h][q], &high = pairs[h + !A_MN][q + A_MN];
      asm volatile("ld.volatile.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(low.x), "=f"(low.y), "=f"(high.x), "=f"(high.y) : "r"(tile + swizzled<128>(line * 128 + term * 4)));
    }
  }
}

DEVICE void split_b(const Schedule &s, const Stages &stages, const Planes &planes) {
  constexpr int SHARES = TILE_N / 64;
  Ring<STAGES> ring;
  Ring<PLANE_SETS> set;
  for (u32 item = first_item(); item < s.items; item += item_stride()) {
    _Pragma("unroll 1") for (u32 step = work_at(s, item, 0).steps; step > 0; step--, ring.advance(), set.advance()) {
      // A share is one instruction's terms of one column.
      const auto index = [](int share) { return share * 128 + thread_index() % 128; };
      float2 pairs[SHARES][2][4];
      barrier_wait(stages.full(ring.stage), ring.parity);
      UNROLL for (int share = 0; share < SHARES; share++) {
        read_terms<B_MN>(pairs[share], stages.b(ring.stage), index(share) % TILE_N, index(share) / TILE_N);
      }
      barrier_wait(planes.empty(set.stage), set.parity ^ 1);
      UNROLL for (int j = 0; j < 2 * SHARES; j++) {
        const u32 share = j / 2, h = j % 2, offset = index(share) % TILE_N * 64 + index(share) / TILE_N * 32 + 16 * h;
        u32 terms[3][4];
        UNROLL for (int q = 0; q < 4; q++) split(pairs[share][h][q], terms[0][q], terms[1][q], terms[2][q]);
        UNROLL for (int plane = 0; plane < 3; plane++) {
          const u32 *four = terms[plane];
          shared_at<uint4>(planes.at(set.stage, plane) + swizzled<64>(offset)) = {four[0], four[1], four[2], four[3]};
        }
      }
      fence_async_shared();
      __syncwarp();
      if (lane_index() == 0) barrier_arrive(planes.full(set.stage));
      stages.release(ring.stage);
    }
  }
}

// The plain sums of a warp's strip, straight from global memory.
DEVICE void sum_plainly(float (&sums)[TILE_N / 2], const PipelineParams &p, const Work &work, i32 top) {
  const ProductParams &q = p.product;
  const u64 a = matrix_at(&q.a, work.entry, 4), b = matrix_at(&q.b, work.entry, 4);
  const i32 end = min((i32)q.k, work.first_term + (i32)work.steps * TILE_K);
  UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[i] = 0;
  _Pragma("unroll 1") for (i32 term = work.first_term; term < end; term++) {
    float rows[2], cols[TILE_N / 32];
    UNROLL for (int h = 0; h < 2; h++) {
      rows[h] = AT(const float, a, min(top + 8 * h + (i32)lane_index() / 4, (i32)q.m - 1) * q.a.row + term * q.a.col);
    }
    UNROLL for (int i = 0; i < TILE_N / 32; i++) {
      cols[i] = AT(const float, b, term * q.b.row + min(work.left + 32 * i + (i32)lane_index(), (i32)q.n - 1) * q.b.col);
    }
    UNROLL for (int i = 0; i < TILE_N / 4; i++) {
      const float col = __shfl_sync(~0u, cols[i / 8], i / 2 * 8 + lane_index() % 4 * 2 + i % 2);
      UNROLL for (int h = 0; h < 2; h++) sums[i / 2 * 4 + 2 * h + i % 2] += rows[h] * col;
    }
  }
}

DEVICE bool is_finite(float x) { return fabsf(x) <= 0x1.fffffep127f; }

DEVICE void consume(const PipelineParams &p, const Stages &stages, const Planes &planes, u32 warp, u32 staging) {
  const Schedule &s = p.schedule;
  const u32 group = warp / 4, row = 16 * warp + lane_index() / 4;
  Outlet outlet(staging + warp * STAGING);
  Ring<STAGES> ring;
  Ring<PLANE_SETS> set;
  wait_for_predecessor();
  // The groups take turns at the tensor cores, so that one splits and adds while the other multiplies.
  if (group == 1) arrive_threads(1, 256);

  for (u32 item = first_item(); item < s.items; item += item_stride()) {
    float sums[TILE_N / 2] = {}, part[TILE_N / 2];
    _Pragma("unroll 1") for (u32 step = work_at(s, item, 0).steps; step > 0; step--, ring.advance(), set.advance()) {
      u32 a[3][2][4];
      float2 pairs[2][2][2][1];
      barrier_wait(stages.full(ring.stage), ring.parity);
      UNROLL for (int j = 0; j < 4; j++) {
        read_terms<A_MN>(pairs[j / 2][j % 2], stages.a(ring.stage), row + j % 2 * 8, j / 2, lane_index() % 4);
      }
      UNROLL for (int j = 0; j < 8; j++) {
        split(pairs[j / 4][j % 2][j / 2 % 2][0], a[0][j / 4][j % 4], a[1][j / 4][j % 4], a[2][j / 4][j % 4]);
      }
      // The terms must be ready before the turn comes, but the compiler would put off computing them.
      UNROLL for (int j = 0; j < 24; j++) asm volatile("" : "+r"(a[j / 8][j / 4 % 2][j % 4])::"memory");
      __syncwarp();
      stages.release(ring.stage);
      barrier_wait(planes.full(set.stage), set.parity);
      sync_threads(1 + group, 256);
      const u64 b = describe_operand<64>(planes.at(set.stage, 0));
      wgmma_fence();
      UNROLL for (int j = 0; j < 12; j++) {
        wgmma_held<TILE_N, 0>(part, a[term_in(j / 2, 0)][j % 2], b + (term_in(j / 2, 1) * PLANE_BYTES + j % 2 * 32 >> 4), j > 0);
      }
      wgmma_commit();
      arrive_threads(2 - group, 256);
      wgmma_wait<0>();
      if (lane_index() == 0) barrier_arrive(planes.empty(set.stage));
      pin(part);
      UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[i] += part[i];
    }

    const Work work = work_at(s, item, block_rank());
    const i32 top = work.top + 16 * warp;
    bool finite = true;
    const i32 rows = p.product.m - top - lane_index() / 4, cols = p.product.n - work.left - lane_index() % 4 * 2;
    UNROLL for (int i = 0; i < TILE_N / 2; i++) {
      sums[i] *= UNSCALE;
      finite &= is_finite(sums[i]) || i / 2 % 2 * 8 >= rows || i / 4 * 8 + i % 2 >= cols;
    }
    if (!__all_sync(~0u, finite)) {
      sum_plainly(part, p, work, top);
      UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[i] = is_finite(sums[i]) ? sums[i] : part[i];
    }
    outlet.store(p, work, Finisher<1, TILE_N, 64>(p.product, work.out, top, work.left), sums, 0);
  }
  if (group == 0) sync_threads(1, 256);
  outlet.close();
}

KERNEL(triple_product, PipelineParams) {
  constexpr int LOADER = CONSUMER_WARPS + SPLITTER_WARPS;
  const u32 warp = uniform_warp(), shared = swizzle_aligned_shared();
  const u32 staging = shared + STAGES * STAGE_BYTES + 3 * PLANE_SETS * PLANE_BYTES;
  const Stages stages = {shared, staging + CONSUMER_WARPS * STAGING};
  const Planes planes = {stages.a(STAGES), stages.full(STAGES)};
  if (warp == LOADER && elect_one()) {
    UNROLL for (int set = 0; set < PLANE_SETS; set++) {
      barrier_init(planes.full(set), SPLITTER_WARPS);
      barrier_init(planes.empty(set), CONSUMER_WARPS);
    }
    stages.init(p, CONSUMER_WARPS + SPLITTER_WARPS);
  }
  __syncwarp();
  CLUSTER > 1 ? sync_cluster() : sync_block();

  if (warp >= LOADER) {
    shrink_registers<32>();
    load_operands(p, stages, warp - LOADER);
  } else if (warp >= CONSUMER_WARPS) {
    shrink_registers<80>();
    split_b(p.schedule, stages, planes);
  } else {
    grow_registers<200>();
    consume(p, stages, planes, warp, staging);
  }
}
