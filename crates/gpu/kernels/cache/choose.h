// The second part of a prefetch, which needs no sort: each miss finds its own rank in the list of its set, and the miss
// of rank r takes the way that is r-th in the order of eviction. Neither depends on the order in which threads run.

#define PROTECTED (~(u64)0)

DEVICE u64 count_of_miss(const CacheParams *p, i64 key) { return p->lfu ? ARRAY(u64, p->row_counts)[key] : 0; }

// How many misses of its set come before this one, up to the number of ways.
DEVICE u32 rank_of(const CacheParams *p, Miss miss, u64 count) {
  u32 rank = 0;
  for (u32 link = LISTS(p)[miss.set & (p->capacity - 1)]; link && rank < p->ways;) {
    const Miss other = MISSES(p)[link - 1];
    if (other.set == miss.set) {
      const u64 other_count = count_of_miss(p, other.key);
      rank += other_count > count || (other_count == count && other.key < miss.key);
    }
    link = other.next;
  }
  return rank;
}

// A number that sorts a set's ways into the order of eviction: the occupant's merit, then the way in the lowest 7 bits.
// An empty way has no merit.
DEVICE u64 eviction_order(const CacheParams *p, u32 first, u32 way, u32 stamp, u32 now, bool pinned) {
  if (!stamp) return way;
  const u32 age = now - stamp;
  if (age <= 2 || (pinned && ARRAY(u32, p->pins)[first + way])) return PROTECTED;
  return ((p->lfu ? ARRAY(u64, p->slot_counts)[first + way] : (u64)~age) + 1) << 7 | way;
}

DEVICE u64 least_from(u64 from, u64 least, u64 order) { return order >= from && order < least ? order : least; }

// The least order of a set's ways that is `from` or more.
DEVICE u64 next_victim(const CacheParams *p, u32 first, u64 from, u32 now, bool pinned) {
  GLOBAL const u32 *stamps = ARRAY(u32, p->stamps) + first;
  u64 least = PROTECTED;
  u32 way = 0;
  for (; p->ways % 16 == 0 && way < p->ways; way += 16) {
    uint4 fours[4];
    UNROLL
    for (u32 four = 0; four < 4; four++) fours[four] = ((GLOBAL const uint4 *)(stamps + way))[four];
    UNROLL
    for (u32 four = 0; four < 4; four++) {
      const u32 at = way + 4 * four;
      least = least_from(from, least, eviction_order(p, first, at, fours[four].x, now, pinned));
      least = least_from(from, least, eviction_order(p, first, at + 1, fours[four].y, now, pinned));
      least = least_from(from, least, eviction_order(p, first, at + 2, fours[four].z, now, pinned));
      least = least_from(from, least, eviction_order(p, first, at + 3, fours[four].w, now, pinned));
    }
  }
  for (; way < p->ways; way++) least = least_from(from, least, eviction_order(p, first, way, stamps[way], now, pinned));
  return least;
}

// Pairs each listed miss with a way. Its note becomes the slot plus one, or zero.
KERNEL(cache_choose, CacheParams) {
  SHARED u32 sum;
  take_turn();
  if (block_index() == 0 && thread_index() == 0 && !BATCH(&p)->refused) HEADER(&p)->prefetches++;
  const u32 now = BATCH(&p)->stamp;
  const bool pinned = HEADER(&p)->pinned, closed = HEADER(&p)->closed;
  u32 conflicts = 0;
  FOR_EACH(i, p.keys.len) {
    if (!NOTES(&p)[i]) continue;
    const Miss miss = MISSES(&p)[i];
    const u64 count = count_of_miss(&p, miss.key);
    const u32 rank = rank_of(&p, miss, count), first = miss.set * p.ways;
    u64 order = PROTECTED, from = 0;
    for (u32 turn = 0; turn <= rank && rank < p.ways && !closed; turn++) {
      order = next_victim(&p, first, from, now, pinned);
      if (order == PROTECTED) break;
      from = order + 1;
    }
    const bool admitted = order != PROTECTED && (!p.lfu || order >> 7 <= count + 1);
    NOTES(&p)[i] = admitted ? first + (u32)(order & 127) + 1 : 0;
    conflicts += !admitted;
  }
  count_for_block(&sum, &HEADER(&p)->conflicts, conflicts);
}
