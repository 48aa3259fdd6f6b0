//! Products of few rows or few columns: the host side of `kernels/skinny.cuh`.

use std::fmt;

use polygemm_core::{
    DType, Family, Kernel, Offer, Request, Result,
    ops::{GemmProblem, Product},
    rank,
};
use polygemm_gpu::{
    Caps, Grid, Program, Source,
    params::{EPILOGUE, Epilogue, PRODUCT},
    source,
};

use super::{Prepared, Reading, sample};
use crate::Backend;

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, source!("warp.cuh"), source!("skinny.cuh")];
const WARPS: u64 = 8;
const MOST_ROWS: u64 = 32;
/// Bytes of B in one stage.
const STAGE: u64 = 16 << 10;

pub(super) struct Skinny;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Config {
    /// Columns of a block.
    cols: u64,
    /// Blocks that divide k.
    split: u64,
    stages: u64,
    /// Stages that a block asks L2 for while the previous kernel ends.
    ahead: u64,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cols={},split={},stages={},ahead={}", self.cols, self.split, self.stages, self.ahead)
    }
}

/// A product that this family serves, turned so that its rows are few.
struct Shape {
    product: Product,
    transposed: bool,
    a_vector: u32,
    b: Reading,
}

impl Shape {
    fn of(product: &Product) -> Option<Self> {
        let transposed = product.n < product.m;
        let product = if transposed { product.transposed() } else { *product };
        let (dtype, b) = (product.dtype, Reading::of(&product.b.transposed(), product.dtype));
        // A is small, so it is always gathered along k.
        let a_vector = if product.a.col == 1 { product.a.line_align(dtype) } else { dtype.size() as u32 };
        let loadable = dtype.is_half() || (dtype == DType::I8 && b.k_major);
        let worthwhile = product.m <= MOST_ROWS && product.n >= 16 && product.k >= 64;
        (loadable && worthwhile).then_some(Self { product, transposed, a_vector, b })
    }

    fn bytes(&self) -> u64 {
        self.product.dtype.size() as u64
    }

    fn rows(&self) -> u64 {
        self.product.m.next_multiple_of(8).next_power_of_two()
    }

    fn terms(&self, cols: u64) -> u64 {
        STAGE / self.bytes() / cols
    }

    fn blocks(&self, cols: u64, split: u64) -> u64 {
        self.product.count() * self.product.n.div_ceil(cols) * split
    }

    fn shared_bytes(&self, Config { cols, stages, .. }: Config) -> u64 {
        let terms = self.terms(cols);
        let stage = STAGE + 16 * if self.b.k_major { cols } else { terms } + self.rows() * (terms * self.bytes() + 16);
        stages * stage
    }

    fn program(&self, config: Config) -> Program {
        let defines = [
            ("IN_TYPE", self.product.dtype as u64),
            ("ROWS", self.rows()),
            ("COLS", config.cols),
            ("TILE_K", self.terms(config.cols)),
            ("SPLIT", config.split),
            ("STAGES", config.stages),
            ("AHEAD", config.ahead),
            ("A_VECTOR", self.a_vector.into()),
            ("B_K_MAJOR", self.b.k_major.into()),
            ("B_VECTOR", self.b.vector.into()),
            ("SHARED_BYTES", self.shared_bytes(config)),
        ];
        let defines =
            defines.map(|(name, value)| (name, value as i64)).into_iter().chain(Epilogue::defines(&self.product.out));
        Program { entry: "skinny", sources: SOURCES, threads: WARPS as u32 * 32, defines: defines.collect() }
    }

    /// The settings worth trying, best guess first.
    fn configs(&self, caps: &Caps) -> Vec<Config> {
        let (units, most_split) = (u64::from(caps.units), if caps.architecture == "sm_90a" { 8 } else { 1 });
        let mut configs = Vec::new();
        for cols in [32, 64, 128, 16] {
            for split in [1, 2, 4, 8].into_iter().filter(|&split| split <= most_split) {
                let (blocks, steps) = (self.blocks(cols, split), self.product.k.div_ceil(self.terms(cols) * split));
                if split > 1 && (blocks > 4 * units || steps < 2)
                    || blocks < units / 2 && split < most_split && steps >= 4
                {
                    continue;
                }
                for (stages, ahead) in [(4, 4), (3, 4), (4, 0), (3, 2), (4, 8), (6, 6)] {
                    configs.push(Config { cols, split, stages, ahead });
                }
            }
        }
        configs.retain(|&config| {
            self.shared_bytes(config) <= caps.shared_bytes.into() && self.blocks(config.cols, config.split) < 1 << 31
        });
        configs
    }
}

pub(super) fn programs(caps: &Caps) -> Vec<Program> {
    let single = |product: Product| Product { batch: [1, 1], ..product };
    let samples = [
        single(sample(DType::Bf16, [1, 512, 8192], true)),
        single(sample(DType::F16, [32, 4095, 1023], false)),
        sample(DType::I8, [4096, 16, 4096], true),
    ];
    samples.iter().filter_map(Shape::of).map(|shape| shape.program(shape.configs(caps)[0])).collect()
}

impl Family<Backend, GemmProblem> for Skinny {
    type Config = Config;

    fn name(&self) -> &str {
        "skinny"
    }

    fn offers(&self, gpu: &Backend, problem: &GemmProblem) -> Vec<Offer<Config>> {
        let configs = Shape::of(problem).map(|shape| shape.configs(gpu.caps())).unwrap_or_default();
        configs.into_iter().map(|config| Offer { rank: rank::ALTERNATIVE, config }).collect()
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, GemmProblem>,
        config: Config,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        let shape = Shape::of(request.problem).expect("a configuration was offered for it");
        let (blocks, shared_bytes) =
            (shape.blocks(config.cols, config.split) as u32, shape.shared_bytes(config) as u32);
        let grid = Grid { blocks, shared_bytes, cluster: config.split as u32, early_start: true };
        Ok(Box::new(Prepared {
            function: gpu.function(&shape.program(config))?,
            product: shape.product,
            transposed: shape.transposed,
            grid,
        }))
    }
}
