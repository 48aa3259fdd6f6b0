//! The vector operations that all kernels are written in, once for each instruction set.

/// Defines methods that are always inlined, so that they take on the target features of the kernel that calls them.
macro_rules! operations {
    ($(fn $name:ident$(<$lane:ident>)?($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe, reason = "some portable operations are safe")]
        unsafe fn $name$(<$lane: polygemm_core::Element>)?($($argument: $type),*) $(-> $result)? {
            // SAFETY: the caller keeps the trait's contract.
            unsafe { $body }
        }
    )*};
}
pub(crate) use operations;

/// Calls an intrinsic on vectors that it takes as another type of lane.
#[cfg(target_arch = "x86_64")]
macro_rules! on {
    ($intrinsic:ident($($v:expr),*)) => { transmute_copy(&$intrinsic($(transmute_copy(&$v)),*)) };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod portable;

use polygemm_core::Element;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

/// Bytes of the widest vector, which is also a cache line.
pub(crate) const LINE: usize = 64;

/// An instruction set. A vector is plain bytes; arithmetic takes its lanes' type `T`, which is f32, f64 or i32.
///
/// # Safety
///
/// For every method: the processor has the instruction set, and each pointer is valid for the bytes or elements that
/// are named, at any alignment. Nothing else is read or written, and lanes past them are loaded as zero.
pub(crate) trait Isa: 'static {
    type V: Copy;
    const BYTES: usize = size_of::<Self::V>();

    unsafe fn load(from: *const u8) -> Self::V;
    unsafe fn store(to: *mut u8, v: Self::V);
    /// Loads up to a vector's bytes.
    unsafe fn load_bytes(from: *const u8, bytes: usize) -> Self::V;
    /// Loads a multiple of four bytes, which is cheaper.
    unsafe fn load_words(from: *const u8, bytes: usize) -> Self::V;
    /// Stores a multiple of four bytes.
    unsafe fn store_words(to: *mut u8, v: Self::V, bytes: usize);

    unsafe fn splat<T: Element>(value: T) -> Self::V;
    unsafe fn add<T: Element>(a: Self::V, b: Self::V) -> Self::V;
    unsafe fn mul<T: Element>(a: Self::V, b: Self::V) -> Self::V;
    /// `sum + a * b`.
    unsafe fn mul_add<T: Element>(sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
    /// Zero for a negative lane. NaN stays.
    unsafe fn relu<T: Element>(v: Self::V) -> Self::V;
    /// The sum of each vector's lanes, in the leading lanes, for as many vectors as there are lanes.
    unsafe fn totals<T: Element>(four: [Self::V; 4]) -> Self::V;
    /// Adds the products of two neighbouring i16 to each i32.
    unsafe fn dot_pairs(sum: Self::V, a: Self::V, b: Self::V) -> Self::V;
    unsafe fn i32_to_f32(v: Self::V) -> Self::V;
    /// Divides f32.
    unsafe fn div(a: Self::V, b: Self::V) -> Self::V;
    /// `then` in the lanes where the f32 `test` is under zero, and `otherwise` in the rest.
    unsafe fn if_negative(test: Self::V, then: Self::V, otherwise: Self::V) -> Self::V;

    unsafe fn and(a: Self::V, b: Self::V) -> Self::V;
    unsafe fn xor(a: Self::V, b: Self::V) -> Self::V;
    /// Shifts each 32-bit lane.
    unsafe fn shift_left(v: Self::V, bits: u32) -> Self::V;

    /// Loads elements of 8 or 16 bits, and extends the sign of each to 32 bits.
    unsafe fn spread<T: Element>(from: *const u8, count: usize) -> Self::V;
    /// Loads f16 or bf16 as f32, or i8 as i16.
    unsafe fn widen<T: Element>(from: *const u8, count: usize) -> Self::V;
    /// Stores f32 as the nearest f16 or bf16.
    unsafe fn narrow<T: Element>(to: *mut u8, v: Self::V, count: usize);
    /// Transposes the square of `T` that the leading vectors make.
    unsafe fn transpose<T: Element>(square: &mut [Self::V; 16]);

    /// [`mul_add`](Self::mul_add) of floats, for a loop that has no register to spare.
    #[inline(always)]
    unsafe fn mul_add_in_place<T: Element>(sum: Self::V, a: Self::V, b: Self::V) -> Self::V {
        // SAFETY: the caller keeps the trait's contract.
        unsafe { Self::mul_add::<T>(sum, a, b) }
    }

    /// [`load_words`](Self::load_words), where the bytes are at most the constant `most`.
    #[inline(always)]
    unsafe fn load_short(from: *const u8, bytes: usize, _most: usize) -> Self::V {
        // SAFETY: the caller keeps the trait's contract.
        unsafe { Self::load_words(from, bytes) }
    }

    /// [`store_words`](Self::store_words), where the bytes are at most the constant `most`.
    #[inline(always)]
    unsafe fn store_short(to: *mut u8, v: Self::V, bytes: usize, _most: usize) {
        // SAFETY: the caller keeps the trait's contract.
        unsafe { Self::store_words(to, v, bytes) }
    }

    #[inline(always)]
    unsafe fn zero() -> Self::V {
        // SAFETY: the caller keeps the trait's contract.
        unsafe { Self::splat(0i32) }
    }
}

/// Asks for the line at any address to be brought to the first-level cache, or with `FAR` only to the second.
#[inline(always)]
pub(crate) fn prefetch<const FAR: bool>(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        if FAR { _mm_prefetch::<_MM_HINT_T1>(address.cast()) } else { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The same address, about which the optimiser knows nothing more. Unlike `black_box`, it stays in a register.
#[inline(always)]
pub(crate) fn opaque(#[allow(unused_mut, reason = "only x86 changes it")] mut address: *const u8) -> *const u8 {
    #[cfg(target_arch = "x86_64")]
    #[allow(clippy::pointers_in_nomem_asm_block, reason = "nothing is accessed through it")]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) address, options(nomem, nostack, preserves_flags));
    }
    address
}
