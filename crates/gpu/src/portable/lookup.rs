//! The portable CacheLookup: the host side of `kernels/lookup.h`.

use std::sync::Arc;

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{LookupArgs, LookupProblem, Sets},
    rank,
};

use crate::{Checked, Driver, Gpu, Grid, Program, Source, source};

/// From a key to its set, and what else every lookup and cache kernel needs.
pub const SETS: Source = source!("sets.h");
/// [`LookupParams`]. It follows [`SETS`].
pub const LOOKUP_PARAMS: Source = source!("lookup_params.h");
const SOURCES: &[Source] = &[SETS, LOOKUP_PARAMS, source!("lookup.h")];
const THREADS: u32 = 256;

fn program() -> Program {
    Program { entry: "lookup", sources: SOURCES, threads: THREADS, defines: Vec::new() }
}

pub(super) fn programs() -> Vec<Program> {
    vec![program()]
}

pub(super) fn register<D: Driver>(registry: &mut Registry<Gpu<D>>) {
    registry.add(Checked(Lookup));
}

/// The parameter of every CacheLookup kernel.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LookupParams {
    keys: u64,
    tags: u64,
    out: u64,
    misses: u64,
    limit: u64,
    count: i64,
    invalid_index: i64,
    key_stride: i64,
    out_stride: i64,
    set_stride: i64,
    way_stride: i64,
    sets: Sets,
    ways: u32,
    key_bytes: u32,
}

impl LookupParams {
    /// The parameters of one call.
    #[inline]
    pub fn new(problem: &LookupProblem, args: &LookupArgs) -> Self {
        Self {
            keys: args.keys as u64,
            tags: args.tags as u64,
            out: args.out as u64,
            misses: args.misses as u64,
            limit: args.limit as u64,
            count: args.count as i64,
            invalid_index: args.invalid_index,
            key_stride: problem.key_stride,
            out_stride: problem.out_stride,
            set_stride: problem.tags.row,
            way_stride: problem.tags.col,
            sets: Sets::new(problem.sets),
            ways: problem.ways,
            key_bytes: problem.key_type.size() as u32,
        }
    }
}

struct Lookup;

struct Prepared<D: Driver>(Arc<D::Function>, LookupProblem);

impl<D: Driver> Family<Gpu<D>, LookupProblem> for Lookup {
    type Config = &'static str;

    fn name(&self) -> &str {
        "portable-lookup"
    }

    fn offers(&self, _: &Gpu<D>, _: &LookupProblem) -> Vec<Offer<&'static str>> {
        vec![Offer { rank: rank::PORTABLE, config: "" }]
    }

    fn prepare(
        &self,
        gpu: &Gpu<D>,
        request: &Request<'_, LookupProblem>,
        _: &str,
    ) -> Result<Box<dyn Kernel<Gpu<D>, LookupProblem>>> {
        Ok(Box::new(Prepared::<D>(gpu.function(&program())?, *request.problem)))
    }
}

impl<D: Driver> Kernel<Gpu<D>, LookupProblem> for Prepared<D> {
    unsafe fn launch(&self, gpu: &Gpu<D>, stream: Handle, args: &LookupArgs) -> Result<()> {
        let Self(function, problem) = self;
        let grid = Grid { early_start: true, ..Grid::over(args.count.div_ceil(THREADS.into())) };
        // SAFETY: the stream is live, and the parameters describe the caller's operands.
        unsafe { gpu.launch(function, stream, grid, &LookupParams::new(problem, args)) }
    }
}
