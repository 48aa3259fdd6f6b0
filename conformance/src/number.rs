//! The suite's own arithmetic on element types.

use polygemm::{DType, bf16, f16};

/// `2^exponent`, for an exponent of a normal f64.
pub(crate) fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(((exponent + 1023) as u64) << 52)
}

/// Whether multiplying by `value` only moves the exponent.
pub(crate) fn is_power_of_two(value: f64) -> bool {
    value.is_normal() && value.to_bits() << 12 == 0
}

/// A floating-point format.
#[derive(Clone, Copy)]
pub(crate) struct Format {
    /// Bits of the significand, the hidden one included.
    pub(crate) digits: i32,
    /// The exponent of the largest finite value. That of the smallest normal one is `1 - max_exponent`.
    pub(crate) max_exponent: i32,
}

impl Format {
    /// The format of a type; for an integer type, that of f64.
    pub(crate) fn of(dtype: DType) -> Self {
        let (digits, max_exponent) = match dtype {
            DType::F16 => (11, 15),
            DType::Bf16 => (8, 127),
            DType::F32 => (24, 127),
            _ => (53, 1023),
        };
        Self { digits, max_exponent }
    }

    /// The distance from 1 to the next value.
    pub(crate) fn epsilon(self) -> f64 {
        power_of_two(1 - self.digits)
    }

    pub(crate) fn smallest_normal(self) -> f64 {
        power_of_two(1 - self.max_exponent)
    }

    pub(crate) fn largest(self) -> f64 {
        (2.0 - self.epsilon()) * power_of_two(self.max_exponent)
    }

    /// The nearest value, ties to even, in one rounding.
    pub(crate) fn round(self, value: f64) -> f64 {
        if self.digits == 53 || !value.is_finite() {
            return value;
        }
        let exponent = ((value.to_bits() >> 52) & 0x7ff) as i32 - 1023;
        let spacing = exponent.clamp(1 - self.max_exponent, self.max_exponent + 1) + 1 - self.digits;
        // Next to this number, f64's own spacing is the wanted one, so the addition does the rounding.
        let shift = 1.5 * power_of_two(spacing + 52);
        let rounded = (value + shift) - shift;
        if rounded.abs() > self.largest() { f64::INFINITY.copysign(value) } else { rounded }
    }
}

/// The bits of a value that the type holds exactly.
pub(crate) fn encode(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F64 => value.to_bits(),
        DType::F32 => (value as f32).to_bits().into(),
        DType::F16 => f16::from_f32_const(value as f32).to_bits().into(),
        DType::Bf16 => bf16::from_f32_const(value as f32).to_bits().into(),
        DType::I8 | DType::I32 | DType::I64 => value as i64 as u64,
    }
}

/// The value of an element's bits, which is exact except for a large i64.
pub(crate) fn decode(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F64 => f64::from_bits(bits),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F16 => f16::from_bits(bits as u16).to_f32_const().into(),
        DType::Bf16 => f32::from_bits((bits as u32) << 16).into(),
        DType::I8 | DType::I32 | DType::I64 => integer(dtype, bits) as f64,
    }
}

/// The value of an integer element's bits.
pub(crate) fn integer(dtype: DType, bits: u64) -> i64 {
    let unused = 64 - 8 * dtype.size();
    ((bits << unused) as i64) >> unused
}

/// The bits of the little-endian element that `bytes` starts with.
pub(crate) fn load(dtype: DType, bytes: &[u8]) -> u64 {
    match (dtype.size(), bytes) {
        (1, &[a, ..]) => a.into(),
        (2, &[a, b, ..]) => u16::from_le_bytes([a, b]).into(),
        (4, &[a, b, c, d, ..]) => u32::from_le_bytes([a, b, c, d]).into(),
        _ => u64::from_le_bytes(*bytes.first_chunk().expect("the bytes hold a whole element")),
    }
}

/// Writes an element's bits at the start of `bytes`.
pub(crate) fn store(dtype: DType, bytes: &mut [u8], bits: u64) {
    let source = bits.to_le_bytes();
    // Copies of a fixed length compile to one store.
    match dtype.size() {
        1 => bytes[0] = source[0],
        2 => [bytes[0], bytes[1]] = [source[0], source[1]],
        4 => [bytes[0], bytes[1], bytes[2], bytes[3]] = [source[0], source[1], source[2], source[3]],
        _ => bytes[..8].copy_from_slice(&source),
    }
}

/// Random bits that depend only on the arguments, for data that is too large to keep.
pub(crate) fn noise(seed: u64, index: usize) -> u64 {
    fastrand::Rng::with_seed(seed ^ (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)).u64(..)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_agrees_with_the_conversions_from_f32() {
        for index in 0..200_000 {
            let value = f32::from_bits(noise(1, index) as u32 & if index % 2 == 0 { !0 } else { !0xfff });
            let same = |dtype, other: f64| {
                let ours = Format::of(dtype).round(value.into());
                assert!(ours == other || (ours.is_nan() && other.is_nan()), "{value:e} as {dtype}: {ours:e}");
            };
            same(DType::F16, f16::from_f32(value).into());
            same(DType::Bf16, bf16::from_f32(value).into());
            let wide = f64::from(value) * 1.000_000_123;
            assert!(wide.is_nan() || Format::of(DType::F32).round(wide) == f64::from(wide as f32), "{wide:e}");
        }
    }

    #[test]
    fn rounding_happens_once() {
        // Through f32 this would first become a tie, and then 1.
        assert_eq!(Format::of(DType::Bf16).round(1.0 + power_of_two(-8) + power_of_two(-40)), 1.0 + power_of_two(-7));
    }
}
