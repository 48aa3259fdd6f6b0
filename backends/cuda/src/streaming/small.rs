//! Batches of small products: the host side of `kernels/small.cuh`.

use std::fmt;

use polygemm_core::{
    DType, Family, Kernel, Offer, Request, Result,
    ops::{GemmProblem, Layout, Product},
    rank,
};
use polygemm_gpu::{
    Grid, Program, Source,
    params::{EPILOGUE, Epilogue, PRODUCT},
    source,
};

use super::{Prepared, sample};
use crate::{Backend, nvrtc::WARP};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, WARP, source!("small.cuh")];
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
    /// Copies that it has under way or in use at once.
    stages: u64,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "terms={},group={},stages={}", self.terms, self.group, self.stages)
    }
}

/// How a kernel reads an operand.
#[derive(Clone, Copy)]
struct Reading {
    /// Whether a line runs along k.
    k_major: bool,
    /// The bytes of a line that one instruction can copy.
    vector: u32,
}

impl Reading {
    /// For an operand whose columns are its terms. Its lines are whole vectors, so that no copy goes past its end.
    fn of(layout: &Layout, dtype: DType, [rows, terms]: [u64; 2]) -> Self {
        let k_major = layout.col == 1 || layout.row != 1;
        let line = (if k_major { terms } else { rows } as u32).wrapping_mul(dtype.size() as u32);
        Self { k_major, vector: 1 << (layout.line_align(dtype) | line).trailing_zeros() }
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
        let readings = [(product.a, m), (product.b.transposed(), n)]
            .map(|(layout, side)| Reading::of(&layout, dtype, [side, product.k]));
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

    /// The setting that copies at most `line` bytes of k at a time, with about `pieces` instructions a lane.
    fn config(&self, line: u64, pieces: u64, stages: u64) -> Config {
        let ([rows, cols], fewest) = (self.tile, if self.tensor_cores { 32 / self.bytes() } else { 4 });
        let terms = self.product.k.next_power_of_two().min(line / self.bytes()).max(fewest);
        let [a, b] = self.vectors(terms);
        let group =
            1 << (32 * pieces / (terms * self.bytes() * rows / a + terms * self.bytes() * cols / b)).max(1).ilog2();
        // A lane holds from 4 to 32 sums.
        let group = group.clamp((128 / (rows * cols)).max(1), 1024 / (rows * cols));
        Config { terms, group, stages: stages.min(self.product.k.div_ceil(terms)) }
    }

    /// The bytes of A and of B that one instruction copies.
    fn vectors(&self, terms: u64) -> [u64; 2] {
        [0, 1].map(|operand| {
            let Reading { k_major, vector } = self.readings[operand];
            u64::from(vector).min(if k_major { terms } else { self.tile[operand] } * self.bytes())
        })
    }

    /// Shared memory of one warp, which holds first the operands and then the sums.
    fn warp_bytes(&self, Config { terms, group, stages }: Config) -> u64 {
        let [rows, cols] = self.tile;
        let parked = rows * (cols + if self.tensor_cores { 8 } else { 0 }) * self.bytes().max(4);
        group * parked.max(stages * (rows + cols) * terms * self.bytes())
    }

    fn blocks(&self, config: Config) -> u64 {
        (self.product.count() * self.tiles()[0] * self.tiles()[1]).div_ceil(WARPS * config.group)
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
        let defines = [
            ("IN_TYPE", product.dtype as u64),
            ("TENSOR", self.tensor_cores.into()),
            ("TILE_M", self.tile[0]),
            ("TILE_N", self.tile[1]),
            ("TILE_K", config.terms),
            ("TILES_M", self.tiles()[0]),
            ("TILES_N", self.tiles()[1]),
            ("GROUP", config.group),
            ("STAGES", config.stages),
            ("A_K_MAJOR", a.k_major.into()),
            ("B_K_MAJOR", b.k_major.into()),
            ("A_VECTOR", self.vectors(config.terms)[0]),
            ("B_VECTOR", self.vectors(config.terms)[1]),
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
        for (line, pieces, stages) in [(64, 2, 2), (128, 4, 2), (32, 2, 2)] {
            let config = self.config(line, pieces, stages);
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
        if problem.m.max(problem.n) > LARGEST
            || !(1..1 << 30).contains(&problem.k)
            || !(SHORTEST_BATCH..1 << 31).contains(&problem.count())
        {
            return Vec::new();
        }
        // One warp walks all of k, which pays only if k is short or there are enough warps to fill the device.
        let (shape, units) = (Shape::of(problem), u64::from(gpu.caps().units));
        let fills = problem.k <= 128 || problem.count() * shape.tiles()[0] * shape.tiles()[1] >= 8 * units;
        // With several tiles to a product, each operand is read more than once. Tensor-core kernels with larger tiles
        // are then faster, unless they lack the alignment that they need.
        let aligned = shape.readings.iter().all(|reading| reading.vector == 16) && shape.out_run() == 4;
        let outgrown = shape.tiles() == [2, 2] && shape.tensor_cores && aligned && !problem.is_indirect();
        let best = if fills && !outgrown { rank::PREFERRED + 50 } else { rank::ALTERNATIVE };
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
        let shared_bytes = (WARPS * shape.warp_bytes(config)) as u32;
        let grid = Grid { blocks: shape.blocks(config) as u32, shared_bytes, cluster: 1, early_start: true };
        Ok(Box::new(Prepared { function: gpu.function(&shape.program(config))?, product, grid }))
    }
}
