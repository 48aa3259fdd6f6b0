//! A B that never changes, packed once and whole.

use polygemm_core::{Error, Result};

use super::{operands::Shared, tiling::Tiling};
use crate::{
    kernels::{Matrix, Pack},
    simd::LINE,
    threads::{self, parallel_for},
};

#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "it is reached through pointers")] [u8; LINE]);

/// Panels that are as deep as B, one after another, so that any blocking of the same width can read them.
pub(super) struct PackedWeights {
    /// Its spare capacity is the memory.
    lines: Vec<Line>,
    pub(super) panel_bytes: usize,
}

impl PackedWeights {
    /// # Safety
    ///
    /// `b` has `k` x `n` elements of the engine's input type.
    pub(super) unsafe fn new(tiling: &Tiling, b: Matrix, [k, n]: [usize; 2]) -> Result<Self> {
        let (engine, width, words) = (tiling.engine, tiling.width, tiling.packed_depth(k));
        let (panels, row_bytes, mut lines) = (n.div_ceil(width), width * engine.word(), Vec::<Line>::new());
        let panel_bytes = words.saturating_mul(row_bytes);
        let bytes = panels.saturating_mul(panel_bytes);
        let refused = |_| Error::OutOfMemory(format!("the host has no room for {bytes} bytes of packed weights"));
        lines.try_reserve_exact(bytes.div_ceil(LINE)).map_err(refused)?;
        let shared = Shared::new((b, lines.as_mut_ptr().cast::<u8>()));
        parallel_for(threads::count().min(bytes >> 16), panels, |panel| {
            let ((b, to), col) = (shared.get(), panel * width);
            let to = to.wrapping_add(panel * panel_bytes);
            let job = Pack::new(b.from(0, col).transposed(), [width.min(n - col), k], words, to, row_bytes);
            // SAFETY: the caller vouches for B, and each task has its own panel.
            unsafe { (engine.pack_across)(&Pack { bias: engine.bias, ..job }) };
        });
        Ok(Self { lines, panel_bytes })
    }

    /// The first word of a panel. It is only to be read.
    pub(super) fn panel(&self, index: usize) -> *mut u8 {
        self.lines.as_ptr().cast::<u8>().cast_mut().wrapping_add(index * self.panel_bytes)
    }
}
