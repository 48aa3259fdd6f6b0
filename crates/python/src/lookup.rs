//! `cache_lookup`.

use polygemm::{CacheLookup, Call, DType};
use pyo3::prelude::*;

use crate::{error::Raise, target::Operands};

/// Finds each of the int32 or int64 `keys` in int64 `tags` of shape `[sets, ways]`, as FBGEMM's `lxu_cache_lookup` does.
///
/// The result is an int32 vector that holds `set * ways + way` for a hit, and -1 for a miss or for `invalid_index`. It
/// is `out`, or a new array of the kind of `keys`. `misses` is one int64 that the number of misses is added to.
/// `limit` is one int32: only that many leading keys are looked up, and the later results of `out` stay untouched.
#[pyfunction]
#[pyo3(signature = (keys, tags, invalid_index=-1, *, out=None, misses=None, limit=None))]
pub(crate) fn cache_lookup<'py>(
    keys: &Bound<'py, PyAny>,
    tags: &Bound<'py, PyAny>,
    invalid_index: i64,
    out: Option<&Bound<'py, PyAny>>,
    misses: Option<&Bound<'py, PyAny>>,
    limit: Option<&Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    if limit.is_some() && out.is_none() {
        return Err(polygemm::Error::invalid("limit", "it leaves results unwritten, so it needs `out`")).raise();
    }
    let operands = Operands::led_by("keys", keys)?;
    let (target, keys, tags) = (&*operands.target, &operands.lead, operands.array("tags", tags)?);
    tags.check_axes(2)?;
    let out = operands.output(out, keys.axes(), DType::I32)?;
    let misses = operands.optional("misses", misses)?.map(|misses| misses.writable()).transpose()?;
    let limit = operands.optional("limit", limit)?;
    let mut lookup =
        CacheLookup::new(keys.view(target)?, tags.view(target)?, out.view(target)?).invalid_index(invalid_index);
    if let Some(misses) = &misses {
        lookup = lookup.count_misses(misses.view(target)?);
    }
    if let Some(limit) = &limit {
        lookup = lookup.limit(limit.view(target)?);
    }
    operands.finish(&[Some(&tags), misses.as_ref(), limit.as_deref()], Some(&out), |stream| lookup.run(stream))?;
    Ok(out.object.clone())
}
