//! The host side of `kernels/sparse/runs.cuh`: block rows cut into runs, one for each thread block.

use std::{cmp::Reverse, fmt::Display, sync::Arc};

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    Family, Handle, Kernel, Offer, Request, Result,
    ops::{BsrProblem, Product, ProductArgs},
};
use polygemm_gpu::{
    COUNTER_BYTES, Caps, Grid, Program, Resident, Source, WORKSPACE_LIMIT, params::ProductParams, source,
    tiles::Indices,
};

use super::common_defines;
use crate::{Backend, Cuda, Function};

pub(super) const RUNS: Source = source!("sparse/runs.cuh");
/// A run reads at least this many times the bytes of its partial sums, which bounds the workspace.
const READ_PER_PARTIAL: u64 = 20;

/// The kernel's `Run`.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Run {
    block_row: u32,
    first: u32,
    blocks: u32,
    part: u32,
    parts: u32,
    slot: u32,
    padding: [u32; 2],
}

/// Runs of at most `limit` blocks, the longest first, and the number of those that share their row.
fn cut(crow: &[u32], limit: u32) -> (Vec<Run>, u32) {
    let (mut runs, mut slots) = (Vec::new(), 0);
    for (block_row, ends) in (0..).zip(crow.windows(2)) {
        let (row_first, row_blocks) = (ends[0], ends[1] - ends[0]);
        let parts = row_blocks.div_ceil(limit).max(1);
        let start = |part: u32| (u64::from(row_blocks) * u64::from(part) / u64::from(parts)) as u32;
        runs.extend((0..parts).map(|part| {
            let (first, blocks) = (row_first + start(part), start(part + 1) - start(part));
            Run { block_row, first, blocks, part, parts, slot: slots, padding: [0; 2] }
        }));
        slots += if parts > 1 { parts } else { 0 };
    }
    runs.sort_by_key(|run| Reverse(run.blocks));
    (runs, slots)
}

fn sum_bytes(problem: &BsrProblem) -> u64 {
    problem.dtype.size().max(4) as u64
}

/// The part of the output that one thread block sums.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub rows: u32,
    pub columns: u32,
}

impl Tile {
    /// Tiles in one block row of the whole batch.
    pub fn per_row(self, problem: &BsrProblem) -> u64 {
        let panels = problem.n.div_ceil(self.columns.into()).saturating_mul(problem.count());
        panels.saturating_mul(problem.block_m.div_ceil(self.rows).into())
    }

    /// Whether the kernels' 32-bit counts suffice.
    pub fn serves(self, problem: &BsrProblem) -> bool {
        let runs = problem.block_rows() + (COUNTER_BYTES / 4) as u64;
        problem.k < 1 << 31
            && u64::from(problem.longest_row) * u64::from(problem.block_k) < 1 << 31
            && u64::from(problem.block_m) * u64::from(problem.block_k) < 1 << 31
            && runs.saturating_mul(self.per_row(problem)) < 1 << 31
    }

    /// The most blocks of a run. A row is cut if it would keep a multiprocessor busy for longer than its share.
    pub fn run_limit(self, caps: &Caps, problem: &BsrProblem) -> u32 {
        let work = u64::from(problem.blocks) * self.per_row(problem);
        let partial_bytes = u64::from(self.columns) * sum_bytes(problem);
        let row_bytes = u64::from(problem.block_k) * problem.dtype.size() as u64;
        // Cut rows have fewer than twice as many runs as the limit goes into their blocks.
        let slots = (COUNTER_BYTES as u64 / 4).min(WORKSPACE_LIMIT as u64 / partial_bytes / u64::from(self.rows));
        let share = work.div_ceil(u64::from(caps.units).min(slots / 2));
        let worthwhile = (READ_PER_PARTIAL * partial_bytes).max(4096).div_ceil(row_bytes);
        share.max(worthwhile).min(problem.longest_row.into()) as u32
    }

    /// The macros of `runs.cuh`.
    pub fn defines(self, caps: &Caps, problem: &BsrProblem) -> Vec<(&'static str, i64)> {
        let mut defines = common_defines(problem);
        defines.extend([
            ("ROWS", self.rows.into()),
            ("COLUMNS", self.columns.into()),
            ("PACKED", problem.has_packed_values().into()),
            ("SPLIT", (self.run_limit(caps, problem) < problem.longest_row).into()),
        ]);
        defines
    }
}

/// The runs of a pattern on the device.
struct Schedule {
    memory: Resident<Cuda>,
    runs: u32,
    slots: u32,
    indices: Arc<Indices<Cuda>>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RunParams {
    product: ProductParams,
    indices: [u64; 2],
    runs: u64,
    counters: u64,
    partials: u64,
    run_count: u32,
    panels: u32,
    tiles: u32,
    padding: u32,
}

/// A family of kernels that are built on `runs.cuh`.
pub(super) struct RunFamily<C> {
    pub name: &'static str,
    pub offers: fn(&Caps, &BsrProblem) -> Vec<Offer<C>>,
    /// A configuration's tile, program and bytes of shared memory.
    pub plan: fn(C, &Caps, &BsrProblem) -> (Tile, Program, u32),
}

impl<C> RunFamily<C> {
    pub fn default_program(&self, caps: &Caps, problem: &BsrProblem) -> Option<Program> {
        (self.offers)(caps, problem).into_iter().next().map(|offer| (self.plan)(offer.config, caps, problem).1)
    }
}

impl<C: Display + 'static> Family<Backend, BsrProblem> for RunFamily<C> {
    type Config = C;

    fn name(&self) -> &str {
        self.name
    }

    fn offers(&self, gpu: &Backend, problem: &BsrProblem) -> Vec<Offer<C>> {
        (self.offers)(gpu.caps(), problem)
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, BsrProblem>,
        config: C,
    ) -> Result<Box<dyn Kernel<Backend, BsrProblem>>> {
        let (tile, program, shared_bytes) = (self.plan)(config, gpu.caps(), request.problem);
        Ok(Box::new(Prepared::new(gpu, request, tile, &program, shared_bytes)?))
    }
}

struct Prepared {
    function: Arc<Function>,
    product: Product,
    schedule: Arc<Schedule>,
    panels: u32,
    grid: Grid,
    workspace: usize,
}

impl Prepared {
    fn new(
        gpu: &Backend,
        request: &Request<'_, BsrProblem>,
        tile: Tile,
        program: &Program,
        shared_bytes: u32,
    ) -> Result<Self> {
        let (problem, function) = (request.problem, gpu.function(program)?);
        let limit = tile.run_limit(gpu.caps(), problem);
        let schedule = gpu.schedules().get(request.structure.id, limit.into(), || {
            // SAFETY: requests come through the table.
            let (crow, _) = unsafe { request.indices() };
            let (runs, slots) = cut(crow, limit);
            Ok(Schedule {
                memory: gpu.upload(&runs)?,
                runs: runs.len() as u32,
                slots,
                indices: Indices::of(gpu, request)?,
            })
        })?;
        let per_row = tile.per_row(problem) as u32;
        Ok(Self {
            function,
            product: problem.product,
            panels: problem.n.div_ceil(tile.columns.into()) as u32,
            grid: Grid { blocks: schedule.runs * per_row, shared_bytes, cluster: 1, early_start: true },
            workspace: (schedule.slots * per_row * tile.rows * tile.columns) as usize * sum_bytes(problem) as usize,
            schedule,
        })
    }
}

impl Kernel<Backend, BsrProblem> for Prepared {
    fn workspace(&self) -> usize {
        self.workspace
    }

    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let Schedule { memory, runs, indices, .. } = &*self.schedule;
        let params = RunParams {
            product: ProductParams::new(&self.product, args),
            indices: [indices.crow, indices.col],
            runs: memory.address(),
            counters: 0,
            partials: 0,
            run_count: *runs,
            panels: self.panels,
            tiles: self.grid.blocks,
            padding: 0,
        };
        // SAFETY: the stream is live, the kernel was compiled for this problem, and it leaves its counters zero.
        unsafe {
            gpu.retain(stream, &self.schedule)?;
            if self.workspace == 0 {
                return gpu.launch(&self.function, stream, self.grid, &params);
            }
            gpu.with_workspace(stream, self.workspace, |workspace| {
                let params = RunParams { counters: workspace.counters, partials: workspace.data, ..params };
                gpu.launch(&self.function, stream, self.grid, &params)
            })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_rows_are_cut_evenly_and_empty_rows_keep_a_run() {
        let (runs, slots) = cut(&[0, 0, 11, 15, 20], 4);
        let found: Vec<_> =
            runs.iter().map(|run| [run.block_row, run.first, run.blocks, run.slot + run.part]).collect();
        let expected = [[1, 3, 4, 1], [1, 7, 4, 2], [2, 11, 4, 3], [1, 0, 3, 0], [3, 17, 3, 4], [3, 15, 2, 3], [0; 4]];
        assert_eq!((found, slots), (expected.into(), 5));
    }
}
