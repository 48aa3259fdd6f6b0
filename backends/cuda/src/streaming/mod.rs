//! Dense products that are bound by memory, not arithmetic: batches of small matrices, and products of few rows.

mod skinny;
mod small;

use polygemm_core::{
    DType, Registry,
    ops::{Layout, Output, Product},
};
use polygemm_gpu::{Caps, Program};

use crate::{Backend, hopper::is_hopper};

pub(crate) fn register(caps: &Caps, registry: &mut Registry<Backend>) {
    registry.add(small::Small);
    if is_hopper(caps) {
        registry.add(skinny::Skinny);
    }
}

pub(crate) fn programs(caps: &Caps) -> Vec<Program> {
    [small::programs(), if is_hopper(caps) { skinny::programs(caps) } else { Vec::new() }].concat()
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
