//! Division by a number that the host knows: the host side of `kernels/dense/divisor.cuh`.

use bytemuck::{Pod, Zeroable};

/// The quotient of an `index` below 2^31 is `(index + (index * magic >> 32)) >> shift`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Divisor {
    value: u32,
    magic: u32,
    shift: u32,
}

impl Divisor {
    /// For a `value` from 1 to 2^31.
    pub(super) fn new(value: u64) -> Self {
        let shift = value.next_power_of_two().trailing_zeros();
        let magic = (((1 << shift) - value) << 32) / value + 1;
        Self { value: value as u32, magic: magic as u32, shift }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotients_are_exact_around_every_kind_of_boundary() {
        const LAST: u32 = i32::MAX as u32;
        for value in (1..300).chain([4095, 4096, 50257, 65537, (1 << 30) + 1, LAST]) {
            let Divisor { magic, shift, .. } = Divisor::new(value.into());
            for index in [0, value - 1, value, LAST / value * value - 1, LAST / value * value, LAST] {
                let high = ((u64::from(index) * u64::from(magic)) >> 32) as u32;
                assert_eq!((index + high) >> shift, index / value, "{index} / {value}");
            }
        }
    }
}
