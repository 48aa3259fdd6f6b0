//! The portable product, dense and block-sparse: the host side of `kernels/tiled.h`.

use std::{fmt, sync::Arc};

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{BsrProblem, GemmProblem, Op, Product, ProductArgs},
    rank,
};

use crate::{
    Checked, Driver, Gpu, Grid, Program, Resident, Source,
    params::{EPILOGUE, PRODUCT, ProductParams},
    source,
};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, source!("tiled.h")];
const TILE_N: u32 = 64;
/// Each thread sums a square of the output with this side.
const SIDE: u32 = 4;

/// Rows of a block's tile.
#[derive(Clone, Copy, PartialEq)]
struct Rows(u32);

impl Rows {
    const ALL: [Self; 2] = [Self(16), Self(64)];

    fn program(self, dtype: DType, sparse: bool) -> Program {
        let defines = [("IN_TYPE", dtype as u32), ("TILE_M", self.0), ("TILE_N", TILE_N), ("SPARSE", sparse.into())];
        let defines = defines.map(|(name, value)| (name, value.into())).into();
        Program { entry: "tiled", sources: SOURCES, threads: self.0 * TILE_N / (SIDE * SIDE), defines }
    }

    /// Both tiles, the better fit first, for a matrix whose rows come in groups of `rows`.
    fn offers<D: Driver>(gpu: &Gpu<D>, dtype: DType, rows: u64) -> Vec<Offer<Self>> {
        let best = Self::ALL[usize::from(rows > 32)];
        let served = Self::ALL.into_iter().filter(|_| dtype != DType::F64 || gpu.caps().f64);
        served.map(|config| Offer { rank: rank::PORTABLE - i32::from(config != best), config }).collect()
    }
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={}", self.0)
    }
}

pub(super) fn programs() -> Vec<Program> {
    let types = DType::ALL.into_iter().filter(|dtype| !dtype.outputs().is_empty());
    let both =
        |dtype| Rows::ALL.into_iter().flat_map(move |rows| [false, true].map(|sparse| rows.program(dtype, sparse)));
    types.flat_map(both).collect()
}

pub(super) fn register<D: Driver>(registry: &mut Registry<Gpu<D>>) {
    registry.add::<GemmProblem>(Checked(Tiled));
    registry.add::<BsrProblem>(Checked(Tiled));
}

/// A sparse matrix's row starts and block columns on the device, as u32.
pub struct Indices<D: Driver> {
    /// The first block of each block row, and then the number of blocks.
    pub crow: u64,
    /// The block column of each block.
    pub col: u64,
    _memory: Resident<D>,
}

impl<D: Driver> Indices<D> {
    /// The indices of a request, uploaded once for all kernels that use them.
    pub fn of(gpu: &Gpu<D>, request: &Request<'_, BsrProblem>) -> Result<Arc<Self>> {
        gpu.schedules().get(request.structure.id, 0, || {
            // SAFETY: requests come through the table.
            let (crow, col) = unsafe { request.indices() };
            let memory = gpu.upload(&[crow, col].concat())?;
            Ok(Self { crow: memory.address(), col: memory.address() + size_of_val(crow) as u64, _memory: memory })
        })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TiledParams {
    product: ProductParams,
    crow: u64,
    col: u64,
    block_m: i64,
    block_k: i64,
}

struct Tiled;

struct Prepared<D: Driver> {
    function: Arc<D::Function>,
    product: Product,
    /// A dense matrix is one block.
    block: [u64; 2],
    indices: Option<Arc<Indices<D>>>,
    grid: Grid,
}

impl<D: Driver> Prepared<D> {
    fn new(
        gpu: &Gpu<D>,
        product: &Product,
        rows: Rows,
        block: [u64; 2],
        indices: Option<Arc<Indices<D>>>,
    ) -> Result<Self> {
        let tiles = product.m / block[0] * block[0].div_ceil(rows.0.into()) * product.n.div_ceil(TILE_N.into());
        let function = gpu.function(&rows.program(product.dtype, indices.is_some()))?;
        Ok(Self { function, product: *product, block, indices, grid: Grid::over(tiles * product.count()) })
    }
}

impl<D: Driver, O: Op<Args = ProductArgs>> Kernel<Gpu<D>, O> for Prepared<D> {
    unsafe fn launch(&self, gpu: &Gpu<D>, stream: Handle, args: &ProductArgs) -> Result<()> {
        let (crow, col) = self.indices.as_ref().map_or((0, 0), |indices| (indices.crow, indices.col));
        let [block_m, block_k] = self.block.map(|side| side as i64);
        let params = TiledParams { product: ProductParams::new(&self.product, args), crow, col, block_m, block_k };
        // SAFETY: the stream is live, and the parameters describe the caller's operands and our own indices.
        unsafe {
            if let Some(indices) = &self.indices {
                gpu.retain(stream, indices)?;
            }
            gpu.launch(&self.function, stream, self.grid, &params)
        }
    }
}

impl<D: Driver> Family<Gpu<D>, GemmProblem> for Tiled {
    type Config = Rows;

    fn name(&self) -> &str {
        "portable"
    }

    fn offers(&self, gpu: &Gpu<D>, problem: &GemmProblem) -> Vec<Offer<Rows>> {
        Rows::offers(gpu, problem.dtype, problem.m)
    }

    fn prepare(
        &self,
        gpu: &Gpu<D>,
        request: &Request<'_, GemmProblem>,
        rows: Rows,
    ) -> Result<Box<dyn Kernel<Gpu<D>, GemmProblem>>> {
        let problem = request.problem;
        Ok(Box::new(Prepared::new(gpu, problem, rows, [problem.m, problem.k], None)?))
    }
}

impl<D: Driver> Family<Gpu<D>, BsrProblem> for Tiled {
    type Config = Rows;

    fn name(&self) -> &str {
        "portable-bsr"
    }

    fn offers(&self, gpu: &Gpu<D>, problem: &BsrProblem) -> Vec<Offer<Rows>> {
        Rows::offers(gpu, problem.dtype, problem.block_m.into())
    }

    fn prepare(
        &self,
        gpu: &Gpu<D>,
        request: &Request<'_, BsrProblem>,
        rows: Rows,
    ) -> Result<Box<dyn Kernel<Gpu<D>, BsrProblem>>> {
        let problem = request.problem;
        let block = [problem.block_m.into(), problem.block_k.into()];
        Ok(Box::new(Prepared::new(gpu, problem, rows, block, Some(Indices::of(gpu, request)?))?))
    }
}
