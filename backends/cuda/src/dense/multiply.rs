//! One launch of a product kernel on operands that it can read: the host side of `kernels/dense/*_product.cuh`.

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    DType, Handle, Result,
    ops::{Input, Output, Product, ProductArgs},
};
use polygemm_gpu::{
    Caps, Grid, Program, Source,
    params::{EPILOGUE, Epilogue, PRODUCT, ProductParams},
    source,
};

use super::{
    DIVISOR,
    config::{Config, Engine},
    lines::{Feed, Lines},
    room::{Room, strip_bytes},
    schedule::Schedule,
};
use crate::{
    Backend, Function,
    hopper::{HOPPER, TensorMap, WGMMA},
    nvrtc::{EDGE, TERMS, WARP},
};

macro_rules! sources {
    ($($own:expr),*) => {
        &[PRODUCT, EPILOGUE, WARP, DIVISOR, source!("dense/access.cuh"), source!("dense/work.cuh"), $($own),*]
    };
}
const RESULTS: Source = source!("dense/results.cuh");
const PIPELINE: Source = source!("dense/pipeline.cuh");
const MMA: Source = source!("dense/mma_product.cuh");
const WGMMA_SOURCES: &[Source] = sources![RESULTS, HOPPER, WGMMA, PIPELINE, source!("dense/wgmma_product.cuh")];
const TRIPLE_SOURCES: &[Source] =
    sources![RESULTS, HOPPER, WGMMA, PIPELINE, TERMS, source!("dense/triple_product.cuh")];
const MMA_SOURCES: &[Source] = sources![RESULTS, EDGE, MMA];
const F64_SOURCES: &[Source] = sources![source!("dense/f64_results.cuh"), EDGE, MMA];

const WALKABLE: &str = "TMA can walk every panel of lines that suit it";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct MmaParams {
    product: ProductParams,
    schedule: Schedule,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct PipelineParams {
    operands: [[TensorMap; 2]; 2],
    out: TensorMap,
    rest: MmaParams,
    streams: u64,
    reserved: [u64; 6],
}

/// The widest swizzle, in bytes, that divides a tile's line.
fn swizzle(line_bytes: u64) -> u64 {
    1 << (line_bytes | 128).trailing_zeros()
}

/// `INPUT_FORM` of `results.cuh`.
#[derive(Clone, Copy, PartialEq)]
enum InputForm {
    Absent,
    ByColumn,
    ByRow,
    InPairs,
    Strided,
    InRegisters,
}

fn input_form(out: &Output, n: u64, config: &Config) -> InputForm {
    let layout = out.input_layout;
    let in_runs = |len: usize| {
        layout.col == 1
            && n.is_multiple_of(len as u64)
            && layout.line_align(out.dtype) as usize >= len * out.dtype.size()
    };
    // The input takes half as many registers as the sums. Three warpgroups that multiply have few to spare.
    let groups = config.groups();
    let has_room = config.engine == Engine::Wgmma
        && config.rows * config.cols / groups / 128
            <= if groups > 2 {
                64
            } else if out.is_scaled() {
                96
            } else {
                128
            };
    match (layout.row, layout.col) {
        _ if out.input == Input::None => InputForm::Absent,
        (0, _) => InputForm::ByColumn,
        (_, 0) => InputForm::ByRow,
        _ if has_room && out.dtype.is_half() && in_runs(8) => InputForm::InRegisters,
        _ if in_runs(2) => InputForm::InPairs,
        _ => InputForm::Strided,
    }
}

/// A product kernel with everything fixed that it is compiled for.
#[derive(Clone, Copy)]
pub(super) struct Multiply {
    pub(super) config: Config,
    pub(super) feeds: [Feed; 2],
    /// Whether the output is that of [`reduce::output`](super::reduce::output).
    pub(super) partial: bool,
    dtype: DType,
    /// Only what no panel changes counts: the types, the parts of the epilogue and the alignment.
    out: Output,
    input_form: InputForm,
    /// `ONE_RUN` of `results.cuh`.
    one_run: bool,
    /// Bytes of a line of the boxes that TMA stores, or zero for ordinary stores.
    pub(super) store_line: u64,
    pub(super) room: Room,
}

impl Multiply {
    /// For panels of `product`, whose output is the one that this kernel writes.
    pub(super) fn new(caps: &Caps, product: &Product, config: Config, feeds: [Feed; 2], partial: bool) -> Self {
        let (out, out_bytes) = (product.out, product.out.dtype.size() as u64);
        let written = Lines::new(out.layout, out.dtype, [product.m, product.n], product.batch);
        // Whether TMA spares the bytes between a row's end and the next multiple of 16 is not documented.
        let by_tma = config.engine != Engine::Mma && written.suits_tma() && written.line_bytes().is_multiple_of(16);
        let store_line = if by_tma { swizzle(config.cols * out_bytes) } else { 0 };
        let room = match config.engine {
            Engine::Mma => Room::for_mma(product, &config, feeds),
            _ => Room::for_pipeline(caps, product, &config, by_tma),
        };
        let spans_rows = config.engine != Engine::Mma && product.n.next_multiple_of(16) == config.cols;
        let is_gapless = out.layout.row == product.n as i64 && room.staging >= strip_bytes(product, config.cols);
        let (input_form, one_run) = (input_form(&out, product.n, &config), !by_tma && spans_rows && is_gapless);
        Self { config, feeds, partial, dtype: product.dtype, out, input_form, one_run, store_line, room }
    }

    /// Whether the input is a matrix that delays a tile. A lone team hides one that it loads before the sums.
    pub(super) fn awaits_input(&self) -> bool {
        match self.input_form {
            InputForm::InRegisters => self.config.teams > 1,
            form => matches!(form, InputForm::InPairs | InputForm::Strided),
        }
    }

    /// Bytes of a line of A's and of B's boxes.
    fn box_lines(&self) -> [u64; 2] {
        let extents = [self.config.rows, self.config.cols];
        [0, 1]
            .map(|side| if self.feeds[side].mn_major { swizzle(extents[side] * self.dtype.size() as u64) } else { 128 })
    }

    pub(super) fn program(&self) -> Program {
        let Config { engine, rows, cols, teams, pair, .. } = self.config;
        let ([cluster_m, cluster_n], [a_line, b_line], groups) =
            (pair.cluster(), self.box_lines(), self.config.groups());
        let mut defines = vec![
            ("IN_TYPE", self.dtype as u64),
            ("TILE_M", rows),
            ("TILE_N", cols),
            ("TILE_K", engine.terms(self.dtype)),
            ("CLUSTER_M", cluster_m),
            ("CLUSTER_N", cluster_n),
            ("STAGES", self.room.stages),
            ("STAGING", self.room.staging),
            ("A_MN", self.feeds[0].mn_major.into()),
            ("B_MN", self.feeds[1].mn_major.into()),
            ("INPUT_FORM", self.input_form as u64),
            ("ONE_RUN", self.one_run.into()),
            ("OUT_ALIGNED", (self.out.layout.line_align(self.out.dtype) == 16).into()),
        ];
        if engine != Engine::Mma {
            defines.extend([
                ("A_LINE", a_line),
                ("B_LINE", b_line),
                ("STORE_LINE", self.store_line),
                ("MIN_BLOCKS", 1),
            ]);
        }
        let (entry, sources, threads) = match engine {
            Engine::Wgmma => {
                defines.extend([("GROUPS", groups), ("TEAMS", teams)]);
                // Two warps load. They come as a whole warpgroup if its registers are needed for the sums.
                let cramped = rows * cols * teams > 128 * 128;
                ("wgmma_product", WGMMA_SOURCES, 128 * groups * teams + if cramped { 128 } else { 64 })
            }
            Engine::Triple => {
                defines.extend([("WGMMA_TYPE", DType::Bf16 as u64)]);
                ("triple_product", TRIPLE_SOURCES, 512)
            }
            Engine::Mma => {
                defines
                    .extend([("A_SHIFTED", self.feeds[0].awkward.into()), ("B_SHIFTED", self.feeds[1].awkward.into())]);
                ("mma_product", if self.dtype == DType::F64 { F64_SOURCES } else { MMA_SOURCES }, 128)
            }
        };
        let defines = defines.into_iter().map(|(name, value)| (name, value as i64)).chain(Epilogue::defines(&self.out));
        Program { entry, sources, threads: threads as u32, defines: defines.collect() }
    }

    /// The two maps of `Source` in `pipeline.cuh`, for side 0 (A) or 1 (B).
    fn operand_maps(&self, gpu: &Backend, panel: &Product, side: usize, address: u64) -> Result<[TensorMap; 2]> {
        let Config { engine, rows, cols, pair, .. } = self.config;
        let (lines, bytes, sharers) =
            (Feed::lines(self.feeds, panel)[side], self.box_lines()[side], pair.cluster()[1 - side]);
        let tensors = if self.feeds[side].mn_major {
            [lines, lines.lengthened(bytes)].map(|lines| lines.tensor(bytes, engine.terms(self.dtype) / sharers))
        } else {
            let lines = if self.feeds[side].repacked { lines.lengthened(bytes) } else { lines };
            let whole = [rows, cols][side] / sharers;
            [whole, (lines.count - 1) % whole + 1].map(|boxed| lines.tensor(bytes, boxed))
        };
        let is_tf32 = self.dtype == DType::F32 && engine == Engine::Wgmma;
        let [usual, edge] =
            tensors.map(|tensor| tensor.expect(WALKABLE)).map(|it| if is_tf32 { it.rounded_to_tf32() } else { it });
        let map = usual.at(gpu.driver(), address)?;
        Ok([map, if edge == usual { map } else { edge.at(gpu.driver(), address)? }])
    }

    /// # Safety
    ///
    /// The stream is live, `function` is this program, and `panel` with `args` is a part of the product that this was
    /// made for, with its operands as the feeds leave them.
    pub(super) unsafe fn launch(
        &self,
        gpu: &Backend,
        function: &Function,
        stream: Handle,
        panel: &Product,
        args: &ProductArgs,
    ) -> Result<()> {
        let (config, cluster) = (&self.config, self.config.pair.blocks() as u32);
        let clusters = gpu.caps().units / cluster;
        let schedule = Schedule::new(panel, config, clusters.into(), self.partial);
        let rest = MmaParams { product: ProductParams::new(panel, args), schedule };
        let grid = Grid { blocks: schedule.items, shared_bytes: self.room.bytes as u32, cluster, early_start: true };
        if config.engine == Engine::Mma {
            // SAFETY: the contract is the caller's.
            return unsafe { gpu.launch(function, stream, grid, &rest) };
        }

        let operands =
            [self.operand_maps(gpu, panel, 0, args.a as u64)?, self.operand_maps(gpu, panel, 1, args.b as u64)?];
        let mut out = TensorMap::zeroed();
        if self.store_line > 0 {
            let batch = if self.partial { [config.splits, panel.count()] } else { panel.batch };
            let written = Lines::new(panel.out.layout, panel.out.dtype, [panel.m, panel.n], batch);
            out = written.tensor(self.store_line, 16).expect(WALKABLE).at(gpu.driver(), args.out as u64)?;
        }
        let streams = panel.count() * panel.m * panel.n * panel.out.dtype.size() as u64 > 2 * gpu.caps().cache_bytes;
        let params = PipelineParams { operands, out, rest, streams: streams.into(), reserved: [0; 6] };
        let grid = Grid { blocks: schedule.items.min(clusters) * cluster, ..grid };
        // SAFETY: the contract is the caller's.
        unsafe { gpu.launch(function, stream, grid, &params) }
    }
}
