//! The host side of `kernels/sparse/scalar.cuh`.

use std::fmt;

use polygemm_core::{Offer, ops::BsrProblem};
use polygemm_gpu::{
    Caps, Program, Source,
    params::{EPILOGUE, PRODUCT},
    source,
};

use super::{
    SHARED_RATE, TARGETS, WARP, is_k_major, launch_cycles, ranked,
    runs::{RUNS, RunFamily, Tile},
    vector,
};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, WARP, TARGETS, RUNS, source!("sparse/scalar.cuh")];

pub(super) const FAMILY: RunFamily<Config> = RunFamily {
    name: "bsr-scalar",
    offers,
    plan: |config, caps, problem| (config.tile(), config.program(caps, problem), 0),
};

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Config {
    rows: u32,
    /// Columns of a thread, and threads side by side.
    own: u32,
    across: u32,
    warps: u32,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={},own={},across={},warps={}", self.rows, self.own, self.across, self.warps)
    }
}

impl Config {
    fn tile(self) -> Tile {
        Tile { rows: self.rows, columns: self.own * self.across }
    }

    /// The terms that a thread takes at a time.
    fn group(self, problem: &BsrProblem) -> u32 {
        let most = if self.own > 2 { 4 } else { 8 };
        vector(&problem.a, problem.dtype, problem.block_k.into()).min(most)
    }

    /// The columns of one access to B, and its terms.
    fn accesses(self, problem: &BsrProblem) -> [u32; 2] {
        let group = self.group(problem);
        if vector(&problem.b.transposed(), problem.dtype, group.into()) == group && group > 1 {
            [1, group]
        } else {
            [vector(&problem.b, problem.dtype, problem.n).min(self.own), 1]
        }
    }

    fn cycles(self, caps: &Caps, problem: &BsrProblem) -> f64 {
        let [width, depth] = self.accesses(problem).map(f64::from);
        let [rows, own, across, group] = [self.rows, self.own, self.across, self.group(problem)].map(f64::from);
        let (size, teams) = (problem.dtype.size() as f64, 32.0 / across);
        // A warp's turn, in instructions, in bytes from L2 and in the cache lines that it touches.
        let loads = rows + own * group / width / depth;
        let arithmetic = group * (rows * own * (size / 4.0).max(1.0) + (rows + own) * f64::from(size < 4.0));
        let line = f64::from(problem.block_k) * size;
        let spread =
            if is_k_major(problem) { (32.0 / line).clamp(1.0, problem.density().recip().max(1.0)) } else { 1.0 };
        let bytes = teams * group * size * (rows + own * across * spread);
        let lines = (rows * teams * group * size + 32.0 * own * group * size * spread) / 64.0;
        let lines = lines + if is_k_major(problem) { own * across * group / depth } else { 0.0 };
        let turn = ((arithmetic + 3.0 * loads + 20.0) / 2.3).max(bytes / SHARED_RATE).max(lines);
        let turns = |blocks: f64| (blocks * f64::from(problem.block_k) / group / teams / f64::from(self.warps)).ceil();
        let ending = rows * own * (1.0 + teams.log2()) * f64::from(self.warps) + rows * own * across / 4.0 + 60.0;
        let (mean, threads) = (f64::from(problem.blocks) / problem.block_rows() as f64, f64::from(self.warps));
        let tiles = (problem.block_rows() as f64 * self.tile().per_row(problem) as f64 / f64::from(caps.units)).ceil();
        let resident = (2048.0 / (40.0 + rows * own + group * (rows + own)) / threads).clamp(1.0, 32.0).floor();
        let waiting = |blocks: f64| 2000.0 + turns(blocks) * 500.0;
        let busy = tiles * (turns(mean) * threads * turn + ending);
        let longest = waiting(self.tile().run_limit(caps, problem).into());
        launch_cycles(caps, problem, busy.hypot((waiting(mean) * tiles / resident).max(longest)))
    }

    fn program(self, caps: &Caps, problem: &BsrProblem) -> Program {
        let ([width, depth], threads) = (self.accesses(problem), 32 * self.warps);
        let mut defines = self.tile().defines(caps, problem);
        defines.extend([
            ("OWN", self.own.into()),
            ("GROUP", self.group(problem).into()),
            ("ABREAST", width.into()),
            ("DENSE_GROUPS", (depth > 1).into()),
        ]);
        Program { entry: "bsr_scalar", sources: SOURCES, threads, defines }
    }
}

pub(super) fn offers(caps: &Caps, problem: &BsrProblem) -> Vec<Offer<Config>> {
    let rows = problem.block_m.min(8).next_power_of_two();
    let most = if problem.dtype.size() == 8 { 32 / rows } else { 64 / rows };
    let own = (problem.n.min(8) as u32).next_power_of_two().min(most);
    let widest = (problem.n.div_ceil(own.into()).min(32) as u32).next_power_of_two();
    let all = [1, 4, 16, 32].into_iter().filter(|&across| across < widest).chain([widest]);
    let all = all.flat_map(|across| [1, 4].map(|warps| Config { rows, own, across, warps }));
    let served = all.filter(|config| config.tile().serves(problem));
    ranked(served.map(|config| (config, config.cycles(caps, problem))).collect(), 3)
}
