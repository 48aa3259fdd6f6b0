//! The epilogue, on a block of sums that is still in the cache.

use std::{mem::MaybeUninit, ops::Range, slice};

use polygemm_core::{DType, Element, bf16, f16, ops::Activation};

use super::{
    activation::{activate_f64, activate_lanes},
    matrix::{Matrix, copy_strided},
};
use crate::simd::{Isa, LINE, prefetch};

/// The operands of the epilogue, from the same element on. Those that are absent are [`Matrix::ABSENT`].
#[derive(Clone, Copy)]
pub(crate) struct Epilogue {
    pub(crate) out: Matrix,
    pub(crate) input: Matrix,
    /// The scales, each as a matrix with one stride of zero.
    pub(crate) left: Matrix,
    pub(crate) right: Matrix,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) activation: Activation,
}

impl Epilogue {
    /// The epilogue that only converts.
    pub(super) fn plain(out: Matrix) -> Self {
        let (input, left, right) = (Matrix::ABSENT, Matrix::ABSENT, Matrix::ABSENT);
        Self { out, input, left, right, alpha: 1.0, beta: 0.0, activation: Activation::None }
    }

    /// The part that starts at an element.
    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn from(&self, row: usize, col: usize) -> Self {
        let part = |matrix: Matrix| matrix.from(row, col);
        Self { out: part(self.out), input: part(self.input), left: part(self.left), right: part(self.right), ..*self }
    }

    #[inline]
    pub(crate) fn transposed(&self) -> Self {
        let [out, input, right, left] = [self.out, self.input, self.left, self.right].map(Matrix::transposed);
        Self { out, input, left, right, ..*self }
    }
}

/// Applies an epilogue to row-major sums of the given rows and columns, which it may overwrite.
///
/// # Safety
///
/// The processor has the routine's instructions, and every matrix has that many elements.
pub(crate) type Finisher = unsafe fn(&Epilogue, Matrix, [usize; 2]);

/// A [`Finisher`] that computes in `T`.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn finish<I: Isa, T: Element>(epilogue: &Epilogue, mut sums: Matrix, [rows, cols]: [usize; 2]) {
    // A smooth activation is a loop of its own, in place, between the arithmetic and the conversion.
    let smooth = !matches!(epilogue.activation, Activation::None | Activation::Relu);
    let in_place = Matrix { dtype: T::DTYPE, ..sums };
    let mut pass = if smooth { Epilogue { out: in_place, ..*epilogue } } else { *epilogue };
    // SAFETY: the caller keeps the contract of `Finisher`.
    unsafe {
        loop {
            combine::<I, T>(&pass, sums, rows, cols);
            if !smooth || pass.activation == Activation::None {
                return;
            }
            for row in 0..rows {
                let at = sums.from(row, 0).at;
                if T::DTYPE == DType::F64 {
                    activate_f64(pass.activation, slice::from_raw_parts_mut(at.cast(), cols));
                    continue;
                }
                for offset in (0..4 * cols).step_by(I::BYTES) {
                    let (at, bytes) = (at.add(offset), I::BYTES.min(4 * cols - offset));
                    I::store_words(at, activate_lanes::<I>(pass.activation, I::load_words(at, bytes)), bytes);
                }
            }
            (pass, sums) = (Epilogue::plain(epilogue.out), in_place);
        }
    }
}

/// All of the epilogue but a smooth activation. The usual kinds get loops in which types and strides are constants.
#[cfg_attr(optimised, inline(always))]
unsafe fn combine<I: Isa, T: Element>(epilogue: &Epilogue, sums: Matrix, rows: usize, cols: usize) {
    let Epilogue { out, input, right, .. } = *epilogue;
    let is_line_of = |matrix: Matrix, dtype| matrix.at.is_null() || matrix.is_line_of(dtype);
    let is_usual = |dtype| out.is_line_of(dtype) && is_line_of(right, T::DTYPE);
    let only_converts = [input, right, epilogue.left].iter().all(|matrix| matrix.at.is_null())
        && (epilogue.alpha, epilogue.activation, sums.dtype) == (1.0, Activation::None, DType::F32);
    let input_type = if input.at.is_null() { out.dtype } else { input.dtype };
    // SAFETY: the caller keeps the contract of `Finisher`.
    unsafe {
        if T::DTYPE == DType::F32 && only_converts {
            if out.is_line_of(DType::F16) {
                return convert::<I, f16>(out, sums, rows, cols);
            } else if out.is_line_of(DType::Bf16) {
                return convert::<I, bf16>(out, sums, rows, cols);
            }
        }
        macro_rules! usual {
            ($($out:expr, $input:expr;)*) => {$(
                let is_possible = const { matches!(T::DTYPE, DType::F32) || $input.size() > 2 };
                if is_possible && is_usual($out) && input_type == $input && is_line_of(input, $input) {
                    let (out, input, right) = (out.line_of($out), input.line_of($input), right.line_of(T::DTYPE));
                    return combine_rows::<I, T, true>(&Epilogue { out, input, right, ..*epilogue }, sums, rows, cols);
                }
            )*};
        }
        usual! {
            T::DTYPE, T::DTYPE;
            DType::F16, DType::F16;
            DType::Bf16, DType::Bf16;
            T::DTYPE, DType::F16;
            T::DTYPE, DType::Bf16;
        }
        combine_rows::<I, T, false>(epilogue, sums, rows, cols);
    }
}

/// Bytes from a row of the output to the one that is prefetched meanwhile.
#[cfg_attr(optimised, inline(always))]
fn rows_ahead(out: Matrix, cols: usize) -> isize {
    (1024 / cols).clamp(1, 16) as isize * out.row
}

/// Rounds sums of f32 to contiguous rows of `O`.
#[cfg_attr(optimised, inline(always))]
unsafe fn convert<I: Isa, O: Element>(out: Matrix, sums: Matrix, rows: usize, cols: usize) {
    let (lanes, size) = (I::BYTES / 4, size_of::<O>());
    let is_gapless = [out.row, sums.row] == [size, 4].map(|size| (size * cols) as isize);
    let ahead = if is_gapless { 2048 } else { rows_ahead(out, cols) };
    let (rows, cols) = if is_gapless { (1, rows * cols) } else { (rows, cols) };
    for row in 0..rows {
        let (to, from) = (out.from(row, 0).at, sums.from(row, 0).at);
        // SAFETY: the caller keeps the contract of `Finisher`.
        unsafe {
            if cols < lanes {
                I::narrow::<O>(to, I::load_words(from, 4 * cols), cols);
                continue;
            }
            let (round, mut col) = (
                #[cfg_attr(optimised, inline(always))]
                |col: usize| I::narrow::<O>(to.add(size * col), I::load(from.add(4 * col)), lanes),
                0,
            );
            while col + 2 * lanes <= cols {
                prefetch::<false>(to.add(size * col).wrapping_offset(ahead));
                round(col);
                round(col + lanes);
                col += 2 * lanes;
            }
            while col < cols {
                prefetch::<false>(to.add(size * col).wrapping_offset(ahead));
                // The last vector overlaps the one before it.
                round(col.min(cols - lanes));
                col += lanes;
            }
        }
    }
}

/// With `USUAL`, whole vectors have a loop of their own.
#[cfg_attr(optimised, inline(always))]
unsafe fn combine_rows<I: Isa, T: Element, const USUAL: bool>(
    whole: &Epilogue,
    sums: Matrix,
    rows: usize,
    cols: usize,
) {
    let (lanes, ahead) = (I::BYTES / size_of::<T>(), rows_ahead(whole.out, cols));
    // SAFETY: the caller keeps the contract of `Finisher`.
    unsafe {
        let (alpha, beta) = (I::splat(T::from_f64(whole.alpha)), I::splat(T::from_f64(whole.beta)));
        for row in 0..rows {
            let (line, sums, mut col) = (whole.from(row, 0), sums.from(row, 0), 0);
            let scale = if whole.left.at.is_null() { alpha } else { I::mul::<T>(alpha, load::<I, T>(line.left, 1)) };
            while USUAL && col + lanes <= cols {
                combine_vector::<I, T>(&line, sums, [scale, beta], col..col + lanes, ahead);
                col += lanes;
            }
            while col < cols {
                combine_vector::<I, T>(&line, sums, [scale, beta], col..cols.min(col + lanes), ahead);
                col += lanes;
            }
        }
    }
}

/// Up to a vector's columns of the first row. It also prefetches the output that is `ahead` bytes on.
#[cfg_attr(optimised, inline(always))]
unsafe fn combine_vector<I: Isa, T: Element>(
    &Epilogue { out, input, right, activation, .. }: &Epilogue,
    sums: Matrix,
    [mut scale, beta]: [I::V; 2],
    cols: Range<usize>,
    ahead: isize,
) {
    let (col, count) = (cols.start, cols.end - cols.start);
    prefetch::<false>(out.from(0, col).at.wrapping_offset(ahead));
    // SAFETY: the caller keeps the contract of `Finisher`.
    unsafe {
        let mut value = I::load_words(sums.at.add(col * size_of::<T>()), count * size_of::<T>());
        if T::DTYPE == DType::F32 && sums.dtype == DType::I32 {
            value = I::i32_to_f32(value);
        }
        if !right.at.is_null() {
            scale = I::mul::<T>(scale, load::<I, T>(right.from(0, col), count));
        }
        value = I::mul::<T>(scale, value);
        if !input.at.is_null() {
            value = I::mul_add::<T>(value, beta, load::<I, T>(input.from(0, col), count));
        }
        if activation == Activation::Relu {
            value = I::relu::<T>(value);
        }
        store::<I, T>(out.from(0, col), value, count);
    }
}

/// The leading `count` elements of a matrix's first row, as `T`. With a stride of zero they fill every lane.
#[cfg_attr(optimised, inline(always))]
unsafe fn load<I: Isa, T: Element>(from: Matrix, count: usize) -> I::V {
    let (size, mut buffer) = (from.dtype.size(), MaybeUninit::<[f64; LINE / 8]>::uninit());
    let (mut at, count) = (from.at, if from.col == 0 { 1 } else { count });
    // SAFETY: the caller vouches for the elements, and the buffer holds a vector.
    unsafe {
        if count > 1 && from.col != size as isize {
            at = buffer.as_mut_ptr().cast();
            copy_strided((at, size as isize), (from.at, from.col), size, count);
        }
        let values = match (T::DTYPE, from.dtype) {
            (DType::F32, DType::F16) => I::widen::<f16>(at, count),
            (DType::F32, DType::Bf16) => I::widen::<bf16>(at, count),
            (DType::F64, DType::F32) => {
                let mut wide = [0.0; LINE / 8];
                wide[..count].iter_mut().enumerate().for_each(|(i, to)| *to = f64::from(*at.cast::<f32>().add(i)));
                I::load(wide.as_ptr().cast())
            }
            _ => I::load_words(at, count * size_of::<T>()),
        };
        if from.col == 0 { I::splat::<T>(std::mem::transmute_copy(&values)) } else { values }
    }
}

/// Stores `count` values of `T` at the start of a matrix's first row.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn store<I: Isa, T: Element>(to: Matrix, values: I::V, count: usize) {
    let (size, mut buffer) = (to.dtype.size(), MaybeUninit::<[u8; LINE]>::uninit());
    let strided = to.col != size as isize;
    let at = if strided { buffer.as_mut_ptr().cast() } else { to.at };
    // SAFETY: the caller vouches for the elements, and the buffer holds a vector.
    unsafe {
        match (T::DTYPE, to.dtype) {
            (DType::F32, DType::F16) => I::narrow::<f16>(at, values, count),
            (DType::F32, DType::Bf16) => I::narrow::<bf16>(at, values, count),
            _ => I::store_words(at, values, count * size_of::<T>()),
        }
        if strided {
            copy_strided((to.at, to.col), (at, size as isize), size, count);
        }
    }
}
