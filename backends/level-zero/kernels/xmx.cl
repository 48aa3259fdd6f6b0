// What the two matrix-unit kernels share: fragments, the walk over tiles and terms, and the way out of the registers.
//
// A work-group sums a tile. It is a grid of GROUPS_M x GROUPS_N x GROUPS_K sub-groups: each holds PART_M x PART_N sums,
// and those along K take turns at the terms. As in the portable product, a dense matrix is a single block.
// The launch has a work-group for each tile, because a loop over tiles would cost registers. Every side is below 2^30.

// Choices that are fixed when the driver builds the module, so that one binary serves them all. `spirv.rs` has the ids.
int OVERLOADED __spirv_SpecConstant(int id, int otherwise);
#define OPERAND_TYPE __spirv_SpecConstant(0, 0)
#define SPARSE_A __spirv_SpecConstant(1, 0)
#define A_K_MAJOR __spirv_SpecConstant(2, 0)  // Whether the terms of a row of A are neighbours in memory.
#define B_K_MAJOR __spirv_SpecConstant(3, 0)  // The same for a column of B.

#define TILE_M (PART_M * GROUPS_M)
#define TILE_N (PART_N * GROUPS_N)
// The sub-groups that share their terms.
#define TEAM (GROUPS_M * GROUPS_N)
// Tiles are numbered down bands of this many, so that those which run together share operands in the cache.
#define BAND 4

// One instruction multiplies 8 x 16 of A by 16 x SUB_GROUP of B. In B and in the sums, a lane has one column: a
// component of B is two terms with the first in the low half, and a component of the sums is a row. In A a component is
// a row too, and the lanes divide the terms between them in order.
#define FRAGMENTS_M (PART_M / 8)
#define FRAGMENTS_N (PART_N / SUB_GROUP)
#if SUB_GROUP == 16
typedef short8 FragmentA;
#else
typedef int8 FragmentA;
#endif
typedef int8 FragmentB;

float8 OVERLOADED intel_sub_group_f16_f16_matrix_mad_k16(FragmentA a, FragmentB b, float8 sums);
float8 OVERLOADED intel_sub_group_bf16_bf16_matrix_mad_k16(FragmentA a, FragmentB b, float8 sums);

typedef float8 Sums[FRAGMENTS_M][FRAGMENTS_N];

// Adds 16 terms to column `j` of the fragments of sums.
DEVICE void multiply(const FragmentA a[FRAGMENTS_M], FragmentB b, Sums sums, int j) {
  UNROLL for (int i = 0; i < FRAGMENTS_M; i++) {
    sums[i][j] = OPERAND_TYPE == BF16 ? intel_sub_group_bf16_bf16_matrix_mad_k16(a[i], b, sums[i][j])
                                      : intel_sub_group_f16_f16_matrix_mad_k16(a[i], b, sums[i][j]);
  }
}

// A sub-group's place in its team, its first row and column in the tile, and its turn at the terms.
DEVICE int member() { return get_sub_group_id() % TEAM; }
DEVICE int part_top() { return member() / GROUPS_N * PART_M; }
DEVICE int part_left() { return member() % GROUPS_N * PART_N; }
DEVICE int turn() { return GROUPS_K == 1 ? 0 : get_sub_group_id() / TEAM; }

typedef struct {
  Entry entry;
  u64 a, b;
  // The block row, its first block and their number; the tile's first row inside a block, and its first column.
  int block_row, first, blocks, top, left;
} Tile;

DEVICE u32 tiles_in_block(const TiledParams *p) { return ((u32)p->block_m + TILE_M - 1) / TILE_M; }

DEVICE Tile tile_at(const TiledParams *p, u32 index) {
  const u32 down = (SPARSE_A ? (u32)p->product.m / (u32)p->block_m : 1) * tiles_in_block(p);
  const u32 across = ((u32)p->product.n + TILE_N - 1) / TILE_N, inside = index % (down * across);
  const u32 band = inside / (BAND * across) * BAND, height = min(down - band, (u32)BAND);
  const u32 row = band + (inside - band * across) % height, col = (inside - band * across) / height;

  Tile tile = {.entry = entry_at(&p->product, index / (down * across)), .blocks = 1, .left = col * TILE_N};
  tile.a = SPARSE_A ? p->product.a.address : matrix_at(&p->product.a, tile.entry, 2);
  tile.b = matrix_at(&p->product.b, tile.entry, 2);
  if (SPARSE_A) {
    tile.block_row = row / tiles_in_block(p);
    tile.first = AT(const u32, p->crow, tile.block_row);
    tile.blocks = AT(const u32, p->crow, tile.block_row + 1) - tile.first;
  }
  tile.top = (row - tile.block_row * tiles_in_block(p)) * TILE_M;
  return tile;
}

// Consecutive terms inside one block.
typedef struct {
  u64 a;  // The block.
  int a_term, b_term;
  int terms;  // How many the block has from here on. Past the last block there are none.
} Chunk;

DEVICE int chunks_in_block(const TiledParams *p, int length) { return ((int)p->block_k + length - 1) / length; }

DEVICE int chunk_count(const TiledParams *p, const Tile *tile, int length) {
  return tile->blocks * chunks_in_block(p, length);
}

// A tile's chunk number `index`, when its blocks are cut into chunks of `length` terms.
DEVICE Chunk chunk_at(const TiledParams *p, const Tile *tile, int length, int index) {
  // The reciprocal leaves the loops, and is exact while the index times the divisor is below 2^31.
  const int before = SPARSE_A ? mul_hi(2 * (u32)index, (1u << 31) / chunks_in_block(p, length) + 1) : 0;
  const int term = (index - before * chunks_in_block(p, length)) * length;
  Chunk chunk = {tile->a, term, term, before < tile->blocks ? (int)p->block_k - term : 0};
  if (SPARSE_A && before < tile->blocks) {
    chunk.a += (tile->first + before) * p->product.a.batch[1] * 2;
    chunk.b_term += AT(const u32, p->col, tile->first + before) * (int)p->block_k;
  }
  return chunk;
}

// Adds the other turns' sums to those of the first, in a fixed order. `meeting` has room for MEETING fragments.
#define MEETING (GROUPS_K == 1 ? 1 : THREADS * FRAGMENTS_M * FRAGMENTS_N)
DEVICE void join_turns(local float8 *meeting, Sums sums) {
  if (GROUPS_K == 1) return;
  local float8 *own = meeting + member() * SUB_GROUP + get_sub_group_local_id();
  UNROLL for (int f = 0; f < FRAGMENTS_M * FRAGMENTS_N; f++) {
    own[f * THREADS + turn() * TEAM * SUB_GROUP] = sums[f / FRAGMENTS_N][f % FRAGMENTS_N];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
  for (int other = 1; other < GROUPS_K && turn() == 0; other++) {
    UNROLL for (int f = 0; f < FRAGMENTS_M * FRAGMENTS_N; f++) {
      sums[f / FRAGMENTS_N][f % FRAGMENTS_N] += own[f * THREADS + other * TEAM * SUB_GROUP];
    }
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}

// Stores eight rows of a column, with an epilogue that has no scales and no activation. Since the other two choices
// are constants too, none of the epilogue's branches is left.
DEVICE void store_simply(Epilogue e, u32 dtype, bool adds, const Targets *at, i64 row, i64 col, float8 sums) {
  e.left.address = e.right.address = e.activation = 0;
  e.input.address = adds;
  e.dtype = dtype;
  UNROLL for (int r = 0; r < 8; r++) store_result(&e, at, row + r, col, sums[r]);
}

DEVICE void store_fragment(const Epilogue *e, const Targets *at, i64 row, int rows, i64 col, float8 sums) {
  if (rows < 8 || e->left.address || e->right.address || e->activation) {
    _Pragma("unroll 1") for (int r = 0; r < min(rows, 8); r++) {
      store_result(e, at, row + r, col, sums.s0);
      sums = sums.s12345670;
    }
  } else if (e->dtype == F32) {
    if (has_input(e)) store_simply(*e, F32, true, at, row, col, sums);
    else store_simply(*e, F32, false, at, row, col, sums);
  } else {
    if (has_input(e)) store_simply(*e, OPERAND_TYPE, true, at, row, col, sums);
    else store_simply(*e, OPERAND_TYPE, false, at, row, col, sums);
  }
}

// Registers cannot be indexed, so each pass picks its fragment. The loop keeps the epilogue to one copy.
// Picking whole vectors would make the compiler copy all the sums first, and spill.
DEVICE void store_tile(const TiledParams *p, const Tile *tile, Sums sums) {
  if (turn() != 0) return;
  const Targets at = targets_at(&p->product.epilogue, tile->entry);
  _Pragma("unroll 1") for (int f = 0; f < FRAGMENTS_M * FRAGMENTS_N; f++) {
    float8 picked = sums[0][0];
    UNROLL for (int g = 1; g < FRAGMENTS_M * FRAGMENTS_N; g++) {
      UNROLL for (int r = 0; r < 8; r++) picked[r] = f == g ? sums[g / FRAGMENTS_N][g % FRAGMENTS_N][r] : picked[r];
    }
    const int top = tile->top + part_top() + f / FRAGMENTS_N * 8;
    const int col = tile->left + part_left() + f % FRAGMENTS_N * SUB_GROUP + get_sub_group_local_id();
    if (col >= (int)p->product.n) continue;
    const int row = tile->block_row * (int)p->block_m + top;
    store_fragment(&p->product.epilogue, &at, row, (int)p->block_m - top, col, picked);
  }
}
