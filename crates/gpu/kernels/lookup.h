// The portable CacheLookup, for any strides and number of ways: one thread a key.

typedef struct {
  u64 keys, tags, out, misses, limit;
  i64 count, invalid_index, key_stride, out_stride, set_stride, way_stride;
  u32 sets, ways, key_bytes, reserved;
} LookupParams;

DEVICE u64 hash_key(i64 key) {
  u64 hash = (u64)key;
  hash = (hash ^ (hash >> 33)) * 0xff51afd7ed558ccdUL;
  hash = (hash ^ (hash >> 33)) * 0xc4ceb9fe1a85ec53UL;
  return hash ^ (hash >> 33);
}

KERNEL(lookup, LookupParams) {
  i64 count = p.count;
  if (p.limit && *(GLOBAL const i32 *)p.limit < count) count = *(GLOBAL const i32 *)p.limit;
  u64 misses = 0;
  for (i64 i = (i64)block_index() * THREADS + thread_index(); i < count; i += (i64)block_count() * THREADS) {
    const i64 at = i * p.key_stride;
    const i64 key = p.key_bytes == 8 ? ((GLOBAL const i64 *)p.keys)[at] : ((GLOBAL const i32 *)p.keys)[at];
    i32 result = -1;
    if (key != p.invalid_index && key != -1) {
      const u32 set = hash_key(key) % p.sets;
      GLOBAL const i64 *tags = (GLOBAL const i64 *)p.tags + set * p.set_stride;
      for (int way = p.ways - 1; way >= 0; way--) {
        if (tags[way * p.way_stride] == key) result = set * p.ways + way;
      }
    }
    misses += result < 0 && key != p.invalid_index;
    ((GLOBAL i32 *)p.out)[i * p.out_stride] = result;
  }
  if (p.misses && misses) atomic_add_u64((GLOBAL u64 *)p.misses, misses);
}
