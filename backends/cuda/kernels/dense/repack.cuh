// Copies one or both operands of a product into aligned, contiguous lines. `repack.rs` mirrors the structs.
//
// A piece is 16 bytes of a packed line. Zeros follow the end of a line, since TMA loads them faster than it makes them.

constexpr int PER_PIECE = 16 / BYTES;

struct Transfer {
  Matrix from;  // Its rows are the lines.
  u64 to;
  i64 reach;  // Bytes from element (0, 0) of a matrix to the end of its highest element.
  Divisor sectors, lines, inner;
  u32 len, pieces, reserved;
};

struct RepackParams {
  Transfer transfers[2];
  u32 first_blocks, reserved;
};

// A piece on its way: 32 bytes, of which it is `count` elements from byte `shift` on.
struct Window {
  uint4 low, high;
  u32 shift;

  DEVICE uint4 piece(i32 count) const {
    u32 w[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    UNROLL for (int i = 0; i < 6; i++) w[i] = shift & 8 ? w[i + 2] : w[i];
    UNROLL for (int i = 0; i < 5; i++) w[i] = shift & 4 ? w[i + 1] : w[i];
    UNROLL for (int i = 0; i < 4; i++) {
      const u32 wanted = __funnelshift_lc(~0u, 0, max(0, 8 * BYTES * count - 32 * i));
      w[i] = __funnelshift_r(w[i], w[i + 1], 8 * shift) & wanted;
    }
    return {w[0], w[1], w[2], w[3]};
  }
};

DEVICE uint4 gather(u64 from, i64 stride, i32 count) {
  u32 w[4] = {};
  UNROLL for (int byte = 0; byte < 16; byte += BYTES < 4 ? BYTES : 4) {
    const int i = byte / BYTES;
    const u64 at = from + i * stride * BYTES + byte % BYTES;
    const u32 bits = i >= count ? 0 : BYTES == 1 ? AT(const u8, at, 0) : BYTES == 2 ? AT(const u16, at, 0) : AT(const u32, at, 0);
    w[byte / 4] |= bits << byte % 4 * 8;
  }
  return {w[0], w[1], w[2], w[3]};
}

KERNEL(repack, RepackParams) {
  const bool second = block_index() >= p.first_blocks;
  const Transfer &copy = p.transfers[second];
  const u32 first = (block_index() - (second ? p.first_blocks : 0)) * (THREADS * PER_THREAD) + thread_index();

  u64 sources[PER_THREAD], ends[PER_THREAD];
  i32 counts[PER_THREAD];
  u32 places[PER_THREAD];
  // A pointer array may be the previous kernel's work.
  if (copy.from.indirect) wait_for_predecessor();
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    // Two neighbours write one sector. The next two go on along the source's contiguous axis.
    u32 index = min(first + i * THREADS, copy.pieces - 1) / 2, sector, line;
    if (copy.from.col == 1) sector = take(index, copy.sectors), line = take(index, copy.lines);
    else line = take(index, copy.lines), sector = take(index, copy.sectors);
    const u32 piece = 2 * sector + thread_index() % 2;
    places[i] = (index * copy.lines.value + line) * copy.sectors.value * 32 + piece * 16;
    const u32 inner = take(index, copy.inner);
    const u64 matrix = matrix_at(&copy.from, Entry{index, inner}, BYTES);
    sources[i] = matrix + (line * copy.from.row + piece * PER_PIECE * copy.from.col) * BYTES;
    ends[i] = matrix + copy.reach;
    counts[i] = min((i32)(copy.len - piece * PER_PIECE), PER_PIECE);
    if (piece % 2 == 0 && counts[i] > 0) asm volatile("prefetch.global.L2 [%0];" ::"l"(sources[i]));
  }
  wait_for_predecessor();
  release_successor();

  Window windows[PER_THREAD];
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    const u64 from = sources[i], aligned = from & ~15ull;
    const i32 count = counts[i];
    // An aligned vector that holds a wanted byte is in a mapped page. Past the matrix it may still be nobody's memory.
    windows[i] = {};
    if (copy.from.col != 1 || aligned + 32 > ends[i]) {
      windows[i].low = gather(from, copy.from.col, count);
    } else if (count > 0) {
      windows[i].shift = from & 15;
      windows[i].low = __ldcs((const uint4 *)aligned);
      if (windows[i].shift + count * BYTES > 16) windows[i].high = __ldcs((const uint4 *)aligned + 1);
    }
  }
  UNROLL for (int i = 0; i < PER_THREAD; i++) {
    if (first + i * THREADS < copy.pieces) __stwb((uint4 *)(copy.to + places[i]), windows[i].piece(counts[i]));
  }
}
