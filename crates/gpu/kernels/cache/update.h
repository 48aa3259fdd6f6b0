// Overwriting rows. Of repeated keys only the last moves its row.

// Marks every position but the last of each key. When two positions of a key meet in its entry, the earlier one loses.
KERNEL(cache_claim, CacheParams) {
  take_turn();
  const u32 refused = REFUSED(&p);
  FOR_EACH(turn, p.keys.len) {
    // Late positions go first, so that most repeats lose at once.
    const u32 mine = (u32)(p.keys.len - turn);
    const i64 key = refused ? -1 : integer(&p.keys, mine - 1);
    u32 entry, rival = key < 0 ? mine : enter_key(&p, mine - 1, key, &entry);
    if (rival && rival < mine) rival = atomic_max_u32(SEEN(&p) + entry, mine);
    if (rival) LEFT_OUT(&p)[(rival < mine ? rival : mine) - 1] = 1;
  }
}

KERNEL(cache_update, CacheParams) {
  SHARED Copies copies;
  take_turn();
  if (block_index() == 0 && thread_index() == 0) REFUSED(&p) = 0;
  FOR_EACH_TILE(first, p, p.keys.len) {
    const u64 i = first + thread_index();
    const bool moves = thread_index() < p.tile && i < p.keys.len && !LEFT_OUT(&p)[i];
    begin_copies(&copies);
    if (moves) {
      const i64 key = integer(&p.keys, i);
      const i32 slot = find_slot(&p, key);
      if (slot >= 0) ARRAY(u8, p.dirty)[slot] = 1;
      add_copy(&copies, element(&p.data, i, 0), slot >= 0 ? cache_row(&p, (u32)slot) : table_row(&p, key));
    }
    make_copies(&p, &copies, data_step(&p), p.unit, 0);
  }
}
