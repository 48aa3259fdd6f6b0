// An embedding cache's lookup.
//
// A multiprocessor can ask for one cache line in two cycles, so what counts is the number of requests. A hit takes two
// through the prints. But the lows of up to 32 ways are one line, and in a table of up to 2^32 rows they are the keys.

#ifdef WAYS
// `LANES` threads read a set together, `LOWS` lows each.
constexpr u32 LOWS = WAYS < 4 ? WAYS : 4, LANES = WAYS / LOWS;

struct alignas(4 * LOWS) Lows {
  u32 of[LOWS];
};

// The slot of the set from `first` on that holds a low other than zero, or -1. The whole warp calls it.
DEVICE i32 slot_of_low(const CacheParams &p, u32 first, u32 low) {
  const u32 member = threadIdx.x % LANES;
  const u32 *share = (const u32 *)p.lows + LOWS * member;
  Lows lows[LANES];
  UNROLL
  for (u32 owner = 0; owner < LANES; owner++) lows[owner] = *(const Lows *)(share + __shfl_sync(WARP, first, owner, LANES));
  // A byte for each owner: its way plus one. A key has at most one way, so the group's bytes combine by an OR.
  u32 ways[(LANES + 3) / 4] = {};
  UNROLL
  for (u32 owner = 0; owner < LANES; owner++) {
    const u32 wanted = __shfl_sync(WARP, low, owner, LANES);
    UNROLL
    for (u32 at = 0; at < LOWS; at++) {
      if (lows[owner].of[at] == wanted) ways[owner / 4] |= (LOWS * member + at + 1) << owner % 4 * 8;
    }
  }
  u32 word = ways[0];
  if constexpr (LANES == 8) {
    word = (member < 4 ? ways[0] : ways[1]) | __shfl_xor_sync(WARP, member < 4 ? ways[1] : ways[0], 4);
  }
  UNROLL
  for (u32 distance = 1; distance < LANES && distance < 4; distance *= 2) word |= __shfl_xor_sync(WARP, word, distance);
  const u32 way = word >> member % 4 * 8 & 255;
  return way ? (i32)(first + way - 1) : -1;
}
#endif

#ifdef PAIRED
// The matches among the 32 prints from `first` on. Two neighbouring threads read each other's sets together, so that a
// set takes one request and not two. The whole warp calls it.
DEVICE u32 matches_by_pairs(const CacheParams &p, u32 first, u32 print) {
  const u32 odd = threadIdx.x % 2, other_first = __shfl_xor_sync(WARP, first, 1), other_print = __shfl_xor_sync(WARP, print, 1);
  const u8 *const halves = (const u8 *)p.prints + 16 * odd;
  const uint4 evens = *(const uint4 *)(halves + (odd ? other_first : first));
  const uint4 odds = *(const uint4 *)(halves + (odd ? first : other_first));
  const u32 of_even = equal_prints(evens, odd ? other_print : print) << 4 * odd;
  const u32 of_odd = equal_prints(odds, odd ? print : other_print) << 4 * odd;
  return (odd ? of_odd : of_even) | __shfl_xor_sync(WARP, odd ? of_even : of_odd, 1);
}
#endif

KERNEL(cache_find_streaming, CacheParams) {
  take_turn();
  const Stream stream = {p.keys.address, p.data.address, p.keys.row, p.data.row, (i64)p.keys.len, (u32)p.keys.bytes};
  for_each_key(stream, -1, [&](i64 position, i64 unchecked) {
    const i64 key = checked_key(&p, position, unchecked);
#ifdef WAYS
    if (p.table.len <= 1ull << 32) {
      // A skipped key searches set 0, which is cheaper than a branch. Only its print tells key 0 from an empty way.
      const i32 slot = slot_of_low(p, key > 0 ? set_of(p.sets, key) * WAYS : 0, (u32)key);
      if (key > 0) return slot;
    }
#endif
#ifdef PAIRED
    const u32 first = key < 0 ? 0 : set_of(p.sets, key) * 32;
    const u32 matches = matches_by_pairs(p, first, print_of(key));
    return key < 0 ? -1 : confirm(&p, first, matches, key);
#else
    return find_slot(&p, key);
#endif
  });
}
