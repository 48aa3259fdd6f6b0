// How a warpgroup of grouped.cuh adds the products of one stage. `own_offset` finds its part of the tiles or the header.
// Registers cannot be indexed at run time, so each strip has its own instructions, and passing over those costs
// about 20 cycles. The compiler ends a group of instructions at every branch, so each unit's are a group of their own.

constexpr int TILE_N = SPANS * SPAN_STEP;
constexpr int TILE_BYTES = TILE_N * DEPTH, UNIT_BYTES = STRIP * DEPTH;
constexpr int UNIT_PITCH = THREE_TERMS ? UNIT_BYTES * 3 / 2 : UNIT_BYTES;
constexpr int DEPTH_STEPS = DEPTH / 32;
// The tiles that share their lines.
constexpr int JOINED = DENSE_LINE / DEPTH;

static_assert(DENSE_K || SPAN_STEP % PANEL_COLUMNS == 0, "each span starts a panel");

// A descriptor from its lower word, which is all that changes.
template <int LINE> DEVICE u64 described(u32 low) { return describe_operand<LINE>(0) >> 32 << 32 | low; }

#if HELD
// Every warpgroup has all strips and a part of the columns. It holds a tile in registers for all units that use it.
// The header has a mask of strips for each tile, and units come tile by tile.
constexpr int HEADER_WORDS = TILES;

DEVICE u32 own_offset(u32 warp) {
  // The shuffle keeps the compiler from working the offset out again at every step.
  return __shfl_sync(~0u, dense_lane_offset(warp * 16), lane_index());
}

DEVICE void load_tile_fragment(u32 (&fragment)[4], u32 tiles, int tile, int step) {
  load_dense(fragment, tiles + tile / JOINED * JOINED * TILE_BYTES, tile % JOINED * DEPTH_STEPS + step);
}

#if !THREE_TERMS
DEVICE void multiply(Sum (&sums)[SPANS][SLICES * 8], const Cursor &cursor, u32 tiles) {
  u32 masks[4], fragments[TILES][DEPTH_STEPS][SPANS][4];
  cursor.read_header(masks);
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    UNROLL for (int k = 0; k < DEPTH_STEPS; k++) {
      UNROLL for (int span = 0; span < SPANS; span++) {
        load_tile_fragment(fragments[tile][k][span], cursor.start() + tiles + span * SPAN_STEP * DENSE_LINE, tile, k);
      }
    }
  }
  u32 unit = describe_operand<DEPTH>(cursor.end() - UNIT_BYTES);
  UNROLL for (int tile = 0; tile < TILES; tile++) {
    const u32 mask = __shfl_sync(~0u, masks[tile], 0);
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      if (!(mask >> strip & 1)) continue;
      wgmma_fence();
      UNROLL for (int k = 0; k < DEPTH_STEPS; k++) {
        UNROLL for (int span = 0; span < SPANS; span++) {
          const u64 values = described<DEPTH>(unit + 2 * k);
          wgmma_held<STRIP, 0>(sums[span] + strip * STRIP / 2, fragments[tile][k][span], values, true);
        }
      }
      wgmma_commit();
      unit -= UNIT_BYTES / 16;
    }
  }
  wgmma_wait<0>();
}
#endif
#else
// Every warpgroup has all columns and strips of its own, and passes each strip once for all tiles of a stage. Its four
// words of the header have a mask of TILES bits for each strip, and then the bytes of the earlier warpgroups' units.
// Units come strip by strip, the last tile first.
constexpr int HEADER_WORDS = 4 * WARPGROUPS;
constexpr int SWIZZLE = DENSE_K ? DENSE_LINE : 128;

DEVICE u32 own_offset(u32 warp) { return warp / 4 * 16; }

DEVICE void multiply(Sum (&sums)[SPANS][SLICES * 8], const Cursor &cursor, u32 own) {
  u32 words[4];
  cursor.read_header(words, own);
  UNROLL for (int i = 0; i < 4; i++) words[i] = __shfl_sync(~0u, words[i], 0);
  u32 unit = describe_operand<DEPTH>(cursor.end() - UNIT_BYTES - words[3]);
  const u32 first = describe_operand<SWIZZLE>(cursor.start());
  UNROLL for (int strip = 0; strip < STRIPS; strip++) {
    u32 mask = words[strip / (32 / TILES)] >> strip % (32 / TILES) * TILES & (1 << TILES) - 1;
    _Pragma("unroll 1") while (mask) {
      const u32 tile = TILES == 1 ? 0 : 31 - __clz(mask);
      mask = TILES == 1 ? 0 : mask ^ 1 << tile;
      const u32 start = first + tile * (DEPTH / 16) + tile / JOINED * ((TILE_N - 1) * DENSE_LINE / 16);
      wgmma_fence();
      UNROLL for (int k = 0; k < DEPTH_STEPS; k++) {
        UNROLL for (int span = 0; span < SPANS; span++) {
          const u32 dense = start + (span * 64 * DENSE_LINE + k * (DENSE_K ? 32 : 16 * 128)) / 16;
          wgmma<STRIP, !DENSE_K, 0>(sums[span] + strip * STRIP / 2, described<SWIZZLE>(dense), described<DEPTH>(unit + 2 * k), true);
        }
      }
      wgmma_commit();
      unit -= UNIT_BYTES / 16;
    }
  }
  wgmma_wait<0>();
}
#endif
