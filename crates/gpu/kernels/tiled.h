// The portable product, for any type, strides and alignment. A block sums a TILE_M x TILE_N tile through shared memory.
//
// With SPARSE, a tile lies inside one block row, and its terms are those of that row's blocks, one after another.
// A dense matrix is a single block.

#define SIDE 4
#define TILE_K 16
// Unrolled further, the loads move so far ahead that Arc A-series runs out of registers, and for integers MI200 too.
#if IN_TYPE == I8
#define UNROLL_TERMS _Pragma("unroll 1")
#else
#define UNROLL_TERMS _Pragma("unroll 8")
#endif

// Fills `tile[term][line]` for `width` lines, of which the first `lines` exist; what does not exist becomes zero.
// `term_at` holds each term's offset. Neighbouring threads read along the contiguous axis.
DEVICE void stage(LOCAL Sum *tile, int width, u64 address, i64 line_stride, i64 lines, LOCAL const i64 *term_at,
                  i64 terms) {
  for (int index = thread_index(); index < width * TILE_K; index += THREADS) {
    int line = line_stride == 1 ? index % width : index / TILE_K;
    int term = line_stride == 1 ? index / width : index % TILE_K;
    bool exists = line < lines && term < terms;
    tile[term * (width + 1) + line] = exists ? load_operand(address, line * line_stride + term_at[term]) : 0;
  }
}

KERNEL(tiled, TiledParams) {
  SHARED Sum a_tile[TILE_K * (TILE_M + 1)];
  SHARED Sum b_tile[TILE_K * (TILE_N + 1)];
  SHARED i64 a_term[TILE_K];
  SHARED i64 b_term[TILE_K];

  const ProductParams *q = &p.product;
  const int bytes = TYPE_BYTES(IN_TYPE), thread = thread_index();
  const int row = thread / (TILE_N / SIDE), col = thread % (TILE_N / SIDE);
  const i64 parts = (p.block_m + TILE_M - 1) / TILE_M;
  const i64 tiles_m = q->m / p.block_m * parts, tiles_n = (q->n + TILE_N - 1) / TILE_N;

  for (i64 tile = block_index(); tile < tiles_m * tiles_n * q->count; tile += block_count()) {
    const Entry entry = entry_at(q, tile / (tiles_m * tiles_n));
    const i64 block_row = tile / tiles_n % tiles_m / parts;
    const i64 top = tile / tiles_n % parts * TILE_M, left = tile % tiles_n * TILE_N;
#if SPARSE
    const i64 first = AT(const u32, p.crow, block_row);
    const i64 terms = (AT(const u32, p.crow, block_row + 1) - first) * p.block_k;
    const u64 a = q->a.address + top * q->a.row * bytes;
#else
    const i64 terms = q->k;
    const u64 a = matrix_at(&q->a, entry, bytes) + top * q->a.row * bytes;
#endif
    const u64 b = matrix_at(&q->b, entry, bytes) + left * q->b.col * bytes;

    Sum sums[SIDE][SIDE] = {{0}};
    for (i64 done = 0; done < terms; done += TILE_K) {
      if (thread < TILE_K && done + thread < terms) {
#if SPARSE
        const i64 block = first + (done + thread) / p.block_k, inside = (done + thread) % p.block_k;
        a_term[thread] = block * q->a.batch[1] + inside * q->a.col;
        b_term[thread] = (AT(const u32, p.col, block) * p.block_k + inside) * q->b.row;
#else
        a_term[thread] = (done + thread) * q->a.col;
        b_term[thread] = (done + thread) * q->b.row;
#endif
      }
      sync_block();
      stage(a_tile, TILE_M, a, q->a.row, p.block_m - top, a_term, terms - done);
      stage(b_tile, TILE_N, b, q->b.col, q->n - left, b_term, terms - done);
      sync_block();
      UNROLL_TERMS for (int term = 0; term < TILE_K; term++) {
        UNROLL for (int i = 0; i < SIDE; i++) {
          UNROLL for (int j = 0; j < SIDE; j++) {
            sums[i][j] = add_product(a_tile[term * (TILE_M + 1) + row + i * (TILE_M / SIDE)],
                                     b_tile[term * (TILE_N + 1) + col + j * (TILE_N / SIDE)], sums[i][j]);
          }
        }
      }
    }

    // Each thread parks its first row of sums in shared memory and moves the others up, so that the long epilogue can
    // stay a loop.
    const Targets at = targets_at(&q->epilogue, entry);
    sync_block();
    _Pragma("unroll 1") for (int i = 0; i < SIDE; i++) {
      UNROLL for (int j = 0; j < SIDE; j++) {
        b_tile[j * THREADS + thread] = sums[0][j];
        UNROLL for (int next = 1; next < SIDE; next++) sums[next - 1][j] = sums[next][j];
      }
      const i64 inside = top + row + i * (TILE_M / SIDE), end = inside < p.block_m ? q->n : 0;
      _Pragma("unroll 1") for (int j = 0; j < SIDE; j++) {
        const i64 column = left + col + j * (TILE_N / SIDE);
        if (column >= end) break;
        store_result(&q->epilogue, &at, block_row * p.block_m + inside, column, b_tile[j * THREADS + thread]);
      }
    }
  }
}
