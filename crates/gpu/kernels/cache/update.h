// Overwriting rows. Of repeated keys only the last moves its row.

// Leaves the last position of each key in its entry. A key's note is that entry plus one, or zero.
KERNEL(cache_claim, CacheParams) {
  take_turn();
  const u32 refused = BATCH(&p)->refused;
  FOR_EACH(i, p.keys.len) {
    const i64 key = refused ? -1 : integer(&p.keys, i);
    u32 entry = ~0u;
    if (key >= 0 && !enter_key(&p, (u32)i, key, &entry)) atomic_max_u32(SEEN(&p) + entry, (u32)i + 1);
    NOTES(&p)[i] = entry + 1;
  }
}

KERNEL(cache_update, CacheParams) {
  SHARED Copies copies;
  take_turn();
  FOR_EACH_TILE(first, p, p.keys.len) {
    const u64 i = first + thread_index();
    const u32 note = thread_index() < p.tile && i < p.keys.len ? NOTES(&p)[i] : 0;
    begin_copies(&copies);
    if (note && SEEN(&p)[note - 1] == i + 1) {
      const i64 key = integer(&p.keys, i);
      const i32 slot = find_slot(&p, key);
      if (slot >= 0) ARRAY(u8, p.dirty)[slot] = 1;
      add_copy(&copies, element(&p.data, i, 0), slot >= 0 ? cache_row(&p, (u32)slot) : table_row(&p, key));
    }
    make_copies(&p, &copies, data_step(&p), p.unit, 0);
  }
}
