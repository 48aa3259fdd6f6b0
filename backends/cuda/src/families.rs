//! The list of this back end's own kernel families.

use polygemm_core::Registry;
use polygemm_gpu::{Caps, Program, portable};

use crate::{Backend, cache, dense, sparse, streaming};

pub(crate) fn register(caps: &Caps, registry: &mut Registry<Backend>) {
    streaming::register(caps, registry);
    dense::register(caps, registry);
    sparse::register(registry);
    cache::register(registry);
}

/// Programs that between them reach every kernel source that such a device runs, for compiling without one.
pub fn programs(caps: &Caps) -> Vec<Program> {
    let own = [streaming::programs(caps), dense::programs(caps), sparse::programs(caps), cache::programs()];
    let mut programs = [portable::programs(), own.concat()].concat();
    programs.sort_by_cached_key(Program::to_string);
    programs
}
