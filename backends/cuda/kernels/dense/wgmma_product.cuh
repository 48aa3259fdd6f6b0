// The persistent product for Hopper. Two threads load, and TEAMS teams of GROUPS warpgroups multiply.
//
// Two teams take the block's tiles in turn, so that one stores while the other multiplies.

constexpr int CONSUMER_WARPS = 4 * GROUPS * TEAMS, STRIPS = TILE_M / 64 / GROUPS;
// With a whole warpgroup to load, the others can have most of its registers.
constexpr bool SHIFTS_REGISTERS = THREADS % 128 == 0;

template <int MN, int LINE> DEVICE u64 describe_stage(u32 address) {
  return MN ? describe_operand<LINE>(address, TILE_K * LINE) : describe_operand<128>(address);
}

// From one instruction's terms to the next, in a descriptor's units.
template <int MN, int LINE> constexpr int ADVANCE = (MN ? MMA_K * LINE : 32) >> 4;

DEVICE void consume(const PipelineParams &p, const Stages &stages, u32 warp, u32 staging) {
  const Schedule &s = p.schedule;
  const u32 team = warp / 4 / GROUPS, first_row = warp / 4 % GROUPS * STRIPS * 64;
  const u64 first_a = describe_stage<A_MN, A_LINE>(stages.a(0) + first_row * 128);
  const u64 first_b = describe_stage<B_MN, B_LINE>(stages.b(0));
  Outlet outlet(staging + warp * STAGING);
  Ring<STAGES> ring;
  if (team > 0) ring.skip(work_at(s, first_item(), 0).steps);
  wait_for_predecessor();

  for (u32 item = first_item() + team * item_stride(); item < s.items; item += TEAMS * item_stride()) {
    const Work work = work_at(s, item, block_rank());
    Finisher<STRIPS, TILE_N, 64> finisher(p.product, work.out, work.top + first_row + warp % 4 * 16, work.left);
    // A parity tells only neighbouring laps of the ring apart, so a team may not even look before its turn.
    if (TEAMS > 1 && item != first_item()) sync_threads(1 + team, 256 * GROUPS);

    Sum sums[STRIPS][TILE_N / 2];
    u32 previous = 0;
    _Pragma("unroll 1") for (u32 step = 0; step < work.steps; step++, ring.advance()) {
      const u64 a = first_a + ring.stage * (STAGE_BYTES >> 4), b = first_b + ring.stage * (STAGE_BYTES >> 4);
      barrier_wait(stages.full(ring.stage), ring.parity);
      wgmma_fence();
      UNROLL for (int i = 0; i < TILE_K / MMA_K; i++) {
        UNROLL for (int strip = 0; strip < STRIPS; strip++) {
          wgmma<TILE_N, A_MN, B_MN>(sums[strip], a + strip * (64 * 128 >> 4) + i * ADVANCE<A_MN, A_LINE>,
                                    b + i * ADVANCE<B_MN, B_LINE>, i > 0 || step > 0);
        }
      }
      wgmma_commit();
      wgmma_wait<1>();
      if (step > 0) stages.release(previous);
      previous = ring.stage;
    }
    if (TEAMS > 1 && item + item_stride() < s.items) {
      arrive_threads(2 - team, 256 * GROUPS);
      ring.skip(work_at(s, item + item_stride(), 0).steps);
    }
    finisher.deal_inputs();
    wgmma_wait<0>();
    stages.release(previous);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) pin(sums[strip]);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) outlet.store(p, work, finisher, sums[strip], strip);
  }
  outlet.close();
}

KERNEL(wgmma_product, PipelineParams) {
  const u32 warp = uniform_warp(), shared = swizzle_aligned_shared(), staging = shared + STAGES * STAGE_BYTES;
  const Stages stages = {shared, staging + CONSUMER_WARPS * STAGING};
  if (warp == CONSUMER_WARPS && elect_one()) stages.init(p, 4 * GROUPS);
  __syncwarp();
  CLUSTER > 1 ? sync_cluster() : sync_block();

  if (warp >= CONSUMER_WARPS) {
    if constexpr (SHIFTS_REGISTERS) shrink_registers<THREADS == 384 ? 40 : 32>();
    load_operands(p, stages, warp - CONSUMER_WARPS);
  } else {
    if constexpr (SHIFTS_REGISTERS) grow_registers<THREADS == 384 ? 232 : 160>();
    consume(p, stages, warp, staging);
  }
}
