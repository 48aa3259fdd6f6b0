// True f32 for grouped.cuh, in three terms. A warpgroup of its own splits each unit where it lies: 16 values of a row
// become their high and their middle terms, and the low ones follow the unit. The others split their part of B in
// registers. The tensor cores sum only one unit at a time.

#if THREE_TERMS
constexpr int SIXTEENS = DEPTH / 64;

DEVICE void split_words(u32 first, u32 second, u32 (&terms)[3][4], int place) {
  split({bits_to_f32(first), bits_to_f32(second)}, terms[0][place], terms[1][place], terms[2][place]);
}

DEVICE void load_vector(u32 (&words)[4], u32 address) {
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(address) : "memory");
}

DEVICE void store_vector(u32 address, const u32 (&r)[4]) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
}

// Values j and j + 4 become neighbours, as they are in the fragments of B.
DEVICE void split_units(const Cursor &cursor) {
  u32 masks[4], shares = 0;
  cursor.read_header(masks);
  UNROLL for (int tile = 0; tile < TILES; tile++) shares += __popc(masks[tile]) * (STRIP * SIXTEENS);
  shares = __shfl_sync(~0u, shares, 0);
  _Pragma("unroll 1") for (u32 share = threadIdx.x % 128; share < shares; share += 128) {
    const u32 unit = cursor.end() - (share / (STRIP * SIXTEENS) + 1) * UNIT_PITCH;
    const u32 offset = share % STRIP * DEPTH + share / STRIP % SIXTEENS * 64;
    u32 values[4][4], terms[3][4];
    UNROLL for (int i = 0; i < 4; i++) load_vector(values[i], unit + (swizzled<DEPTH>(offset) ^ 16 * i));
    UNROLL for (int half = 0; half < 2; half++) {
      UNROLL for (int j = 0; j < 4; j++) split_words(values[2 * half][j], values[2 * half + 1][j], terms, j);
      store_vector(unit + (swizzled<DEPTH>(offset) ^ 16 * half), terms[0]);
      store_vector(unit + (swizzled<DEPTH>(offset) ^ 16 * half + 32), terms[1]);
      store_vector(unit + UNIT_BYTES + (swizzled<DEPTH / 2>(offset / 2) ^ 16 * half), terms[2]);
    }
  }
  fence_async_shared();
  __syncwarp();
  if (lane_index() == 0) barrier_arrive(cursor.split());
}

DEVICE void multiply(Sum (&sums)[SPANS][SLICES * 8], const Cursor &cursor, u32 tiles) {
  u32 masks[4], dense[TILES][SIXTEENS][3][4];
  cursor.read_header(masks);
  UNROLL for (int i = 0; i < TILES * DEPTH_STEPS; i++) {
    const int tile = i / DEPTH_STEPS, k = i % DEPTH_STEPS;
    u32 fragment[4];
    load_tile_fragment(fragment, cursor.start() + tiles, tile, k);
    UNROLL for (int j = 0; j < 2; j++) split_words(fragment[j], fragment[j + 2], dense[tile][k / 2], k % 2 * 2 + j);
  }
  // The compiler would put off splitting until the tensor cores wait for it.
  UNROLL for (int i = 0; i < TILES * SIXTEENS * 12; i++) {
    asm volatile("" : "+r"(dense[i / 12 / SIXTEENS][i / 12 % SIXTEENS][i / 4 % 3][i % 4])::"memory");
  }
  barrier_wait(cursor.split(), cursor.parity);
  u32 unit = describe_operand<DEPTH>(cursor.end() - UNIT_PITCH);
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    const u32 mask = __shfl_sync(~0u, masks[tile], 0);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      if (!(mask >> strip & 1)) continue;
      float part[STRIP / 2];
      wgmma_fence();
      UNROLL for (int i = 0; i < 6 * SIXTEENS; i++) {
        const int k = i % SIXTEENS, term = term_in(i / SIXTEENS, 1);
        const u64 values = term < 2 ? described<DEPTH>(unit + 4 * k + 2 * term) : described<DEPTH / 2>(unit + UNIT_BYTES / 16 + 2 * k);
        wgmma_held<STRIP, 0>(part, dense[tile][k][term_in(i / SIXTEENS, 0)], values, i > 0);
      }
      wgmma_commit();
      wgmma_wait<0>();
      pin(part);
      UNROLL for (int i = 0; i < STRIP / 2; i++) sums[0][strip * STRIP / 2 + i] += part[i];
      unit -= UNIT_PITCH / 16;
    }
  }
}
#endif
