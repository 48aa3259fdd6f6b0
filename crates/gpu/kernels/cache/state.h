// An embedding cache's state and the parameters of its steps. The core crate's `ops::cache` documents the structs.

typedef struct {
  u64 prefetches, hits, misses, loads, conflicts, evictions, write_backs, out_of_range;
  u32 pinned, closed;
} Header;

typedef struct {
  u64 address, len;
  i64 row, col;
  u64 bytes;
} Operand;

typedef struct {
  // `CacheArgs`.
  u32 size, pooling;
  u64 alarm, header, prints, lows, stamps, pins, dirty, slot_counts, row_counts, rows;
  Operand table, keys, data, offsets, features;
  // The rest of `CacheParams`.
  Sets sets;
  u64 workspace, refused;
  u32 capacity, ways, lfu, dtype, row_bytes, unit, tile, unpinning;
} CacheParams;

// The codes of `Fault`.
#define BAD_KEY 1
#define BAD_SLOT 2
#define BAD_OFFSET 3
#define BAD_INDEX 4
#define BAD_TAG 5

#define ARRAY(type, address) ((GLOBAL type *)(address))
#define HEADER(p) ARRAY(Header, (p)->header)

// Gives each of `count` items to one thread.
#define FOR_EACH(i, count) \
  for (u64 i = (u64)block_index() * THREADS + thread_index(); i < (count); i += (u64)block_count() * THREADS)

// Short kernels start with this, so that the launches of a step overlap.
DEVICE void take_turn() {
  release_successor();
  wait_for_predecessor();
}

DEVICE u64 element(const Operand *operand, u64 row, u64 col) {
  return operand->address + row * operand->row + col * operand->col;
}

DEVICE i64 integer(const Operand *vector, u64 index) {
  return integer_at(element(vector, index, 0), (u32)vector->bytes);
}

DEVICE uint4 words_of(i64 pair, u32 third, u32 fourth) {
  uint4 words;
  words.x = (u32)pair;
  words.y = (u32)((u64)pair >> 32);
  words.z = third;
  words.w = fourth;
  return words;
}

DEVICE void raise_alarm(const CacheParams *p, u32 fault, u64 position, i64 value) {
  atomic_add_u64(&HEADER(p)->out_of_range, (u64)1);
  *ARRAY(uint4, p->alarm) = words_of(value, (u32)position, fault);
}

// The key, or -1 in place of one that is past the table.
DEVICE i64 checked_key(const CacheParams *p, u64 position, i64 key) {
  if (key < (i64)p->table.len) return key;
  raise_alarm(p, BAD_KEY, position, key);
  return -1;
}

DEVICE u32 scramble(u32 low) { return (u32)(((u64)(low * 0x9e3779b1u) * 255) >> 32); }

DEVICE u32 print_of(i64 key) {
  const u32 sum = scramble((u32)key) + (u32)(key >> 32);
  return sum < 255 ? sum + 1 : sum - 254;
}

// The key in a slot, or -1.
DEVICE i64 occupant(const CacheParams *p, u32 slot) {
  const u32 print = ARRAY(u8, p->prints)[slot], low = ARRAY(u32, p->lows)[slot];
  return print ? (i64)((print + 254 - scramble(low)) % 255) << 32 | low : -1;
}

DEVICE void occupy(const CacheParams *p, u32 slot, i64 key, u32 stamp) {
  ARRAY(u8, p->prints)[slot] = (u8)print_of(key);
  ARRAY(u32, p->lows)[slot] = (u32)key;
  ARRAY(u32, p->stamps)[slot] = stamp;
}

// Sets bit `8 * byte` where a byte of `word` is `print`.
DEVICE u32 equal_bytes(u32 word, u32 print) {
  const u32 differences = word ^ print * 0x01010101u;
  return (~(((differences & 0x7f7f7f7fu) + 0x7f7f7f7fu) | differences) & 0x80808080u) >> 7;
}

// Sets bit `8 * byte + word` where one of 16 prints matches. The next 16 go in the bits between, shifted by 4.
DEVICE u32 equal_prints(uint4 prints, u32 print) {
  return equal_bytes(prints.x, print) | equal_bytes(prints.y, print) << 1 | equal_bytes(prints.z, print) << 2 |
         equal_bytes(prints.w, print) << 3;
}

// The slot of the lowest bit of `matches` among the 32 from `first` on.
DEVICE u32 matching_slot(u32 first, u32 matches) {
  const u32 bit = trailing_zeros(matches);
  return first + bit % 8 * 4 + bit / 8;
}

// Which of the slots whose prints match holds the key, or -1.
DEVICE i32 confirm(const CacheParams *p, u32 first, u32 matches, i64 key) {
  for (; matches; matches &= matches - 1) {
    const u32 slot = matching_slot(first, matches);
    if (ARRAY(u32, p->lows)[slot] == (u32)key) return (i32)slot;
  }
  return -1;
}

// The slot of a key that is below the table's end, or -1. It reads aligned runs of prints. Those of other sets do no
// harm, because a print and a low are the whole key.
DEVICE i32 find_slot(const CacheParams *p, i64 key) {
  if (key < 0) return -1;
  const u32 first = set_of(p->sets, key) * p->ways, end = first + p->ways, print = print_of(key);
  for (u32 at = first & ~15u; at < end; at += 32) {
    GLOBAL const uint4 *prints = ARRAY(uint4, p->prints + at);
    const uint4 lower = prints[0], upper = prints[at + 16 < end];
    const u32 matches = equal_prints(lower, print) | (at + 16 < end ? equal_prints(upper, print) << 4 : 0);
    const i32 slot = confirm(p, at, matches, key);
    if (slot >= 0) return slot;
  }
  return -1;
}

DEVICE u64 cache_row(const CacheParams *p, u32 slot) { return p->rows + (u64)slot * p->row_bytes; }
DEVICE u64 table_row(const CacheParams *p, i64 key) { return element(&p->table, (u64)key, 0); }

// Where the latest value of a key's row is, or zero for a skipped key.
DEVICE u64 latest_row(const CacheParams *p, i64 key) {
  const i32 slot = find_slot(p, key);
  return slot >= 0 ? cache_row(p, (u32)slot) : key >= 0 ? table_row(p, key) : 0;
}
