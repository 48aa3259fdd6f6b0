// What the steps that change the cache share: their workspace, and finding repeats among their keys.
//
// The workspace, which `portable/cache.rs` sizes, is the stamp of a prefetch and then arrays for `capacity` keys.

// Whether the step has a bad key. The word is one of the workspace's counters, so the step ends by clearing it.
#define REFUSED(p) (*ARRAY(u32, (p)->refused))

// A distinct miss of a prefetch, in the list of its set.
typedef struct {
  i64 key;
  u32 set, next;
} Miss;

// Links and table entries hold a key's position plus one, so that zero is none. `SEEN` and `LISTS` start as zeros.
#define STAMP(p) (*ARRAY(u32, (p)->workspace))
#define SEEN(p) ARRAY(u32, (p)->workspace + 256)
#define LISTS(p) ARRAY(u32, (p)->workspace + 256 + (u64)(p)->capacity * 8)
// An update has no lists, and marks there the positions whose rows it leaves out.
#define LEFT_OUT(p) LISTS(p)
#define NOTES(p) ARRAY(u32, (p)->workspace + 256 + (u64)(p)->capacity * 12)
#define MISSES(p) ARRAY(uint4, (p)->workspace + 256 + (u64)(p)->capacity * 16)

// A miss moves as four words, because HIP copies no struct between address spaces.
DEVICE void store_miss(const CacheParams *p, u64 position, Miss miss) {
  MISSES(p)[position] = words_of(miss.key, miss.set, miss.next);
}

DEVICE Miss load_miss(const CacheParams *p, u64 position) {
  const uint4 words = MISSES(p)[position];
  const Miss miss = {(i64)((u64)words.y << 32 | words.x), words.z, words.w};
  return miss;
}

// The bits of a table entry that hold a position. The others hold bits of the key's hash, which spare reading most keys.
DEVICE u32 position_bits(const CacheParams *p) { return 2 * p->capacity - 1; }

// Enters the key at `position` in a hash table that is at most half full. Gives the key's entry, and what that held:
// zero if this call made it. The longest search sets a launch's time, and growing steps keep that short.
DEVICE u32 enter_key(const CacheParams *p, u32 position, i64 key, u32 *entry) {
  const u64 hash = hash_key(key);
  const u32 mask = position_bits(p), mark = (u32)hash & ~mask;
  *entry = (u32)(hash >> 32) & mask;
  for (u32 step = 1;; *entry = (*entry + step++) & mask) {
    const u32 holder = atomic_cas_u32(SEEN(p) + *entry, 0u, mark | (position + 1));
    if (!holder || ((holder & ~mask) == mark && integer(&p->keys, (holder & mask) - 1) == key)) return holder;
  }
}
