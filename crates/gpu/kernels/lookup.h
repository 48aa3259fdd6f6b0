// The portable CacheLookup, for any strides and number of ways. One thread hashes a key, and then `LANES` neighbours
// read its set together, so that their loads coalesce. It reads a set of fewer ways by itself.

#define LANES 8
#define NO_WAY 255

// The lowest of every `step`-th way from `way` on that holds the key. A negative `set` has no ways.
DEVICE u32 lowest_way(const LookupParams *p, i64 key, i32 set, u32 way, u32 step) {
  GLOBAL const i64 *tags = (GLOBAL const i64 *)p->tags + set * p->set_stride;
  u32 found = NO_WAY;
  for (const u32 ways = set < 0 ? 0 : p->ways; way < ways; way += step) {
    if (tags[way * p->way_stride] == key && way < found) found = way;
  }
  return found;
}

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
    u32 way = NO_WAY;
    if (p.ways < LANES) {
      way = lowest_way(&p, key, set, 0, 1);
    } else {
      keys[thread] = key;
      sets[thread] = set;
      sync_block();
      for (u32 task = thread; task < THREADS * LANES; task += THREADS) {
        lowest[task] = (u8)lowest_way(&p, keys[task / LANES], sets[task / LANES], task % LANES, LANES);
      }
      sync_block();
      UNROLL
      for (u32 lane = 0; lane < LANES; lane++) {
        if (lowest[thread * LANES + lane] < way) way = lowest[thread * LANES + lane];
      }
    }
    misses += way == NO_WAY && key != p.invalid_index;
    if (i < count) ((GLOBAL i32 *)p.out)[i * p.out_stride] = way == NO_WAY ? -1 : (i32)(set * p.ways + way);
  }
  if (p.misses) count_for_block(&sum, (GLOBAL u64 *)p.misses, misses);
}
