//! Block-sparse matrices, and BsrAddmm.

use polygemm_core::{DType, Element, Error, Result};

use super::{
    gemm,
    pattern::{BsrPattern, Index, grid},
    product::{Operand, Product, Validated},
};
use crate::{
    Buffer, MatMut, MatRef, Stream,
    call::{Lower, Step, Visitor},
    view::raw::Raw,
};

/// A block-sparse matrix that owns its values, as a packed `[blocks, block rows, block columns]` array.
#[derive(Debug)]
pub struct Bsr<T: Element> {
    pattern: BsrPattern,
    values: Buffer<T>,
}

impl<T: Element> Bsr<T> {
    /// Validates indices as [`BsrPattern::new`] does, and uploads the values.
    pub fn new<I: Index>(
        stream: &Stream,
        shape: [usize; 2],
        block: [usize; 2],
        crow: &[I],
        col: &[I],
        values: &[T],
    ) -> Result<Self> {
        Self::from_parts(BsrPattern::new(stream.device(), shape, block, crow, col)?, stream.upload(values)?)
    }

    /// Joins a pattern and values that are already on its device.
    pub fn from_parts(pattern: BsrPattern, values: Buffer<T>) -> Result<Self> {
        let [rows, cols] = pattern.block();
        if (rows * cols).checked_mul(pattern.blocks()) != Some(values.len()) {
            return Err(Error::Shape {
                operand: "values",
                found: vec![values.len()],
                expected: vec![pattern.blocks(), rows, cols],
            });
        }
        MatRef::new(&values, [pattern.blocks(), rows, cols])?.raw.check_device("values", pattern.device())?;
        Ok(Self { pattern, values })
    }

    /// The blocks of a packed row-major matrix that hold anything but zeros.
    pub fn from_dense(stream: &Stream, shape: [usize; 2], block: [usize; 2], dense: &[T]) -> Result<Self> {
        let [block_rows, block_cols] = grid(shape, block)?;
        MatRef::new(dense, shape)?;
        let (mut crow, mut col, mut values) = (vec![0], Vec::new(), Vec::new());
        for block_row in 0..block_rows {
            for block_col in 0..block_cols {
                let lines = lines(shape, block, [block_row, block_col]).map(|line| &dense[line]);
                if lines.clone().flatten().any(|&value| value != T::zeroed()) {
                    col.push(block_col as i64);
                    lines.for_each(|line| values.extend_from_slice(line));
                }
            }
            crow.push(col.len() as i64);
        }
        Self::new(stream, shape, block, &crow, &col, &values)
    }

    /// The packed row-major matrix, with repeated blocks added.
    pub fn to_dense(&self, stream: &Stream) -> Result<Vec<T>> {
        self.pattern.scatter(&stream.download(&self.values)?)
    }

    /// Where the blocks are.
    pub fn pattern(&self) -> &BsrPattern {
        &self.pattern
    }

    /// The values.
    pub fn values(&self) -> &Buffer<T> {
        &self.values
    }

    /// Replaces the values. The pattern keeps its kernels and schedules.
    pub fn set_values(&mut self, stream: &Stream, values: &[T]) -> Result<()> {
        if values.len() != self.values.len() {
            return Err(Error::Shape {
                operand: "values",
                found: vec![values.len()],
                expected: vec![self.values.len()],
            });
        }
        stream.write(&mut self.values, 0, values)
    }
}

/// Where each row of a block is in a packed row-major matrix.
fn lines(shape: [usize; 2], block: [usize; 2], at: [usize; 2]) -> impl Iterator<Item = std::ops::Range<usize>> + Clone {
    (0..block[0])
        .map(move |row| (at[0] * block[0] + row) * shape[1] + at[1] * block[1])
        .map(move |start| start..start + block[1])
}

impl BsrPattern {
    /// The packed row-major matrix that has these packed values in its blocks. Repeated blocks are added.
    pub fn scatter<T: Element>(&self, values: &[T]) -> Result<Vec<T>> {
        let (shape, block) = (self.shape(), self.block());
        MatRef::new(values, [self.blocks(), block[0], block[1]])?;
        let dense = shape[0].checked_mul(shape[1]).and_then(|len| bytemuck::try_zeroed_vec::<T>(len).ok());
        let mut dense =
            dense.ok_or_else(|| Error::OutOfMemory(format!("the host has no room for a dense {shape:?} matrix")))?;
        let mut sources = values.chunks_exact(block[1]);
        for (block_row, ends) in self.crow().windows(2).enumerate() {
            for &block_col in &self.col()[ends[0] as usize..ends[1] as usize] {
                for (line, source) in lines(shape, block, [block_row, block_col as usize]).zip(&mut sources) {
                    for (target, value) in dense[line].iter_mut().zip(source) {
                        let sum = target.to_f64() + value.to_f64();
                        *target = T::from_f64(sum);
                        if T::DTYPE == DType::I8 && target.to_f64() != sum {
                            return Err(Error::invalid(
                                "values",
                                format!("repeated blocks add up to {sum}, which i8 cannot hold"),
                            ));
                        }
                    }
                }
            }
        }
        Ok(dense)
    }
}

/// The product of a block-sparse and a dense matrix. See [`Product`] for the epilogue.
///
/// An absent block contributes nothing, even where the dense matrix holds NaN or infinity.
///
/// ```
/// use polygemm::{Bsr, BsrAddmm, Call, Device, MatMut, MatRef};
///
/// let stream = Device::open("cpu")?.stream();
/// let values = [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0];
/// let weights = Bsr::new(&stream, [4, 4], [2, 2], &[0, 0, 2], &[0, 1], &values)?;
/// let (x, mut y) = ([1.0f32, 2.0, 3.0, 4.0], [0.0f32; 4]);
/// BsrAddmm::new(&weights, MatRef::new(&x, [4, 1])?, MatMut::new(&mut y, [4, 1])?).run(&stream)?;
/// assert_eq!(y, [0.0, 0.0, 44.0, 64.0]);
/// # Ok::<(), polygemm::Error>(())
/// ```
pub type BsrAddmm<'a> = Product<'a, Sparse<'a>>;

/// The operands of a [`BsrAddmm`].
pub struct Sparse<'a> {
    pattern: &'a BsrPattern,
    values: Raw<'a>,
    dense: Raw<'a>,
    out: Raw<'a>,
}

impl<'a> BsrAddmm<'a> {
    /// `out = bsr * dense`. Both views may have either layout, and batch axes.
    #[inline]
    pub fn new<T: Element, O>(bsr: &'a Bsr<T>, dense: MatRef<'a, T>, out: MatMut<'a, O>) -> Self {
        let [rows, cols] = bsr.pattern.block();
        let values = MatRef::new(&bsr.values, [bsr.pattern.blocks(), rows, cols]).expect("`from_parts` made this view");
        Self::from_parts(&bsr.pattern, values, dense, out)
    }

    /// The same with borrowed values: a `[blocks, block rows, block columns]` view, which is fastest when packed.
    #[inline]
    pub fn from_parts<T, O>(
        pattern: &'a BsrPattern,
        values: MatRef<'a, T>,
        dense: MatRef<'a, T>,
        out: MatMut<'a, O>,
    ) -> Self {
        Self::of(Sparse { pattern, values: values.raw, dense: dense.raw, out: out.raw })
    }
}

impl Lower for BsrAddmm<'_> {
    fn lower<V: Visitor>(&self, stream: &Stream, visitor: V) -> Result<V::Output> {
        let Sparse { pattern, values, dense, out } = &self.operands;
        super::check_home("bsr", pattern.device(), stream)?;
        let expected = [1, pattern.blocks(), pattern.block()[0], pattern.block()[1]];
        if values.shape != expected {
            return Err(values.wrong_shape("values", expected));
        }
        let sources = [("values", Operand::direct(values)), ("dense", Operand::direct(dense))];
        let valid = &mut { Validated::BLANK };
        if !self.epilogue.validate(stream.device(), sources, Operand::direct(out), pattern.shape(), valid)? {
            return visitor.nothing();
        }
        if valid.problem.k == 0 || pattern.blocks() == 0 {
            valid.drop_sum();
            return gemm::visit(stream, valid, &[], None, visitor);
        }
        valid.normalise_sparse(pattern.0.block);
        let (problem, structure) = &pattern.describe(valid.problem.product);
        let (structure_id, plans) = (pattern.0.id, &pattern.0.plans);
        visitor.step(
            stream,
            &Step { problem, structure, structure_id, args: &valid.args, uses: &valid.uses, more_uses: &[], plans },
        )
    }
}
