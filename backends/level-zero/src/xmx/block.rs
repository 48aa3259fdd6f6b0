//! The rules of 2D block loads, from `cl_intel_subgroup_2d_block_io`. Breaking one is undefined.

use polygemm_core::{
    Error, Family, Handle, Kernel, Offer, Request, Result,
    ops::{Layout, MAX_ALIGN, Op, Product, ProductArgs},
};
use polygemm_gpu::{
    Checked,
    tiles::{Tiled, Work},
};

use super::{Form, Tile, Units, Xmx};
use crate::Backend;

/// What a matrix's address must be a multiple of.
const BASE_BYTES: usize = 64;
/// The most bytes in a row, and the most rows.
const LIMIT: i64 = 1 << 24;
/// The terms that the kernel loads at once.
const STEP: u64 = 32;

/// Whether the operands keep the rules, as long as their first addresses do.
pub(super) fn can_load(work: &Work) -> bool {
    let (Product { n, k, a, b, .. }, [a_k_major, b_k_major]) = (work.product, Form::of(work).k_major);
    let [rows, terms] = work.block;
    let a_fits = if a_k_major { is_surface(&a, rows, terms) } else { is_surface(&a.transposed(), terms, rows) };
    let b_fits = if b_k_major { is_surface(&b.transposed(), n, k) } else { is_surface(&b, k, n) };
    // A step past the end of a block would read B where A has no block, and let a NaN in.
    a_fits && b_fits && (!work.sparse || terms.is_multiple_of(STEP))
}

/// Whether row-major matrices of 16-bit elements keep the rules.
fn is_surface(layout: &Layout, rows: u64, cols: u64) -> bool {
    let (width, pitch) = (2 * cols as i64, layout.row.saturating_mul(2));
    (64..=pitch).contains(&width)
        && width % 4 == 0
        && pitch % 16 == 0
        && pitch <= LIMIT
        && rows as i64 <= LIMIT
        && layout.indirect == 0
        && layout.align == MAX_ALIGN
        && layout.batch.iter().all(|stride| stride % (BASE_BYTES as i64 / 2) == 0)
}

/// The block kernel's family. A problem tells alignment only up to 16 bytes, so the staged kernel stands by for the
/// calls whose addresses do not allow block loads.
pub(super) struct WhereAligned {
    block: Checked<Tiled<Xmx>>,
    staged: Checked<Tiled<Xmx>>,
}

impl WhereAligned {
    pub(super) fn new() -> Self {
        Self { block: Checked(Tiled(Xmx::Block)), staged: Checked(Tiled(Xmx::Staged(Units::Wide))) }
    }
}

impl<O: Op<Args = ProductArgs> + 'static> Family<Backend, O> for WhereAligned
where
    Checked<Tiled<Xmx>>: Family<Backend, O, Config = Tile>,
{
    type Config = Tile;

    fn name(&self) -> &str {
        self.block.name()
    }

    fn offers(&self, gpu: &Backend, problem: &O) -> Vec<Offer<Tile>> {
        if self.staged.offers(gpu, problem).is_empty() { Vec::new() } else { self.block.offers(gpu, problem) }
    }

    fn prepare(&self, gpu: &Backend, request: &Request<'_, O>, tile: Tile) -> Result<Box<dyn Kernel<Backend, O>>> {
        let best = self.staged.offers(gpu, request.problem).into_iter().next();
        let best = best.ok_or_else(|| Error::Unsupported("no kernel can stand by".into()))?;
        let block = self.block.prepare(gpu, request, tile)?;
        Ok(Box::new(Either { block, staged: self.staged.prepare(gpu, request, best.config)? }))
    }
}

struct Either<O: Op> {
    block: Box<dyn Kernel<Backend, O>>,
    staged: Box<dyn Kernel<Backend, O>>,
}

impl<O: Op<Args = ProductArgs>> Kernel<Backend, O> for Either<O> {
    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let aligned = (args.a.addr() | args.b.addr()).is_multiple_of(BASE_BYTES);
        // SAFETY: the contract is the caller's, and both kernels were prepared for this problem.
        unsafe { if aligned { &self.block } else { &self.staged }.launch(gpu, stream, args) }
    }
}
