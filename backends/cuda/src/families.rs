//! The list of this back end's own kernel families.

use polygemm_core::Registry;
use polygemm_gpu::{Caps, Program, portable};

use crate::{Backend, dense, sparse, streaming};

pub(crate) fn register(caps: &Caps, registry: &mut Registry<Backend>) {
    streaming::register(caps, registry);

    // Dense products.
    dense::register(caps, registry);

    // Block-sparse products.
    sparse::register(registry);

    // Embedding caches.
}

/// Programs that between them reach every kernel source that such a device runs, for compiling without one.
pub fn programs(caps: &Caps) -> Vec<Program> {
    let mut programs = portable::programs();
    programs.extend(streaming::programs(caps));

    // Dense products.
    programs.extend(dense::programs(caps));

    // Block-sparse products.
    programs.extend(sparse::programs(caps));

    // Embedding caches.

    programs.sort_by_cached_key(Program::to_string);
    programs
}
