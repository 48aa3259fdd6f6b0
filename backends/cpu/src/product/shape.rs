//! What the planners ask about a problem.

use polygemm_core::ops::{Layout, Product};

use super::{blocking::CACHED_BYTES, tiling::Kind};
use crate::kernels::Engine;

/// A product, and the blocks of its A. A dense A is one block.
#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) product: Product,
    pub(super) sparse: bool,
    pub(super) block: [usize; 2],
    /// The mean number of blocks in a block row.
    pub(super) row_blocks: f64,
}

impl Shape {
    pub(super) fn dense(product: Product) -> Self {
        Self { product, sparse: false, block: [product.m as usize, product.k as usize], row_blocks: 1.0 }
    }

    /// m, n and k.
    pub(super) fn lengths(&self) -> [usize; 3] {
        [self.product.m, self.product.n, self.product.k].map(|length| length as usize)
    }

    /// The part of A that its blocks cover.
    pub(super) fn density(&self) -> f64 {
        self.row_blocks * self.block[1] as f64 / self.product.k.max(1) as f64
    }

    /// Whether A is sparse, with tall blocks and far more values than a core's cache holds.
    pub(super) fn has_large_blocks(&self) -> bool {
        let values = self.product.m as f64 * self.row_blocks * self.block[1] as f64;
        self.sparse && self.block[0] >= 32 && values > f64::from(1 << 20)
    }

    /// Whether a dense A, with all of its batch, is too large for the caches.
    pub(super) fn is_a_in_memory(&self) -> bool {
        let Product { m, k, dtype, .. } = self.product;
        (m * k).saturating_mul(self.product.count()).saturating_mul(dtype.size() as u64) > CACHED_BYTES as u64
    }

    /// Whether A's rows, and its columns, are contiguous inside a block.
    pub(super) fn a_contiguous(&self) -> [bool; 2] {
        contiguous(&self.product.a, self.block)
    }

    /// Whether B's columns, and its rows, are contiguous.
    pub(super) fn b_contiguous(&self) -> [bool; 2] {
        contiguous(&self.product.b.transposed(), [self.product.n as usize, self.product.k as usize])
    }

    /// Bytes from one row of B to the next.
    pub(super) fn b_stride(&self) -> usize {
        self.product.b.row.unsigned_abs() as usize * self.product.dtype.size()
    }

    /// Whether a microkernel can read A where it is.
    pub(super) fn a_is_words(&self, engine: &Engine) -> bool {
        engine.is_verbatim() && (engine.terms == 1 || self.a_contiguous()[0])
    }

    /// Whether the dot kernels can read A, and B has few enough columns for them.
    pub(super) fn suits_dots(&self, engine: &Engine) -> bool {
        !engine.dots.is_empty() && self.product.n <= 32 && self.a_contiguous()[0]
    }

    /// The microkernels that can read B where it is, if any do. Widening it again and again pays only for a few rows.
    pub(super) fn b_in_place(&self, engine: &Engine) -> Option<Kind> {
        let is_words = engine.is_verbatim() && engine.terms == 1;
        let widens = !engine.widening.is_empty() && !self.sparse && self.product.m <= 16;
        ((is_words || widens) && self.b_contiguous()[1]).then_some(if is_words { Kind::Tiles } else { Kind::Widening })
    }
}

fn contiguous(layout: &Layout, [rows, cols]: [usize; 2]) -> [bool; 2] {
    [layout.col == 1 || cols <= 1, layout.row == 1 || rows <= 1]
}
