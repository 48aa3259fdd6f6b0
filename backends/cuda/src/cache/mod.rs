//! Lookups whose threads share their loads within a warp. A cache's other steps run on the portable kernels.

mod find;
mod lookup;

use polygemm_core::Registry;
use polygemm_gpu::{Grid, Program, Source, source};

use crate::Backend;

const STREAMING: Source = source!("cache/streaming.cuh");
const THREADS: u32 = 128;
const KEYS_A_THREAD: u64 = 7;
const MAX_WAVES: u64 = 4;

pub(crate) fn register(registry: &mut Registry<Backend>) {
    registry.add(lookup::Rounds);
    registry.add(find::Find);
}

pub(crate) fn programs() -> Vec<Program> {
    [lookup::programs(), find::programs()].concat()
}

/// The launch for `count` keys, where a multiprocessor holds `resident` blocks.
fn grid(gpu: &Backend, count: u64, resident: u32) -> Grid {
    let (needed, wave) = (count.div_ceil(THREADS.into()), u64::from(resident * gpu.caps().units));
    // More waves even out the multiprocessors, once each thread has enough keys to pay for its start.
    let waves = (needed / (wave * KEYS_A_THREAD)).clamp(1, MAX_WAVES);
    Grid { early_start: true, ..Grid::over(needed.min(waves * wave)) }
}
