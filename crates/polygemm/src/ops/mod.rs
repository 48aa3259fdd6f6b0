//! The ops: each takes views, validates them, deals with trivial cases and normalises the rest into a problem.

pub(crate) mod bsr;
pub(crate) mod gemm;
pub(crate) mod list;
pub(crate) mod lookup;
mod normalise;
pub(crate) mod pattern;
pub(crate) mod product;
pub(crate) mod weights;

use std::sync::atomic::{AtomicU64, Ordering};

use polygemm_core::{Error, Result};

use crate::{
    Device, Stream,
    view::{
        overlap,
        raw::{Origin, Raw},
    },
};

/// Refuses an output that shares a byte with another operand. Between borrowed views the compiler has done so already.
#[inline(always)]
pub(crate) fn check_apart((name, out): (&'static str, &Raw<'_>), (other, view): (&str, &Raw<'_>)) -> Result<()> {
    let foreign = |view: &Raw<'_>| matches!(view.origin, Origin::Foreign(_));
    if (foreign(out) || foreign(view)) && overlap::between(out, view) {
        return Err(overlapping(name, other));
    }
    Ok(())
}

#[cold]
fn overlapping(operand: &'static str, other: &str) -> Error {
    Error::Overlap { operand, other: format!("`{other}`") }
}

/// A number for a structure, which is neither zero nor any other's.
fn new_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

/// Refuses an operand that belongs to another device than the stream's.
#[inline]
pub(crate) fn check_home(operand: &'static str, home: &Device, stream: &Stream) -> Result<()> {
    if home == stream.device() {
        return Ok(());
    }
    Err(Error::Device { operand, found: home.to_string(), expected: stream.device().to_string() })
}
