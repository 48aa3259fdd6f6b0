// Division by a number that the host knows, as a multiplication. `divisor.rs` makes the constants.

struct Divisor {
  u32 value, magic, shift;
};

// Divides `index`, which is below 2^31, in place, and returns the remainder.
DEVICE u32 take(u32 &index, const Divisor &by) {
  const u32 quotient = (__umulhi(index, by.magic) + index) >> by.shift, remainder = index - quotient * by.value;
  index = quotient;
  return remainder;
}
