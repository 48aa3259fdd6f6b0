// The last part of a prefetch. It writes the dirty victims back and loads the misses. No key is both, because the
// prefetch protects its hits.

KERNEL(cache_replace, CacheParams) {
  SHARED Copies copies;
  SHARED u32 sum;
  // It can take long, so its successor must not start early and hold the device's units meanwhile.
  wait_for_predecessor();
  if (block_index() == 0 && thread_index() == 0) REFUSED(&p) = 0;
  u32 evictions = 0;
  FOR_EACH_TILE(first, p, p.keys.len) {
    const u64 i = first + thread_index();
    const u32 note = thread_index() < p.tile && i < p.keys.len ? NOTES(&p)[i] : 0, slot = note - 1;
    const i64 key = note ? load_miss(&p, i).key : -1;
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
      occupy(&p, slot, key, STAMP(&p));
    }
    make_copies(&p, &copies, p.unit, p.unit, &HEADER(&p)->write_backs);
    begin_copies(&copies);
    if (note) add_copy(&copies, table_row(&p, key), cache_row(&p, slot));
    make_copies(&p, &copies, p.unit, p.unit, &HEADER(&p)->loads);
  }
  count_for_block(&sum, &HEADER(&p)->evictions, evictions);
}
