//! Kernels that run on every GPU, from one source.
//!
//! They are written in what CUDA C++, HIP and OpenCL C have in common, include no header and assume no warp width.
//! Each vendor's prelude supplies the names that `kernels/README.md` lists. Their variants are few and known ahead,
//! because Level Zero ships them prebuilt.

mod cache;
mod lookup;
mod tiled;

pub use cache::{CACHE_STATE, CacheParams};
pub use lookup::{LOOKUP_PARAMS, LookupParams, SETS};
use polygemm_core::Registry;

use crate::{Driver, Gpu, Program};

/// Every portable program.
pub fn programs() -> Vec<Program> {
    let mut programs = tiled::programs();
    programs.extend(lookup::programs());
    programs.extend(cache::programs());
    programs
}

pub(crate) fn register<D: Driver>(registry: &mut Registry<Gpu<D>>) {
    tiled::register(registry);
    lookup::register(registry);
    cache::register(registry);
}
