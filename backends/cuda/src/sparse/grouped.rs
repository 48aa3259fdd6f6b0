//! The host side of `kernels/sparse/grouped.cuh`.

use std::{
    collections::HashSet,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Request, Result,
    ops::{BsrProblem, Input, Layout, Math, Product, ProductArgs},
};
use polygemm_gpu::{
    Caps, Grid, Program, Resident, Source,
    params::{EPILOGUE, PRODUCT, ProductParams},
    source,
    tiles::Indices,
};

use super::{
    DENSE_TILE, PLAIN_SUM, TARGETS, TERMS, WARP, common_defines, has_vector_values, is_k_major, ranked,
    shape::{Shape, Stages},
    steps::Records,
};
use crate::{
    Backend, Cuda, Function,
    hopper::{Axis, HOPPER, Tensor, TensorMap, WGMMA, is_hopper},
};

const SOURCES: &[Source] = &[
    PRODUCT,
    EPILOGUE,
    HOPPER,
    WARP,
    WGMMA,
    TERMS,
    PLAIN_SUM,
    DENSE_TILE,
    TARGETS,
    source!("sparse/grouped_ring.cuh"),
    source!("sparse/grouped_store.cuh"),
    source!("sparse/grouped_multiply.cuh"),
    source!("sparse/grouped_terms.cuh"),
    source!("sparse/grouped.cuh"),
];
/// The most items of a schedule, which is some terabytes of output.
const MAX_ITEMS: u64 = 1 << 24;

pub(super) struct Grouped;

/// How TMA walks the operands. It writes only an aligned output of 16 bits, and reads only an input that is like it.
#[derive(Clone, Copy)]
struct Tensors {
    values: Tensor,
    dense: Tensor,
    out: Option<Tensor>,
    input: Option<Tensor>,
}

/// A batch of row-major matrices of `shape`, in boxes of `boxed`.
fn batch_of(product: &Product, dtype: DType, layout: Layout, shape: [u64; 2], boxed: [u32; 2]) -> Option<Tensor> {
    let [outer, inner] = [0, 1].map(|axis| Axis::batch(product.batch[axis], layout.batch[axis]));
    let rows = Axis { len: shape[0], stride: layout.row, boxed: boxed[0] };
    Tensor::new(dtype.size(), shape[1], boxed[1], [rows, inner, outer])
        .filter(|_| layout.col == 1 && layout.align == 16)
}

/// Whether one copy can bring all 128-byte panels of a tile of B: they must be whole, and have an axis of the map.
fn has_panel_axis(problem: &BsrProblem) -> bool {
    let whole = problem.n.is_multiple_of(128 / problem.dtype.size() as u64);
    whole && problem.b.col == 1 && problem.b.align == 16 && problem.b.batch[0] == 0
}

/// The columns that a copy from B fills.
fn copied_columns(problem: &BsrProblem, shape: Shape) -> u32 {
    if is_k_major(problem) { problem.n.min(shape.columns.into()) as u32 } else { shape.columns }
}

/// The furthest column at which a tile begins. Two that overlap write the same values, unless they read them first.
fn last_left(problem: &BsrProblem, shape: Shape) -> u32 {
    let grain = if is_k_major(problem) { 1 } else { 16 / problem.dtype.size() as u32 };
    let flush = (problem.n as u32).saturating_sub(shape.columns).next_multiple_of(grain);
    if problem.out.input == Input::Out { u32::MAX } else { flush }
}

impl Tensors {
    fn new(problem: &BsrProblem, shape: Shape) -> Option<Self> {
        let Product { dtype, m, n, k, a, b, out, .. } = problem.product;
        let [terms, panel] = [shape.depth, 128].map(|bytes| bytes / dtype.size() as u32);
        let paired = 1 + u32::from(shape.has_paired_rows(problem));
        let rows = Axis {
            len: (problem.block_m / paired).into(),
            stride: a.row * i64::from(paired),
            boxed: shape.strip / paired,
        };
        let blocks = Axis { len: problem.blocks.into(), stride: a.batch[1], boxed: 1 };
        let values = Tensor::new(
            dtype.size(),
            u64::from(problem.block_k) * u64::from(paired),
            terms * paired,
            [rows, blocks, Axis::UNIT],
        )?;
        let dense = if is_k_major(problem) {
            batch_of(problem, dtype, b.transposed(), [n, k], [copied_columns(problem, shape), terms * shape.joined()])
        } else if has_panel_axis(problem) {
            let (rows, batch) =
                (Axis { len: k, stride: b.row, boxed: terms }, Axis::batch(problem.batch[1], b.batch[1]));
            let panels = Axis { len: n / u64::from(panel), stride: panel.into(), boxed: shape.columns / panel };
            Tensor::new(dtype.size(), panel.into(), panel, [rows, panels, batch])
        } else {
            batch_of(problem, dtype, b, [k, n], [terms, panel])
        }?;
        let [values, dense] =
            [values, dense].map(|tensor| if problem.math == Math::Tf32 { tensor.rounded_to_tf32() } else { tensor });
        let box_rows = 1 << (shape.strip | 64).trailing_zeros();
        let boxes = |layout: Layout| match out.layout.col {
            // TMA writes a line's last 16 bytes whole.
            1 => batch_of(problem, out.dtype, layout, [m, n], [box_rows, 64]).filter(|_| n.is_multiple_of(8)),
            _ => batch_of(problem, out.dtype, layout.transposed(), [n, m], [64, box_rows]),
        };
        let stored = boxes(out.layout).filter(|_| out.dtype.size() == 2);
        let is_matrix = out.input_layout.row != 0 && out.input_layout.col != 0;
        Some(Self { values, dense, out: stored, input: stored.and(boxes(out.input_layout)).filter(|_| is_matrix) })
    }
}

fn program(caps: &Caps, problem: &BsrProblem, shape: Shape) -> Program {
    let tensors = Tensors::new(problem, shape).expect("it was offered");
    let input = &problem.out.input_layout;
    let mut defines = common_defines(problem);
    defines.extend([
        ("STRIP", shape.strip.into()),
        ("STRIPS", shape.own_strips().into()),
        ("WARPGROUPS", shape.warpgroups.into()),
        ("SPANS", shape.spans().into()),
        ("DEPTH", shape.depth.into()),
        ("DENSE_LINE", shape.line.into()),
        ("PAIRED_ROWS", shape.has_paired_rows(problem).into()),
        ("TILES", shape.tiles.into()),
        ("CLUSTER", shape.cluster.into()),
        ("MIN_BLOCKS", 1),
        ("REGISTERS", shape.registers()[0].into()),
        ("LOADER_REGISTERS", shape.registers()[1].into()),
        ("THREE_TERMS", shape.three_terms.into()),
        ("WGMMA_TYPE", if shape.three_terms { DType::Bf16 } else { problem.dtype } as i64),
        ("HELD", shape.held.into()),
        ("BUFFERS", shape.stages(caps, problem).buffers.into()),
        ("PANEL_AXIS", has_panel_axis(problem).into()),
        ("BATCHED", (problem.count() > 1).into()),
        ("STAGED", tensors.out.is_some().into()),
        ("STREAMED", tensors.input.is_some().into()),
        ("INPUT_ROWS", (input.row != 0).into()),
        ("INPUT_COLUMNS", (input.col != 0).into()),
    ]);
    Program {
        entry: "bsr_grouped",
        sources: SOURCES,
        threads: 128 * (1 + shape.warpgroups + u32::from(shape.three_terms)),
        defines,
    }
}

/// The best shape of each kind, with its cycles.
pub(super) fn timed(caps: &Caps, problem: &BsrProblem) -> Vec<(Shape, f64)> {
    if !(is_hopper(caps) && has_vector_values(problem) && problem.m < 1 << 31) {
        return Vec::new();
    }
    let timed = |shape: Shape| {
        let (groups, cycles) = shape.best_groups(caps, problem)?;
        let items = groups.saturating_mul(shape.panels(problem)).saturating_mul(problem.count());
        let units = u128::from(problem.blocks)
            * u128::from(problem.block_m / shape.strip)
            * u128::from(shape.units_across(problem));
        let stages = shape.stages(caps, problem);
        let roomy = stages.bytes >= shape.tiles * shape.tile_bytes() + shape.unit_bytes();
        (items <= MAX_ITEMS && units < 1 << 31 && roomy && Tensors::new(problem, shape).is_some())
            .then_some((shape, cycles))
    };
    let mut shapes: Vec<_> = Shape::all(problem).into_iter().filter_map(timed).collect();
    shapes.sort_by(|a, b| a.1.total_cmp(&b.1));
    // The model tells the sizes of one kind of kernel apart better than it does the kinds.
    let mut kinds = HashSet::new();
    shapes.retain(|(shape, _)| kinds.insert((shape.held, shape.columns, shape.line, shape.cluster, shape.warpgroups)));
    shapes
}

pub(super) fn offers(caps: &Caps, problem: &BsrProblem) -> Vec<Offer<Shape>> {
    ranked(timed(caps, problem), 8)
}

pub(super) fn default_program(caps: &Caps, problem: &BsrProblem) -> Option<Program> {
    offers(caps, problem).first().map(|offer| program(caps, problem, offer.config))
}

/// A pattern's records, which every number of columns shares.
struct Uploaded {
    records: Records,
    memory: Resident<Cuda>,
    /// For the sums that true f32 takes again.
    indices: Arc<Indices<Cuda>>,
}

/// The items for one number of panels.
struct Schedule {
    items: Resident<Cuda>,
    records: Arc<Uploaded>,
}

/// The bytes of the values and of B that are fetched into L2 at the start: all of a packed operand, if both fit well.
fn early_bytes(caps: &Caps, problem: &BsrProblem) -> [u32; 2] {
    let Product { dtype, n, k, b, .. } = problem.product;
    let values = u64::from(problem.blocks) * u64::from(problem.block_m) * u64::from(problem.block_k);
    let bytes = [values, k.saturating_mul(n)].map(|elements| elements.saturating_mul(dtype.size() as u64));
    let packed = [problem.has_packed_values(), [b.row, b.col] == [n as i64, 1] || [b.row, b.col] == [1, k as i64]];
    let fits = bytes[0].saturating_add(bytes[1]) <= caps.cache_bytes / 4;
    [0, 1].map(|operand| if fits && packed[operand] { bytes[operand] as u32 } else { 0 })
}

fn variant(key: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    hasher.finish()
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GroupedParams {
    values: TensorMap,
    dense: TensorMap,
    out: TensorMap,
    input: TensorMap,
    product: ProductParams,
    indices: [u64; 2],
    items: u64,
    records: u64,
    counter: u64,
    item_count: u32,
    record_words: u32,
    stages: u32,
    stage_bytes: u32,
    panels: u32,
    copy_bytes: u32,
    last_left: u32,
    early_shares: [u32; 2],
    early_bytes: [u32; 2],
    padding: [u32; 3],
}

pub(super) struct Prepared {
    function: Arc<Function>,
    problem: BsrProblem,
    shape: Shape,
    tensors: Tensors,
    schedule: Arc<Schedule>,
    stages: Stages,
    items: u32,
    early_bytes: [u32; 2],
    grid: Grid,
}

impl Family<Backend, BsrProblem> for Grouped {
    type Config = Shape;

    fn name(&self) -> &str {
        "bsr-wgmma"
    }

    fn offers(&self, gpu: &Backend, problem: &BsrProblem) -> Vec<Offer<Shape>> {
        offers(gpu.caps(), problem)
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, BsrProblem>,
        shape: Shape,
    ) -> Result<Box<dyn Kernel<Backend, BsrProblem>>> {
        Ok(Box::new(Prepared::new(gpu, request, shape)?))
    }
}

impl Prepared {
    pub fn new(gpu: &Backend, request: &Request<'_, BsrProblem>, shape: Shape) -> Result<Self> {
        let (caps, problem, id) = (gpu.caps(), request.problem, request.structure.id);
        let function = gpu.function(&program(caps, problem, shape))?;
        let (tensors, (groups, _)) =
            Tensors::new(problem, shape).zip(shape.best_groups(caps, problem)).expect("it was offered");
        let (stages, panels) = (shape.stages(caps, problem), shape.panels(problem));
        let all_panels = panels * problem.count();
        let clusters = shape.clusters(caps).min(groups * all_panels);

        let key = (shape, stages, groups, problem.dtype.size());
        let schedule = gpu.schedules().get(id, variant((key, all_panels)), || {
            let records = gpu.schedules().get(id, variant(key), || {
                // SAFETY: requests come through the table.
                let indices = unsafe { request.indices() };
                let records = Records::new(problem, indices, shape, stages.bytes, groups as usize);
                Ok(Uploaded { memory: gpu.upload(&records.words)?, records, indices: Indices::of(gpu, request)? })
            })?;
            Ok(Schedule { items: gpu.upload(&records.records.items(all_panels as u32, clusters as usize))?, records })
        })?;
        let blocks = clusters as u32 * shape.cluster;
        let grid = Grid { blocks, shared_bytes: stages.shared_bytes, cluster: shape.cluster, early_start: true };
        Ok(Self {
            function,
            problem: *problem,
            shape,
            tensors,
            schedule,
            stages,
            items: (groups * all_panels) as u32,
            early_bytes: early_bytes(caps, problem),
            grid,
        })
    }

    /// # Safety
    ///
    /// As for [`Kernel::launch`]. If a cluster has several items, `counters` are those of the stream's workspace.
    pub unsafe fn launch_with(&self, gpu: &Backend, stream: Handle, args: &ProductArgs, counters: u64) -> Result<()> {
        let (Tensors { values, dense, out, input }, cuda) = (&self.tensors, gpu.driver());
        let uploaded = &self.schedule.records;
        let params = GroupedParams {
            values: values.at(cuda, args.a as u64)?,
            dense: dense.at(cuda, args.b as u64)?,
            out: out.map_or(Ok(TensorMap::zeroed()), |out| out.at(cuda, args.out as u64))?,
            input: input.map_or(Ok(TensorMap::zeroed()), |input| input.at(cuda, args.input as u64))?,
            product: ProductParams::new(&self.problem, args),
            indices: [uploaded.indices.crow, uploaded.indices.col],
            items: self.schedule.items.address(),
            records: uploaded.memory.address(),
            record_words: uploaded.records.record_words,
            stages: self.stages.count,
            stage_bytes: self.stages.bytes,
            panels: self.shape.panels(&self.problem) as u32,
            counter: if self.has_queue() { counters } else { 0 },
            item_count: self.items,
            copy_bytes: copied_columns(&self.problem, self.shape) * self.shape.line,
            last_left: last_left(&self.problem, self.shape),
            early_shares: self.early_bytes.map(|bytes| bytes.div_ceil(self.grid.blocks).next_multiple_of(256)),
            early_bytes: self.early_bytes,
            padding: Zeroable::zeroed(),
        };
        // SAFETY: the stream is live, the kernel and its schedule were made for this problem, and it leaves its counter zero.
        unsafe {
            gpu.retain(stream, &self.schedule)?;
            gpu.launch(&self.function, stream, self.grid, &params)
        }
    }

    fn has_queue(&self) -> bool {
        self.items * self.shape.cluster > self.grid.blocks
    }
}

impl Kernel<Backend, BsrProblem> for Prepared {
    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        // SAFETY: the contract is the caller's, and the counters are there if they are needed.
        unsafe {
            if !self.has_queue() {
                return self.launch_with(gpu, stream, args, 0);
            }
            gpu.with_workspace(stream, 0, |workspace| self.launch_with(gpu, stream, args, workspace.counters))
        }
    }
}
