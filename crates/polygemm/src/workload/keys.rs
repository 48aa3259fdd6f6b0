//! A made-up cache, and keys to look up in it.

use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU8, Ordering::Relaxed};

use polygemm_core::{DType, Error, Result, ops::hash_key};

use super::{
    Lookup,
    case::{A, B, Case},
    on_all_cores,
    operand::Placement,
    oracle::{Sample, spread},
};
use crate::Buffer;

/// The keys of one task.
const CHUNK: usize = 1 << 16;

/// Zeros, or an error if the host has no room for them.
fn zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| Error::OutOfMemory(format!("the host has no room for {len} keys")))
}

/// Calls `work` with every number below `count`, on all cores.
fn for_each(count: usize, work: impl Fn(usize) + Sync) {
    let starts: Vec<_> = (0..count).step_by(CHUNK).collect();
    on_all_cores(&starts, |&start| (start..count.min(start + CHUNK)).for_each(&work));
}

/// A cache that was offered the first even numbers as keys, so that every odd one is a miss.
struct Cache<'a> {
    lookup: &'a Lookup,
    placement: &'a Placement,
    tags: Vec<AtomicI64>,
    /// Whether each of the offered keys found a way.
    kept: Vec<AtomicBool>,
}

impl<'a> Cache<'a> {
    fn new(lookup: &'a Lookup, placement: &'a Placement) -> Result<Self> {
        let offered = lookup.key_limit() / 2;
        let cache = Self { lookup, placement, tags: zeros(placement.len)?, kept: zeros(offered)? };
        let occupied = zeros::<AtomicU8>(lookup.sets as usize)?;
        for_each(placement.len, |place| cache.tags[place].store(-1, Relaxed));
        for_each(offered, |number| {
            let (key, has_room) = (2 * number as i64, |way: u8| (u32::from(way) < lookup.ways).then_some(way + 1));
            if let Ok(way) = occupied[cache.set(key)].try_update(Relaxed, Relaxed, has_room) {
                cache.tag(cache.set(key), way.into()).store(key, Relaxed);
                cache.kept[number].store(true, Relaxed);
            }
        });
        Ok(cache)
    }

    fn set(&self, key: i64) -> usize {
        (hash_key(key) % u64::from(self.lookup.sets)) as usize
    }

    fn tag(&self, set: usize, way: usize) -> &AtomicI64 {
        &self.tags[self.placement.offset([0, 0, set, way])]
    }

    /// The key at a position of a batch.
    fn query(&self, batch: usize, position: usize) -> i64 {
        let Lookup { queries, invalid_rate, hit_rate, zipf, .. } = *self.lookup;
        if (position as f64) < queries as f64 * invalid_rate {
            return Lookup::INVALID_INDEX;
        }
        let mut random = fastrand::Rng::with_seed(hash_key((batch << 48 | position) as i64));
        let (offered, is_miss) = (self.kept.len(), random.f64() >= hit_rate);
        if zipf {
            // A rank always leads to the same key.
            random = fastrand::Rng::with_seed(hash_key((offered as f64).powf(random.f64()) as i64));
        }
        loop {
            let number = random.usize(..offered);
            if self.kept[number].load(Relaxed) {
                return 2 * number as i64 + i64::from(is_miss);
            }
        }
    }

    fn find(&self, key: i64) -> f64 {
        let (set, ways) = (self.set(key), self.lookup.ways as usize);
        (0..ways).find(|&way| self.tag(set, way).load(Relaxed) == key).map_or(-1.0, |way| (set * ways + way) as f64)
    }
}

/// Fills the tags, and each copy of the keys with another batch. Returns samples of the first batch's results.
pub(super) fn fill(case: &Case, lookup: &Lookup, keys: &mut Buffer<u8>, tags: &mut Buffer<u8>) -> Result<Vec<Sample>> {
    let (cache, placement, queries) =
        (Cache::new(lookup, case.placement(B))?, case.placement(A), lookup.queries as usize);
    let (batch_keys, mut samples) = (zeros::<AtomicI64>(placement.len)?, Vec::new());
    let key = |position| &batch_keys[placement.offset([0, 0, 0, position])];
    for batch in 0..keys.len() / placement.bytes() {
        for_each(queries, |position| key(position).store(cache.query(batch, position), Relaxed));
        // SAFETY: the threads that wrote the keys have ended.
        let (wide, start) = (unsafe { plain(&batch_keys) }, batch * placement.bytes());
        if lookup.key_type == DType::I32 {
            let narrow: Vec<_> = wide.iter().map(|&key| key as i32).collect();
            case.stream.write(keys, start, bytemuck::cast_slice(&narrow))?;
        } else {
            case.stream.write(keys, start, bytemuck::cast_slice(wide))?;
        }
        if batch == 0 {
            let runs = spread(queries.div_ceil(256), 32, &mut fastrand::Rng::with_seed(0));
            samples.extend(runs.into_iter().flat_map(|run| run * 256..queries.min(run * 256 + 256)).map(|position| {
                let value = cache.find(key(position).load(Relaxed));
                Sample { index: [0, 0, 0, position], value, tolerance: 0.0, peer_tolerance: 0.0 }
            }));
        }
    }
    // SAFETY: the threads that wrote the tags have ended.
    case.stream.write(tags, 0, bytemuck::cast_slice(unsafe { plain(&cache.tags) }))?;
    Ok(samples)
}

/// # Safety
///
/// Nothing writes the numbers while the result is in use.
unsafe fn plain(numbers: &[AtomicI64]) -> &[i64] {
    // SAFETY: an atomic has its integer's size and representation, and the caller rules out writes.
    unsafe { std::slice::from_raw_parts(numbers.as_ptr().cast(), numbers.len()) }
}
