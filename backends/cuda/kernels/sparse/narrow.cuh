// The block-sparse product for a few columns, which is as fast as the values can be read.
//
// Values go straight into registers, 16 bytes to a lane. That leaves a chunk's terms in another order than `mma` names
// them, which does no harm, because B is read in the same order. The warps of a block take turns along the run.

constexpr int WARPS = THREADS / 32;
// Terms of the four lanes that share a row.
constexpr int CHUNK = 4 * VECTOR;
// The chunks that a warp loads at a time.
constexpr int CHUNKS = 2;
// The bytes of values that go to L2 while the predecessor ends. More would hold up its last loads.
constexpr u32 EARLY_BYTES = 16 << 10;
// A lane has one column of each 8.
constexpr int LANE_COLUMNS = COLUMNS / 8;

// These are volatile so that they stay behind `wait_for_predecessor`.
template <bool REUSED> DEVICE void load_vector(u32 (&r)[4], u64 address) {
  if (REUSED) {
    asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "l"(address));
  } else {
    asm volatile("ld.global.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "l"(address));
  }
}

// VECTOR terms of one column of B, into zeroed registers.
DEVICE void load_terms(u32 (&r)[4], const Matrix &b, u64 dense, i64 row, int column) {
  const u64 address = dense + (row * (DENSE_VECTORS ? 1 : b.row) + column * b.col) * IN_BYTES;
  if (DENSE_VECTORS) load_vector<true>(r, address);
  UNROLL for (int i = 0; !DENSE_VECTORS && i < VECTOR; i++) {
    r[i * IN_BYTES / 4] |= (u32)AT(const typename Bits<IN_BYTES>::Type, address, i * b.row) << i * IN_BYTES % 4 * 8;
  }
}

KERNEL(bsr_narrow, RunParams) {
  SHARED Sum shares[WARPS][COLUMNS][ROWS + 4];
  const u32 warp = threadIdx.x / 32, line = lane_index() / 4, quarter = lane_index() % 4;
  const Tile tile = tile_at(p, blockIdx.x);
  const int columns = min(p.product.n - tile.left, (i64)COLUMNS);
  u32 term = warp * CHUNKS * CHUNK + quarter * VECTOR;
  i32 dense_rows[CHUNKS];
  UNROLL for (int c = 0; c < CHUNKS; c++) dense_rows[c] = dense_row(p, tile.run, term + c * CHUNK);
  if (PACKED && threadIdx.x < min(tile.run.blocks, EARLY_BYTES / (ROWS * BLOCK_K * IN_BYTES))) {
    prefetch_bytes(value_address(p, tile, 0, threadIdx.x * BLOCK_K), min(ROWS, BLOCK_M - tile.top) * BLOCK_K * IN_BYTES);
  }
  wait_for_predecessor();
  release_successor();

  Sum sums[ROWS / 16][LANE_COLUMNS][4] = {};
  _Pragma("unroll 1") while (term - quarter * VECTOR < tile.run.blocks * BLOCK_K) {
    u32 values[CHUNKS][ROWS / 8][4] = {}, dense[CHUNKS][LANE_COLUMNS][4] = {};
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      if (dense_rows[c] < 0) continue;
      UNROLL for (int i = 0; i < ROWS / 8; i++) {
        const u32 row = i * 8 + line;
        if (BLOCK_M % ROWS != 0 && tile.top + row >= BLOCK_M) continue;
        load_vector<false>(values[c][i], value_address(p, tile, row, term + c * CHUNK));
      }
      UNROLL for (int j = 0; j < LANE_COLUMNS; j++) {
        const int column = j * 8 + line;
        if (column < columns) load_terms(dense[c][j], p.product.b, tile.dense, dense_rows[c], column);
      }
    }
    term += WARPS * CHUNKS * CHUNK;
    UNROLL for (int c = 0; c < CHUNKS; c++) dense_rows[c] = dense_row(p, tile.run, term + c * CHUNK);
    UNROLL for (int c = 0; c < CHUNKS; c++) {
      UNROLL for (int i = 0; i < ROWS / 16; i++) {
        UNROLL for (int j = 0; j < LANE_COLUMNS; j++) {
          const u32 *upper = values[c][2 * i], *lower = values[c][2 * i + 1], *b = dense[c][j];
          UNROLL for (int k = 0; k < 4; k += 2) mma(sums[i][j], {upper[k], lower[k], upper[k + 1], lower[k + 1]}, b[k], b[k + 1]);
        }
      }
    }
  }

  UNROLL for (int i = 0; i < ROWS / 16; i++) {
    UNROLL for (int j = 0; j < LANE_COLUMNS; j++) {
      UNROLL for (int s = 0; s < 4; s++) shares[warp][j * 8 + quarter * 2 + s % 2][i * 16 + s / 2 * 8 + line] = sums[i][j][s];
    }
  }
  sync_block();
  store_tile(p, tile, [&](Element element) {
    const u32 row = element.row(), column = element.column();
    Sum sum = shares[0][column][row];
    UNROLL for (int w = 1; w < WARPS; w++) sum = add(sum, shares[w][column][row]);
    return sum;
  });
}
