//! The host side of every kernel that gives each block of threads a tile of the output, and takes `TiledParams`.
//!
//! A tile lies inside one block row, and a dense matrix is a single block. So one [`Tiling`] serves both products.

use std::{fmt::Display, sync::Arc};

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{BsrProblem, GemmProblem, Op, Product, ProductArgs},
};

use crate::{Checked, Driver, Gpu, Grid, Program, Resident, params::ProductParams};

/// A dense or block-sparse product.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Shapes, layouts and the epilogue.
    pub product: Product,
    /// The rows and columns of a block of A; `m` and `k` if it is dense.
    pub block: [u64; 2],
    /// Whether A is block-sparse.
    pub sparse: bool,
    /// The terms of the longest sum. Repeated block columns can make it more than `k`.
    pub terms: u64,
}

impl Work {
    /// How many tiles of these rows and columns cover the output.
    pub fn tiles(&self, [rows, cols]: [u32; 2]) -> u64 {
        let Self { product, block: [block_m, _], .. } = self;
        product.m / block_m * block_m.div_ceil(rows.into()) * product.n.div_ceil(cols.into()) * product.count()
    }

    /// Whether A and B each have a contiguous axis.
    pub fn is_contiguous(&self) -> bool {
        [self.product.a, self.product.b].iter().all(|layout| layout.row == 1 || layout.col == 1)
    }

    /// For A and B, whether k is the contiguous axis, given that [one is](Self::is_contiguous).
    pub fn k_major(&self) -> [bool; 2] {
        [self.product.a.col == 1, self.product.b.col != 1]
    }
}

impl From<&GemmProblem> for Work {
    fn from(problem: &GemmProblem) -> Self {
        Self { product: problem.product, block: [problem.m, problem.k], sparse: false, terms: problem.k }
    }
}

impl From<&BsrProblem> for Work {
    fn from(problem: &BsrProblem) -> Self {
        let block = [problem.block_m.into(), problem.block_k.into()];
        Self { product: problem.product, block, sparse: true, terms: u64::from(problem.longest_row) * block[1] }
    }
}

/// What tells one tiled kernel from another.
pub trait Tiling<D: Driver>: Clone + Send + Sync + 'static {
    /// The settings.
    type Config: Display;

    /// The names of the dense and of the sparse family.
    fn names(&self) -> [&str; 2];

    /// The configurations that compute `work` rightly.
    fn offers(&self, gpu: &Gpu<D>, work: &Work) -> Vec<Offer<Self::Config>>;

    /// The program of an offer, and the rows and columns of its tile. It is launched with [`Grid::over`] the tiles.
    fn program(&self, work: &Work, config: &Self::Config) -> (Program, [u32; 2]);
}

/// Adds the dense and the sparse family of a tiling, both [`Checked`].
pub fn register<D: Driver>(registry: &mut Registry<Gpu<D>>, tiling: impl Tiling<D>) {
    registry.add::<GemmProblem>(Checked(Tiled(tiling.clone())));
    registry.add::<BsrProblem>(Checked(Tiled(tiling)));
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

struct Prepared<D: Driver> {
    function: Arc<D::Function>,
    work: Work,
    indices: Option<Arc<Indices<D>>>,
    grid: Grid,
}

impl<D: Driver, O: Op<Args = ProductArgs>> Kernel<Gpu<D>, O> for Prepared<D> {
    unsafe fn launch(&self, gpu: &Gpu<D>, stream: Handle, args: &ProductArgs) -> Result<()> {
        let (crow, col) = self.indices.as_ref().map_or((0, 0), |indices| (indices.crow, indices.col));
        let [block_m, block_k] = self.work.block.map(|side| side as i64);
        let params = TiledParams { product: ProductParams::new(&self.work.product, args), crow, col, block_m, block_k };
        // SAFETY: the stream is live, and the parameters describe the caller's operands and our own indices.
        unsafe {
            if let Some(indices) = &self.indices {
                gpu.retain(stream, indices)?;
            }
            gpu.launch(&self.function, stream, self.grid, &params)
        }
    }
}

/// The dense and the sparse family of a tiling, for a back end that wraps them before it registers them.
pub struct Tiled<T>(pub T);

impl<T> Tiled<T> {
    fn prepared<D: Driver>(&self, gpu: &Gpu<D>, work: Work, config: &T::Config) -> Result<Prepared<D>>
    where
        T: Tiling<D>,
    {
        let (program, tile) = self.0.program(&work, config);
        Ok(Prepared { function: gpu.function(&program)?, work, indices: None, grid: Grid::over(work.tiles(tile)) })
    }
}

impl<D: Driver, T: Tiling<D>> Family<Gpu<D>, GemmProblem> for Tiled<T> {
    type Config = T::Config;

    fn name(&self) -> &str {
        self.0.names()[0]
    }

    fn offers(&self, gpu: &Gpu<D>, problem: &GemmProblem) -> Vec<Offer<T::Config>> {
        self.0.offers(gpu, &problem.into())
    }

    fn prepare(
        &self,
        gpu: &Gpu<D>,
        request: &Request<'_, GemmProblem>,
        config: T::Config,
    ) -> Result<Box<dyn Kernel<Gpu<D>, GemmProblem>>> {
        Ok(Box::new(self.prepared(gpu, request.problem.into(), &config)?))
    }
}

impl<D: Driver, T: Tiling<D>> Family<Gpu<D>, BsrProblem> for Tiled<T> {
    type Config = T::Config;

    fn name(&self) -> &str {
        self.0.names()[1]
    }

    fn offers(&self, gpu: &Gpu<D>, problem: &BsrProblem) -> Vec<Offer<T::Config>> {
        self.0.offers(gpu, &problem.into())
    }

    fn prepare(
        &self,
        gpu: &Gpu<D>,
        request: &Request<'_, BsrProblem>,
        config: T::Config,
    ) -> Result<Box<dyn Kernel<Gpu<D>, BsrProblem>>> {
        let prepared = self.prepared(gpu, request.problem.into(), &config)?;
        Ok(Box::new(Prepared { indices: Some(Indices::of(gpu, request)?), ..prepared }))
    }
}
