// The block-sparse product in plain arithmetic, for blocks that tensor cores cannot take: any size, type and strides.
//
// A team of ACROSS threads covers the columns, OWN to a thread, and the teams take GROUP terms in turn. Values are read
// GROUP at a time. So is B with DENSE_GROUPS; without, it is read ABREAST columns at a time.

constexpr int WARPS = THREADS / 32, ACROSS = COLUMNS / OWN, TEAMS = THREADS / ACROSS;

DEVICE Sum widened(u64 bits) {
#if IN_TYPE == F64
  return __longlong_as_double(bits);
#elif IN_TYPE == I8
  return (i8)bits;
#else
  return IN_TYPE == F32 ? bits_to_f32(bits) : IN_TYPE == F16 ? f16_to_f32(bits) : bf16_to_f32(bits);
#endif
}

// COUNT neighbouring elements, in one access.
template <int COUNT> DEVICE void load_elements(Sum *to, int stride, u64 address) {
  constexpr int BYTES = COUNT * IN_BYTES, WORD = IN_BYTES == 8 ? 8 : BYTES < 4 ? BYTES : 4;
  struct alignas(BYTES) Words {
    typename Bits<WORD>::Type words[BYTES / WORD];
  };
  const Words found = *(const Words *)__cvta_global_to_generic(address);
  UNROLL for (int i = 0; i < COUNT; i++) to[i * stride] = widened(found.words[i * IN_BYTES / WORD] >> i * IN_BYTES % WORD * 8);
}

// The place in the tile of this thread's `own`th column.
DEVICE int column_of(int own) { return (own / ABREAST * ACROSS + threadIdx.x % ACROSS) * ABREAST + own % ABREAST; }

KERNEL(bsr_scalar, RunParams) {
  SHARED Sum shares[WARPS][ROWS][COLUMNS + 1];
  const Matrix &b = p.product.b;
  const Tile tile = tile_at(p, blockIdx.x);
  // What lies past the tile's end repeats its last row or columns, and is not stored.
  const int rows = BLOCK_M % ROWS == 0 ? ROWS : BLOCK_M - tile.top, columns = min(p.product.n - tile.left, (i64)COLUMNS);
  u64 starts[OWN / ABREAST];
  UNROLL for (int i = 0; i < OWN / ABREAST; i++) {
    starts[i] = tile.dense + min(column_of(i * ABREAST), columns - ABREAST) * b.col * IN_BYTES;
  }
  wait_for_predecessor();
  release_successor();

  Sum sums[ROWS][OWN] = {};
  constexpr int AT_ONCE = GROUP * (ROWS + OWN) <= 16 ? 4 : GROUP * (ROWS + OWN) <= 32 ? 2 : 1;
  _Pragma("unroll AT_ONCE") for (u32 term = threadIdx.x / ACROSS * GROUP; term < tile.run.blocks * BLOCK_K; term += TEAMS * GROUP) {
    const i64 first = dense_row_inside(p, tile.run, term);
    Sum dense[GROUP * OWN], values[ROWS][GROUP];
    UNROLL for (int i = 0; i < OWN / ABREAST; i++) {
      if (DENSE_GROUPS) load_elements<GROUP>(dense + i, OWN, starts[i] + first * IN_BYTES);
      UNROLL for (int k = 0; !DENSE_GROUPS && k < GROUP; k++) {
        load_elements<ABREAST>(dense + k * OWN + i * ABREAST, 1, starts[i] + (first + k) * b.row * IN_BYTES);
      }
    }
    UNROLL for (int row = 0; row < ROWS; row++) load_elements<GROUP>(values[row], 1, value_address(p, tile, min(row, rows - 1), term));
    UNROLL for (int k = 0; k < GROUP; k++) {
      UNROLL for (int i = 0; i < ROWS * OWN; i++) {
        Sum &sum = sums[i / OWN][i % OWN];
        sum = add_product(values[i / OWN][k], dense[k * OWN + i % OWN], sum);
      }
    }
  }

  UNROLL for (int i = 0; i < ROWS * OWN; i++) {
    Sum sum = sums[i / OWN][i % OWN];
    UNROLL for (int distance = ACROSS; distance < 32; distance *= 2) sum = add(sum, __shfl_xor_sync(~0u, sum, distance));
    if (lane_index() < ACROSS) shares[threadIdx.x / 32][i / OWN][column_of(i % OWN)] = sum;
  }
  sync_block();
  store_tile(p, tile, [&](Element element) {
    Sum sum = shares[0][element.row()][element.column()];
    UNROLL for (int warp = 1; warp < WARPS; warp++) sum = add(sum, shares[warp][element.row()][element.column()]);
    return sum;
  });
}
