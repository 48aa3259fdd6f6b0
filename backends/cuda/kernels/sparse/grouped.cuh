// The block-sparse product on wgmma and TMA. `sparse/steps.rs` builds the schedule that drives it.
//
// A strip is STRIP rows of a block row, and a unit is DEPTH bytes of a block's terms in one strip. A thread block sums
// a group of up to STRIPS strips over TILE_N columns. It loads each tile of B that the group needs once, keeps it in
// registers, and multiplies it by the units of those strips that have one there. Blocks of a cluster take neighbouring
// columns, and share the units by multicast.
//
// A step fills one stage: up to TILES tiles of B from its start, and their units downwards from its end.

struct GroupedParams {
  TensorMap values, dense, out, input;
  ProductParams product;
  u64 crow, col, items, records;
  u32 record_words, stages, stage_bytes, panels;
  // This block's share of the bytes of the values and of B that L2 is asked for at the start.
  u32 early_shares[2], early_bytes[2];
};

// One group over one panel of columns. Record `first` has the group's rows, and `steps` records follow it. Each has
// a header for `multiply`, TILES first terms of tiles, and the numbers of the units.
struct alignas(16) Item {
  u32 first, steps, next, panel;
};

// An item spread over the lanes, in which form it can be fetched early at the cost of one register.
DEVICE u32 fetch_item(const GroupedParams &p, u32 index) { return __ldg((const u32 *)p.items + 4 * index + threadIdx.x % 4); }

DEVICE Item gather_item(u32 word) {
  return {__shfl_sync(~0u, word, 0), __shfl_sync(~0u, word, 1), __shfl_sync(~0u, word, 2), __shfl_sync(~0u, word, 3)};
}

DEVICE u32 record_word(const GroupedParams &p, u32 record, u32 word) {
  return word < p.record_words ? __ldg((const u32 *)p.records + (u64)record * p.record_words + word) : NONE;
}

DEVICE Entry entry_of(const GroupedParams &p, const Item &item) {
  if (!BATCHED) return {0, 0};
  const u32 index = item.panel / p.panels, inner = p.product.inner;
  return {index / inner, index % inner};
}

DEVICE i32 first_column(const GroupedParams &p, const Item &item) {
  return ((BATCHED ? item.panel % p.panels : item.panel) * CLUSTER + blockIdx.x % CLUSTER) * TILE_N;
}

DEVICE void load_unit(const GroupedParams &p, u32 unit, u32 to, u32 full) {
  constexpr u32 ACROSS = BLOCK_K / TERMS, DOWN = BLOCK_M / STRIP;
  const Corner corner = {(i32)(unit % ACROSS * TERMS), (i32)(unit / ACROSS % DOWN * STRIP), (i32)(unit / ACROSS / DOWN)};
  if (CLUSTER > 1) tma_multicast(to, &p.values, corner, full, (1 << CLUSTER) - 1);
  else tma_load(to, &p.values, corner, full);
}

DEVICE void load_tile(const GroupedParams &p, i32 term, i32 left, Entry entry, u32 to, u32 full) {
  const i32 inner = p.product.b.batch[1] ? entry.inner : 0, outer = p.product.b.batch[0] ? entry.outer : 0;
  if (DENSE_K) {
    tma_load(to, &p.dense, {term, left, inner, outer}, full);
  } else if (PANEL_AXIS) {
    tma_load(to, &p.dense, {0, term, left / PANEL_COLUMNS, inner}, full);
  } else {
    UNROLL for (int column = 0; column < TILE_N; column += PANEL_COLUMNS) {
      tma_load(to + column * DEPTH, &p.dense, {left + column, term, inner, outer}, full);
    }
  }
}

// The first rows of a warpgroup's strips, one to a lane.
DEVICE u32 fetch_tops(const GroupedParams &p, const Item &item, u32 group) {
  return lane_index() < STRIPS ? record_word(p, item.first, (HELD ? 0 : group * STRIPS) + lane_index()) : NONE;
}

DEVICE Destination destination_of(const GroupedParams &p, const Item &item, u32 group, u32 tops) {
  return {tops, entry_of(p, item), first_column(p, item) + (i32)(HELD ? group * 64 : 0)};
}

// Fills a stage for each round of `store_staged`. A warp loads the input of one warpgroup, a box to a lane.
DEVICE void load_inputs(const GroupedParams &p, const Item &item, Cursor &cursor, u32 group) {
  const Destination to = destination_of(p, item, group, group < WARPGROUPS ? fetch_tops(p, item, group) : NONE);
  const int rows = 16 * to.slices(), box = lane_index() * BOX_ROWS;
  _Pragma("unroll 1") for (int turn = 0; turn < SPANS * ROUNDS; turn++, cursor.advance()) {
    const int span = turn / ROUNDS, inside = turn % ROUNDS * 64 + box;
    const bool has_box = box < 64 && inside < rows && to.left + span * SPAN_STEP < p.product.n;
    Corner corner = to.corner(inside, span);
    if (!p.product.epilogue.input.batch[1]) corner.z = 0;
    if (!p.product.epilogue.input.batch[0]) corner.w = 0;
    cursor.wait_until_empty();
    cursor.expect(__popc(__ballot_sync(~0u, has_box)) * BOX_ROWS * 128);
    if (has_box) tma_load(cursor.start() + group * STAGING_BYTES + box * 128, &p.input, corner, cursor.full());
    __syncwarp();
  }
}

// A warp starts a copy only every 60 cycles or so, so four of them share each step, a word of its record to a thread.
DEVICE void produce(const GroupedParams &p, Cursor cursor, u32 warp, u32 fetched) {
  const u32 place = lane_index() * 4 + warp;
  for (bool waited = false;; waited = true) {
    const Item item = gather_item(fetched);
    u32 upcoming = item.steps ? record_word(p, item.first + 1, place) : NONE;
    fetched = fetch_item(p, item.next);
    const Entry entry = entry_of(p, item);
    const i32 left = first_column(p, item);
    if (!waited) wait_for_predecessor();
    for (u32 step = 1; step <= item.steps; step++, cursor.advance()) {
      const u32 word = upcoming, tile = place - HEADER_WORDS, unit = tile - TILES;
      // TMA is slow to make zeros, so a block that lies past the last column multiplies whatever the stage holds.
      const bool has_tile = word != NONE && tile < TILES && left < p.product.n, has_unit = word != NONE && (i32)unit >= 0;
      const u32 bytes = __popc(__ballot_sync(~0u, has_tile)) * TILE_BYTES + __popc(__ballot_sync(~0u, has_unit)) * UNIT_BYTES;
      if (step < item.steps) upcoming = record_word(p, item.first + 1 + step, place);
      cursor.wait_until_empty();
      UNROLL for (u32 lane = 0; 4 * lane < HEADER_WORDS; lane++) {
        if (4 * lane + warp < HEADER_WORDS) cursor.write_header(4 * lane + warp, lane ? __shfl_sync(~0u, word, lane) : word);
      }
      cursor.expect(bytes);
      if (has_tile) load_tile(p, word, left, entry, cursor.start() + tile * TILE_BYTES, cursor.full());
      if (has_unit && (lane_index() + cursor.stage + blockIdx.x) % CLUSTER == 0) {
        load_unit(p, word, cursor.end() - (unit + 1) * UNIT_PITCH, cursor.full());
      }
      __syncwarp();
    }
    if (STREAMED) load_inputs(p, item, cursor, warp);
    if (!item.next) break;
  }
}

#if THREE_TERMS
DEVICE void split_values(const GroupedParams &p, Cursor cursor, u32 fetched) {
  for (;;) {
    const Item item = gather_item(fetched);
    fetched = fetch_item(p, item.next);
    for (u32 step = 0; step < item.steps; step++, cursor.advance()) {
      cursor.wait_until_full();
      split_units(cursor);
    }
    if (!item.next) break;
  }
}
#endif

DEVICE void consume(const GroupedParams &p, Cursor cursor, u32 buffers, u32 warp, u32 fetched) {
  const u32 group = warp / 4, own = own_offset(warp), staging = buffers + group * BUFFERS * STAGING_BYTES;
  u32 turn = 0;
  wait_for_predecessor();
  release_successor();
  for (;;) {
    const Item item = gather_item(fetched);
    fetched = fetch_item(p, item.next);
    const u32 tops = fetch_tops(p, item, group);
    Sum sums[SPANS][SLICES * 8] = {};
    UNROLL for (int span = 0; span < SPANS; span++) pin(sums[span]);
    _Pragma("unroll 1") for (u32 step = 0; step < item.steps; step++) {
      cursor.wait_until_full();
      multiply(sums, cursor, own);
      cursor.release();
    }
    UNROLL for (int span = 0; span < SPANS; span++) pin(sums[span]);
    const Destination to = destination_of(p, item, group, tops);
    if (STAGED) store_staged(&p.product, &p.out, sums, to, cursor, staging, turn);
    else store_directly(&p.product, p.crow, p.col, sums, to);
    if (!item.next) break;
  }
  if (STAGED) tma_wait_read<0>();
}

// Starts bringing small operands from device memory while the schedule is still being read. L2 is where writes land,
// so this may come before the predecessor has finished.
DEVICE void prefetch_share(u64 address, u32 share, u32 bytes) {
  const u32 start = blockIdx.x * share;
  if (start >= bytes) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address + start), "r"(min(share, bytes - start)));
}

// Unlike `sync_cluster`, this does not wait for earlier writes to device memory.
DEVICE void meet_cluster() {
  if (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

KERNEL(bsr_grouped, GroupedParams) {
  const u32 fetched = fetch_item(p, blockIdx.x / CLUSTER);
  const u32 buffers = swizzle_aligned_shared(), warp = uniform_warp();
  Cursor cursor = {buffers + STAGED * WARPGROUPS * BUFFERS * STAGING_BYTES, p.stages, p.stage_bytes};
  if (warp == 2 && elect_one()) cursor.init();
  if (warp == 3 && elect_one()) {
    prefetch_map(&p.dense);
    prefetch_map(&p.values);
    if (STAGED) prefetch_map(&p.out);
    if (STREAMED) prefetch_map(&p.input);
  }
  if (warp == 4 && elect_one()) {
    prefetch_share(p.product.a.address, p.early_shares[0], p.early_bytes[0]);
    prefetch_share(p.product.b.address, p.early_shares[1], p.early_bytes[1]);
  }
  sync_block();
  meet_cluster();

  if (warp < 4) {
    shrink_registers<LOADER_REGISTERS>();
    produce(p, cursor, warp, fetched);
#if THREE_TERMS
  } else if (warp >= 4 + 4 * WARPGROUPS) {
    shrink_registers<512 - WARPGROUPS * REGISTERS - LOADER_REGISTERS>();
    split_values(p, cursor, fetched);
#endif
  } else {
    grow_registers<REGISTERS>();
    consume(p, cursor, buffers, warp - 4, fetched);
  }
  // The other block may still arrive at this one's barriers.
  meet_cluster();
}
