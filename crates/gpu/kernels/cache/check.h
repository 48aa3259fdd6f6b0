// The first launch of a step that changes the cache: one bad key makes the others do nothing. It also clears the
// workspace, which saves a launch.

KERNEL(cache_check, CacheParams) {
  take_turn();
  const i64 end = (i64)(p.unpinning ? p.sets.count * p.ways : p.table.len);
  FOR_EACH(i, p.keys.len) {
    const i64 key = integer(&p.keys, i);
    if (key >= end) {
      raise_alarm(&p, p.unpinning ? BAD_SLOT : BAD_KEY, i, key);
      REFUSED(&p) = 1;
    }
  }
  FOR_EACH(i, p.capacity) {
    ARRAY(u64, SEEN(&p))[i] = 0;
    LISTS(&p)[i] = 0;
  }
}
