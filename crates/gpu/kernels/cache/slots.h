// The steps that visit every slot.

KERNEL(cache_flush, CacheParams) {
  SHARED Copies copies;
  // It can take long, so its successor must not start early and hold the device's units meanwhile.
  wait_for_predecessor();
  const u64 slots = p.sets.count * p.ways;
  FOR_EACH_TILE(first, p, slots) {
    const u32 slot = (u32)first + thread_index();
    begin_copies(&copies);
    if (thread_index() < p.tile && slot < slots && ARRAY(u8, p.dirty)[slot]) {
      ARRAY(u8, p.dirty)[slot] = 0;
      add_copy(&copies, cache_row(&p, slot), table_row(&p, occupant(&p, slot)));
    }
    make_copies(&p, &copies, p.unit, p.unit, &HEADER(&p)->write_backs);
  }
}

KERNEL(cache_import, CacheParams) {
  SHARED Copies copies;
  take_turn();
  const u64 slots = p.sets.count * p.ways;
  FOR_EACH_TILE(first, p, slots) {
    const u32 slot = (u32)first + thread_index(), set = slot / p.ways, way = slot % p.ways;
    const i64 key = thread_index() < p.tile && slot < slots ? *ARRAY(i64, element(&p.data, set, way)) : -1;
    begin_copies(&copies);
    if (key != -1) {
      bool sound = (u64)key < p.table.len && set_of(p.sets, key) == set;
      for (u32 lower = 0; lower < way; lower++) sound &= *ARRAY(i64, element(&p.data, set, lower)) != key;
      if (sound) {
        occupy(&p, slot, key, 1);
        add_copy(&copies, table_row(&p, key), cache_row(&p, slot));
      } else {
        raise_alarm(&p, BAD_TAG, slot, key);
      }
    }
    make_copies(&p, &copies, p.unit, p.unit, 0);
  }
}

KERNEL(cache_export, CacheParams) {
  take_turn();
  FOR_EACH(slot, p.sets.count * p.ways) {
    *ARRAY(i64, element(&p.data, (u32)slot / p.ways, (u32)slot % p.ways)) = occupant(&p, (u32)slot);
  }
}
