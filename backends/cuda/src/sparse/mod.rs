//! Block-sparse products.
//!
//! | Family | Serves |
//! |---|---|
//! | `bsr-wgmma` | Hopper: groups of block rows share the tiles of B that they load |
//! | `bsr-narrow` | A few columns, at the speed at which the values can be read |
//! | `bsr-mma` | Other cards, and blocks that TMA cannot load |
//! | `bsr-scalar` | Blocks whose rows are no whole 16-byte vectors, f64, and a few columns of f32 |
//! | `bsr-repacked` | Hopper, with a B that TMA cannot load: `bsr-wgmma` on an aligned copy |
//! | `bsr-dense` | Small or nearly all blocks: a dense product |

mod expanded;
mod grouped;
mod grouping;
mod narrow;
mod repacked;
mod runs;
mod scalar;
mod shape;
mod staged;
mod steps;
#[cfg(test)]
mod tests;

use polygemm_core::{
    DType, Offer, Registry,
    ops::{BsrProblem, Layout, Math, Output, Product, size_tag},
    rank,
};
use polygemm_gpu::{Caps, Program, Source, params::Epilogue, source};

use crate::{
    Backend,
    dense::overlapped,
    nvrtc::{TERMS, WARP},
};

const PLAIN_SUM: Source = source!("sparse/plain_sum.cuh");
const TARGETS: Source = source!("sparse/targets.cuh");
const DENSE_TILE: Source = source!("sparse/dense_tile.cuh");

/// Bytes a cycle that L2 delivers to each multiprocessor when all read, and that one can take in.
const SHARED_RATE: f64 = 36.0;
const SOLE_RATE: f64 = 70.0;
/// Each one's share of the bytes a cycle of device memory.
const MEMORY_RATE: f64 = 17.0;
/// What a launch spends before its first loads are back.
const START_CYCLES: f64 = 3500.0;

pub(crate) fn register(registry: &mut Registry<Backend>) {
    registry.add(narrow::FAMILY);
    registry.add(grouped::Grouped);
    registry.add(staged::FAMILY);
    registry.add(scalar::FAMILY);
    registry.add(repacked::Repacked);
    registry.add(expanded::Expanded);
}

pub(crate) fn programs(caps: &Caps) -> Vec<Program> {
    let wide = [(DType::Bf16, true), (DType::I8, false), (DType::F32, true)]
        .map(|(dtype, k_major)| sample(dtype, 32, 4096, k_major));
    let mut programs: Vec<_> = wide.iter().filter_map(|problem| grouped::default_program(caps, problem)).collect();
    programs.extend(staged::FAMILY.default_program(caps, &wide[2]));
    programs.extend(staged::FAMILY.default_program(caps, &sample(DType::F16, 64, 197, false)));
    programs.extend(narrow::FAMILY.default_program(caps, &sample(DType::Bf16, 32, 4, true)));
    programs.extend(scalar::FAMILY.default_program(caps, &sample(DType::F64, 2, 100, false)));
    programs.extend(expanded::programs(&sample(DType::Bf16, 4, 100, false)).into_iter().flatten());
    programs
}

/// A square matrix with a quarter of its blocks, times `n` packed columns.
fn sample(dtype: DType, block: u32, n: u64, k_major: bool) -> BsrProblem {
    let side = 4096;
    let packed = |cols: u64| Layout { row: cols as i64, col: 1, align: 16, ..Layout::default() };
    let a = Layout { batch: [0, (block * block).into()], ..packed(block.into()) };
    let b = if k_major { packed(side).transposed() } else { packed(n) };
    let out = Output { dtype: dtype.outputs()[0], layout: packed(n), ..Output::default() };
    let product = Product { dtype, m: side, n, k: side, batch: [1, 1], a, b, out, ..Product::default() };
    let (size, across) = (size_tag::<BsrProblem>(), side as u32 / block);
    let (blocks, longest_row) = (across * across / 4, across / 2);
    BsrProblem { size, block_m: block, block_k: block, blocks, longest_row, repeats: 0, product }
}

/// The bytes that a product reads and writes, if it takes each once.
fn operand_bytes(problem: &BsrProblem) -> f64 {
    let blocks = f64::from(problem.blocks) * f64::from(problem.block_k);
    let columns = problem.n as f64 * problem.count() as f64;
    let read =
        (blocks * f64::from(problem.block_m) + blocks.min(problem.k as f64) * columns) * problem.dtype.size() as f64;
    read + problem.m as f64 * columns * problem.out.dtype.size() as f64
}

/// The cycles of a launch that keeps the multiprocessors `busy` for so many, while it streams its operands.
fn launch_cycles(caps: &Caps, problem: &BsrProblem, busy: f64) -> f64 {
    START_CYCLES + overlapped(4, &[busy, operand_bytes(problem) / MEMORY_RATE / f64::from(caps.units)])
}

/// Offers the `most` fastest of some configurations, given their expected cycles. The first one's rank falls with its
/// cycles, so that the families need not know each other for the fastest to be the default.
fn ranked<C>(mut timed: Vec<(C, f64)>, most: usize) -> Vec<Offer<C>> {
    timed.sort_by(|a, b| a.1.total_cmp(&b.1));
    let first = |cycles: f64| (rank::PREFERRED - (16.0 * (cycles / 1000.0).log2()) as i32).max(rank::ALTERNATIVE + 1);
    let offer =
        |(place, (config, cycles))| Offer { rank: if place == 0 { first(cycles) } else { rank::ALTERNATIVE }, config };
    timed.into_iter().take(most).enumerate().map(offer).collect()
}

/// Whether tensor cores take the type, and each row of a block is a whole number of aligned 16-byte vectors.
fn has_vector_values(problem: &BsrProblem) -> bool {
    let BsrProblem { block_k, product: Product { dtype, a, .. }, .. } = problem;
    *dtype != DType::F64
        && a.col == 1
        && a.line_align(*dtype) == 16
        && (*block_k as usize * dtype.size()).is_multiple_of(16)
}

/// The most elements that one access can take from rows of this layout, if it has to divide `len`.
fn vector(layout: &Layout, dtype: DType, len: u64) -> u32 {
    let aligned = if layout.col == 1 { layout.line_align(dtype) / dtype.size() as u32 } else { 1 };
    1 << (len | u64::from(aligned)).trailing_zeros()
}

fn is_true_f32(problem: &BsrProblem) -> bool {
    problem.dtype == DType::F32 && problem.math == Math::Full
}

/// Whether B's terms are nearer to each other than its columns are.
fn is_k_major(problem: &BsrProblem) -> bool {
    problem.b.row.unsigned_abs() < problem.b.col.unsigned_abs()
}

/// The macros that every family's source needs.
fn common_defines(problem: &BsrProblem) -> Vec<(&'static str, i64)> {
    let out = &problem.out.layout;
    let mut defines = vec![
        ("IN_TYPE", problem.dtype as i64),
        ("BLOCK_M", problem.block_m.into()),
        ("BLOCK_K", problem.block_k.into()),
        ("DENSE_K", is_k_major(problem).into()),
        ("OUT_ROWS", (out.col.unsigned_abs() <= out.row.unsigned_abs()).into()),
    ];
    defines.extend(Epilogue::defines(&problem.out));
    defines
}
