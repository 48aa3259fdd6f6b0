//! A problem in the terms of BLAS.

use polygemm::{
    Activation, DType, Math,
    backend::ops::{Input, Layout},
    workload::Problem,
};

/// A row-major matrix, or the transpose of one.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    /// Whether it is stored transposed.
    pub transposed: bool,
    /// Elements from one stored row to the next.
    pub leading: i32,
    /// Elements from one entry of a strided batch to the next.
    pub stride: i64,
}

impl Matrix {
    fn of(layout: &Layout, rows: u64, cols: u64) -> Option<Self> {
        // The stride of an axis of length 1 is free.
        let leading = |lines: u64, stride: i64, len: u64| {
            i32::try_from(if lines == 1 { len as i64 } else { stride }).ok().filter(|&it| i64::from(it) >= len as i64)
        };
        let plain = leading(rows, layout.row, cols).filter(|_| layout.col == 1 || cols == 1);
        let transposed = leading(cols, layout.col, rows).filter(|_| layout.row == 1 || rows == 1);
        let matrix = Self { transposed: plain.is_none(), leading: plain.or(transposed)?, stride: layout.batch[1] };
        (matrix.stride >= 0).then_some(matrix)
    }
}

/// A batch of `out = a * b + beta * out`, with a row-major output. A sparse A is taken as dense.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// The types of the operands and of the output.
    pub types: (DType, DType),
    /// Whether TF32 is allowed.
    pub tf32: bool,
    /// Whether the output's old value is added.
    pub accumulates: bool,
    /// m, n and k.
    pub shape: [i32; 3],
    /// The number of products.
    pub batch: i32,
    /// Whether the operands are pointer arrays.
    pub pointers: bool,
    /// A, B and the output.
    pub matrices: [Matrix; 3],
}

impl Gemm {
    /// The problem, if one call of a batched BLAS does all of it.
    pub fn of(problem: &Problem) -> Option<Self> {
        let (product, a) = match problem {
            Problem::Dense(product) => (product, product.a),
            Problem::Sparse(product, _) => (product, Layout { row: product.k as i64, col: 1, ..Layout::default() }),
            _ => return None,
        };
        let (out, m, n, k) = (&product.out, product.m, product.n, product.k);
        let is_plain = out.input != Input::Separate && out.activation == Activation::None && !out.is_scaled();
        let matrices = [Matrix::of(&a, m, k)?, Matrix::of(&product.b, k, n)?, Matrix::of(&out.layout, m, n)?];
        (is_plain && k > 0 && product.batch[0] == 1 && !matrices[2].transposed).then_some(Self {
            types: (product.dtype, out.dtype),
            tf32: product.math == Math::Tf32,
            accumulates: out.input == Input::Out,
            shape: [m.try_into().ok()?, n.try_into().ok()?, k.try_into().ok()?],
            batch: product.batch[1].try_into().ok()?,
            pointers: product.is_indirect(),
            matrices,
        })
    }

    /// Alpha and beta in the type that sums are kept in, each at the start of a word.
    pub fn scalars(&self, beta: f64) -> [u64; 2] {
        [1.0, beta].map(|value| match self.types {
            (DType::F64, _) => value.to_bits(),
            (_, DType::I32) => value as u64,
            _ => (value as f32).to_bits().into(),
        })
    }
}
