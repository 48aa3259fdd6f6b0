// Writes a block-sparse matrix out in full, a row to a warp: first zeros, then the values in pieces of PIECE bytes.

struct ExpandParams {
  Matrix values;
  u64 crow, col, to;
  u32 rows, pitch;
};

struct alignas(PIECE) Bytes {
  typename Bits<(PIECE < 4 ? PIECE : 4)>::Type words[(PIECE + 3) / 4];
};

KERNEL(bsr_expand, ExpandParams) {
  constexpr u32 TERMS = PIECE / IN_BYTES, ACROSS = BLOCK_K / TERMS, AT_ONCE = 8;
  const u32 row = min(blockIdx.x * (THREADS / 32) + threadIdx.x / 32, p.rows);
  if (row == p.rows) return;
  const u32 first = AT(const u32, p.crow, row / BLOCK_M), pieces = (AT(const u32, p.crow, row / BLOCK_M + 1) - first) * ACROSS;
  const u64 line = p.to + (u64)row * p.pitch, values = p.values.address + row % BLOCK_M * p.values.row * IN_BYTES;
  wait_for_predecessor();
  release_successor();

  for (u32 vector = lane_index(); vector < p.pitch / 16; vector += 32) AT(uint4, line, vector) = {};
  __syncwarp();
  for (u32 piece = lane_index(); piece < pieces; piece += 32 * AT_ONCE) {
    Bytes found[AT_ONCE];
    u32 places[AT_ONCE];
    UNROLL for (u32 i = 0; i < AT_ONCE && piece + 32 * i < pieces; i++) {
      const u32 block = first + (piece + 32 * i) / ACROSS, inside = (piece + 32 * i) % ACROSS;
      found[i] = AT(const Bytes, values + (block * p.values.batch[1] + inside * TERMS * p.values.col) * IN_BYTES, 0);
      places[i] = AT(const u32, p.col, block) * ACROSS + inside;
    }
    UNROLL for (u32 i = 0; i < AT_ONCE && piece + 32 * i < pieces; i++) AT(Bytes, line, places[i]) = found[i];
  }
}
