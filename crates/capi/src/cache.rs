//! EmbeddingCache.

use parking_lot::RwLock;
use polygemm::{CacheConfig, CacheStats, Call, EmbeddingCache, Error, Policy, Pooling, Result, Stream};

use crate::{
    matrix::{polygemm_matrix, view},
    runtime::polygemm_stream,
    status::{create, destroy, given, guard, polygemm_status},
};

/// A set-associative cache of the rows of a table.
///
/// Keys are i32 or i64 vectors of row numbers, and a negative one is skipped. Steps take effect in the order of the
/// calls, on whichever streams. A key past the table is POLYGEMM_BAD_INDEX: at once on the CPU, and on a GPU from the
/// next call that waits for the stream. Its step changes nothing in the cache or the table.
pub struct polygemm_cache(RwLock<EmbeddingCache<'static>>);

/// Which row a full set gives up.
#[repr(u32)]
#[allow(dead_code, reason = "C constructs them")]
pub enum polygemm_policy {
    /// The one whose last prefetch is longest ago.
    POLYGEMM_LRU = 0,
    /// The one that prefetches have named least often, unless the newcomer is rarer still.
    POLYGEMM_LFU = 1,
}

/// How the rows of a bag become one.
#[repr(u32)]
#[allow(dead_code, reason = "C constructs them")]
pub enum polygemm_pooling {
    /// Their sum.
    POLYGEMM_SUM = 0,
    /// Their mean. Skipped keys do not count.
    POLYGEMM_MEAN = 1,
}

/// What a cache has done since it was made or imported tags.
#[repr(C)]
pub struct polygemm_cache_counters {
    /// Prefetches.
    pub prefetches: u64,
    /// Prefetched keys that were resident already, repeats included.
    pub hits: u64,
    /// Prefetched keys that were not, repeats included.
    pub misses: u64,
    /// Distinct misses of a prefetch that got a way.
    pub loads: u64,
    /// Distinct misses of a prefetch that got none.
    pub conflicts: u64,
    /// Rows that gave up their way.
    pub evictions: u64,
    /// Dirty rows that were written to the table.
    pub write_backs: u64,
    /// Keys, slots, indices and offsets that were out of range.
    pub out_of_range: u64,
}

/// Runs a function's body with its stream and its cache.
unsafe fn step(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    body: impl FnOnce(&Stream, &RwLock<EmbeddingCache<'static>>) -> Result<()>,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe { body(&given("stream", stream)?.0, &given("cache", cache)?.0) })
}

/// Makes an empty cache of `sets * ways` rows, with 1 to 128 ways and a polygemm_policy.
///
/// `table` is f32, f16 or bf16 with contiguous rows, in device or pinned memory that outlives the cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_create(
    stream: *const polygemm_stream,
    table: *const polygemm_matrix,
    sets: usize,
    ways: usize,
    policy: u32,
    cache: *mut *mut polygemm_cache,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        create("cache", cache, || {
            let stream = &given("stream", stream)?.0;
            let config = CacheConfig::new(sets).ways(ways).policy(coded("policy", policy, [Policy::Lru, Policy::Lfu])?);
            Ok(polygemm_cache(EmbeddingCache::foreign(stream, view("table", stream, table)?, config)?.into()))
        })
    }
}

fn coded<T: Copy>(name: &'static str, code: u32, values: [T; 2]) -> Result<T> {
    values.get(code as usize).copied().ok_or_else(|| Error::invalid(name, format!("{code} is no polygemm_{name}")))
}

/// Writes the dirty rows back, waits for that, and frees the cache.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_destroy(cache: *mut polygemm_cache) {
    // SAFETY: see the crate's documentation.
    unsafe { destroy(cache) }
}

/// Queues the mapping of the `indices` of several features to the i64 `keys` of the table that holds all their rows.
///
/// `features` has two i64 for each feature: the table row of its index 0, negative if it is not cached, and its number
/// of rows. `offsets` says where each bag starts, and then where the last one ends; the features own equally many bags,
/// in order. A negative index and one of an uncached feature give -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_map_keys(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    indices: *const polygemm_matrix,
    offsets: *const polygemm_matrix,
    features: *const polygemm_matrix,
    keys: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        step(stream, cache, |stream, cache| {
            let (indices, offsets) = (view("indices", stream, indices)?, view("offsets", stream, offsets)?);
            cache
                .read()
                .map_keys(indices, offsets, view("features", stream, features)?, view("keys", stream, keys)?)
                .run(stream)
        })
    }
}

/// Queues the loading of the keys' rows, which are then protected until the second following prefetch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_prefetch(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    keys: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { step(stream, cache, |stream, cache| cache.write().prefetch(view("keys", stream, keys)?).run(stream)) }
}

/// Queues a lookup. `slots` gets an i32 for each key: set * ways + way, or -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_find(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    keys: *const polygemm_matrix,
    slots: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        step(stream, cache, |stream, cache| {
            cache.read().lookup(view("keys", stream, keys)?, view("slots", stream, slots)?).run(stream)
        })
    }
}

/// Queues a copy of the latest value of each key's row to a row of `out`; zeros for a skipped key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_gather(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    keys: *const polygemm_matrix,
    out: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        step(stream, cache, |stream, cache| {
            cache.read().gather(view("keys", stream, keys)?, view("out", stream, out)?).run(stream)
        })
    }
}

/// Queues a gather that pools each bag of keys by a polygemm_pooling into a row of `out`, which may be f32.
///
/// `offsets` says where each bag starts, and then where the last one ends.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_pool(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    keys: *const polygemm_matrix,
    offsets: *const polygemm_matrix,
    pooling: u32,
    out: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        step(stream, cache, |stream, cache| {
            let (keys, offsets) = (view("keys", stream, keys)?, view("offsets", stream, offsets)?);
            let pooling = coded("pooling", pooling, [Pooling::Sum, Pooling::Mean])?;
            cache.read().pool(keys, offsets, pooling, view("out", stream, out)?).run(stream)
        })
    }
}

/// Queues the overwriting of each key's row, resident or not. Of repeated keys the last wins.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_update(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    keys: *const polygemm_matrix,
    rows: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        step(stream, cache, |stream, cache| {
            cache.write().update(view("keys", stream, keys)?, view("rows", stream, rows)?).run(stream)
        })
    }
}

/// Queues the writing of every dirty row to the table.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_flush(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { step(stream, cache, |stream, cache| cache.write().flush().run(stream)) }
}

/// As polygemm_cache_find, and keeps the rows that it finds from eviction until `slots` are unpinned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_pin(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    keys: *const polygemm_matrix,
    slots: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        step(stream, cache, |stream, cache| {
            cache.write().pin(view("keys", stream, keys)?, view("slots", stream, slots)?).run(stream)
        })
    }
}

/// Queues the undoing of the pin that gave these slots. Pins nest.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_unpin(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    slots: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { step(stream, cache, |stream, cache| cache.write().unpin(view("slots", stream, slots)?).run(stream)) }
}

/// Queues the writing of the resident keys as FBGEMM's i64 tags: a row for each set, with -1 in an empty way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_export_tags(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    tags: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { step(stream, cache, |stream, cache| cache.read().export_tags(view("tags", stream, tags)?).run(stream)) }
}

/// Flushes the cache, starts it afresh with the table's rows that FBGEMM's tags name, and waits for that.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_import_tags(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    tags: *const polygemm_matrix,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { step(stream, cache, |stream, cache| cache.write().import_tags(stream, view("tags", stream, tags)?)) }
}

/// Waits for the steps that have been queued, and gives the counters.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_cache_stats(
    stream: *const polygemm_stream,
    cache: *const polygemm_cache,
    counters: *mut polygemm_cache_counters,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        step(stream, cache, |stream, cache| {
            given("counters", counters)?;
            let CacheStats { prefetches, hits, misses, loads, conflicts, evictions, write_backs, out_of_range } =
                cache.read().stats(stream)?;
            *counters = polygemm_cache_counters {
                prefetches,
                hits,
                misses,
                loads,
                conflicts,
                evictions,
                write_backs,
                out_of_range,
            };
            Ok(())
        })
    }
}
