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

// Lists the copy that overwrites a key's row, given the key's slot.
DEVICE void add_update(const CacheParams *p, LOCAL Copies *copies, u64 position, i64 key, i32 slot) {
  if (slot >= 0) ARRAY(u8, p->dirty)[slot] = 1;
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
      add_update(&p, &copies, i, key, find_slot(&p, key));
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

// The thread that stands for a key, plus one. If none does, `newcomer` will, unless that is zero.
DEVICE u32 holder_of(LOCAL TileKeys *tile, i64 key, u32 newcomer) {
  for (u32 entry = (u32)key * 0x9e3779b1u / (0xffffffffu / ENTRIES + 1);; entry = (entry + 1) % ENTRIES) {
    const u32 holder = newcomer ? local_cas_u32(tile->entries + entry, 0u, newcomer) : tile->entries[entry];
    if (!holder) return newcomer;
    if (tile->keys[holder - 1] == key) return holder;
  }
}

#define SCANNED 16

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
    i64 others[SCANNED];
    UNROLL
    for (u32 turn = 0; turn < SCANNED; turn++) {
      others[turn] = first + turn * THREADS < count ? integer(&p.keys, first + turn * THREADS) : -1;
    }
    UNROLL
    for (u32 turn = 0; turn < SCANNED; turn++) {
      const u32 position = first + turn * THREADS, rival = position > mine - thread ? holder_of(&tile, others[turn], 0) : 0;
      if (rival) local_max_u32(tile.last_positions + rival - 1, position);
      if (others[turn] >= (i64)p.table.len) local_add_u32(&tile.bad_keys, 1u);
    }
  }
  checked_key(&p, mine, key);
  sync_block();
  if (holder && !tile.bad_keys && tile.last_positions[holder - 1] <= mine) add_update(&p, &copies, mine, key, slot);
  make_copies(&p, &copies, data_step(&p), p.unit, 0);
}
