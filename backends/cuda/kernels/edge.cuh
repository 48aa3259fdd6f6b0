// The last bytes of a matrix. A cp.async of 16 bytes counts as a read of all of them, however few it keeps, so it must
// not be given a vector that goes past the end of an allocation. It follows warp.cuh.

// As `copy_async<16>`, from a matrix that ends `left` bytes after `from`.
DEVICE void copy_before_end(u32 to, u64 from, u32 valid, i64 left) {
  if (valid == 0 || left >= 16) return copy_async<16>(to, from, valid);
  // The whole block waits for these loads, so they go side by side.
  u32 words[4] = {};
  constexpr u32 PIECE = IN_BYTES < 4 ? IN_BYTES : 4;
  UNROLL for (u32 byte = 0; byte < 16 - IN_BYTES; byte += PIECE) {
    if (byte < valid) words[byte / 4] |= (u32)AT(const Bits<PIECE>::Type, from + byte, 0) << byte % 4 * 8;
  }
  *(uint4 *)__cvta_shared_to_generic(to) = {words[0], words[1], words[2], words[3]};
}
