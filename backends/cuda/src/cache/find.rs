//! An embedding cache's lookup: the host side of `kernels/cache/find.cuh`.

use std::{fmt, sync::Arc};

use polygemm_core::{
    Family, Handle, Kernel, Offer, Request, Result,
    ops::cache::{CacheArgs, CacheProblem, CacheStep},
    rank,
};
use polygemm_gpu::{
    Program, Source,
    portable::{CACHE_STATE, CacheParams, SETS},
    source,
};

use super::{STREAMING, THREADS, grid};
use crate::{Backend, Function};

const SOURCES: &[Source] = &[SETS, CACHE_STATE, STREAMING, source!("cache/find.cuh")];

/// The blocks that a multiprocessor has the registers for.
const fn resident(config: Reads, ways: u32) -> u32 {
    match (config, ways) {
        (Reads::Lows, 32) => 8,
        (Reads::Lows, 16) => 12,
        _ => 16,
    }
}

/// What a search reads first.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reads {
    Prints,
    Lows,
}

impl fmt::Display for Reads {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Lows { "reads=lows" } else { "reads=prints" })
    }
}

fn program(config: Reads, ways: u32) -> Program {
    let mut defines = vec![("MIN_BLOCKS", resident(config, ways).into())];
    defines.extend((config == Reads::Lows).then_some(("WAYS", ways.into())));
    defines.extend((config == Reads::Prints && ways == 32).then_some(("PAIRED", 1)));
    Program { entry: "cache_find_streaming", sources: SOURCES, threads: THREADS, defines }
}

pub(super) fn programs() -> Vec<Program> {
    [Reads::Prints, Reads::Lows].map(|config| program(config, 32)).into()
}

pub(super) struct Find;

impl Family<Backend, CacheProblem> for Find {
    type Config = Reads;

    fn name(&self) -> &str {
        "cache-find"
    }

    fn offers(&self, gpu: &Backend, problem: &CacheProblem) -> Vec<Offer<Reads>> {
        if problem.step != CacheStep::Find {
            return Vec::new();
        }
        let mut offers = vec![Offer { rank: rank::NATIVE, config: Reads::Prints }];
        if problem.ways.is_power_of_two() && problem.ways <= 32 {
            // Prints pay only where they are far smaller than the lows, and stay in the L2 cache.
            let wins = problem.ways < 32 || problem.slots() as u64 > gpu.caps().cache_bytes / 2;
            offers.push(Offer { rank: if wins { rank::PREFERRED } else { rank::ALTERNATIVE }, config: Reads::Lows });
        }
        offers
    }

    fn prepare(
        &self,
        gpu: &Backend,
        &Request { problem, .. }: &Request<'_, CacheProblem>,
        config: Reads,
    ) -> Result<Box<dyn Kernel<Backend, CacheProblem>>> {
        let function = gpu.function(&program(config, problem.ways))?;
        Ok(Box::new(Prepared { function, problem: *problem, resident: resident(config, problem.ways) }))
    }
}

struct Prepared {
    function: Arc<Function>,
    problem: CacheProblem,
    resident: u32,
}

impl Kernel<Backend, CacheProblem> for Prepared {
    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &CacheArgs) -> Result<()> {
        let params = CacheParams::new(&self.problem, args);
        // SAFETY: the stream is live, and the parameters describe the caller's operands.
        unsafe { gpu.launch(&self.function, stream, grid(gpu, args.keys.len, self.resident), &params) }
    }
}
