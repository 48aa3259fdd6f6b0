//! BsrAddmm.

use std::{fmt, ops::Deref, slice};

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};

use super::{Op, OpId, Product, ProductArgs};

/// A product whose left operand is block-sparse, with at least one block.
///
/// `product.a` is the layout of the values: `row` and `col` inside a block, and `batch[1]` from one block to the
/// next. Every product of the batch uses the same values. The output may have either layout, and no operand is a
/// pointer array.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct BsrProblem {
    /// This struct's size in bytes.
    pub size: u32,
    /// Rows of a block. It divides `m`.
    pub block_m: u32,
    /// Columns of a block. It divides `k`.
    pub block_k: u32,
    /// The number of blocks, below 2^31.
    pub blocks: u32,
    /// The most blocks in one block row.
    pub longest_row: u32,
    /// 1 if some block row names a column twice.
    pub repeats: u32,
    /// Shapes, layouts and the epilogue.
    pub product: Product,
}

impl BsrProblem {
    /// The number of block rows.
    pub const fn block_rows(&self) -> u64 {
        self.product.m / self.block_m as u64
    }

    /// The number of block columns.
    pub const fn block_cols(&self) -> u64 {
        self.product.k / self.block_k as u64
    }

    /// The share of blocks that are present.
    pub fn density(&self) -> f64 {
        f64::from(self.blocks) / self.block_rows() as f64 / self.block_cols() as f64
    }

    /// Whether the values are one packed row-major `[blocks, block_m, block_k]` array.
    pub fn has_packed_values(&self) -> bool {
        let (a, rows, cols) = (&self.product.a, i64::from(self.block_m), i64::from(self.block_k));
        (cols == 1 || a.col == 1) && (rows == 1 || a.row == cols) && (self.blocks == 1 || a.batch[1] == rows * cols)
    }
}

/// The validated indices of a block-sparse matrix. Columns may be unsorted, and repeated columns add.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub struct BsrStructure {
    /// This struct's size in bytes.
    pub size: u32,
    /// A number that no other set of indices in this process has, under which kernels can share a schedule.
    pub id: u64,
    /// The first block of each block row, and then the number of blocks; in host memory, valid during `prepare`.
    pub crow: *const u32,
    /// The block column of each block; in host memory, valid during `prepare`.
    pub col: *const u32,
}

impl crate::Request<'_, BsrProblem> {
    /// The row starts and the block columns.
    ///
    /// # Safety
    ///
    /// The structure's pointers must hold the problem's indices, as they do in a request that came through the table.
    pub unsafe fn indices(&self) -> (&[u32], &[u32]) {
        let (rows, blocks) = (self.problem.block_rows() as usize, self.problem.blocks as usize);
        // SAFETY: the caller vouches for the pointers, and the problem gives their lengths.
        unsafe {
            (slice::from_raw_parts(self.structure.crow, rows + 1), slice::from_raw_parts(self.structure.col, blocks))
        }
    }
}

// SAFETY: the three structs are `repr(C)` and start with their size.
unsafe impl Op for BsrProblem {
    const IDS: &[OpId] = &[OpId::BSR_ADDMM];
    type Structure = BsrStructure;
    type Args = ProductArgs;

    fn covers(&self, other: &Self) -> bool {
        self == other || *self == Self { product: other.aligned_like(self), ..*other }
    }
}

impl Deref for BsrProblem {
    type Target = Product;

    #[inline]
    fn deref(&self) -> &Product {
        &self.product
    }
}

impl fmt::Display for BsrProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "bsr_addmm {} blocks of {}x{} {}", self.blocks, self.block_m, self.block_k, self.product)
    }
}
