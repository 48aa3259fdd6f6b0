// The first part of a prefetch. It stamps the hits and lists the distinct misses, whose notes become 1.

KERNEL(cache_probe, CacheParams) {
  SHARED u32 sums[2];
  take_turn();
  const u32 stamp = (u32)HEADER(&p)->prefetches * 2 + 5, refused = REFUSED(&p);
  if (block_index() == 0 && thread_index() == 0) STAMP(&p) = stamp;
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
      listed = !enter_key(&p, (u32)i, key, &entry);
    }
    if (listed) {
      // Where there are more sets than lists, several sets share one.
      Miss miss;
      miss.key = key;
      miss.set = set_of(p.sets, key);
      miss.next = atomic_exchange_u32(LISTS(&p) + (miss.set & (p.capacity - 1)), (u32)i + 1);
      store_miss(&p, i, miss);
    }
    NOTES(&p)[i] = listed;
  }
  count_for_block(sums, &HEADER(&p)->hits, hits);
  count_for_block(sums + 1, &HEADER(&p)->misses, misses);
}
