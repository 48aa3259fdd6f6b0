// The parameters of every CacheLookup kernel. `portable/lookup.rs` mirrors the struct.

typedef struct {
  u64 keys, tags, out, misses, limit;
  i64 count, invalid_index, key_stride, out_stride, set_stride, way_stride;
  Sets sets;
  u32 ways, key_bytes;
} LookupParams;

DEVICE i64 keys_to_look_up(const LookupParams *p) {
  const i64 limit = p->limit ? *(GLOBAL const i32 *)p->limit : p->count;
  return limit < p->count ? limit : p->count;
}
