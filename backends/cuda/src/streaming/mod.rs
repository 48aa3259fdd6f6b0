//! Dense products that are not bound by arithmetic: tiny ones, batches of small matrices, and products of few rows.

mod skinny;
mod small;
mod tiny;

use std::sync::Arc;

use polygemm_core::{
    DType, Handle, Kernel, Registry, Result,
    ops::{GemmProblem, Layout, Output, Product, ProductArgs},
};
use polygemm_gpu::{Caps, Grid, Program, params::ProductParams};

use crate::{Backend, Function, hopper::is_hopper};

pub(crate) fn register(caps: &Caps, registry: &mut Registry<Backend>) {
    registry.add(tiny::Tiny);
    registry.add(small::Small);
    if is_hopper(caps) {
        registry.add(skinny::Skinny);
    }
}

pub(crate) fn programs(caps: &Caps) -> Vec<Program> {
    [tiny::programs(), small::programs(), if is_hopper(caps) { skinny::programs(caps) } else { Vec::new() }].concat()
}

/// A kernel whose one parameter is the product.
struct Prepared {
    function: Arc<Function>,
    product: Product,
    grid: Grid,
}

impl Kernel<Backend, GemmProblem> for Prepared {
    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let params = ProductParams::new(&self.product, args);
        // SAFETY: the stream is live, and the kernel was compiled for this product's layouts.
        unsafe { gpu.launch(&self.function, stream, self.grid, &params) }
    }
}

/// A batch of packed products to compile a kernel for, with B stored transposed or not.
pub(crate) fn sample(dtype: DType, [m, n, k]: [u64; 3], b_transposed: bool) -> Product {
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
