//! Batches of small products: the host side of `kernels/small.cuh`.

use std::fmt;

use polygemm_core::{
    DType, Family, Kernel, Offer, Request, Result,
    ops::{GemmProblem, Product},
    rank,
};
use polygemm_gpu::{
    Grid, Program, Source,
    params::{EPILOGUE, Epilogue, PRODUCT},
    source,
};

use super::{Prepared, Reading, sample};
use crate::Backend;

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, source!("warp.cuh"), source!("small.cuh")];
const WARPS: u64 = 4;
/// The most rows and columns of a product. Larger ones have enough reuse for the tiled kernels.
const LARGEST: u64 = 64;
/// The most rows and columns of a warp's tile.
const TILE: u64 = 32;
/// A shorter batch takes the time of a launch with any kernel, so it is not worth compiling one.
const SHORTEST_BATCH: u64 = 32;

pub(super) struct Small;

/// The work of one warp.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Config {
    /// Terms that it copies at a time.
    terms: u64,
    /// Tiles that it holds at once.
    group: u64,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "terms={},group={}", self.terms, self.group)
    }
}

/// What follows from the product alone.
struct Shape<'a> {
    product: &'a Product,
    /// How A and B are read.
    readings: [Reading; 2],
    /// Rows and columns of a tile.
    tile: [u64; 2],
    tensor_cores: bool,
}

impl<'a> Shape<'a> {
    fn of(product: &'a Product) -> Self {
        let &Product { dtype, m, n, k, .. } = product;
        let readings = [product.a, product.b.transposed()].map(|layout| Reading::of(&layout, dtype));
        let loadable = dtype.is_half() || (dtype == DType::I8 && readings.iter().all(|reading| reading.k_major));
        let tensor_cores = loadable && m.min(n) > 4 && m.max(n) > 8 && k > 4;
        let tile = [m, n].map(|len| len.next_power_of_two().clamp(if tensor_cores { 16 } else { 4 }, TILE));
        Self { product, readings, tile, tensor_cores }
    }

    fn bytes(&self) -> u64 {
        self.product.dtype.size() as u64
    }

    /// Tiles along the rows and the columns of one product.
    fn tiles(&self) -> [u64; 2] {
        [self.product.m.div_ceil(self.tile[0]), self.product.n.div_ceil(self.tile[1])]
    }

    /// The setting that copies at most `line` bytes of k at a time, and about `in_flight` bytes in all.
    fn config(&self, line: u64, in_flight: u64) -> Config {
        let ([rows, cols], fewest) = (self.tile, if self.tensor_cores { 32 / self.bytes() } else { 4 });
        let terms = self.product.k.next_power_of_two().min(line / self.bytes()).max(fewest);
        let group = 1 << (in_flight / ((rows + cols) * terms * self.bytes())).max(1).ilog2();
        // A lane holds from 4 to 32 sums.
        Config { terms, group: group.clamp((128 / (rows * cols)).max(1), 1024 / (rows * cols)) }
    }

    /// Shared memory of one warp: a bound on the operands with their padding, and on the parked sums.
    fn warp_bytes(&self, Config { terms, group }: Config) -> u64 {
        let staged = |(side, reading): (u64, Reading)| {
            let (data, lines) =
                (group * side * terms * self.bytes(), group * if reading.k_major { side } else { terms });
            (data + lines * if self.tensor_cores { 16 } else { 4 }).next_multiple_of(16)
        };
        let parked =
            group * self.tile[0] * (self.tile[1] + if self.tensor_cores { 8 } else { 0 }) * self.bytes().max(4);
        parked.max(self.tile.into_iter().zip(self.readings).map(staged).sum())
    }

    /// Elements of the output that one instruction can store.
    fn out_run(&self) -> u64 {
        let (out, size) = (&self.product.out, self.product.out.dtype.size() as u64);
        let packable = out.layout.col == 1 && !matches!(out.dtype, DType::F64 | DType::I32);
        let aligned = u64::from(out.layout.line_align(out.dtype)) / size;
        if packable { aligned.min(1 << self.product.n.trailing_zeros()).min(4) } else { 1 }
    }

    fn program(&self, config: Config) -> Program {
        let ([a, b], product) = (self.readings, self.product);
        let vector = |reading: Reading, side: u64| {
            u64::from(reading.vector).min(if reading.k_major { config.terms } else { side } * self.bytes())
        };
        let defines = [
            ("IN_TYPE", product.dtype as u64),
            ("TENSOR", self.tensor_cores.into()),
            ("TILE_M", self.tile[0]),
            ("TILE_N", self.tile[1]),
            ("TILE_K", config.terms),
            ("TILES_M", self.tiles()[0]),
            ("TILES_N", self.tiles()[1]),
            ("GROUP", config.group),
            ("A_K_MAJOR", a.k_major.into()),
            ("B_K_MAJOR", b.k_major.into()),
            ("A_VECTOR", vector(a, self.tile[0])),
            ("B_VECTOR", vector(b, self.tile[1])),
            ("OUT_RUN", self.out_run()),
            ("PLAIN_BATCH", (product.batch[0] == 1 && !product.is_indirect()).into()),
            ("WARP_BYTES", self.warp_bytes(config)),
        ];
        let defines =
            defines.map(|(name, value)| (name, value as i64)).into_iter().chain(Epilogue::defines(&product.out));
        Program { entry: "small", sources: SOURCES, threads: WARPS as u32 * 32, defines: defines.collect() }
    }

    /// The settings worth trying, best guess first.
    fn configs(&self) -> Vec<Config> {
        let mut configs = Vec::new();
        for (line, in_flight) in [(128, 2048), (128, 1024), (128, 4096), (64, 2048), (256, 2048)] {
            let config = self.config(line, in_flight);
            if !configs.contains(&config) {
                configs.push(config);
            }
        }
        configs
    }
}

pub(super) fn programs() -> Vec<Program> {
    let samples = [
        sample(DType::F32, [4, 4, 4], false),
        sample(DType::F32, [27, 27, 128], true),
        sample(DType::F64, [16, 16, 16], false),
        sample(DType::F16, [3, 5, 7], false),
        sample(DType::Bf16, [48, 48, 32], false),
        sample(DType::I8, [16, 16, 64], true),
    ];
    samples.iter().map(Shape::of).map(|shape| shape.program(shape.configs()[0])).collect()
}

impl Family<Backend, GemmProblem> for Small {
    type Config = Config;

    fn name(&self) -> &str {
        "small"
    }

    fn offers(&self, gpu: &Backend, problem: &GemmProblem) -> Vec<Offer<Config>> {
        if problem.m.max(problem.n) > LARGEST || problem.k == 0 || problem.count() < SHORTEST_BATCH {
            return Vec::new();
        }
        // One warp walks all of k, which pays only if k is short or there are enough warps to fill the device.
        let (shape, units) = (Shape::of(problem), u64::from(gpu.caps().units));
        let fills = problem.k <= 128 || problem.count() * shape.tiles()[0] * shape.tiles()[1] >= 8 * units;
        let best = if fills { rank::PREFERRED + 50 } else { rank::ALTERNATIVE };
        let ranks = [best].into_iter().chain(std::iter::repeat(rank::ALTERNATIVE));
        ranks.zip(shape.configs()).map(|(rank, config)| Offer { rank, config }).collect()
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, GemmProblem>,
        config: Config,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        let (product, shape) = (request.problem.product, Shape::of(request.problem));
        let blocks = (product.count() * shape.tiles()[0] * shape.tiles()[1]).div_ceil(WARPS * config.group);
        let grid =
            Grid { shared_bytes: (WARPS * shape.warp_bytes(config)) as u32, early_start: true, ..Grid::over(blocks) };
        Ok(Box::new(Prepared { function: gpu.function(&shape.program(config))?, product, transposed: false, grid }))
    }
}
