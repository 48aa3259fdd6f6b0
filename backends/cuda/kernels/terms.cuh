// An f32 as the exact sum of three bf16 terms, of whose nine products six matter at f32's precision.
//
// Values are first scaled by 2^23, which makes every term of even a subnormal a normal bf16. What cannot be split, an
// infinity, a NaN or a huge value, ends in a sum that is not finite; kernels take such sums again in plain f32.

constexpr float SCALE = 0x1p23f, UNSCALE = 0x1p-46f;

// The three terms of two values, largest first.
DEVICE void split(float2 pair, u32 &high, u32 &middle, u32 &low) {
  float x = pair.x * SCALE, y = pair.y * SCALE;
  high = round_pair<BF16>(x, y);
  x -= bits_to_f32(high << 16), y -= bits_to_f32(high & 0xffff0000);
  middle = round_pair<BF16>(x, y);
  x -= bits_to_f32(middle << 16), y -= bits_to_f32(middle & 0xffff0000);
  low = __byte_perm(f32_to_bits(x), f32_to_bits(y), 0x7632);
}

// Which term of the left (0) or the right (1) operand is in each of the six products. Tensor cores truncate as they
// add, so the smallest come first.
DEVICE constexpr int term_in(int product, int side) { return (side ? 0x010120 : 0x001102) >> 4 * product & 3; }
