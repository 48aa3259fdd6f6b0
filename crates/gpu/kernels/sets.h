// From a key to its set. `Sets` in the core crate is the host's side.

typedef struct {
  u64 count, reciprocal;
} Sets;

DEVICE u64 hash_key(i64 key) {
  u64 hash = (u64)key;
  hash = (hash ^ (hash >> 33)) * 0xff51afd7ed558ccdUL;
  hash = (hash ^ (hash >> 33)) * 0xc4ceb9fe1a85ec53UL;
  return hash ^ (hash >> 33);
}

// The quotient is exact or one too small, so the rest is below 2^32 and the lower words are enough.
DEVICE u32 set_of(Sets sets, i64 key) {
  const u64 hash = hash_key(key);
  const u32 count = (u32)sets.count, rest = (u32)hash - (u32)mul_hi_u64(hash, sets.reciprocal) * count;
  return rest < count ? rest : rest - count;
}

// A signed integer of 4 or 8 bytes.
DEVICE i64 integer_at(u64 address, u32 bytes) {
  return bytes == 8 ? *(GLOBAL const i64 *)address : (i64) * (GLOBAL const i32 *)address;
}

// Adds the `amount`s of a block's threads to a counter with one atomic. The whole block calls it.
DEVICE void count_for_block(LOCAL u32 *sum, GLOBAL u64 *counter, u32 amount) {
  if (thread_index() == 0) *sum = 0;
  sync_block();
  if (amount) local_add_u32(sum, amount);
  sync_block();
  if (thread_index() == 0 && *sum) atomic_add_u64(counter, (u64)*sum);
}
