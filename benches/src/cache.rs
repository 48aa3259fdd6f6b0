//! A row's lookups through an `EmbeddingCache` that has imported the row's tags.

use std::cell::RefCell;

use polygemm::{CacheConfig, Call as _, DType, EmbeddingCache, MatMut, MatRef, f16, workload::Lookup};

use crate::peers::Call;

/// The name under which it is reported, among the row's candidates.
pub(crate) const NAME: &str = "EmbeddingCache";

/// The call. Its first run, which is the check and is not timed, makes the cache.
pub(crate) fn lookups(lookup: Lookup) -> Call<'static> {
    let (sets, ways, queries, made) =
        (lookup.sets as usize, lookup.ways as usize, [lookup.queries as usize], RefCell::new(None));
    Box::new(move |stream, at| {
        let device = stream.device();
        // SAFETY: the operands are the problem's, and outlive the work on them.
        let (keys, tags, out) = unsafe {
            (
                MatRef::from_raw(device, lookup.key_type, at.a, queries, [lookup.key_stride as isize])?,
                MatRef::from_raw(
                    device,
                    DType::I64,
                    at.b,
                    [sets, ways],
                    [lookup.tags.row, lookup.tags.col].map(|it| it as isize),
                )?,
                MatMut::from_raw(device, DType::I32, at.out, queries, [lookup.out_stride as isize])?,
            )
        };
        let mut made = made.borrow_mut();
        let cache = match &mut *made {
            Some(cache) => cache,
            none => {
                let table = stream.zeros::<f16>(lookup.key_limit())?;
                let mut cache = EmbeddingCache::owning(stream, table, 1, CacheConfig::new(sets).ways(ways))?;
                cache.import_tags(stream, tags)?;
                none.insert(cache)
            }
        };
        cache.lookup(keys, out).run(stream)
    })
}
