//! Dense products that are bound by memory, not arithmetic: batches of small matrices, and products of few rows.

mod skinny;
mod small;

use std::sync::Arc;

use polygemm_core::{
    DType, Handle, Kernel, Registry, Result,
    ops::{GemmProblem, Layout, Output, Product, ProductArgs},
};
use polygemm_gpu::{Caps, Grid, Program, params::ProductParams};

use crate::{Backend, Function};

pub(crate) fn register(registry: &mut Registry<Backend>) {
    registry.add(small::Small);
    registry.add(skinny::Skinny);
}

pub(crate) fn programs(caps: &Caps) -> Vec<Program> {
    [small::programs(), skinny::programs(caps)].concat()
}

/// How a kernel reads an operand.
#[derive(Clone, Copy)]
struct Reading {
    /// Whether a line runs along k.
    k_major: bool,
    /// The bytes of a line that one instruction can copy.
    vector: u32,
}

impl Reading {
    /// For an operand whose columns are its terms.
    fn of(layout: &Layout, dtype: DType) -> Self {
        Self { k_major: layout.col == 1 || layout.row != 1, vector: layout.line_align(dtype) }
    }
}

/// One launch whose only parameter is the product.
struct Prepared {
    function: Arc<Function>,
    product: Product,
    /// Whether `product` is the transpose of the caller's.
    transposed: bool,
    grid: Grid,
}

impl Kernel<Backend, GemmProblem> for Prepared {
    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let params = ProductParams::new(&self.product, &if self.transposed { args.transposed() } else { *args });
        // SAFETY: the stream is live, and the kernel was compiled for this product's layouts.
        unsafe { gpu.launch(&self.function, stream, self.grid, &params) }
    }
}

/// A batch of packed products to compile a kernel for, with B stored transposed or not.
fn sample(dtype: DType, [m, n, k]: [u64; 3], b_transposed: bool) -> Product {
    let packed = |rows: u64, cols: u64| Layout {
        row: cols as i64,
        col: 1,
        batch: [0, (rows * cols) as i64],
        align: 16,
        indirect: 0,
    };
    let b = if b_transposed { packed(n, k).transposed() } else { packed(k, n) };
    let out = Output { dtype: dtype.outputs()[0], layout: packed(m, n), ..Output::default() };
    Product { dtype, m, n, k, batch: [1, 1000], a: packed(m, k), b, out, ..Product::default() }
}
