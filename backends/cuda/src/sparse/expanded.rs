//! The dense product of a matrix that is first written out in full, for blocks that are too small or too many for
//! leaving out the absent ones to pay. It keeps nothing between calls, so the values may change at any time.
//!
//! The host side of `kernels/sparse/expand.cuh` and `mend.cuh`.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Request, Result,
    ops::{BsrProblem, Input, Layout, Product, ProductArgs},
};
use polygemm_gpu::{
    Caps, Grid, Program, Resident, Source, WORKSPACE_LIMIT,
    params::{EPILOGUE, Matrix, PRODUCT, ProductParams},
    source,
    tiles::Indices,
};

use super::{PLAIN_SUM, WARP, common_defines, ranked, vector};
use crate::{Backend, Cuda, Function, dense};

const EXPAND: &[Source] = &[PRODUCT, WARP, source!("sparse/expand.cuh")];
const MEND: &[Source] = &[PRODUCT, EPILOGUE, WARP, PLAIN_SUM, source!("sparse/mend.cuh")];
const WARPS: u32 = 4;
const CYCLES_PER_MICROSECOND: f64 = 1755.0;

pub(super) struct Expanded;

/// Bytes of a full row, in whole cache lines.
fn pitch(product: &Product) -> u64 {
    (product.k * product.dtype.size() as u64).next_multiple_of(128)
}

fn full_bytes(product: &Product) -> usize {
    product.m.saturating_mul(pitch(product)).min(WORKSPACE_LIMIT as u64 + 1).next_multiple_of(256) as usize
}

/// The dense kernels want an output with contiguous rows.
fn is_transposed(product: &Product) -> bool {
    product.out.layout.col != 1
}

pub(super) fn offers(caps: &Caps, problem: &BsrProblem) -> Vec<Offer<dense::Plan>> {
    let (product, bytes) = (problem.product, full_bytes(problem));
    // Mending needs the input once the product has been written.
    let keeps_input = product.dtype == DType::I8 || product.out.input != Input::Out;
    let panels = product.n.div_ceil(32).saturating_mul(product.count());
    if problem.repeats != 0 || !keeps_input || bytes > WORKSPACE_LIMIT || panels >= 1 << 31 {
        return Vec::new();
    }
    let row = (pitch(problem) / product.dtype.size() as u64) as i64;
    let full = Product { a: Layout { row, col: 1, align: 16, ..Layout::default() }, ..product };
    let fastest = dense::fastest(caps, &if is_transposed(&full) { full.transposed() } else { full });
    let timed = fastest.filter(|(_, plan)| bytes + plan.workspace() <= WORKSPACE_LIMIT).map(|(micros, plan)| {
        let expansion = bytes as f64 * (1.0 + problem.density()) * 2.7e-7;
        (plan, (1.06 * micros + expansion + 3.5) * CYCLES_PER_MICROSECOND)
    });
    ranked(timed.into_iter().collect(), 1)
}

/// The programs that expand and mend. Integers need no mending.
pub(super) fn programs(problem: &BsrProblem) -> [Option<Program>; 2] {
    let piece = vector(&problem.a, problem.dtype, problem.block_k.into()) * problem.dtype.size() as u32;
    let (threads, mut defines) = (32 * WARPS, common_defines(problem));
    let mend = Program { entry: "bsr_mend", sources: MEND, threads: 1024, defines: defines.clone() };
    defines.retain(|(name, _)| ["IN_TYPE", "BLOCK_M", "BLOCK_K"].contains(name));
    defines.push(("PIECE", piece.into()));
    let expand = Program { entry: "bsr_expand", sources: EXPAND, threads, defines };
    [Some(expand), (problem.dtype != DType::I8).then_some(mend)]
}

/// Some block rows, of which one lacks each block column that any block row lacks.
fn probes(crow: &[u32], col: &[u32], block_cols: usize) -> Vec<u32> {
    let row = |index: u32| &col[crow[index as usize] as usize..crow[index as usize + 1] as usize];
    let rows = 0..crow.len() as u32 - 1;
    // Starting with the shortest keeps the time linear.
    let Some(shortest) = rows.clone().min_by_key(|&index| row(index).len()) else { return Vec::new() };
    let (mut probes, mut common, mut last_user) = (vec![shortest], row(shortest).to_vec(), vec![u32::MAX; block_cols]);
    for index in rows {
        row(index).iter().for_each(|&column| last_user[column as usize] = index);
        let before = common.len();
        common.retain(|&column| last_user[column as usize] == index);
        probes.extend((common.len() < before).then_some(index));
    }
    probes
}

struct Schedule {
    indices: Arc<Indices<Cuda>>,
    /// The first row of each of the [`probes`].
    probes: Resident<Cuda>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExpandParams {
    values: Matrix,
    indices: [u64; 2],
    to: u64,
    rows: u32,
    pitch: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MendParams {
    product: ProductParams,
    indices: [u64; 2],
    probes: u64,
    probe_count: u32,
    panels: u32,
}

struct Prepared {
    expand: Arc<Function>,
    multiply: dense::Prepared,
    mend: Option<Arc<Function>>,
    product: Product,
    schedule: Arc<Schedule>,
}

impl Family<Backend, BsrProblem> for Expanded {
    type Config = dense::Plan;

    fn name(&self) -> &str {
        "bsr-dense"
    }

    fn offers(&self, gpu: &Backend, problem: &BsrProblem) -> Vec<Offer<dense::Plan>> {
        offers(gpu.caps(), problem)
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, BsrProblem>,
        plan: dense::Plan,
    ) -> Result<Box<dyn Kernel<Backend, BsrProblem>>> {
        let problem = request.problem;
        let [expand, mend] = programs(problem).map(|program| program.map(|it| gpu.function(&it)).transpose());
        let schedule = gpu.schedules().get(request.structure.id, 0, || {
            // SAFETY: requests come through the table.
            let (crow, col) = unsafe { request.indices() };
            let block_rows = probes(crow, col, problem.block_cols() as usize);
            let rows: Vec<_> = block_rows.iter().map(|row| row * problem.block_m).collect();
            Ok(Schedule { indices: Indices::of(gpu, request)?, probes: gpu.upload(&rows)? })
        })?;
        let expand = expand?.expect("every type is expanded");
        Ok(Box::new(Prepared { expand, multiply: plan.prepare(gpu)?, mend: mend?, product: problem.product, schedule }))
    }
}

impl Kernel<Backend, BsrProblem> for Prepared {
    fn workspace(&self) -> usize {
        full_bytes(&self.product) + self.multiply.workspace()
    }

    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let (product, Schedule { indices, probes }) = (&self.product, &*self.schedule);
        let (indices, rows, panels) = ([indices.crow, indices.col], product.m as u32, product.n.div_ceil(32) as u32);
        let grid = |blocks| Grid { blocks, shared_bytes: 0, cluster: 1, early_start: true };
        // SAFETY: the stream is live, the kernels were compiled for this problem, and the full matrix and the dense
        // kernel have separate parts of the workspace.
        unsafe {
            gpu.retain(stream, &self.schedule)?;
            gpu.with_workspace(stream, self.workspace(), |workspace| {
                let (values, to) = (Matrix::new(args.a, &product.a), workspace.data);
                let params = ExpandParams { values, indices, to, rows, pitch: pitch(product) as u32 };
                gpu.launch(&self.expand, stream, grid(rows.div_ceil(WARPS)), &params)?;
                let full = ProductArgs { a: to as _, ..*args };
                let full = if is_transposed(product) { full.transposed() } else { full };
                self.multiply.launch_in(gpu, stream, &full, to + full_bytes(product) as u64)
            })?;
            let Some(mend) = &self.mend else { return Ok(()) };
            let (probe_count, probes) = (probes.bytes() as u32 / 4, probes.address());
            let params =
                MendParams { product: ProductParams::new(product, args), indices, probes, probe_count, panels };
            gpu.launch(mend, stream, grid(panels * product.count() as u32), &params)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::tests::*, *};

    #[test]
    fn a_column_that_any_row_lacks_is_lacked_by_a_probe() {
        for (seed, share) in (0..40).zip([0.1, 0.5, 0.9, 0.99].into_iter().cycle()) {
            let (crow, col) = pattern(seed, [30, 50], share);
            let lacks =
                |row: u32, column| !col[crow[row as usize] as usize..crow[row as usize + 1] as usize].contains(&column);
            let probes = probes(&crow, &col, 50);
            for column in 0..50 {
                assert_eq!(probes.iter().any(|&row| lacks(row, column)), (0..30).any(|row| lacks(row, column)));
            }
            assert!(share > 0.5 || probes.len() < 12, "{} probes", probes.len());
        }
    }

    #[test]
    fn what_it_could_not_mend_or_hold_is_declined() {
        let is_offered = |problem: BsrProblem| !offers(&hopper(), &problem).is_empty();
        let problem = sample(DType::Bf16, 4, 512, false);
        let with = |product| BsrProblem { product, ..problem };
        let out = polygemm_core::ops::Output { input: Input::Out, input_layout: problem.out.layout, ..problem.out };
        assert!(is_offered(problem));
        assert!(!is_offered(BsrProblem { repeats: 1, ..problem }));
        assert!(!is_offered(with(Product { out, ..problem.product })));
        assert!(!is_offered(with(Product { m: 1 << 16, ..problem.product })));
    }
}
