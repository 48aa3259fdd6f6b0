//! Element types.

use std::{fmt, str::FromStr};

use bytemuck::{CheckedBitPattern, NoUninit, Pod};
use half::{bf16, f16};

use crate::Error;

/// The type of a matrix element, key or index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum DType {
    /// IEEE binary32.
    #[default]
    F32 = 0,
    /// IEEE binary64.
    F64 = 1,
    /// IEEE binary16.
    F16 = 2,
    /// The upper half of a binary32.
    Bf16 = 3,
    /// Signed 8-bit integer.
    I8 = 4,
    /// Signed 32-bit integer.
    I32 = 5,
    /// Signed 64-bit integer, for keys, tags and counters.
    I64 = 6,
}

impl DType {
    /// Every type, in the order of their codes.
    pub const ALL: [Self; 7] = [Self::F32, Self::F64, Self::F16, Self::Bf16, Self::I8, Self::I32, Self::I64];

    /// Bytes per element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::I8 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// The lower-case name that files and messages use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F64 => "f64",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::I8 => "i8",
            Self::I32 => "i32",
            Self::I64 => "i64",
        }
    }

    /// Whether this is f16 or bf16.
    #[inline]
    pub const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    /// The output types of a product of this type; empty if products do not take it.
    #[inline]
    pub const fn outputs(self) -> &'static [Self] {
        match self {
            Self::F32 => &[Self::F32],
            Self::F64 => &[Self::F64],
            Self::F16 => &[Self::F16, Self::F32],
            Self::Bf16 => &[Self::Bf16, Self::F32],
            Self::I8 => &[Self::I32, Self::F16, Self::Bf16, Self::F32],
            Self::I32 | Self::I64 => &[],
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            Error::invalid("type", format!("{text:?} is not one of {}", Self::ALL.map(Self::name).join(", ")))
        })
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that has a [`DType`].
pub trait Element: sealed::Sealed + Pod + Send + Sync + fmt::Debug + PartialEq {
    /// This type's code.
    const DTYPE: DType;

    /// This value as an f64, which is exact except for a large i64.
    fn to_f64(self) -> f64;

    /// The nearest value of a floating-point type. Integers truncate and saturate.
    fn from_f64(value: f64) -> Self;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*; |$value:ident| $widen:expr, $narrow:expr) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn to_f64(self) -> f64 {
                let $value = self;
                $widen
            }

            #[inline]
            fn from_f64($value: f64) -> Self {
                $narrow
            }
        }
    )*};
}
elements!(f32 => F32, f64 => F64, i8 => I8, i32 => I32, i64 => I64; |value| value as f64, value as Self);
elements!(f16 => F16, bf16 => Bf16; |value| f64::from(value), Self::from_f32(rounded_to_odd(value)));

/// The f32 itself, or else its neighbour with an odd last bit, which a narrower type then rounds as it would `value`.
/// The `half` crate's own conversion drops the low bits that decide a near tie.
#[inline]
fn rounded_to_odd(value: f64) -> f32 {
    let near = value as f32;
    match f64::from(near).partial_cmp(&value) {
        Some(std::cmp::Ordering::Less) if near.to_bits().is_multiple_of(2) => near.next_up(),
        Some(std::cmp::Ordering::Greater) if near.to_bits().is_multiple_of(2) => near.next_down(),
        _ => near,
    }
}

/// Evaluates an expression with a type alias bound to the [`Element`] of a run-time [`DType`].
///
/// ```
/// use polygemm_core::{DType, with_element};
/// assert_eq!(with_element!(DType::Bf16, T => size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $alias:ident => $body:expr) => {
        $crate::with_element!(@each $dtype, $alias, $body,
            F32 f32, F64 f64, F16 $crate::f16, Bf16 $crate::bf16, I8 i8, I32 i32, I64 i64)
    };
    (@each $dtype:expr, $alias:ident, $body:expr, $($variant:ident $rust:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $alias = $rust;
                $body
            })*
        }
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_tie_is_rounded_once() {
        for (value, nearest) in
            [(124.25 + 3e-5, 124.5), (124.25 + 1e-12, 124.5), (124.25, 124.0), (124.75 - 1e-12, 124.5)]
        {
            assert_eq!(<bf16 as Element>::from_f64(value).to_f64(), nearest);
            assert_eq!(<bf16 as Element>::from_f64(-value).to_f64(), -nearest);
        }
        assert_eq!(<f16 as Element>::from_f64(2049.0 + 1e-9).to_f64(), 2050.0);
        assert_eq!(<bf16 as Element>::from_f64(1e300), bf16::INFINITY);
    }
}
