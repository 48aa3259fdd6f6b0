// The last bytes of a matrix. A cp.async of 16 bytes counts as a read of all of them, however few it keeps, so it must
// not be given a vector that goes past the end of an allocation. It follows warp.cuh.

// As `copy_async<16>`, from a matrix that ends `left` bytes after `from`.
DEVICE void copy_before_end(u32 to, u64 from, u32 valid, i64 left) {
  if (valid == 0 || left >= 16) return copy_async<16>(to, from, valid);
  u8 *const bytes = (u8 *)__cvta_shared_to_generic(to);
  _Pragma("unroll 1") for (u32 i = 0; i < 16; i++) bytes[i] = i < valid ? AT(const u8, from, i) : 0;
}
