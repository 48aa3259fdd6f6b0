// The loop of a lookup. A grid that fills the device only a few times strides over the keys, because starting a block
// takes longer than skipping its keys would.

constexpr u32 WARP = ~0u, AHEAD = 4;

// Where a lookup's keys come from and its results go. Strides are in bytes.
struct Stream {
  u64 keys, out;
  i64 key_stride, out_stride, count;
  u32 key_bytes;
};

// Stores `search(position, key)` for each key. Whole warps call `search`, with `skipped` in place of keys past the end.
// A warp whose keys are all `skipped` stores -1 instead.
//
// Keys and results pass through once. Marking them so leaves the L2 cache to the tags.
template <typename Search>
DEVICE void for_each_key(const Stream stream, i64 skipped, Search search) {
  const i64 first = blockIdx.x * THREADS + threadIdx.x, step = gridDim.x * THREADS, key_step = step * stream.key_stride;
  u64 from = stream.keys + first * stream.key_stride, to = stream.out + first * stream.out_stride;
  const auto load = [&](i64 left) {
    return left <= 0 ? skipped : stream.key_bytes == 8 ? __ldcs((const i64 *)from) : __ldcs((const i32 *)from);
  };
  i64 left = stream.count - first, next = load(left);
  for (; __any_sync(WARP, left > 0); left -= step, to += step * stream.out_stride) {
    const i64 key = next;
    from += key_step;
    next = load(left - step);
    i32 result = -1;
    if (__any_sync(WARP, key != skipped)) {
      result = search(stream.count - left, key);
    } else if (left > (AHEAD + 1) * step) {
      // Skipped keys come in runs, where one load in flight is too few.
      asm volatile("prefetch.global.L2 [%0];" ::"l"(from + AHEAD * key_step));
    }
    if (left > 0) __stcs((i32 *)to, result);
  }
}
