//! CacheLookup: the host side of `kernels/cache/lookup.cuh`.

use std::{fmt, sync::Arc};

use polygemm_core::{
    Family, Handle, Kernel, Offer, Request, Result,
    ops::{LookupArgs, LookupProblem},
    rank,
};
use polygemm_gpu::{
    Program, Source,
    portable::{LOOKUP_PARAMS, LookupParams, SETS},
    source,
};

use super::{STREAMING, THREADS, grid};
use crate::{Backend, Function};

const SOURCES: &[Source] = &[SETS, LOOKUP_PARAMS, STREAMING, source!("cache/lookup.cuh")];

#[derive(Clone, Copy)]
pub(super) struct Config {
    /// Threads that read a set together.
    lanes: u32,
    /// Tags of one load.
    tags: u32,
}

impl Config {
    /// The blocks that a multiprocessor has the registers for.
    const fn resident(self) -> u32 {
        match self.lanes * self.tags {
            ..=4 => 16,
            5..=8 => 12,
            _ => 8,
        }
    }

    fn program(self) -> Program {
        let defines = [("LANES", self.lanes), ("TAGS", self.tags), ("MIN_BLOCKS", self.resident())];
        let defines = defines.map(|(name, value)| (name, value.into())).into();
        Program { entry: "lookup_rounds", sources: SOURCES, threads: THREADS, defines }
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lanes={},tags={}", self.lanes, self.tags)
    }
}

pub(super) fn programs() -> Vec<Program> {
    [Config { lanes: 8, tags: 2 }, Config { lanes: 1, tags: 1 }].map(Config::program).into()
}

pub(super) struct Rounds;

impl Family<Backend, LookupProblem> for Rounds {
    type Config = Config;

    fn name(&self) -> &str {
        "lookup-rounds"
    }

    fn offers(&self, _: &Backend, problem: &LookupProblem) -> Vec<Offer<Config>> {
        let LookupProblem { tags, ways, .. } = *problem;
        if (ways > 1 && tags.col != 1) || !(0..1 << 29).contains(&tags.row) {
            return Vec::new();
        }
        let tags = if tags.align >= 16 && tags.row % 2 == 0 && ways % 2 == 0 { 2 } else { 1 };
        let lanes = (ways / tags).next_power_of_two().min(16 / tags);
        vec![Offer { rank: rank::NATIVE, config: Config { lanes, tags } }]
    }

    fn prepare(
        &self,
        gpu: &Backend,
        request: &Request<'_, LookupProblem>,
        config: Config,
    ) -> Result<Box<dyn Kernel<Backend, LookupProblem>>> {
        Ok(Box::new(Prepared {
            function: gpu.function(&config.program())?,
            problem: *request.problem,
            resident: config.resident(),
        }))
    }
}

struct Prepared {
    function: Arc<Function>,
    problem: LookupProblem,
    resident: u32,
}

impl Kernel<Backend, LookupProblem> for Prepared {
    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &LookupArgs) -> Result<()> {
        let params = LookupParams::new(&self.problem, args);
        // SAFETY: the stream is live, and the parameters describe the caller's operands.
        unsafe { gpu.launch(&self.function, stream, grid(gpu, args.count, self.resident), &params) }
    }
}
