// CacheLookup on contiguous sets.
//
// A thread hashes its own key. Groups of `LANES` threads then read the sets of all their members at once, `TAGS` tags a
// thread, and go on to a set's next ways only while its key has not been found.

// One or two tags, or zeros. Under an `if`, the compiler would work out the whole address again for each load.
DEVICE uint4 load_if(bool wanted, u64 address, u64 policy) {
  uint4 words = {};
  asm volatile("{ .reg .pred wanted; setp.ne.u32 wanted, %5, 0; @wanted ld.global.L2::cache_hint"
#if TAGS == 2
               ".v4.u32 {%0, %1, %2, %3}, [%4], %6; }"
#else
               ".v2.u32 {%0, %1}, [%4], %6; }"
#endif
               : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w)
               : "l"(address), "r"((u32)wanted), "l"(policy));
  return words;
}

// The lowest way that holds the key, or -1. A negative `set` reads nothing. The whole warp calls it.
DEVICE i32 lowest_way(const LookupParams &p, i64 key, i32 set) {
  const u32 member = threadIdx.x % LANES, group_shift = threadIdx.x % 32 - member, set_bytes = 8 * p.set_stride;
  // Every key reads the first ways, and fewer the later ones, which should therefore leave the L2 cache sooner.
  u64 early, late;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(early));
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(late));
  i32 found = -1;
  for (u32 first = 0; first < p.ways && __any_sync(WARP, set >= 0); first += TAGS * LANES) {
    // Threads past the end of the set read its last tags again, and lose to the lower thread that has those.
    const u64 ways = p.tags + 8 * min(first + TAGS * member, p.ways - TAGS);
    uint4 pairs[LANES];
    UNROLL
    for (u32 owner = 0; owner < LANES; owner++) {
      const i32 its_set = __shfl_sync(WARP, set, owner, LANES);
      pairs[owner] = load_if(its_set >= 0, ways + (u64)(u32)its_set * set_bytes, first ? late : early);
    }
    // Which threads saw this thread's key as the first and as the second of their pair.
    u32 even = 0, odd = 0;
    UNROLL
    for (u32 owner = 0; owner < LANES; owner++) {
      const u32 low = __shfl_sync(WARP, (u32)key, owner, LANES), high = __shfl_sync(WARP, (u32)(key >> 32), owner, LANES);
      const u32 firsts = __ballot_sync(WARP, pairs[owner].x == low && pairs[owner].y == high);
      const u32 seconds = TAGS == 2 ? __ballot_sync(WARP, pairs[owner].z == low && pairs[owner].w == high) : 0;
      if (owner == member) even = firsts, odd = seconds;
    }
    const u32 seen = (even | odd) >> group_shift & ((1 << LANES) - 1), pair = trailing_zeros(seen);
    if (set >= 0 && seen) {
      found = first + TAGS * pair + (~even >> (group_shift + pair) & 1);
      set = -1;
    }
  }
  return found;
}

KERNEL(lookup_rounds, LookupParams) {
  SHARED u32 sum;
  release_successor();
  wait_for_predecessor();
  const Stream stream = {p.keys, p.out, p.key_stride * p.key_bytes, p.out_stride * 4, keys_to_look_up(&p), p.key_bytes};
  u32 misses = 0;
  for_each_key(stream, p.invalid_index, [&](i64, i64 key) {
    const i32 set = key == p.invalid_index || key == -1 ? -1 : (i32)set_of(p.sets, key), way = lowest_way(p, key, set);
    misses += way < 0 && key != p.invalid_index;
    return way < 0 ? -1 : set * (i32)p.ways + way;
  });
  if (p.misses) count_for_block(&sum, (u64 *)p.misses, misses);
}
