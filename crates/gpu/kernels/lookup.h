// The portable CacheLookup, for any strides and number of ways. One thread hashes a key, and then `LANES` neighbours
// read its set together, so that their loads coalesce.

#define LANES 8
#define NO_WAY 255

KERNEL(lookup, LookupParams) {
  SHARED i64 keys[THREADS];
  SHARED i32 sets[THREADS];
  SHARED u8 lowest[THREADS * LANES];
  SHARED u32 sum;
  wait_for_predecessor();
  const i64 count = keys_to_look_up(&p);
  const u32 thread = thread_index();
  u32 misses = 0;
  for (i64 first = (i64)block_index() * THREADS; first < count; first += (i64)block_count() * THREADS) {
    const i64 i = first + thread;
    const i64 key = i < count ? integer_at(p.keys + i * p.key_stride * p.key_bytes, p.key_bytes) : p.invalid_index;
    const i32 set = key == p.invalid_index || key == -1 ? -1 : (i32)set_of(p.sets, key);
    keys[thread] = key;
    sets[thread] = set;
    sync_block();

    UNROLL
    for (u32 turn = 0; turn < LANES; turn++) {
      const u32 task = turn * THREADS + thread, owner = task / LANES;
      const u32 ways = sets[owner] < 0 ? 0 : p.ways;
      GLOBAL const i64 *tags = (GLOBAL const i64 *)p.tags + sets[owner] * p.set_stride;
      u32 found = NO_WAY;
      for (u32 way = task % LANES; way < ways; way += LANES) {
        if (tags[way * p.way_stride] == keys[owner] && way < found) found = way;
      }
      lowest[task] = (u8)found;
    }
    sync_block();

    u32 way = NO_WAY;
    UNROLL
    for (u32 lane = 0; lane < LANES; lane++) {
      if (lowest[thread * LANES + lane] < way) way = lowest[thread * LANES + lane];
    }
    misses += way == NO_WAY && key != p.invalid_index;
    if (i < count) ((GLOBAL i32 *)p.out)[i * p.out_stride] = way == NO_WAY ? -1 : (i32)(set * p.ways + way);
  }
  if (p.misses) count_for_block(&sum, (GLOBAL u64 *)p.misses, misses);
}
