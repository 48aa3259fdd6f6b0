//! The multiply-and-add instructions that the microkernel is built around.
//!
//! Each works on *words*: a lane's worth of consecutive terms of one sum, such as one f32, two bf16 or four i8.

use std::marker::PhantomData;

use polygemm_core::{DType, Element};

use crate::simd::{Isa, operations};

/// The vector of a [`Mac`].
pub(crate) type Vector<M> = <<M as Mac>::Isa as Isa>::V;

/// The sign bits of a word of four i8. Flipping them adds 128 to each, and makes it a u8.
pub(crate) const BIAS: i32 = 0x8080_8080_u32 as i32;

/// A multiply-and-add instruction. Its methods have the contract of [`Isa`]'s.
pub(crate) trait Mac: 'static {
    type Isa: Isa;
    /// The type of a sum, whose size is a word's.
    type Sum: Element;
    /// Terms in a word.
    const TERMS: usize;
    /// How many independent sums keep the processor busy.
    const CHAINS: usize = 8;
    /// Whether B's words have their [`BIAS`] bits flipped, because the instruction takes one side as unsigned.
    const BIASED: bool = false;
    /// Whether B is not words yet, but 16-bit elements for [`widen`](Self::widen).
    const WIDENS: bool = false;
    /// The narrower type that [`narrow`](Self::narrow) stores, if rounding to it takes one instruction.
    const NARROW: Option<DType> = None;

    unsafe fn mac(sum: Vector<Self>, a: Vector<Self>, b: Vector<Self>) -> Vector<Self>;

    /// Loads `count` elements of B as words.
    unsafe fn widen(_from: *const u8, _count: usize) -> Vector<Self> {
        unreachable!("the kernels ask only where B has to be widened")
    }

    /// Stores the leading `count` sums as [`NARROW`](Self::NARROW).
    unsafe fn narrow(_to: *mut u8, _sums: Vector<Self>, _count: usize) {
        unreachable!("the planner narrows only where the instruction exists")
    }
}

/// One product of f32 or f64.
pub(crate) struct Float<I, T>(PhantomData<(I, T)>);

impl<I: Isa, T: Element> Mac for Float<I, T> {
    type Isa = I;
    type Sum = T;
    const TERMS: usize = 1;

    operations! {
        fn mac(sum: I::V, a: I::V, b: I::V) -> I::V {
            I::mul_add_in_place::<T>(sum, a, b)
        }
    }
}

/// One product of f32, with a B of `S` that is widened as it is read.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(crate) struct Widening<I, S>(PhantomData<(I, S)>);

impl<I: Isa, S: Element> Mac for Widening<I, S> {
    type Isa = I;
    type Sum = f32;
    const TERMS: usize = 1;
    const WIDENS: bool = true;

    operations! {
        fn mac(sum: I::V, a: I::V, b: I::V) -> I::V {
            I::mul_add_in_place::<f32>(sum, a, b)
        }
        fn widen(from: *const u8, count: usize) -> I::V {
            I::widen::<S>(from, count)
        }
    }
}

/// Two products of i16, which i8 is widened to.
pub(crate) struct Pairs<I>(PhantomData<I>);

impl<I: Isa> Mac for Pairs<I> {
    type Isa = I;
    type Sum = i32;
    const TERMS: usize = 2;

    operations! {
        fn mac(sum: I::V, a: I::V, b: I::V) -> I::V {
            I::dot_pairs(sum, a, b)
        }
    }
}

#[cfg(target_arch = "x86_64")]
pub(crate) use extensions::{Bf16Pairs, Quads};

#[cfg(target_arch = "x86_64")]
mod extensions {
    use std::{arch::x86_64::*, mem::transmute_copy};

    use super::{DType, Mac, operations};
    use crate::simd::Avx512;

    /// Two products of bf16. Subnormal numbers count as zero.
    pub(crate) struct Bf16Pairs;

    impl Mac for Bf16Pairs {
        type Isa = Avx512;
        type Sum = f32;
        const TERMS: usize = 2;
        const CHAINS: usize = 12;
        const NARROW: Option<DType> = Some(DType::Bf16);

        operations! {
            fn mac(sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
                _mm512_castps_si512(_mm512_dpbf16_ps(transmute_copy(&sum), transmute_copy(&b), transmute_copy(&a)))
            }
            fn narrow(to: *mut u8, sums: __m512i, count: usize) {
                let halves = transmute_copy(&_mm512_cvtneps_pbh(_mm512_castsi512_ps(sums)));
                _mm256_mask_storeu_epi16(to.cast(), _bzhi_u32(!0, count as u32) as u16, halves)
            }
        }
    }

    /// Four products of an i8 and a u8.
    pub(crate) struct Quads;

    impl Mac for Quads {
        type Isa = Avx512;
        type Sum = i32;
        const TERMS: usize = 4;
        const BIASED: bool = true;

        operations! {
            fn mac(sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
                _mm512_dpbusd_epi32(sum, b, a)
            }
        }
    }
}
