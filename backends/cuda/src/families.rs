//! The list of this back end's own kernel families.

use polygemm_core::Registry;
use polygemm_gpu::{Caps, Program, portable};

use crate::Backend;

pub(crate) fn register(_caps: &Caps, _registry: &mut Registry<Backend>) {
    // Dense products.

    // Block-sparse products.

    // Embedding caches.
}

/// Programs that between them reach every kernel source that such a device runs, for compiling without one.
pub fn programs(_caps: &Caps) -> Vec<Program> {
    let mut programs = portable::programs();
    // Dense products.

    // Block-sparse products.

    // Embedding caches.

    programs.sort_by_cached_key(Program::to_string);
    programs
}
