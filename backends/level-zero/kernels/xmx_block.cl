// The matrix-unit kernel for devices with 2D block loads. Each sub-group loads its fragments straight into registers,
// and a team divides between its members the prefetch of terms that lie a few steps ahead.
//
// The loads give zero outside a matrix, so edges need no care. `xmx/block.rs` keeps their rules of size and alignment.

#define STEP 32
#define AHEAD (3 * GROUPS_K)

#define JOIN(before, rows, after) before##rows##after
#define WITH_ROWS(before, rows, after) JOIN(before, rows, after)
#define READ_ROWS WITH_ROWS(intel_sub_group_2d_block_read_16b_, PART_M, r16x2c)
#define READ_PAIRED intel_sub_group_2d_block_read_transform_16b_32r16x2c
#define READ_TRANSPOSED intel_sub_group_2d_block_read_transpose_32b_16r8x1c
#define PREFETCH intel_sub_group_2d_block_prefetch_16b_8r16x2c

// Two blocks of 16 columns, one after the other. A lane gets a column of each.
void OVERLOADED READ_ROWS(global void *, int, int, int, int2, private ushort *);
// The same of 32 rows, with each two rows in one word.
void OVERLOADED READ_PAIRED(global void *, int, int, int, int2, private uint *);
// 16 rows of 8 words. A lane gets a row.
void OVERLOADED READ_TRANSPOSED(global void *, int, int, int, int2, private uint *);
// 8 rows of 32 columns.
void OVERLOADED PREFETCH(global void *, int, int, int, int2);

// A matrix as it lies in memory. The width and the pitch are in bytes.
typedef struct {
  global void *base;
  int width, height, pitch;
} Surface;

#define AT_SURFACE(surface, x, y) (surface).base, (surface).width, (surface).height, (surface).pitch, (int2)(x, y)

// The surface of an operand that has `lines` rows (of A) or columns (of B).
DEVICE Surface surface(u64 address, bool k_major, int lines, int line_stride, int terms, int term_stride) {
  return (Surface){(global void *)address, 2 * (k_major ? terms : lines), k_major ? lines : terms,
                   2 * (k_major ? line_stride : term_stride)};
}

DEVICE Surface surface_a(const TiledParams *p, const Chunk *chunk) {
  return surface(chunk->a, A_K_MAJOR, p->block_m, p->product.a.row, p->block_k, p->product.a.col);
}

DEVICE Surface surface_b(const TiledParams *p, const Tile *tile) {
  return surface(tile->b, B_K_MAJOR, p->product.n, p->product.b.col, p->product.k, p->product.b.row);
}

// This member's share of the prefetch of one step of `lines` lines.
DEVICE void prefetch_lines(Surface from, bool k_major, int line, int lines, int term) {
  const int pieces = k_major ? lines / 8 : (lines + 31) / 32 * 4;
  UNROLL for (int done = 0; done < max(lines / 8, 4); done += TEAM) {
    const int piece = done + member();
    if (done + TEAM > pieces && piece >= pieces) continue;
    if (k_major) PREFETCH(AT_SURFACE(from, term, line + piece * 8));
    else PREFETCH(AT_SURFACE(from, line + piece / 4 * 32, term + piece % 4 * 8));
  }
}

DEVICE void prefetch_step(const TiledParams *p, const Tile *tile, int index) {
  const Chunk chunk = chunk_at(p, tile, STEP, index);
  if (SPARSE_A && chunk.terms <= 0) return;
  prefetch_lines(surface_a(p, &chunk), A_K_MAJOR, tile->top, TILE_M, chunk.a_term);
  prefetch_lines(surface_b(p, tile), B_K_MAJOR, tile->left, TILE_N, chunk.b_term);
}

// Loads both halves of a step of A.
DEVICE void load_a(Surface from, int row, int term, FragmentA a[2][FRAGMENTS_M]) {
  if (A_K_MAJOR) {
    FragmentA loaded[2][FRAGMENTS_M];
    READ_ROWS(AT_SURFACE(from, term, row), (private ushort *)loaded);
    UNROLL for (int f = 0; f < 2 * FRAGMENTS_M; f++) a[f % 2][f / 2] = loaded[f % 2][f / 2];
    return;
  }
  // No load transposes 16-bit elements. Transposing words gives each lane its term of 16 rows, which is two fragments.
  UNROLL for (int h = 0; h < 2; h++) {
    UNROLL for (int i = 0; i < FRAGMENTS_M; i += 2) {
      short16 loaded;
      READ_TRANSPOSED(AT_SURFACE(from, row / 2 + i * 4, term + h * 16), (private uint *)&loaded);
      a[h][i] = loaded.lo;
      if (i + 1 < FRAGMENTS_M) a[h][i + 1] = loaded.hi;
    }
  }
}

// Loads a step of 32 columns of B: both halves of the first 16, and then of the others.
DEVICE void load_b(Surface from, int col, int term, FragmentB b[4]) {
  if (!B_K_MAJOR) {
    FragmentB loaded[4];
    READ_PAIRED(AT_SURFACE(from, col, term), (private uint *)loaded);
    UNROLL for (int f = 0; f < 4; f++) b[f] = loaded[f];
    return;
  }
  // A word in memory is two terms already.
  UNROLL for (int f = 0; f < 4; f++) {
    FragmentB loaded;
    READ_TRANSPOSED(AT_SURFACE(from, term / 2 + f % 2 * 8, col + f / 2 * 16), (private uint *)&loaded);
    b[f] = loaded;
  }
}

KERNEL(xmx_block, TiledParams) {
  SHARED float8 meeting[MEETING];
  const Tile tile = tile_at(&p, block_index());
  Sums sums = {{0}};
  _Pragma("unroll 1") for (int step = turn(); step < AHEAD; step += GROUPS_K) prefetch_step(&p, &tile, step);
  _Pragma("unroll 1") for (int step = turn(); step < chunk_count(&p, &tile, STEP); step += GROUPS_K) {
    const Chunk chunk = chunk_at(&p, &tile, STEP, step);
    FragmentA a[2][FRAGMENTS_M];
    load_a(surface_a(&p, &chunk), tile.top + part_top(), chunk.a_term, a);
    UNROLL for (int j = 0; j < FRAGMENTS_N; j += 2) {
      FragmentB b[4];
      load_b(surface_b(&p, &tile), tile.left + part_left() + j * 16, chunk.b_term, b);
      if (j == 0) prefetch_step(&p, &tile, step + AHEAD);
      UNROLL for (int h = 0; h < 2; h++) {
        multiply(a[h], b[h], sums, j);
        multiply(a[h], b[2 + h], sums, j + 1);
      }
    }
  }
  join_turns(meeting, sums);
  store_tile(&p, &tile, sums);
}
