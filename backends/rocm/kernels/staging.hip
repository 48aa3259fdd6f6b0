// Moving 16-bit operands from device memory, through registers, into shared memory.
//
// There, a line (a row of A or a column of B) is TILE_K neighbouring terms, whichever axis is contiguous in memory.

#define TILE_K 32
#define CHUNKS (TILE_K / 8)

DEVICE int at_most(int count, int limit) { return count < limit ? count : limit; }
DEVICE int at_most(i64 count, int limit) { return count < limit ? count : limit; }

// Where a chunk of 8 terms is among the chunks of a tile. The twist puts those of 8 lines in different banks.
DEVICE int chunk_at(int line, int chunk) { return line * CHUNKS + (chunk ^ (line / 2 % CHUNKS)); }

// Runs of neighbouring elements. These devices load and store vectors at any address.
typedef u32 Quad VECTOR(2);
typedef Quad LooseQuad __attribute__((aligned(2)));
typedef Words LooseWords __attribute__((aligned(2)));

DEVICE void load_run(Quad &run, u64 address) { run = *(GLOBAL const LooseQuad *)address; }
DEVICE void load_run(Words &run, u64 address) { run = *(GLOBAL const LooseWords *)address; }

// Loads a run of which only the first `count` elements exist. The others become zero.
template <typename Run> DEVICE void load_run(Run &run, u64 address, int count) {
  if (count >= (int)sizeof(Run) / 2) return load_run(run, address);
  run = 0;
  if (count <= 0) return;
  UNROLL for (int i = 0; i < (int)sizeof(Run) / 2 - 1; i++) {
    const u32 element = AT(const u16, address, (u32)at_most(i, count - 1));
    run[i / 2] |= (element & (i - count) >> 31) << i % 2 * 16;
  }
}

// An operand's lines in one tile. Strides are in bytes. Lines past `count` hold anything in shared memory, since their
// sums are never stored.
struct Lines {
  u64 address;
  i64 line_stride, term_stride;
  int count;
};

// One thread's share of a step of LINES lines.
//
// `term` is its first term in the step. `fetch` gets the offset of that term in bytes, and the step's number of terms.
// With WHOLE it checks nothing, which needs a step of TILE_K terms and lines that `are_whole`.
template <int LINES, bool TERMS_CONTIGUOUS> struct Share;

// A chunk from each of a few lines.
template <int LINES> struct Share<LINES, true> {
  static constexpr int STEP = THREADS / CHUNKS, RUNS = (LINES + STEP - 1) / STEP;
  Words runs[RUNS];

  static DEVICE bool are_whole(const Lines &) { return true; }
  static DEVICE int term() { return thread_index() % CHUNKS * 8; }
  static DEVICE int line(int run) { return thread_index() / CHUNKS + run * STEP; }

  template <bool WHOLE> DEVICE void fetch(const Lines &lines, i64 offset, int terms) {
    if (LINES < STEP && line(0) >= LINES) return;
    UNROLL for (int run = 0; run < RUNS; run++) {
      const u64 at = lines.address + offset + at_most(line(run), lines.count - 1) * lines.line_stride;
      load_run(runs[run], at, WHOLE ? 8 : terms - term());
    }
  }

  DEVICE void store(const Lines &, Words *tile) const {
    if (LINES < STEP && line(0) >= LINES) return;
    UNROLL for (int run = 0; run < RUNS; run++) tile[chunk_at(line(run), term() / 8)] = runs[run];
  }
};

// A patch of 4 terms of 4 lines, which is transposed in registers.
template <int LINES> struct Share<LINES, false> {
  static constexpr int MOST_LINES = THREADS * 16 / TILE_K;
  static_assert(LINES <= MOST_LINES, "a thread has one patch");
  Quad runs[4];

  static DEVICE bool are_whole(const Lines &lines) { return lines.count >= 4; }
  // Four neighbouring threads read neighbouring memory.
  static DEVICE int term() { return thread_index() / 4 % (TILE_K / 4) * 4; }
  static DEVICE int place() { return thread_index() % 4 * 4 + thread_index() / TILE_K * 16; }
  // A patch that would cross the edge moves back, and repeats lines of another.
  static DEVICE int line(const Lines &lines) { return are_whole(lines) ? at_most(place(), lines.count - 4) : 0; }

  template <bool WHOLE> DEVICE void fetch(const Lines &lines, i64 offset, int terms) {
    if (LINES < MOST_LINES && place() >= LINES) return;
    u64 at = lines.address + offset + line(lines) * 2;
    UNROLL for (int run = 0; run < 4; run++, at += lines.term_stride) {
      load_run(runs[run], at, WHOLE ? 4 : term() + run < terms ? lines.count : 0);
    }
  }

  // Element `i` of two runs, as one word.
  DEVICE u32 pair(int run, int i) const {
    const u32 low = runs[run][i / 2], high = runs[run + 1][i / 2];
    return i % 2 ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16;
  }

  DEVICE void store(const Lines &lines, Words *tile) const {
    if (LINES < MOST_LINES && place() >= LINES) return;
    UNROLL for (int i = 0; i < 4; i++) {
      ((Quad *)&tile[chunk_at(line(lines) + i, term() / 8)])[term() / 4 % 2] = Quad{pair(0, i), pair(2, i)};
    }
  }
};

#if SPARSE
// Follows one term of each step through the blocks of a block row. Blocks have a multiple of 8 columns, so a thread's
// run of terms never leaves its block.
struct Cursor {
  u32 block, last, inside, column;

  DEVICE Cursor(const TiledParams &p, u32 first, u32 end, int term) : block(first), last(end - 1), inside(0) {
    if (first < end) advance(p, term);
  }

  DEVICE void advance(const TiledParams &p, int terms) {
    for (inside += terms; inside >= (u32)p.block_k; inside -= (u32)p.block_k) block++;
    // This is a step ahead of its use, which hides the wait.
    column = AT(const u32, p.col, block < last ? block : last);
  }

  DEVICE i64 in_a(const TiledParams &p) const { return 2 * (block * p.product.a.batch[1] + inside * p.product.a.col); }
  DEVICE i64 in_b(const TiledParams &p) const { return 2 * ((i64)column * (u32)p.block_k + inside) * p.product.b.row; }
};
#else
// Follows one term of each step.
struct Cursor {
  i64 term;

  DEVICE Cursor(const TiledParams &, u32, u32, int term) : term(term) {}
  DEVICE void advance(const TiledParams &, int terms) { term += terms; }
  DEVICE i64 in_a(const TiledParams &p) const { return 2 * term * p.product.a.col; }
  DEVICE i64 in_b(const TiledParams &p) const { return 2 * term * p.product.b.row; }
};
#endif
