//! The host side of `kernels/sparse/staged.cuh`.

use std::fmt;

use polygemm_core::{Offer, ops::BsrProblem};
use polygemm_gpu::{
    Caps, Program, Source,
    params::{EPILOGUE, PRODUCT},
    source,
};

use super::{
    DENSE_TILE, PLAIN_SUM, TARGETS, TERMS, WARP, has_vector_values, is_k_major, is_true_f32, launch_cycles, ranked,
    runs::{RUNS, RunFamily, Tile},
};
use crate::{hopper::HOPPER, nvrtc::EDGE};

const SOURCES: &[Source] =
    &[PRODUCT, EPILOGUE, HOPPER, WARP, EDGE, TERMS, PLAIN_SUM, DENSE_TILE, TARGETS, RUNS, source!("sparse/staged.cuh")];

pub(super) const FAMILY: RunFamily<Config> = RunFamily {
    name: "bsr-mma",
    offers,
    plan: |config, caps, problem| (config.tile(), config.program(caps, problem), config.shared_bytes(problem)),
};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Config {
    rows: u32,
    columns: u32,
    /// Bytes of terms in a stage.
    depth: u32,
    warps: u32,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={},columns={},depth={},warps={}", self.rows, self.columns, self.depth, self.warps)
    }
}

/// Whether B's rows are contiguous but not aligned.
fn is_shifted(problem: &BsrProblem) -> bool {
    !is_k_major(problem) && problem.b.col == 1 && problem.b.line_align(problem.dtype) < 16
}

impl Config {
    fn tile(self) -> Tile {
        Tile { rows: self.rows, columns: self.columns }
    }

    fn stages(self) -> u32 {
        if self.depth == 64 { 4 } else { 3 }
    }

    fn shared_bytes(self, problem: &BsrProblem) -> u32 {
        let Self { rows, columns, depth, warps } = self;
        let shifts = if is_shifted(problem) { depth / problem.dtype.size() as u32 * 16 } else { 0 };
        let stage = ((rows + columns) * depth + shifts).next_multiple_of(1024);
        1024 + (self.stages() * stage).max((rows + 8) * (columns + 4) * warps)
    }

    fn serves(self, caps: &Caps, problem: &BsrProblem) -> bool {
        let sums = if is_true_f32(problem) { 64 } else { 128 };
        let whole_lines =
            is_k_major(problem) || is_shifted(problem) || self.columns as usize * problem.dtype.size() >= 128;
        self.rows * self.columns <= 128 * sums
            && whole_lines
            && self.shared_bytes(problem) <= caps.shared_bytes
            && self.tile().serves(problem)
    }

    /// The expected time, in cycles.
    fn cycles(self, caps: &Caps, problem: &BsrProblem) -> f64 {
        let [rows, columns, depth] = [self.rows, self.columns, self.depth].map(f64::from);
        let (products, bytes) = (rows * columns * depth / 2560.0, (rows + columns) * depth);
        let step =
            if is_true_f32(problem) { 3.0 * products + bytes / 20.0 } else { products.hypot(bytes / 30.0) + 40.0 };
        let steps = |blocks: u32| f64::from(blocks) * f64::from(problem.block_k) * problem.dtype.size() as f64 / depth;
        let store = rows * columns / 3.0;
        let per_row = self.tile().per_row(problem) as f64;
        let all = per_row * (steps(problem.blocks) * step + problem.block_rows() as f64 * store);
        // A thread block that has its multiprocessor to itself waits for every load.
        let longest = steps(self.tile().run_limit(caps, problem)) * (step + 900.0) + 2.0 * store;
        launch_cycles(caps, problem, (all / f64::from(caps.units)).hypot(longest))
    }

    fn program(self, caps: &Caps, problem: &BsrProblem) -> Program {
        let b = &problem.b;
        let contiguous = if is_k_major(problem) { b.row == 1 } else { b.col == 1 };
        let piece = if contiguous { b.line_align(problem.dtype) } else { problem.dtype.size() as u32 };
        let mut defines = self.tile().defines(caps, problem);
        defines.extend([
            ("DEPTH", self.depth.into()),
            ("DENSE_LINE", self.depth.into()),
            ("STAGES", self.stages().into()),
            ("DENSE_PIECE", piece.into()),
            ("SHIFTED", is_shifted(problem).into()),
            ("THREE_TERMS", is_true_f32(problem).into()),
        ]);
        Program { entry: "bsr_staged", sources: SOURCES, threads: 32 * self.warps, defines }
    }
}

pub(super) fn offers(caps: &Caps, problem: &BsrProblem) -> Vec<Offer<Config>> {
    let shapes = [16, 32, 64, 128].into_iter().flat_map(|rows| [64, 128, 256].map(|columns| (rows, columns)));
    let all = shapes.flat_map(|(rows, columns)| {
        [(64, 4), (128, 4), (128, 8)].map(|(depth, warps)| Config { rows, columns, depth, warps })
    });
    let served = all.filter(|config| has_vector_values(problem) && config.serves(caps, problem));
    ranked(served.map(|config| (config, config.cycles(caps, problem))).collect(), 4)
}
