//! Products whose time is that of a launch: the host side of `kernels/tiny.cuh`.
//!
//! A call of cuBLASLt takes the host two to three times as long as a plain launch does.

use polygemm_core::{DType, Family, Kernel, Offer, Request, Result, ops::GemmProblem, rank};
use polygemm_gpu::{
    Grid, Program, Source,
    params::{EPILOGUE, PRODUCT},
    source,
};

use super::Prepared;
use crate::Backend;

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, source!("tiny.cuh")];
const THREADS: u32 = 128;
/// Threads that share one result.
const SHARERS: u32 = 4;
const MOST_TERMS: u64 = 64;
/// Few enough that all their threads run at once.
const MOST_RESULTS: u64 = 4096;

pub(super) struct Tiny;

fn program(dtype: DType) -> Program {
    let defines = vec![("IN_TYPE", dtype as i64), ("MOST_TERMS", MOST_TERMS as i64)];
    Program { entry: "tiny", sources: SOURCES, threads: THREADS, defines }
}

pub(super) fn programs() -> Vec<Program> {
    [DType::F64, DType::Bf16, DType::I8].map(program).into()
}

fn results(problem: &GemmProblem) -> u64 {
    problem.count().saturating_mul(problem.m).saturating_mul(problem.n)
}

impl Family<Backend, GemmProblem> for Tiny {
    type Config = &'static str;

    fn name(&self) -> &str {
        "tiny"
    }

    fn offers(&self, _: &Backend, problem: &GemmProblem) -> Vec<Offer<&'static str>> {
        let serves = problem.k <= MOST_TERMS && results(problem) <= MOST_RESULTS;
        Vec::from_iter(serves.then_some(Offer { rank: rank::PREFERRED + 75, config: "" }))
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, GemmProblem>,
        _: &'static str,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        let (product, blocks) =
            (request.problem.product, (results(request.problem) as u32 * SHARERS).div_ceil(THREADS));
        let grid = Grid { blocks, shared_bytes: 0, cluster: 1, early_start: true };
        Ok(Box::new(Prepared { function: gpu.function(&program(product.dtype))?, product, grid }))
    }
}
