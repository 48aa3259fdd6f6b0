//! One product of a batch as addresses, and the ways that its sums take to the output.

use std::ffi::c_void;

use polygemm_core::{
    DType,
    ops::{Activation, Input, Layout, Product, ProductArgs, Scale},
};

use super::tiling::Tiling;
use crate::{
    kernels::{Engine, Epilogue, Matrix, Pack, Store},
    simd::LINE,
};

/// A value with pointers in it that the threads of one launch share.
pub(super) struct Shared<T>(T);

// SAFETY: the tasks of a launch read what none of them writes, and write disjoint parts of the rest.
unsafe impl<T> Sync for Shared<T> {}

impl<T: Copy> Shared<T> {
    pub(super) fn new(value: T) -> Self {
        Self(value)
    }

    pub(super) fn get(&self) -> T {
        self.0
    }
}

/// The matrices of one product.
pub(super) struct Operands {
    pub(super) a: Matrix,
    pub(super) b: Matrix,
    pub(super) epilogue: Epilogue,
}

impl Operands {
    /// # Safety
    ///
    /// The arguments are valid for the product, and the entry is in its batch.
    #[cfg_attr(optimised, inline(always))]
    pub(super) unsafe fn new(product: &Product, args: &ProductArgs, entry: [usize; 2]) -> Self {
        let (Product { dtype, a, b, out, .. }, ProductArgs { alpha, beta, .. }) = (product, *args);
        // SAFETY: the caller vouches for the entry.
        let matrix = |base, layout: &Layout, dtype| unsafe { Matrix::entry(base, layout, dtype, entry) };
        let scale = |base: *const c_void, &Scale { present, dtype, stride, batch }| {
            if present == 0 {
                Matrix::ABSENT
            } else {
                matrix(base, &Layout { col: stride, batch, ..Layout::default() }, dtype)
            }
        };
        let epilogue = Epilogue {
            out: matrix(args.out.cast_const(), &out.layout, out.dtype),
            input: if out.input == Input::None {
                Matrix::ABSENT
            } else {
                matrix(args.input, &out.input_layout, out.dtype)
            },
            left: scale(args.left, &out.left).transposed(),
            right: scale(args.right, &out.right),
            alpha,
            beta,
            activation: out.activation,
        };
        Self { a: matrix(args.a, a, *dtype), b: matrix(args.b, b, *dtype), epilogue }
    }
}

/// The position on the two batch axes of the product with this number.
#[inline]
pub(super) fn entry(product: &Product, index: usize) -> [usize; 2] {
    let inner = product.batch[1] as usize;
    if index < inner { [0, index] } else { [index / inner, index % inner] }
}

/// Bytes from one row of `words` in scratch memory to the next: whole lines, and not all in the same cache sets.
pub(super) fn pitch(engine: &Engine, words: usize) -> usize {
    let bytes = (words * engine.word()).next_multiple_of(LINE);
    if bytes.is_multiple_of(8 * LINE) { bytes + LINE } else { bytes }
}

impl Pack {
    /// One matrix, with a line in each row of `from`, whose packed rows of `words` are `to_row` bytes apart.
    #[inline]
    pub(super) fn new(from: Matrix, [lines, depth]: [usize; 2], words: usize, to: *mut u8, to_row: usize) -> Self {
        Self { from, lines, depth, words, to, to_row, to_panel: 0, bias: 0, count: 1, from_next: 0, to_next: 0 }
    }
}

/// How the sums of a problem reach its output.
#[derive(Clone, Copy)]
pub(super) struct Outlet {
    engine: &'static Engine,
    /// Whether the microkernel can write the output, given the right alpha and beta.
    direct: bool,
    has_input: bool,
    narrow: bool,
    /// Whether it always does, and unfinished sums can wait there too, so that none need scratch memory.
    pub(super) in_place: bool,
    /// Whether the output's columns are contiguous and not its rows, so that sums are transposed first.
    pub(super) flipped: bool,
}

impl Outlet {
    pub(super) fn new(tiling: &Tiling, product @ Product { n, out, .. }: &Product) -> Self {
        let (engine, flipped) = (tiling.engine, product.is_column_major());
        let fusible = (out.layout.col == 1 || *n == 1) && !out.is_scaled() && out.activation == Activation::None;
        let (wide, plain) = (out.dtype == engine.sum, out.input == Input::None);
        let direct =
            fusible && if plain { wide || engine.narrow == Some(out.dtype) } else { wide && out.input_layout.col == 1 };
        Self { engine, direct, has_input: !plain, narrow: !wide, in_place: fusible && wide && plain, flipped }
    }

    /// How the microkernel stores a call's results, unless they need [`finish`](Self::finish).
    ///
    /// Any input is then the carry that the sums start from.
    #[inline]
    pub(super) fn store(&self, &ProductArgs { alpha, beta, .. }: &ProductArgs) -> Option<Store> {
        (self.direct && (!self.has_input || (alpha == 1.0 && beta == 1.0)))
            .then_some(Store { alpha, narrow: self.narrow })
    }

    /// Bytes from one row of `cols` sums to the next. Short rows have no gaps, so that they are converted as one, and
    /// a single column is its own transpose.
    pub(super) fn sums_pitch(&self, cols: usize) -> usize {
        if cols * self.engine.word() < 4 * LINE && self.engine.granule == 1 || cols == 1 {
            cols * self.engine.word()
        } else {
            pitch(self.engine, cols)
        }
    }

    /// Bytes of `spare` that [`finish`](Self::finish) needs.
    pub(super) fn spare_bytes(&self, [rows, cols]: [usize; 2]) -> usize {
        if self.flipped && !self.in_place { cols * pitch(self.engine, rows) } else { 0 }
    }

    /// Applies an epilogue to row-major sums, which it may overwrite.
    ///
    /// # Safety
    ///
    /// Every matrix has elements of this size, and `spare` has [`spare_bytes`](Self::spare_bytes) for it.
    #[inline]
    pub(super) unsafe fn finish(&self, epilogue: &Epilogue, sums: Matrix, [rows, cols]: [usize; 2], spare: *mut u8) {
        let engine = self.engine;
        let finish = engine.finish[usize::from(engine.sum == DType::I32 && epilogue.out.dtype != DType::I32)];
        // SAFETY: the caller vouches for the memory, and the engine is one of the processor's.
        unsafe {
            if !self.flipped {
                return finish(epilogue, sums, [rows, cols]);
            }
            let mut columns = sums.transposed();
            if sums.row != sums.col {
                let pitch = pitch(engine, rows);
                (engine.transpose)(&Pack::new(columns, [cols, rows], rows, spare, pitch));
                columns = Matrix::rows(spare, engine.sum, pitch);
            }
            finish(&epilogue.transposed(), columns, [cols, rows]);
        }
    }

    /// Roughly the cycles of [`finish`](Self::finish), for a call that has alpha and beta of 1.
    pub(super) fn cycles(&self, tiling: &Tiling, rows: f64, cols: f64) -> f64 {
        let vectors = |rows: f64, cols: f64| 40.0 + rows * (2.0 + 2.7 * (cols / self.engine.lanes as f64).ceil());
        match (self.direct, self.flipped) {
            (true, _) => 0.0,
            (_, false) => vectors(rows, cols),
            _ if cols == 1.0 => vectors(cols, rows),
            _ => {
                4.0 * vectors(cols, rows)
                    + 0.35 * tiling.packing_cycles(cols, rows * self.engine.terms as f64, [false, true], false)
            }
        }
    }
}
