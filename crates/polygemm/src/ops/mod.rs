//! The ops: each takes views, validates them, deals with trivial cases and normalises the rest into a problem.

pub(crate) mod bsr;
pub(crate) mod gemm;
pub(crate) mod list;
pub(crate) mod lookup;
mod normalise;
pub(crate) mod pattern;
pub(crate) mod product;

use polygemm_core::{Error, Result};

use crate::view::{
    overlap,
    raw::{Origin, Raw},
};

/// Refuses an output that shares a byte with another operand. Between borrowed views the compiler has done so already.
#[inline]
pub(crate) fn check_apart((name, out): (&'static str, &Raw<'_>), (other, view): (&str, &Raw<'_>)) -> Result<()> {
    let foreign = |view: &Raw<'_>| matches!(view.origin, Origin::Foreign(_));
    if (foreign(out) || foreign(view)) && overlap::between(out, view) {
        return Err(Error::Overlap { operand: name, other: format!("`{other}`") });
    }
    Ok(())
}
