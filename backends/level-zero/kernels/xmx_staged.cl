// The matrix-unit kernel for any size and alignment, and for devices without 2D block loads.
//
// The work-group copies each step of both operands to local memory, in the order that fragments have in registers.
// Whole steps of aligned operands go through a loop without branches, which loads the next step while it multiplies
// this one. All others go through a second loop, which tests every load.

#define CHUNK 16
#define CHUNKS (2 * GROUPS_K)
// A line is a row of A or a column of B, and a word is two terms of a line. A chunk of a line is 8 words.
#define STAGE_WORDS(lines) ((lines) * CHUNKS * 8)
// A thread copies patches of 8 words: a chunk of one line if the operand is k-major, else one word of 8 lines. Either
// is two runs of 8 elements in memory.
#define ROUNDS(lines) (((lines) * CHUNKS + THREADS - 1) / THREADS)

uint8 OVERLOADED intel_sub_group_block_read8(const local uint *);
ushort8 OVERLOADED intel_sub_group_block_read_us8(const local ushort *);

typedef struct {
  bool is_a, k_major;
  int lines;       // In the tile.
  int first, end;  // The tile's first line in the matrix, and the matrix's lines.
  i64 stride;      // Along the axis that is not contiguous.
  local uint *stages;
} Operand;

// Where a patch starts in a step of the tile.
typedef struct {
  int chunk, line, word;
} Patch;

// Neighbouring threads read whole cache lines.
DEVICE Patch patch_at(Operand operand, u32 index) {
  if (operand.k_major) return (Patch){index % CHUNKS, index / CHUNKS, 0};
  const u32 side = min(operand.lines, 32), inside = index % operand.lines;
  return (Patch){index / operand.lines, inside / side * side + inside % (side / 8) * 8, inside / (side / 8) % 8};
}

// The bytes from a matrix's first element to another.
DEVICE i64 offset(Operand operand, int line, int term) {
  return 2 * (operand.k_major ? line * operand.stride + term : term * operand.stride + line);
}

// The address of a chunk's first term in line 0, and the bytes from a patch's first run to its second.
DEVICE u64 chunk_address(Operand operand, const Tile *tile, Chunk chunk) {
  return operand.is_a ? chunk.a + offset(operand, 0, chunk.a_term) : tile->b + offset(operand, 0, chunk.b_term);
}
DEVICE i64 run_gap(Operand operand) { return offset(operand, 0, operand.k_major ? 8 : 1); }

// A stage holds one fragment after another. Those of A are in order of line, and those of B in order of word.
DEVICE int word_index(Operand operand, int stage, int chunk, u32 line, int word) {
  const u32 together = operand.is_a ? 1 : SUB_GROUP;
  const u32 lines_before = (stage * CHUNKS + chunk) * operand.lines + line / together * together;
  return lines_before * 8 + word * together + line % together;
}

DEVICE void store_patch(Operand operand, int stage, Patch patch, uint4 first, uint4 second) {
  const int stride = word_index(operand, 0, 0, !operand.k_major, operand.k_major);
  uint8 words = (uint8)(first, second);
  if (!operand.k_major) words = as_uint8(as_ushort16(words).s08192a3b4c5d6e7f);
  local uint *to = operand.stages + word_index(operand, stage, patch.chunk, patch.line, patch.word);
  if (stride == 1) *(local uint8 *)to = words;
  else UNROLL for (int w = 0; w < 8; w++) to[w * stride] = words[w];
}

// Whether every run of the tile starts at a whole word, and lies wholly inside the matrix or wholly outside.
DEVICE bool has_whole_runs(Operand operand, u64 address) {
  const bool ragged = !operand.k_major && operand.end % 8 != 0 && operand.first + operand.lines > operand.end;
  return address % 4 == 0 && operand.stride % 2 == 0 && !ragged;
}

// Loads this thread's patches of a whole step. Lines past the matrix only reach sums that are not stored, so they
// repeat the last ones; a thread without a patch repeats another's.
DEVICE void load_whole(const TiledParams *p, const Tile *tile, Operand operand, int step, uint4 (*runs)[2]) {
  UNROLL for (int round = 0; round < ROUNDS(operand.lines); round++) {
    const Patch patch = patch_at(operand, (round * THREADS + thread_index()) % (operand.lines * CHUNKS));
    const int line = min(operand.first + patch.line, operand.end - (operand.k_major ? 1 : 8));
    // The chunks of a dense step are adjacent, which leaves one addition for each thread inside the loop.
    const Chunk chunk = chunk_at(p, tile, CHUNK, step * CHUNKS + (SPARSE_A ? patch.chunk : 0));
    const int term = (SPARSE_A ? 0 : patch.chunk * CHUNK) + 2 * patch.word;
    const u64 address = chunk_address(operand, tile, chunk) + offset(operand, line, term);
    runs[round][0] = vload4(0, (global const uint *)address);
    runs[round][1] = vload4(0, (global const uint *)(address + run_gap(operand)));
  }
}

DEVICE void store_whole(Operand operand, int stage, const uint4 (*runs)[2]) {
  UNROLL for (int round = 0; round < ROUNDS(operand.lines); round++) {
    const u32 index = round * THREADS + thread_index(), patches = operand.lines * CHUNKS;
    if ((round + 1) * THREADS <= patches || index < patches) {
      store_patch(operand, stage, patch_at(operand, index), runs[round][0], runs[round][1]);
    }
  }
}

// The 8 elements at an address, of which `count` exist. The others become zero.
DEVICE uint4 load_run(u64 address, int count) {
  if (count <= 0) return 0;
  if (count >= 8 && address % 4 == 0) return vload4(0, (global const uint *)address);
  ushort8 elements;
  UNROLL for (int e = 0; e < 8; e++) elements[e] = AT(const u16, address, min(e, count - 1));
  return as_uint4(elements & as_ushort8((short8)(0, 1, 2, 3, 4, 5, 6, 7) < (short)min(count, 8)));
}

// Copies any step to the first stage.
DEVICE void copy_step(const TiledParams *p, const Tile *tile, Operand operand, int step) {
  _Pragma("unroll 1") for (u32 index = thread_index(); index < operand.lines * CHUNKS; index += THREADS) {
    const Patch patch = patch_at(operand, index);
    const Chunk chunk = chunk_at(p, tile, CHUNK, step * CHUNKS + patch.chunk);
    const int line = operand.first + patch.line, lines = operand.end - line, terms = chunk.terms - 2 * patch.word;
    const u64 address = chunk_address(operand, tile, chunk) + offset(operand, line, 2 * patch.word);
    uint4 runs[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const int count = operand.k_major ? (lines > 0 ? terms - 8 * r : 0) : (terms > r ? lines : 0);
      runs[r] = load_run(address + r * run_gap(operand), count);
    }
    store_patch(operand, 0, patch, runs[0], runs[1]);
  }
}

DEVICE void multiply_stage(Operand a, Operand b, int stage, Sums sums) {
  UNROLL for (int h = 0; h < 2; h++) {
    FragmentA rows[FRAGMENTS_M];
    UNROLL for (int i = 0; i < FRAGMENTS_M; i++) {
      const local uint *words = a.stages + word_index(a, stage, 2 * turn() + h, part_top() + i * 8, 0);
#if SUB_GROUP == 16
      rows[i] = as_short8(intel_sub_group_block_read_us8((const local ushort *)words));
#else
      rows[i] = as_int8(intel_sub_group_block_read8(words));
#endif
    }
    UNROLL for (int j = 0; j < FRAGMENTS_N; j++) {
      const local uint *words = b.stages + word_index(b, stage, 2 * turn() + h, part_left() + j * SUB_GROUP, 0);
      multiply(rows, as_int8(intel_sub_group_block_read8(words)), sums, j);
    }
  }
}

KERNEL(xmx_staged, TiledParams) {
  SHARED uint a_stages[2 * STAGE_WORDS(TILE_M)] __attribute__((aligned(64)));
  SHARED uint b_stages[2 * STAGE_WORDS(TILE_N)] __attribute__((aligned(64)));
  SHARED float8 meeting[MEETING];

  const ProductParams *q = &p.product;
  const Tile tile = tile_at(&p, block_index());
  const Operand a = {true, A_K_MAJOR, TILE_M, tile.top, p.block_m, A_K_MAJOR ? q->a.row : q->a.col, a_stages};
  const Operand b = {false, B_K_MAJOR, TILE_N, tile.left, q->n, B_K_MAJOR ? q->b.col : q->b.row, b_stages};
  const int steps = (chunk_count(&p, &tile, CHUNK) + CHUNKS - 1) / CHUNKS;
  const bool whole_blocks = !SPARSE_A || (p.block_k % CHUNK == 0 && q->a.batch[1] % 2 == 0);
  const bool whole = whole_blocks && has_whole_runs(a, tile.a) && has_whole_runs(b, tile.b);
  const int whole_steps = whole ? tile.blocks * ((int)p.block_k / CHUNK) / CHUNKS : 0;

  Sums sums = {{0}};
  uint4 a_runs[ROUNDS(TILE_M)][2], b_runs[ROUNDS(TILE_N)][2];
  if (whole_steps > 0) {
    load_whole(&p, &tile, a, 0, a_runs);
    load_whole(&p, &tile, b, 0, b_runs);
    store_whole(a, 0, a_runs);
    store_whole(b, 0, b_runs);
  }
  // The last pass loads its own step again, which spares the loop a branch.
  _Pragma("unroll 1") for (int step = 0; step < whole_steps; step++) {
    load_whole(&p, &tile, a, min(step + 1, whole_steps - 1), a_runs);
    load_whole(&p, &tile, b, min(step + 1, whole_steps - 1), b_runs);
    barrier(CLK_LOCAL_MEM_FENCE);
    multiply_stage(a, b, step & 1, sums);
    store_whole(a, ~step & 1, a_runs);
    store_whole(b, ~step & 1, b_runs);
  }
  _Pragma("unroll 1") for (int step = whole_steps; step < steps; step++) {
    barrier(CLK_LOCAL_MEM_FENCE);
    copy_step(&p, &tile, a, step);
    copy_step(&p, &tile, b, step);
    barrier(CLK_LOCAL_MEM_FENCE);
    multiply_stage(a, b, 0, sums);
  }
  join_turns(meeting, sums);
  store_tile(&p, &tile, sums);
}
