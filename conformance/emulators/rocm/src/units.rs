//! Models of the 16 x 16 x 16 matrix instructions: `D[i][j] = C[i][j] + sum of A[i][k] * B[k][j]`.
//!
//! The places of the elements are those that AMD's Matrix Instruction Calculator prints for each architecture.

use std::array;

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::lanes::Meeting;

/// A kind of matrix unit.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Unit {
    Cdna2,
    Cdna3,
    Rdna3,
    Rdna4,
}

impl Unit {
    /// Which builtins it has, as `EMULATED_UNIT` in `device.h`.
    pub(crate) fn builtins(self) -> u32 {
        match self {
            Self::Cdna2 | Self::Cdna3 => 1,
            Self::Rdna3 => 2,
            Self::Rdna4 => 3,
        }
    }

    /// The lane and the 16-bit slot that hold `A[line][k]`, or `B[k][line]`.
    fn operand(self, line: usize, k: usize) -> (usize, usize) {
        match self {
            Self::Cdna2 | Self::Cdna3 => (16 * (k / 4) + line, k % 4),
            Self::Rdna3 => (line, k),
            Self::Rdna4 => (16 * (k / 4 % 2) + line, 4 * (k / 8) + k % 4),
        }
    }

    /// The lane and the register that hold `C[i][j]` and `D[i][j]`.
    fn sum(self, i: usize, j: usize) -> (usize, usize) {
        match self {
            Self::Cdna2 | Self::Cdna3 => (16 * (i / 4) + j, i % 4),
            Self::Rdna3 => (16 * (i % 2) + j, i / 2),
            Self::Rdna4 => (16 * (i / 8) + j, i % 8),
        }
    }

    /// An operand as `[k][line]`. CDNA 2 takes subnormal numbers for zero.
    unsafe fn gather(self, wave: &[Meeting], of: fn(&Meeting) -> *const u16) -> Result<[[f32; 16]; 16], &'static str> {
        // SAFETY: each lane points at its operand, which has every slot that this unit names.
        let read = |(lane, slot): (usize, usize)| unsafe { *of(&wave[lane]).add(slot) };
        let bits: [u16; 256] = array::from_fn(|at| read(self.operand(at % 16, at / 16)));
        if self == Self::Rdna3 && (0..256).any(|at| read((16 + at % 16, at / 16)) != bits[at]) {
            return Err("the upper half of the wave does not repeat the lower half's operands");
        }
        let mut values = [[0.0; 16]; 16];
        match wave[0].kind {
            Meeting::F16 => bits.map(f16::from_bits).convert_to_f32_slice(values.as_flattened_mut()),
            _ => bits.map(bf16::from_bits).convert_to_f32_slice(values.as_flattened_mut()),
        }
        if self == Self::Cdna2 {
            let least = if wave[0].kind == Meeting::F16 { f16::MIN_POSITIVE.to_f32() } else { f32::MIN_POSITIVE };
            values.as_flattened_mut().iter_mut().filter(|value| value.abs() < least).for_each(|value| *value = 0.0);
        }
        Ok(values)
    }

    /// Carries out the instruction that every lane of a wave has come to.
    ///
    /// # Safety
    ///
    /// Each meeting points at the operands of one of this unit's builtins.
    pub(crate) unsafe fn multiply(self, wave: &[Meeting]) -> Result<(), &'static str> {
        // SAFETY: the contract is the caller's.
        unsafe {
            let (a, b) = (self.gather(wave, |lane| lane.first)?, self.gather(wave, |lane| lane.second)?);
            for i in 0..16 {
                let places: [_; 16] = array::from_fn(|j| self.sum(i, j)).map(|(lane, at)| wave[lane].sums.add(at));
                let mut row = places.map(|place| *place);
                for (a, b) in a.iter().zip(&b) {
                    row.iter_mut().zip(b).for_each(|(sum, b)| *sum += a[i] * b);
                }
                places.iter().zip(row).for_each(|(place, sum)| **place = sum);
            }
        }
        Ok(())
    }
}
