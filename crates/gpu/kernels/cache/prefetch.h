// A prefetch, without a sort: the distinct misses of a set form a list, each finds its own rank in it, and the miss of
// rank r takes the way that is r-th in the order of eviction. Neither depends on the order in which threads run.

#define PROTECTED (~(u64)0)

// Stamps the hits, and lists the distinct misses. A key's note is 1 if it is in a list.
KERNEL(cache_probe, CacheParams) {
  SHARED u32 sums[2];
  take_turn();
  const u32 stamp = (u32)HEADER(&p)->prefetches * 2 + 5, refused = BATCH(&p)->refused;
  if (block_index() == 0 && thread_index() == 0) BATCH(&p)->stamp = stamp;
  u32 hits = 0, misses = 0;
  FOR_EACH(i, p.keys.len) {
    const i64 key = refused ? -1 : integer(&p.keys, i);
    const i32 slot = find_slot(&p, key);
    u32 entry, listed = 0;
    if (slot >= 0) {
      hits++;
      ARRAY(u32, p.stamps)[slot] = stamp;
      if (p.lfu) atomic_add_u64(ARRAY(u64, p.slot_counts) + slot, (u64)1);
    } else if (key >= 0) {
      misses++;
      if (p.lfu) atomic_add_u64(ARRAY(u64, p.row_counts) + key, (u64)1);
      listed = enter_key(&p, (u32)i, key, &entry);
    }
    if (listed) {
      // Where there are more sets than lists, several sets share one.
      Miss miss;
      miss.key = key;
      miss.set = set_of(p.sets, key);
      miss.next = atomic_exchange_u32(LISTS(&p) + (miss.set & (p.capacity - 1)), (u32)i + 1);
      MISSES(&p)[i] = miss;
    }
    NOTES(&p)[i] = listed;
  }
  count_for_block(sums, &HEADER(&p)->hits, hits);
  count_for_block(sums + 1, &HEADER(&p)->misses, misses);
}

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

// Writes the dirty victims back, and loads the misses. No key is both, because the prefetch protects its hits.
KERNEL(cache_replace, CacheParams) {
  SHARED Copies copies;
  SHARED u32 sum;
  take_turn();
  u32 evictions = 0;
  FOR_EACH_TILE(first, p, p.keys.len) {
    const u64 i = first + thread_index();
    const u32 note = thread_index() < p.tile && i < p.keys.len ? NOTES(&p)[i] : 0, slot = note - 1;
    const i64 key = note ? MISSES(&p)[i].key : -1;
    begin_copies(&copies);
    if (note) {
      const bool dirty = ARRAY(u8, p.dirty)[slot];
      evictions += ARRAY(u8, p.prints)[slot] != 0;
      // A clean LRU victim's key is never needed, which saves a read.
      const i64 victim = dirty || p.lfu ? occupant(&p, slot) : -1;
      if (dirty) {
        add_copy(&copies, cache_row(&p, slot), table_row(&p, victim));
        ARRAY(u8, p.dirty)[slot] = 0;
      }
      if (p.lfu) {
        if (victim >= 0) ARRAY(u64, p.row_counts)[victim] = ARRAY(u64, p.slot_counts)[slot];
        ARRAY(u64, p.slot_counts)[slot] = ARRAY(u64, p.row_counts)[key];
      }
      occupy(&p, slot, key, BATCH(&p)->stamp);
    }
    make_copies(&p, &copies, p.unit, p.unit, &HEADER(&p)->write_backs);
    begin_copies(&copies);
    if (note) add_copy(&copies, table_row(&p, key), cache_row(&p, slot));
    make_copies(&p, &copies, p.unit, p.unit, &HEADER(&p)->loads);
  }
  count_for_block(&sum, &HEADER(&p)->evictions, evictions);
}
