//! The host side of `kernels/sparse/narrow.cuh`.

use std::fmt;

use polygemm_core::{DType, Offer, ops::BsrProblem};
use polygemm_gpu::{
    Caps, Program, Source,
    params::{EPILOGUE, PRODUCT},
    source,
};

use super::{
    MEMORY_RATE, START_CYCLES, TARGETS, WARP, has_vector_values, ranked,
    runs::{RUNS, RunFamily, Tile},
};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, WARP, TARGETS, RUNS, source!("sparse/narrow.cuh")];

pub(super) const FAMILY: RunFamily<Config> = RunFamily {
    name: "bsr-narrow",
    offers,
    plan: |config, caps, problem| (config.tile(problem), config.program(caps, problem), 0),
};

/// With more columns the other families are always faster.
const MOST_COLUMNS: u64 = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Config {
    rows: u32,
    warps: u32,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={},warps={}", self.rows, self.warps)
    }
}

/// Whether B can be read 16 bytes of terms at a time.
fn has_dense_vectors(problem: &BsrProblem) -> bool {
    problem.b.row == 1 && problem.b.col != 1 && problem.b.line_align(problem.dtype) == 16
}

impl Config {
    fn tile(self, problem: &BsrProblem) -> Tile {
        Tile { rows: self.rows, columns: (problem.n.clamp(8, 32) as u32).next_power_of_two() }
    }

    fn cycles(self, caps: &Caps, problem: &BsrProblem) -> f64 {
        let (tile, units) = (self.tile(problem), f64::from(caps.units));
        let line = f64::from(problem.block_k) * problem.dtype.size() as f64;
        let columns = problem.n.min(tile.columns.into()) as f64 * if has_dense_vectors(problem) { 1.0 } else { 4.0 };
        let block = line * (f64::from(self.rows) / MEMORY_RATE + columns / 30.0);
        let (tiles, rows) = (tile.per_row(problem) as f64, problem.block_rows() as f64);
        let busy = tiles * (f64::from(problem.blocks) * block + rows * 10.0 * f64::from(self.warps)) / units;
        // A warp waits for memory once in each 128 bytes of a row.
        let longest = f64::from(tile.run_limit(caps, problem)) * line / f64::from(128 * self.warps) * 1000.0;
        START_CYCLES + busy.max(longest) + 0.2 * longest
    }

    fn program(self, caps: &Caps, problem: &BsrProblem) -> Program {
        let tile = self.tile(problem);
        let mut defines = tile.defines(caps, problem);
        // A third block on a multiprocessor is worth more than the registers that it takes from each.
        let resident = if tile.columns < 32 { 24 } else { 16 } / self.warps;
        defines.extend([("DENSE_VECTORS", has_dense_vectors(problem).into()), ("MIN_BLOCKS", resident.into())]);
        Program { entry: "bsr_narrow", sources: SOURCES, threads: 32 * self.warps, defines }
    }
}

pub(super) fn offers(caps: &Caps, problem: &BsrProblem) -> Vec<Offer<Config>> {
    if problem.n > MOST_COLUMNS || problem.dtype == DType::F32 || !has_vector_values(problem) {
        return Vec::new();
    }
    let heights = [32, 16].into_iter().filter(|&rows| rows < problem.block_m + 16);
    let all = heights.flat_map(|rows| [8, 4].map(|warps| Config { rows, warps }));
    let served = all.filter(|config| config.tile(problem).serves(problem));
    ranked(served.map(|config| (config, config.cycles(caps, problem))).collect(), 4)
}
