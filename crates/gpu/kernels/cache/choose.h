// The second part of a prefetch, which needs no sort: each miss finds its own rank in the list of its set, and the miss
// of rank r takes the way that is r-th in the order of eviction. Neither depends on the order in which threads run.

#define PROTECTED (~(u64)0)

DEVICE u64 count_of_miss(const CacheParams *p, i64 key) { return p->lfu ? ARRAY(u64, p->row_counts)[key] : 0; }

// How many misses of its set come before this one, up to the number of ways.
DEVICE u32 rank_of(const CacheParams *p, Miss miss, u64 count) {
  u32 rank = 0;
  for (u32 link = LISTS(p)[miss.set & (p->capacity - 1)]; link && rank < p->ways;) {
    const Miss other = load_miss(p, link - 1);
    if (other.set == miss.set) {
      const u64 other_count = count_of_miss(p, other.key);
      rank += other_count > count || (other_count == count && other.key < miss.key);
    }
    link = other.next;
  }
  return rank;
}

// The search of a set for the way that comes next in the order of eviction. A way's order is its occupant's merit, then
// the way in the lowest 7 bits. An empty way has no merit.
typedef struct {
  u32 first, now;
  bool lfu, pinned;
  u64 from, least;
} Search;

DEVICE void consider(const CacheParams *p, Search *search, u32 way, u32 stamp) {
  const u32 age = search->now - stamp, slot = search->first + way;
  const u64 merit = (search->lfu ? ARRAY(u64, p->slot_counts)[slot] : (u64)~age) + 1;
  const bool is_free = (age > 2) & !(search->pinned && ARRAY(u32, p->pins)[slot]);
  const u64 order = (stamp ? merit << 7 : 0) | way;
  if ((is_free | !stamp) & (order >= search->from) & (order < search->least)) search->least = order;
}

// The least order of a set's free ways that is `from` or more.
DEVICE u64 next_victim(const CacheParams *p, u32 first, u64 from, u32 now, bool lfu, bool pinned) {
  GLOBAL const u32 *stamps = ARRAY(u32, p->stamps) + first;
  Search search = {first, now, lfu, pinned, from, PROTECTED};
  u32 way = 0;
  for (; p->ways % 8 == 0 && way < p->ways; way += 8) {
    UNROLL
    for (u32 at = 0; at < 8; at += 4) {
      const uint4 four = *(GLOBAL const uint4 *)(stamps + way + at);
      consider(p, &search, way + at, four.x);
      consider(p, &search, way + at + 1, four.y);
      consider(p, &search, way + at + 2, four.z);
      consider(p, &search, way + at + 3, four.w);
    }
  }
  for (; way < p->ways; way++) consider(p, &search, way, stamps[way]);
  return search.least;
}

// Pairs each listed miss with a way. Its note becomes the slot plus one, or zero.
KERNEL(cache_choose, CacheParams) {
  SHARED u32 sum;
  take_turn();
  if (block_index() == 0 && thread_index() == 0 && !REFUSED(&p)) HEADER(&p)->prefetches++;
  const u32 now = STAMP(&p);
  const bool pinned = HEADER(&p)->pinned, closed = HEADER(&p)->closed;
  u32 conflicts = 0;
  FOR_EACH(i, p.keys.len) {
    if (!NOTES(&p)[i]) continue;
    const Miss miss = load_miss(&p, i);
    const u64 count = count_of_miss(&p, miss.key);
    const u32 rank = rank_of(&p, miss, count), first = miss.set * p.ways;
    u64 order = PROTECTED, from = 0;
    for (u32 turn = 0; turn <= rank && rank < p.ways && !closed; turn++) {
      // Constants leave the usual case without a branch.
      order = p.lfu || pinned ? next_victim(&p, first, from, now, p.lfu, pinned)
                              : next_victim(&p, first, from, now, false, false);
      if (order == PROTECTED) break;
      from = order + 1;
    }
    const bool admitted = order != PROTECTED && (!p.lfu || order >> 7 <= count + 1);
    NOTES(&p)[i] = admitted ? first + (u32)(order & 127) + 1 : 0;
    conflicts += !admitted;
  }
  count_for_block(&sum, &HEADER(&p)->conflicts, conflicts);
}
