//! 128-bit vectors through the `wide` crate: SSE2, NEON, or plain numbers where the target has neither.

use std::{array, mem::transmute_copy};

use bytemuck::cast;
use polygemm_core::{
    DType::{Bf16, F16, F32, F64},
    bf16, f16,
};
use wide::{f32x4, f64x2, i16x8, i32x4};

use super::Isa;

pub(crate) struct Portable;

type V = i32x4;

/// Evaluates an expression with the named vectors seen as lanes of `T`, and another for i32 if it differs.
macro_rules! in_lanes {
    ($lane:ident, |$($v:ident),*| $float:expr, $integer:expr) => {
        match $lane::DTYPE {
            F32 => {
                $(let $v: f32x4 = cast($v);)*
                cast($float)
            }
            F64 => {
                $(let $v: f64x2 = cast($v);)*
                cast($float)
            }
            _ => $integer,
        }
    };
}

impl Isa for Portable {
    type V = V;

    operations! {
        fn load(from: *const u8) -> V {
            from.cast::<V>().read_unaligned()
        }
        fn store(to: *mut u8, v: V) {
            to.cast::<V>().write_unaligned(v)
        }
        fn load_bytes(from: *const u8, bytes: usize) -> V {
            cast(padded::<16>(from, bytes))
        }
        fn load_words(from: *const u8, bytes: usize) -> V {
            if bytes == 16 {
                return Self::load(from);
            }
            V::from_array(array::from_fn(|i| if 4 * i < bytes { from.cast::<i32>().add(i).read_unaligned() } else { 0 }))
        }
        fn store_words(to: *mut u8, v: V, bytes: usize) {
            if bytes == 16 {
                return Self::store(to, v);
            }
            for i in (0..3).filter(|i| 4 * i < bytes) {
                to.cast::<i32>().add(i).write_unaligned(v.to_array()[i]);
            }
        }

        fn splat<T>(value: T) -> V {
            match T::DTYPE {
                F64 => cast(f64x2::splat(transmute_copy(&value))),
                _ => V::splat(transmute_copy(&value)),
            }
        }
        fn add<T>(a: V, b: V) -> V {
            in_lanes!(T, |a, b| a + b, a + b)
        }
        fn mul<T>(a: V, b: V) -> V {
            in_lanes!(T, |a, b| a * b, a * b)
        }
        fn mul_add<T>(sum: V, a: V, b: V) -> V {
            in_lanes!(T, |sum, a, b| a.mul_add(b, sum), sum + a * b)
        }
        fn relu<T>(v: V) -> V {
            in_lanes!(T, |v| v.to_array().map(|x| if x < 0.0 { 0.0 } else { x }), v.max(V::ZERO))
        }
        fn totals<T>(four: [V; 4]) -> V {
            let mut square = [V::ZERO; 16];
            square[..4].copy_from_slice(&four);
            Self::transpose::<T>(&mut square);
            let half = Self::add::<T>(square[0], square[1]);
            if T::DTYPE == F64 { half } else { Self::add::<T>(half, Self::add::<T>(square[2], square[3])) }
        }
        fn dot_pairs(sum: V, a: V, b: V) -> V {
            sum + i16x8::dot(cast(a), cast(b))
        }
        fn i32_to_f32(v: V) -> V {
            cast(v.round_float())
        }
        fn div(a: V, b: V) -> V {
            cast(cast::<V, f32x4>(a) / cast::<V, f32x4>(b))
        }
        fn if_negative(test: V, then: V, otherwise: V) -> V {
            let negative: V = cast(cast::<V, f32x4>(test).simd_lt(f32x4::ZERO));
            (then & negative) | (otherwise & !negative)
        }

        fn and(a: V, b: V) -> V {
            a & b
        }
        fn xor(a: V, b: V) -> V {
            a ^ b
        }
        fn shift_left(v: V, bits: u32) -> V {
            v << bits
        }

        fn spread<T>(from: *const u8, count: usize) -> V {
            V::from_array(match size_of::<T>() {
                1 => cast::<_, [i8; 4]>(padded::<4>(from, count)).map(i32::from),
                _ => cast::<_, [i16; 4]>(padded::<8>(from, 2 * count)).map(i32::from),
            })
        }
        fn widen<T>(from: *const u8, count: usize) -> V {
            match T::DTYPE {
                F16 => cast(cast::<_, [f16; 4]>(padded::<8>(from, 2 * count)).map(f16::to_f32)),
                Bf16 => Self::shift_left(Self::spread::<T>(from, count), 16),
                _ => cast(cast::<_, [i8; 8]>(padded::<8>(from, count)).map(i16::from)),
            }
        }
        fn narrow<T>(to: *mut u8, v: V, count: usize) {
            let round = |x| if T::DTYPE == F16 { f16::from_f32(x).to_bits() } else { bf16::from_f32(x).to_bits() };
            store_leading(to, cast::<V, [f32; 4]>(v).map(round), 2 * count)
        }
        fn transpose<T>(square: &mut [V; 16]) {
            let [a, b, c, d, ..] = square;
            if T::DTYPE == F64 {
                let [[a0, a1], [b0, b1]]: [[u64; 2]; 2] = cast([*a, *b]);
                [*a, *b] = cast([[a0, b0], [a1, b1]]);
            } else {
                [*a, *b, *c, *d] = V::transpose([*a, *b, *c, *d]);
            }
        }
    }
}

/// A value of `N` bytes that starts with the `bytes` at `from` and goes on with zeros.
///
/// # Safety
///
/// `from` is valid for `bytes`, which is at most `N`.
#[inline(always)]
unsafe fn padded<const N: usize>(from: *const u8, bytes: usize) -> [u8; N] {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        if bytes == N {
            return from.cast::<[u8; N]>().read();
        }
        let mut value = [0; N];
        from.copy_to_nonoverlapping(value.as_mut_ptr(), bytes);
        value
    }
}

/// Stores the leading `bytes` of a value.
///
/// # Safety
///
/// `to` is valid for `bytes`, which is at most the value's size.
#[inline(always)]
unsafe fn store_leading<T>(to: *mut u8, value: T, bytes: usize) {
    // SAFETY: the caller vouches for the bytes.
    unsafe {
        if bytes == size_of::<T>() {
            to.cast::<T>().write_unaligned(value);
        } else {
            to.copy_from_nonoverlapping((&raw const value).cast(), bytes);
        }
    }
}
