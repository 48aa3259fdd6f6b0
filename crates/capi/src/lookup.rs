//! CacheLookup.

use polygemm::{CacheLookup, Call};

use crate::{
    matrix::{optional, polygemm_matrix, view},
    runtime::polygemm_stream,
    status::{given, guard, polygemm_status},
};

/// Queues a lookup of i32 or i64 `keys` in i64 `tags`, which has one row for each set and -1 in an empty way.
///
/// `out` gets an i32 for each key: set * ways + way, or -1 for a miss or for `invalid_index`. Unless they are null, the
/// misses are added to the one i64 of `misses`, and only as many leading keys as the one i32 of `limit` are looked up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_lookup(
    stream: *const polygemm_stream,
    keys: *const polygemm_matrix,
    tags: *const polygemm_matrix,
    invalid_index: i64,
    out: *const polygemm_matrix,
    misses: *const polygemm_matrix,
    limit: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        let stream = &given("stream", stream)?.0;
        let mut lookup =
            CacheLookup::new(view("keys", stream, keys)?, view("tags", stream, tags)?, view("out", stream, out)?);
        if let Some(misses) = optional("misses", stream, misses)? {
            lookup = lookup.count_misses(misses);
        }
        if let Some(limit) = optional("limit", stream, limit)? {
            lookup = lookup.limit(limit);
        }
        lookup.invalid_index(invalid_index).run(stream)
    })
}
