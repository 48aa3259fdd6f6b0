//! Sums that are kept in the workspace until all of k is done: the host side of `kernels/dense/reduce.cuh`.

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    DType,
    ops::{Input, Layout, Output, Product, ProductArgs},
};
use polygemm_gpu::{
    Caps, Grid, Program, Source,
    params::{EPILOGUE, Epilogue, PRODUCT, ProductParams},
    source,
};

use super::{DIVISOR, divisor::Divisor};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, DIVISOR, source!("dense/reduce.cuh")];
const THREADS: u64 = 256;

pub(super) fn program(product: &Product) -> Program {
    let defines = [("IN_TYPE", product.dtype as i64)].into_iter().chain(Epilogue::defines(&product.out)).collect();
    Program { entry: "reduce", sources: SOURCES, threads: THREADS as u32, defines }
}

/// Sums from one row to the next.
fn pitch(product: &Product) -> u64 {
    product.n.next_multiple_of(8)
}

fn sum_type(product: &Product) -> DType {
    match product.dtype {
        DType::I8 => DType::I32,
        DType::F64 => DType::F64,
        _ => DType::F32,
    }
}

/// Bytes of the sums of one split.
pub(super) fn bytes(product: &Product) -> u64 {
    (product.count() * product.m).saturating_mul(pitch(product) * sum_type(product).size() as u64)
}

/// The sums as an output, whose outer batch axis is the split and whose inner one is the entry.
pub(super) fn output(product: &Product, accumulates: bool) -> Output {
    let (row, matrix) = (pitch(product) as i64, (product.m * pitch(product)) as i64);
    let layout = Layout { row, col: 1, batch: [product.count() as i64 * matrix, matrix], align: 16, indirect: 0 };
    let (input, input_layout) = if accumulates { (Input::Out, layout) } else { Default::default() };
    Output { dtype: sum_type(product), input, layout, input_layout, ..Output::default() }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct ReduceParams {
    product: ProductParams,
    sums: u64,
    row_quads: Divisor,
    rows: Divisor,
    quads: u32,
    splits: u32,
    sharing: u32,
    reserved: u32,
}

/// The launch that finishes `product` from the sums of its splits.
pub(super) fn launch(
    caps: &Caps,
    product: &Product,
    args: &ProductArgs,
    sums: u64,
    splits: u64,
) -> (Grid, ReduceParams) {
    let quads = product.count() * product.m * pitch(product) / 4;
    // A small output of many splits is shared out until the device is full.
    let room = (u64::from(caps.units) * 2048 / quads).min(splits / 4);
    let sharing = room.clamp(1, 16).ilog2();
    let params = ReduceParams {
        product: ProductParams::new(product, args),
        sums,
        row_quads: Divisor::new(pitch(product) / 4),
        rows: Divisor::new(product.m),
        quads: quads as u32,
        splits: splits as u32,
        sharing,
        reserved: 0,
    };
    (Grid { early_start: true, ..Grid::over((quads << sharing).div_ceil(THREADS)) }, params)
}
