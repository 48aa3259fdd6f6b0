// The block-sparse product on wgmma and TMA. `sparse/steps.rs` builds the schedule that drives it.
//
// A strip is STRIP rows of a block row, and a unit is DEPTH bytes of a block's terms in one strip. A thread block sums
// a group of up to STRIPS strips over TILE_N columns. It loads each tile of B that the group needs once, keeps it in
// registers, and multiplies it by the units of those strips that have one there. Blocks of a cluster take neighbouring
// columns, and share the units by multicast.
//
// A step fills one stage: up to TILES tiles of B from its start, and their units downwards from its end.
// Where B is contiguous along k, a line of DENSE_LINE bytes may hold the terms of several tiles, which then load together.

struct GroupedParams {
  TensorMap values, dense, out, input;
  ProductParams product;
  u64 crow, col, items, records, counter;
  u32 item_count, record_words, stages, stage_bytes, panels;
  // The bytes of one copy from B, and the furthest column at which a tile begins.
  u32 copy_bytes, last_left;
  // This block's share of the bytes of the values and of B that L2 is asked for at the start.
  u32 early_shares[2], early_bytes[2];
};

// Without a counter, each cluster has a single item.
DEVICE Item next_item(const GroupedParams &p, Queue &queue) { return p.counter ? queue.next() : Item{}; }

DEVICE u32 record_word(const GroupedParams &p, u32 record, u32 word) {
  return word < p.record_words ? __ldg((const u32 *)p.records + (u64)record * p.record_words + word) : NONE;
}

DEVICE Entry entry_of(const GroupedParams &p, const Item &item) {
  if (!BATCHED) return {0, 0};
  const u32 index = item.panel / p.panels, inner = p.product.inner;
  return {index / inner, index % inner};
}

// TMA is slow to make zeros, so a tile that would hang over the last column overlaps its neighbour instead.
DEVICE i32 first_column(const GroupedParams &p, const Item &item) {
  const u32 left = ((BATCHED ? item.panel % p.panels : item.panel) * CLUSTER + blockIdx.x % CLUSTER) * TILE_N;
  return left < p.product.n ? min(left, p.last_left) : left;
}

DEVICE void load_unit(const GroupedParams &p, u32 unit, u32 to, u32 full) {
  constexpr u32 ACROSS = BLOCK_K / TERMS, DOWN = BLOCK_M / STRIP;
  const Corner corner = {(i32)(unit % ACROSS * TERMS), (i32)(unit / ACROSS % DOWN * STRIP >> PAIRED_ROWS), (i32)(unit / ACROSS / DOWN)};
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
DEVICE void produce(const GroupedParams &p, Cursor cursor, Queue queue, u32 warp, Item item) {
  const u32 place = lane_index() * 4 + warp;
  do {
    u32 upcoming = record_word(p, item.first + 1, place);
    const Entry entry = entry_of(p, item);
    const i32 left = first_column(p, item);
    if (queue.turn == 0) wait_for_predecessor();
    for (u32 step = 1; step <= item.steps; step++, cursor.advance()) {
      const u32 word = upcoming, tile = place - HEADER_WORDS, unit = tile - TILES;
      // A block that lies past the last column multiplies whatever the stage holds.
      const bool has_tile = word != NONE && tile < TILES && left < p.product.n, has_unit = word != NONE && (i32)unit >= 0;
      const u32 bytes = __popc(__ballot_sync(~0u, has_tile)) * p.copy_bytes + __popc(__ballot_sync(~0u, has_unit)) * UNIT_BYTES;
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
      if (place == 3 && p.counter && step == max((i32)item.steps - 3, 1)) queue.request(p.items, p.item_count, p.counter);
      __syncwarp();
    }
    if (STREAMED) load_inputs(p, item, cursor, warp);
  } while ((item = next_item(p, queue)).steps);
}

#if THREE_TERMS
DEVICE void split_values(const GroupedParams &p, Cursor cursor, Queue queue, Item item) {
  do {
    for (u32 step = 0; step < item.steps; step++, cursor.advance()) {
      cursor.wait_until_full();
      split_units(cursor);
    }
  } while ((item = next_item(p, queue)).steps);
}
#endif

DEVICE void consume(const GroupedParams &p, Cursor cursor, Queue queue, u32 buffers, u32 warp, Item item) {
  const u32 group = warp / 4, own = own_offset(warp), staging = buffers + group * BUFFERS * STAGING_BYTES;
  u32 turn = 0;
  wait_for_predecessor();
  release_successor();
  do {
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
  } while ((item = next_item(p, queue)).steps);
  if (STAGED) tma_wait_read<0>();
}

// Starts bringing small operands from device memory while the schedule is still being read.
DEVICE void prefetch_share(u64 address, u32 share, u32 bytes) {
  const u32 start = blockIdx.x * share;
  if (start < bytes) prefetch_bytes(address + start, min(share, bytes - start));
}

// Unlike `sync_cluster`, this does not wait for earlier writes to device memory.
DEVICE void meet_cluster() {
  if (CLUSTER > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

KERNEL(bsr_grouped, GroupedParams) {
  const uint4 words = __ldg((const uint4 *)p.items + blockIdx.x / CLUSTER);
  const Item fetched = {words.x, words.y, words.z};
  const u32 buffers = swizzle_aligned_shared(), warp = uniform_warp();
  Cursor cursor = {buffers + STAGED * WARPGROUPS * BUFFERS * STAGING_BYTES, p.stages, p.stage_bytes};
  const Queue queue = {cursor.limit()};
  if (warp == 1 && p.counter && elect_one()) queue.init();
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
    produce(p, cursor, queue, warp, gather_item(fetched));
#if THREE_TERMS
  } else if (warp >= 4 + 4 * WARPGROUPS) {
    shrink_registers<65536 / THREADS / 8 * 8 * (THREADS / 128) - WARPGROUPS * REGISTERS - LOADER_REGISTERS>();
    split_values(p, cursor, queue, gather_item(fetched));
#endif
  } else {
    grow_registers<REGISTERS>();
    consume(p, cursor, queue, buffers, warp - 4, gather_item(fetched));
  }
  // The other block may still arrive at this one's barriers.
  meet_cluster();
}
