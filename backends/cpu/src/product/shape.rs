//! What the planners ask about a problem.

use polygemm_core::ops::{Layout, Product};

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

    /// Whether A's rows, and its columns, are contiguous inside a block.
    pub(super) fn a_contiguous(&self) -> [bool; 2] {
        contiguous(&self.product.a, self.block)
    }

    /// Whether B's columns, and its rows, are contiguous.
    pub(super) fn b_contiguous(&self) -> [bool; 2] {
        contiguous(&self.product.b.transposed(), [self.product.n as usize, self.product.k as usize])
    }

    /// Whether a microkernel can read A where it is.
    pub(super) fn a_is_words(&self, engine: &Engine) -> bool {
        let whole_words = self.a_contiguous()[0] && self.block[1].is_multiple_of(engine.terms);
        engine.is_verbatim() && (engine.terms == 1 || whole_words)
    }

    /// Whether a microkernel can read B where it is.
    pub(super) fn b_is_words(&self, engine: &Engine) -> bool {
        engine.is_verbatim() && engine.terms == 1 && self.b_contiguous()[1]
    }
}

fn contiguous(layout: &Layout, [rows, cols]: [usize; 2]) -> [bool; 2] {
    [layout.col == 1 || cols <= 1, layout.row == 1 || rows <= 1]
}
