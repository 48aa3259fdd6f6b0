//! Products of few rows or few columns on Hopper: the host side of `kernels/skinny.cuh`.

use std::{fmt, sync::Arc};

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Request, Result,
    ops::{GemmProblem, Layout, Product, ProductArgs},
    rank,
};
use polygemm_gpu::{
    Caps, Grid, Program, Source,
    params::{EPILOGUE, Epilogue, PRODUCT, ProductParams},
    source,
};

use super::sample;
use crate::{
    Backend, Function,
    hopper::{Axis, HOPPER, Tensor, TensorMap},
    nvrtc::WARP,
};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, HOPPER, WARP, source!("skinny.cuh")];
const MOST_ROWS: u64 = 32;
/// Bytes of one swizzled line.
const LINE: u64 = 128;
/// Shared memory for the stages on one unit: under half of it, so that the next kernel's block can start beside them.
const ROOM: u64 = 104 << 10;
/// Or over half of it, so that that block starts, and asks for its first stage, only when the memory falls idle.
const SOLE_ROOM: u64 = 140 << 10;

pub(super) struct Skinny;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Config {
    /// Columns of a block.
    cols: u64,
    /// Blocks that divide k.
    split: u64,
    /// Terms of a stage.
    terms: u64,
    stages: u64,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { cols, split, terms, stages } = self;
        write!(f, "cols={cols},split={split},terms={terms},stages={stages}")
    }
}

/// A product that this family serves, turned so that its rows are few.
#[derive(Clone, Copy)]
struct Shape {
    product: Product,
    transposed: bool,
    b_k_major: bool,
}

impl Shape {
    fn of(product: &Product) -> Option<Self> {
        let transposed = product.n < product.m;
        let product = if transposed { product.transposed() } else { *product };
        let shape = Self { product, transposed, b_k_major: product.b.row == 1 };
        let loadable = product.dtype.is_half() || (product.dtype == DType::I8 && shape.b_k_major);
        let worthwhile = product.m <= MOST_ROWS && product.n >= 16 && (64..1 << 28).contains(&product.k);
        (loadable && worthwhile && product.count() * product.n < 1 << 31 && shape.b(16, LINE).is_some())
            .then_some(shape)
    }

    fn bytes(&self) -> u64 {
        self.product.dtype.size() as u64
    }

    fn b_bytes(&self) -> u64 {
        (self.product.count() * self.product.n * self.product.k).saturating_mul(self.bytes())
    }

    fn rows(&self) -> u64 {
        self.product.m.next_multiple_of(8)
    }

    /// Whether k is a whole number of lines, and the maps have an axis to spare for counting them.
    fn is_joined(&self) -> bool {
        self.product.batch[0] == 1 && (self.product.k * self.bytes()).is_multiple_of(LINE)
    }

    /// An operand with contiguous rows as TMA reads it, `lines` rows at a time; `None` if it cannot. With `panels`, a box
    /// takes that many 128-byte parts of each row.
    fn tensor(&self, layout: Layout, [rows, cols]: [u64; 2], lines: u64, panels: Option<u64>) -> Option<Tensor> {
        let [outer, inner] = [0, 1].map(|axis| Axis::batch(self.product.batch[axis], layout.batch[axis]));
        let (rows, line) = (Axis { len: rows, stride: layout.row, boxed: lines as u32 }, LINE / self.bytes());
        let (len, axes) = match panels {
            Some(panels) => (line, [rows, Axis { len: cols / line, stride: line as i64, boxed: panels as u32 }, inner]),
            None => (cols, [rows, inner, outer]),
        };
        let readable = layout.col == 1 && layout.align == 16 && layout.indirect == 0;
        Tensor::new(self.bytes() as usize, len, line as u32, axes).filter(|_| readable)
    }

    fn panels(&self, terms: u64) -> Option<u64> {
        self.is_joined().then_some(terms * self.bytes() / LINE)
    }

    fn a(&self, terms: u64) -> Option<Tensor> {
        self.tensor(self.product.a, [self.product.m, self.product.k], self.rows(), self.panels(terms))
    }

    fn b(&self, cols: u64, terms: u64) -> Option<Tensor> {
        let Product { b, n, k, .. } = self.product;
        if self.b_k_major {
            self.tensor(b.transposed(), [n, k], cols, self.panels(terms))
        } else {
            self.tensor(b, [k, n], terms, None)
        }
    }

    /// Whether TMA cannot read A.
    fn is_gathered(&self) -> bool {
        self.a(LINE).is_none()
    }

    fn blocks(&self, cols: u64, split: u64) -> u64 {
        self.product.count() * self.product.n.div_ceil(cols) * split
    }

    /// Warps that divide a stage's terms.
    fn warps_k(&self, Config { cols, terms, .. }: Config) -> u64 {
        (1 << (8 / (cols / 16)).max(1).ilog2()).min(terms * self.bytes() / 32)
    }

    fn stage_bytes(&self, cols: u64, terms: u64) -> u64 {
        (cols + self.rows()) * terms * self.bytes()
    }

    /// The stages or the sums, with room to align them and for the last fragment of 24 rows, which reads 32.
    fn shared_bytes(&self, config: Config) -> u64 {
        let sums = self.warps_k(config) * self.rows() * (config.cols + 4) * 4;
        sums.max(config.stages * self.stage_bytes(config.cols, config.terms)) + 2048
    }

    fn program(&self, config: Config) -> Program {
        let defines = [
            ("IN_TYPE", self.product.dtype as u64),
            ("ROWS", self.rows()),
            ("COLS", config.cols),
            ("TILE_K", config.terms),
            ("SPLIT", config.split),
            ("STAGES", config.stages),
            ("A_GATHERED", self.is_gathered().into()),
            ("JOINED", self.is_joined().into()),
            ("B_K_MAJOR", self.b_k_major.into()),
            ("SHARED_BYTES", self.shared_bytes(config)),
        ];
        let defines =
            defines.map(|(name, value)| (name, value as i64)).into_iter().chain(Epilogue::defines(&self.product.out));
        let threads = (config.cols / 16 * self.warps_k(config) * 32) as u32;
        Program { entry: "skinny", sources: SOURCES, threads, defines: defines.collect() }
    }

    /// The columns of a block, if `each` blocks are to run on every unit and `split` of them share their columns.
    fn cols(&self, caps: &Caps, split: u64, each: u64) -> u64 {
        let share = (self.product.count() * self.product.n * split).div_ceil(u64::from(caps.units) * each);
        share.min(self.product.n).min(256).next_multiple_of(if self.b_k_major { 16 } else { 64 })
    }

    /// The setting with stages of about `stage` bytes of B in `room`, unless it is too large or its clusters could
    /// not all run.
    fn config(&self, caps: &Caps, (split, each): (u64, u64), (stage, room): (u64, u64)) -> Option<Config> {
        let cols = self.cols(caps, split, each);
        let terms = (1 << (stage * 3 / 2 / cols).ilog2()).clamp(LINE, if self.b_k_major { 2048 } else { 512 });
        let terms = terms / self.bytes();
        let stages = (room / each / self.stage_bytes(cols, terms)).clamp(3, 12);
        let config = Config { cols, split, terms, stages };
        let at_once = split == 1 || self.blocks(cols, split) <= u64::from(caps.units) * each;
        (at_once && self.shared_bytes(config) + 256 <= caps.shared_bytes.into()).then_some(config)
    }

    /// The best guess at the blocks that divide k, and at the blocks on each unit.
    fn division(&self, caps: &Caps) -> (u64, u64) {
        let (cols, depth) = (self.cols(caps, 1, 1), self.product.k * self.bytes());
        // Too few columns to fill the device: k is divided, while each part keeps a few stages' worth.
        let spare = (u64::from(caps.units) / self.blocks(cols, 1)).min(depth * cols / (32 << 10));
        // A block that spends about as long on A as on B needs a neighbour to keep the memory busy meanwhile.
        let busy = self.rows() >= 24 && cols == 32 && depth >= 8 << 10;
        // A gathered A takes a block as long for few columns as for many, so the blocks are wide and divide k.
        let wide = if self.cols(caps, 2, 1) >= 128 { 2 } else { 4 };
        match spare {
            ..8 if self.is_gathered() && depth >= 4 << 10 => (wide, 1 + u64::from(self.cols(caps, wide, 1) == 256)),
            2.. => (1 << spare.min(8).ilog2(), 1),
            _ if busy => (2, 2),
            _ => (1, 1),
        }
    }

    /// The settings worth trying, best guess first.
    fn configs(&self, caps: &Caps) -> Vec<Config> {
        let (guess, mut configs) = (self.division(caps), Vec::new());
        let [short, long] = [16 << 10, 32 << 10];
        let first = match guess {
            (1, 1) if self.b_bytes() >= 32 << 20 => (long, if self.b_k_major { SOLE_ROOM } else { ROOM }),
            _ => (short, ROOM),
        };
        let divisions = [guess, (1, 1), (2, 1), (2, 2), (4, 1), (4, 2)];
        let shared = divisions.into_iter().flat_map(|division| [short, long].map(|stage| (division, (stage, ROOM))));
        let sole = [short, long].map(|stage| ((1, 1), (stage, SOLE_ROOM)));
        for (division, stages) in [(guess, first)].into_iter().chain(shared).chain(sole) {
            configs.extend(self.config(caps, division, stages).filter(|config| !configs.contains(config)));
        }
        configs
    }

    /// With more than 16 rows, tiled kernels catch up once B is large enough to hide their slower start.
    fn rank(&self, caps: &Caps, Config { cols, split, .. }: Config) -> i32 {
        let (k, bytes) = (self.product.k, self.b_bytes());
        let short = self.b_k_major && bytes <= 40 << 20;
        // Once the start hardly counts, the library reads a batch, or a row-major B, a few percent faster.
        let outrun = bytes > 64 << 20 && (self.product.count() > 1 || (!self.b_k_major && !self.is_gathered()));
        // A batch of short sums would spend its time starting blocks.
        let streams = self.product.count() == 1 || k * self.bytes() >= 2048;
        // One unit reads only so fast, so long sums need most of them. The library is slower still if A is unaligned.
        let fills = 4 * self.blocks(cols, split) >= 3 * u64::from(caps.units) || k * self.bytes() <= 2048;
        if streams && !outrun && (fills || self.is_gathered()) && (self.rows() <= 16 || short) {
            rank::PREFERRED + 25
        } else {
            rank::ALTERNATIVE
        }
    }
}

pub(super) fn programs(caps: &Caps) -> Vec<Program> {
    let single = |product: Product| Product { batch: [1, 1], ..product };
    let samples = [
        single(sample(DType::Bf16, [1, 512, 8192], true)),
        single(sample(DType::F16, [24, 4096, 1023], false)),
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
        let Some(shape) = Shape::of(problem) else { return Vec::new() };
        let rank = |place, config| if place == 0 { shape.rank(gpu.caps(), config) } else { rank::ALTERNATIVE };
        let configs = shape.configs(gpu.caps()).into_iter().enumerate();
        configs.map(|(place, config)| Offer { rank: rank(place, config), config }).collect()
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, GemmProblem>,
        config: Config,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        let shape = Shape::of(request.problem).expect("a configuration was offered for it");
        let b = shape.b(config.cols, config.terms).expect("a box has at most 256 lines");
        let (blocks, shared_bytes) =
            (shape.blocks(config.cols, config.split) as u32, shape.shared_bytes(config) as u32);
        let grid = Grid { blocks, shared_bytes, cluster: config.split as u32, early_start: true };
        Ok(Box::new(Prepared {
            function: gpu.function(&shape.program(config))?,
            shape,
            a: shape.a(config.terms),
            b,
            grid,
        }))
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SkinnyParams {
    a: TensorMap,
    b: TensorMap,
    product: ProductParams,
    padding: [u64; 4],
}

struct Prepared {
    function: Arc<Function>,
    shape: Shape,
    a: Option<Tensor>,
    b: Tensor,
    grid: Grid,
}

impl Kernel<Backend, GemmProblem> for Prepared {
    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let args = &if self.shape.transposed { args.transposed() } else { *args };
        let a = self.a.map_or(Ok(TensorMap::zeroed()), |a| a.at(gpu.driver(), args.a as u64))?;
        let (b, product) = (self.b.at(gpu.driver(), args.b as u64)?, ProductParams::new(&self.shape.product, args));
        // SAFETY: the stream is live, and the kernel was compiled for this product's layouts.
        unsafe { gpu.launch(&self.function, stream, self.grid, &SkinnyParams { a, b, product, padding: [0; 4] }) }
    }
}
