//! The candidates: a dense and a sparse family for each instruction set, ranked together by their estimated cycles.

use std::{ffi::c_void, fmt};

use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Registry, Request, Result, Schedules,
    ops::{BsrProblem, GemmProblem, Op, ProductArgs},
    rank,
};

use super::{
    blocked::Blocked,
    blocking::{Blocking, Path},
    library::MatrixMultiply,
    pattern::Pattern,
    shape::Shape,
    small::Small,
    weights::PackedWeights,
};
use crate::{
    Cpu,
    kernels::{Engine, Matrix, engines},
    processor::{Level, PROCESSOR},
};

const PATHS: [(Path, &str); 6] = [
    (Path::Packed, "packed"),
    (Path::Panel, "panel"),
    (Path::Fringe, "fringe"),
    (Path::Direct, "direct"),
    (Path::Stream, "stream"),
    (Path::Dot, "dot"),
];

/// How many times the cycles of a family's best guess another of its offers may take.
const WORTH_TIMING: f64 = 4.0;

pub(crate) fn register(registry: &mut Registry<Cpu>) {
    for &level in &PROCESSOR.levels {
        registry.add(Dense { level, weights: Schedules::default() });
        registry.add(Sparse { level, name: format!("{}-bsr", level.name()), patterns: Schedules::default() });
    }
    registry.add(MatrixMultiply);
}

/// A rank that is the higher the fewer the cycles.
pub(super) fn rank_of(cycles: f64) -> i32 {
    rank::PREFERRED + ((128.0 - cycles.max(1.0).log2()) * 1000.0) as i32
}

fn engine(level: Level, input: DType) -> Option<&'static Engine> {
    engines().find(|engine| engine.level == level && engine.input == input)
}

#[allow(clippy::large_enum_variant, reason = "offers are few and short-lived")]
enum Way {
    Small(Small),
    Blocked(Shape, Blocking),
}

/// A way to compute a problem, or with `swapped` its transpose.
struct Config {
    path: &'static str,
    swapped: bool,
    way: Way,
}

impl Config {
    fn cycles(&self) -> f64 {
        match &self.way {
            Way::Small(small) => small.cycles,
            Way::Blocked(_, blocking) => blocking.cycles,
        }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "path={},swap={}", self.path, u8::from(self.swapped))
    }
}

fn configs(engine: &'static Engine, shape: Shape, swapped: bool) -> impl Iterator<Item = Config> {
    let small = [(false, "small"), (true, "small-dot")]
        .into_iter()
        .filter(move |_| !shape.sparse)
        .filter_map(move |(dots, name)| Some((name, Way::Small(Small::new(engine, &shape, dots)?))));
    let blocked = PATHS
        .into_iter()
        .filter_map(move |(path, name)| Some((name, Way::Blocked(shape, Blocking::new(engine, &shape, path)?))));
    small.chain(blocked).map(move |(path, way)| Config { path, swapped, way })
}

fn offers(level: Level, configs: impl Iterator<Item = Config>) -> Vec<Offer<Config>> {
    let mut configs: Vec<_> = configs.collect();
    let least = configs.iter().map(Config::cycles).fold(f64::INFINITY, f64::min);
    // Setting up a task is most of a tiny problem's time, and must not hide a path from tests on such problems.
    configs.retain(|config| config.cycles() <= WORTH_TIMING * least + 2000.0);
    // Narrower vectors only seem as fast where a side is short, because their partial vectors and conversions cost more.
    let handicap = match level {
        Level::Portable if PROCESSOR.levels.contains(&Level::Avx2) => 2.0,
        Level::Avx2 if PROCESSOR.levels.contains(&Level::Avx512) => 1.2,
        _ => 1.0,
    };
    configs.into_iter().map(|config| Offer { rank: rank_of(handicap * config.cycles()), config }).collect()
}

struct Dense {
    level: Level,
    weights: Schedules,
}

impl Dense {
    /// The plan that reads a packed copy of a constant B, if the engine keeps one.
    fn prepacked(&self, engine: &'static Engine, shape: Shape, id: u64, b: *const c_void) -> Result<Option<Blocked>> {
        let Some(blocking) = Blocking::new(engine, &shape, Path::Prepacked) else { return Ok(None) };
        let (product, tiling) = (&shape.product, &blocking.tiling);
        // SAFETY: the host passes the argument of this operand, which has no batch.
        let pack = || unsafe {
            let b = Matrix::entry(b, &product.b, product.dtype, [0, 0]);
            PackedWeights::new(tiling, b, [product.k as usize, product.n as usize])
        };
        Ok(Some(Blocked::with_weights(shape, blocking, self.weights.get(id, tiling.width as u64, pack)?)))
    }
}

impl Family<Cpu, GemmProblem> for Dense {
    type Config = Config;

    fn name(&self) -> &str {
        self.level.name()
    }

    fn offers(&self, _: &Cpu, problem: &GemmProblem) -> Vec<Offer<Config>> {
        let Some(engine) = engine(self.level, problem.dtype) else { return Vec::new() };
        let both = [(problem.product, false), (problem.product.transposed(), true)];
        offers(
            self.level,
            both.into_iter().flat_map(|(product, swapped)| configs(engine, Shape::dense(product), swapped)),
        )
    }

    fn prepare(
        &self,
        _: &Cpu,
        request: &Request<'_, GemmProblem>,
        config: Config,
    ) -> Result<Box<dyn Kernel<Cpu, GemmProblem>>> {
        let (Config { swapped, way, .. }, structure) = (config, request.structure);
        let (shape, blocking) = match way {
            Way::Small(plan) => return Ok(Box::new(Prepared { plan, swapped, run: Small::run })),
            Way::Blocked(shape, blocking) => (shape, blocking),
        };
        let constant = if swapped { structure.a } else { structure.b };
        let wanted = (blocking.pack_b || blocking.path == Path::Panel)
            && blocking.fringe.is_none()
            && !blocking.tiling.is_dot()
            && !constant.is_null();
        let plan = if wanted { self.prepacked(blocking.tiling.engine, shape, structure.id, constant)? } else { None };
        let plan = plan.unwrap_or_else(|| Blocked::new(shape, blocking, None));
        Ok(Box::new(Prepared { plan, swapped, run: Blocked::run }))
    }
}

struct Sparse {
    level: Level,
    name: String,
    patterns: Schedules,
}

impl Family<Cpu, BsrProblem> for Sparse {
    type Config = Config;

    fn name(&self) -> &str {
        &self.name
    }

    fn offers(&self, _: &Cpu, problem: &BsrProblem) -> Vec<Offer<Config>> {
        let Some(engine) = engine(self.level, problem.dtype) else { return Vec::new() };
        let (block, row_blocks) = (
            [problem.block_m as usize, problem.block_k as usize],
            f64::from(problem.blocks) / problem.block_rows() as f64,
        );
        offers(self.level, configs(engine, Shape { product: problem.product, sparse: true, block, row_blocks }, false))
    }

    fn prepare(
        &self,
        _: &Cpu,
        request: &Request<'_, BsrProblem>,
        config: Config,
    ) -> Result<Box<dyn Kernel<Cpu, BsrProblem>>> {
        let Way::Blocked(shape, blocking) = config.way else { unreachable!("a sparse product is never small") };
        // SAFETY: requests come through the table.
        let (crow, col) = unsafe { request.indices() };
        let pattern = self.patterns.get(request.structure.id, 0, || Ok(Pattern::new(crow, col)))?;
        Ok(Box::new(Prepared { plan: Blocked::new(shape, blocking, Some(pattern)), swapped: false, run: Blocked::run }))
    }
}

struct Prepared<P> {
    plan: P,
    swapped: bool,
    run: unsafe fn(&P, &ProductArgs) -> Result<()>,
}

impl<P: Send + Sync, O: Op<Args = ProductArgs>> Kernel<Cpu, O> for Prepared<P> {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &ProductArgs) -> Result<()> {
        // SAFETY: the caller's arguments fit the problem, and so their transpose fits its transpose.
        unsafe { if self.swapped { (self.run)(&self.plan, &args.transposed()) } else { (self.run)(&self.plan, args) } }
    }
}
