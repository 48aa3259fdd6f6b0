// Overwriting rows. Of repeated keys only the last moves its row.

// Marks every position but the last of each key. When two positions of a key meet in its entry, the earlier one loses.
KERNEL(cache_claim, CacheParams) {
  take_turn();
  const u32 refused = REFUSED(&p), mask = position_bits(&p);
  FOR_EACH(turn, p.keys.len) {
    // Late positions go first, so that most repeats lose at once.
    const u32 mine = (u32)(p.keys.len - turn);
    const i64 key = refused ? -1 : integer(&p.keys, mine - 1);
    u32 entry;
    const u32 holder = key < 0 ? mine : enter_key(&p, mine - 1, key, &entry);
    u32 rival = holder & mask;
    if (rival && rival < mine) rival = atomic_max_u32(SEEN(&p) + entry, (holder & ~mask) | mine) & mask;
    if (rival) LEFT_OUT(&p)[(rival < mine ? rival : mine) - 1] = 1;
  }
}

// Lists the copy that overwrites a key's row, given the key's slot.
DEVICE void add_update(const CacheParams *p, LOCAL Copies *copies, u64 position, i64 key, i32 slot) {
  add_copy(copies, element(&p->data, position, 0), slot >= 0 ? cache_row(p, (u32)slot) : table_row(p, key));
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
      // Many scattered stores of a byte take longer than looking first, and than atomics on whole words.
      if (slot >= 0 && !ARRAY(u8, p.dirty)[slot]) atomic_add_u32(ARRAY(u32, p.dirty) + slot / 4, 1u << slot % 4 * 8);
      add_update(&p, &copies, i, key, slot);
    }
    make_copies(&p, &copies, data_step(&p), p.unit, 0);
  }
}

// A hash table of a tile's keys. An entry holds a thread's index plus one, and the thread stands for all with its key.
#define ENTRIES (16 * THREADS)
typedef struct {
  i64 keys[THREADS];
  u32 entries[ENTRIES], last_positions[THREADS], bad_keys;
} TileKeys;

DEVICE u32 first_entry(i64 key) { return (u32)key * 0x9e3779b1u / (0xffffffffu / ENTRIES + 1); }

// The thread that stands for a key, plus one. If none does, `newcomer` will, unless that is zero.
DEVICE u32 holder_of(LOCAL TileKeys *tile, i64 key, u32 newcomer) {
  for (u32 entry = first_entry(key);; entry = (entry + 1) % ENTRIES) {
    const u32 holder = newcomer ? local_cas_u32(tile->entries + entry, 0u, newcomer) : tile->entries[entry];
    if (!holder) return newcomer;
    if (tile->keys[holder - 1] == key) return holder;
  }
}

#define SCANNED 8

// A bit for each key that is bad or may be in the tile, among SCANNED that are THREADS apart. There is no branch, so all
// their loads are in flight together.
DEVICE u32 suspects_from(const CacheParams *p, LOCAL const TileKeys *tile, u32 first, u32 bytes) {
  const u64 start = element(&p->keys, first, 0);
  i64 keys[SCANNED];
  UNROLL
  for (u32 turn = 0; turn < SCANNED; turn++) {
    const bool exists = first + turn * THREADS < (u32)p->keys.len;
    keys[turn] = exists ? integer_at(start + turn * THREADS * p->keys.row, bytes) : -1;
  }
  u32 suspects = 0;
  UNROLL
  for (u32 turn = 0; turn < SCANNED; turn++) {
    const bool may_be_held = (keys[turn] >= 0) & (tile->entries[first_entry(keys[turn])] != 0);
    suspects |= (u32)(may_be_held | (keys[turn] >= (i64)p->table.len)) << turn;
  }
  return suspects;
}

// A whole update in one launch, for few keys: each block reads them all, to find bad ones and repeats of its own.
KERNEL(cache_update_alone, CacheParams) {
  SHARED Copies copies;
  SHARED TileKeys tile;
  const u32 thread = thread_index(), count = (u32)p.keys.len, mine = block_index() * p.tile + thread;
  for (u32 entry = thread; entry < ENTRIES; entry += THREADS) tile.entries[entry] = 0;
  tile.last_positions[thread] = 0;
  if (thread == 0) tile.bad_keys = 0;
  take_turn();
  const i64 key = thread < p.tile && mine < count ? integer(&p.keys, mine) : -1;
  tile.keys[thread] = key;
  begin_copies(&copies);
  const u32 holder = key >= 0 ? holder_of(&tile, key, thread + 1) : 0;
  sync_block();

  const i32 slot = find_slot(&p, key < (i64)p.table.len ? key : -1);
  for (u32 first = thread; first < count; first += SCANNED * THREADS) {
    u32 suspects = p.keys.bytes == 8 ? suspects_from(&p, &tile, first, 8) : suspects_from(&p, &tile, first, 4);
    for (; suspects; suspects &= suspects - 1) {
      const u32 position = first + trailing_zeros(suspects) * THREADS;
      const i64 other = integer(&p.keys, position);
      const u32 rival = position > mine - thread ? holder_of(&tile, other, 0) : 0;
      if (rival) local_max_u32(tile.last_positions + rival - 1, position);
      if (other >= (i64)p.table.len) local_add_u32(&tile.bad_keys, 1u);
    }
  }
  checked_key(&p, mine, key);
  sync_block();
  if (holder && !tile.bad_keys && tile.last_positions[holder - 1] <= mine) {
    if (slot >= 0) ARRAY(u8, p.dirty)[slot] = 1;
    add_update(&p, &copies, mine, key, slot);
  }
  make_copies(&p, &copies, data_step(&p), p.unit, 0);
}
