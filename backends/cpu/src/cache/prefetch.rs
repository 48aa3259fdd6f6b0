//! A prefetch: all threads stamp the hits and collect the misses, and then each takes the misses of a range of sets.

use std::{
    cmp::Reverse,
    mem::offset_of,
    slice,
    sync::atomic::{AtomicU32, AtomicU64, AtomicUsize, Ordering::Relaxed},
};

use bytemuck::{Pod, Zeroable};
use polygemm_core::{
    Result,
    ops::{
        MAX_WAYS,
        cache::{CacheStats, Policy, stamp_after},
    },
};

use super::{
    directory::{Cache, at},
    rows::AHEAD,
    with_scratch,
};
use crate::{
    keys::{KEYS_A_TASK, fetch},
    threads,
};

/// The most ranges of sets.
const RANGES: usize = 256;
/// The place in the order of eviction of a way that may not be taken.
const PROTECTED: u64 = u64::MAX;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
#[repr(C)]
struct Miss {
    set: u64,
    key: i64,
}

impl Cache<'_> {
    fn is_lfu(&self) -> bool {
        self.problem.policy == Policy::Lfu
    }

    pub(super) fn prefetch(&self) -> Result<()> {
        let count = self.args.keys.len as usize;
        with_scratch(2 * count, |scratch: &mut [Miss]| {
            // SAFETY: no other step runs meanwhile.
            let now = stamp_after(unsafe { (*self.header()).stats.prefetches });
            self.count(offset_of!(CacheStats, prefetches), 1);
            let (found, grouped) = scratch.split_at_mut(count);
            let misses = self.probe(now, found);

            let ranges = misses.len().div_ceil(self.row_grain()).clamp(1, RANGES);
            let scale = ((ranges as u64) << 32) / u64::from(self.problem.sets);
            let range_of = |miss: &Miss| ((miss.set * scale) >> 32) as usize;
            let mut starts = [0; RANGES + 1];
            misses.iter().for_each(|miss| starts[range_of(miss)] += 1);
            (0..ranges).for_each(|range| starts[range + 1] += starts[range]);
            for miss in misses {
                starts[range_of(miss)] -= 1;
                grouped[starts[range_of(miss)]] = *miss;
            }

            let grouped = grouped.as_mut_ptr() as u64;
            threads::parallel_for(threads::count(), ranges, |range| {
                let (start, end) = (starts[range], starts[range + 1]);
                // SAFETY: the ranges are disjoint.
                self.admit(now, unsafe { slice::from_raw_parts_mut(at(grouped, start), end - start) });
            });
        })
    }

    /// Stamps and counts the hits, and collects the misses, with their repeats, in room for all keys.
    fn probe<'m>(&self, now: u32, room: &'m mut [Miss]) -> &'m [Miss] {
        let (state, start, used) = (&self.args.state, room.as_mut_ptr() as u64, AtomicUsize::new(0));
        self.for_blocks(KEYS_A_TASK, |_, keys, slots| {
            let hits = slots.iter().filter_map(|&slot| usize::try_from(slot).ok());
            let misses = keys.iter().zip(slots).filter(|&(&key, &slot)| key >= 0 && slot < 0).map(|(&key, _)| key);
            hits.clone().for_each(|slot| fetch(at::<u32>(state.stamps, slot)));
            self.count(offset_of!(CacheStats, hits), hits.clone().count() as u64);
            let first = used.fetch_add(misses.clone().count(), Relaxed);
            // SAFETY: the slots and the keys exist, and the places from `first` on are this block's alone.
            unsafe {
                for slot in hits {
                    // Reading first keeps a hot row's line from bouncing between cores.
                    let stamp = AtomicU32::from_ptr(at(state.stamps, slot));
                    if stamp.load(Relaxed) != now {
                        stamp.store(now, Relaxed);
                    }
                    if self.is_lfu() {
                        AtomicU64::from_ptr(at(state.slot_counts, slot)).fetch_add(1, Relaxed);
                    }
                }
                misses
                    .zip(first..)
                    .for_each(|(key, place)| *at(start, place) = Miss { set: self.sets.of(key) as u64, key });
            }
        });
        let misses = &room[..used.into_inner()];
        self.count(offset_of!(CacheStats, misses), misses.len() as u64);
        misses
    }

    /// Gives ways to the misses of some sets that no other thread touches.
    fn admit(&self, now: u32, misses: &mut [Miss]) {
        let (state, ways) = (&self.args.state, self.ways());
        let count = |key: i64| at::<u64>(state.row_counts, key as usize);
        misses.sort_unstable();
        let (mut stats, mut orders, mut start) = (CacheStats::default(), [0; MAX_WAYS as usize], 0);
        while let Some(&Miss { set, .. }) = misses.get(start) {
            let end = start + misses[start..].iter().take_while(|miss| miss.set == set).count();
            for miss in misses.iter().skip(start + AHEAD).take(end - start) {
                let first = miss.set as usize * ways;
                for slot in (first..first + ways).step_by(16) {
                    fetch(at::<u32>(state.stamps, slot));
                    fetch(at::<u32>(state.lows, slot));
                }
                fetch(at::<u8>(state.prints, first));
                fetch(at::<u8>(state.dirty, first));
                self.fetch_row(self.table_row(miss.key));
            }
            let (group, first, orders) = (&mut misses[start..end], set as usize * ways, &mut orders[..ways]);
            start = end;
            // SAFETY: the set's slots, and the table rows and counts of its keys, are this thread's alone.
            unsafe {
                if self.is_lfu() {
                    group.iter().for_each(|miss| *count(miss.key) += 1);
                    group.sort_unstable_by_key(|miss| (Reverse(*count(miss.key)), miss.key));
                }
                orders.iter_mut().enumerate().for_each(|(way, order)| *order = self.eviction_order(first, way, now));
                for key in group.chunk_by(Miss::eq).map(|repeats| repeats[0].key) {
                    let order = orders.iter().fold(PROTECTED, |least, &order| least.min(order));
                    if order == PROTECTED || (self.is_lfu() && order >> 7 > *count(key) + 1) {
                        stats.conflicts += 1;
                        continue;
                    }
                    let (way, slot) = (order as usize & 127, first + (order as usize & 127));
                    orders[way] = PROTECTED;
                    stats.loads += 1;
                    stats.evictions += u64::from(order >> 7 > 0);
                    stats.write_backs += u64::from(self.write_back(slot));
                    if self.is_lfu() {
                        let held = at::<u64>(state.slot_counts, slot).replace(*count(key));
                        if let victim @ 0.. = self.tag(slot).key() {
                            *count(victim) = held;
                        }
                    }
                    self.occupy(slot, key, now);
                }
            }
        }
        self.count(offset_of!(CacheStats, loads), stats.loads);
        self.count(offset_of!(CacheStats, conflicts), stats.conflicts);
        self.count(offset_of!(CacheStats, evictions), stats.evictions);
        self.count(offset_of!(CacheStats, write_backs), stats.write_backs);
    }

    /// A number that sorts a set's ways into the order of eviction: the occupant's merit, then the way in the lowest
    /// 7 bits. An empty way has no merit.
    ///
    /// # Safety
    ///
    /// The way exists, and no other thread is changing its set.
    #[inline]
    unsafe fn eviction_order(&self, first: usize, way: usize, now: u32) -> u64 {
        let (state, slot) = (&self.args.state, first + way);
        // SAFETY: the contract is the caller's.
        unsafe {
            let stamp = *at::<u32>(state.stamps, slot);
            let age = now.wrapping_sub(stamp);
            let pinned = (*self.header()).pinned != 0 && *at::<u32>(state.pins, slot) != 0;
            let merit = if self.is_lfu() { *at(state.slot_counts, slot) } else { u64::from(!age) };
            let order = if (age <= 2) | pinned { PROTECTED } else { (merit + 1) << 7 | way as u64 };
            if stamp == 0 { way as u64 } else { order }
        }
    }
}
