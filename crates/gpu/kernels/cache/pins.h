// Pinning slots, and releasing them.

KERNEL(cache_pin, CacheParams) {
  take_turn();
  if (REFUSED(&p)) return;
  if (block_index() == 0 && thread_index() == 0) HEADER(&p)->pinned = 1;
  FOR_EACH(i, p.keys.len) {
    const i32 slot = find_slot(&p, integer(&p.keys, i));
    if (slot >= 0) atomic_add_u32(ARRAY(u32, p.pins) + slot, 1u);
    *ARRAY(i32, element(&p.data, i, 0)) = slot;
  }
}

KERNEL(cache_unpin, CacheParams) {
  take_turn();
  if (REFUSED(&p)) return;
  FOR_EACH(i, p.keys.len) {
    const i64 slot = integer(&p.keys, i);
    if (slot < 0) continue;
    // Whoever takes a count below zero puts its pin back. A compare-and-swap would be quadratic in a slot's repeats.
    GLOBAL u32 *pins = ARRAY(u32, p.pins) + slot;
    if ((i32)atomic_add_u32(pins, ~0u) <= 0) atomic_add_u32(pins, 1u);
  }
}
