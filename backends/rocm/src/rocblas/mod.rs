//! Dense products through rocBLAS, with each of its solutions as a candidate for the tuner.

mod call;
mod library;

use std::fmt;

use call::Call;
pub(crate) use library::Blas;
use library::WORKSPACE;
use polygemm_core::{
    Error, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{GemmProblem, ProductArgs},
    rank,
};
use polygemm_gpu::Checked;

use crate::Backend;

/// From this many multiplications on, rocBLAS's tuned kernels are expected to outweigh its longer way to a launch.
const LARGE: f64 = (1 << 24) as f64;

pub(crate) fn register(registry: &mut Registry<Backend>) {
    registry.add(Solutions);
}

fn blas(gpu: &Backend) -> Result<&Blas> {
    gpu.driver().blas.as_ref().map_err(Error::clone)
}

fn is_large(problem: &GemmProblem) -> bool {
    [problem.m, problem.n, problem.k, problem.count()].iter().map(|&length| length as f64).product::<f64>() >= LARGE
}

/// A solution's index; none for rocBLAS's own choice.
struct Solution(Option<i32>);

impl fmt::Display for Solution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.map_or(Ok(()), |index| write!(f, "solution={index}"))
    }
}

/// rocBLAS's own choice, which serves problems of every size.
struct OwnChoice;

impl Family<Backend, GemmProblem> for OwnChoice {
    type Config = Solution;

    fn name(&self) -> &str {
        "rocblas"
    }

    fn offers(&self, _: &Backend, problem: &GemmProblem) -> Vec<Offer<Solution>> {
        let rank = if is_large(problem) { rank::VENDOR } else { rank::ALTERNATIVE };
        Call::new(problem).map(|_| Offer { rank, config: Solution(None) }).into_iter().collect()
    }

    fn prepare(
        &self,
        _: &Backend,
        request: &Request<'_, GemmProblem>,
        solution: Solution,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        let call = Call::new(request.problem).ok_or_else(|| Error::Unsupported("rocBLAS lacks this product".into()))?;
        Ok(Box::new(Prepared { call, solution }))
    }
}

/// rocBLAS's own choice, and for a large problem its other solutions.
struct Solutions;

impl Family<Backend, GemmProblem> for Solutions {
    type Config = Solution;

    fn name(&self) -> &str {
        OwnChoice.name()
    }

    fn offers(&self, gpu: &Backend, problem: &GemmProblem) -> Vec<Offer<Solution>> {
        let mut offers = OwnChoice.offers(gpu, problem);
        if let Some(call) = Call::new(problem).filter(|_| is_large(problem)) {
            let offer = |index| Offer { rank: rank::ALTERNATIVE, config: Solution(Some(index)) };
            // SAFETY: the private stream is live, and so is the handle.
            let listed = gpu.on_private_stream(|stream| unsafe {
                blas(gpu)?.with_handle(gpu, stream, |library, handle, memory| {
                    call.solutions(library, handle, memory).map(|indices| offers.extend(indices.into_iter().map(offer)))
                })
            });
            listed.unwrap_or_else(|error| log::debug!("cannot list rocBLAS's solutions for {problem}: {error}"));
        }
        offers
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, GemmProblem>,
        solution: Solution,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        // A solution need not serve a miniature. What is unproven is the arguments, and those are the same for all.
        Checked(OwnChoice).prepare(gpu, request, Solution(None))?;
        OwnChoice.prepare(gpu, request, solution)
    }
}

struct Prepared {
    call: Call,
    solution: Solution,
}

impl Kernel<Backend, GemmProblem> for Prepared {
    fn workspace(&self) -> usize {
        WORKSPACE
    }

    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe {
            blas(gpu)?
                .with_handle(gpu, stream, |library, handle, _| self.call.run(library, handle, self.solution.0, args))
        }
    }
}
