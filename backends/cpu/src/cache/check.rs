//! Refusing a step with a bad key, slot, index, offset or tag before it has touched anything; and mapping indices to
//! keys, which is mostly such checking.

use std::{
    mem::offset_of,
    ops::Range,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use polygemm_core::ops::cache::{Alarm, CacheStats, CacheStep, Fault};

use super::directory::Cache;
use crate::keys::{KEYS_A_TASK, for_blocks_of, for_ranges, integer};

/// Elements that one task checks, which is some microseconds of work.
const GRAIN: usize = 16 << 10;

impl Cache<'_> {
    /// Whether `is_bad` holds for none of `count` elements. Otherwise they are counted, and the first is reported.
    #[inline]
    fn none_bad(
        &self,
        fault: Fault,
        count: usize,
        value: impl Fn(usize) -> i64 + Sync,
        is_bad: impl Fn(usize, i64) -> bool + Sync,
    ) -> bool {
        let first = AtomicUsize::new(count);
        for_ranges(count, GRAIN, |range| {
            let mut bad = range.filter(|&index| is_bad(index, value(index)));
            if let Some(index) = bad.next() {
                first.fetch_min(index, Relaxed);
                self.count(offset_of!(CacheStats, out_of_range), 1 + bad.count() as u64);
            }
        });
        let first = first.into_inner();
        if first < count {
            let alarm = Alarm { value: value(first), position: first as u32, fault: fault as u32 };
            // SAFETY: every step has an alarm.
            unsafe { (self.args.alarm as *mut Alarm).write(alarm) };
        }
        first == count
    }

    /// Whether every key is in the table or skipped. It does not tell which is not, and so runs at the speed of memory.
    fn has_only_good_keys(&self) -> bool {
        let (last, is_good) = (self.args.table.len as i64 - 1, AtomicBool::new(true));
        // SAFETY: the positions are below the number of keys.
        for_ranges(self.args.keys.len as usize, GRAIN, |range| unsafe {
            // Sign bits, because SSE2 cannot compare 64-bit numbers.
            let (stretch, mut signs) = (range.start / GRAIN, (0, -1));
            for_blocks_of(&self.args.keys, range, |_, keys| {
                signs = keys.iter().fold(signs, |(bad, all), key| (bad | !key & last.wrapping_sub(*key), all & key));
            });
            match (signs, self.skipped.get(stretch / 64)) {
                ((..0, _), _) => is_good.store(false, Relaxed),
                ((_, ..0), Some(bits)) => _ = bits.fetch_or(1 << (stretch % 64), Relaxed),
                _ => {}
            }
        });
        is_good.into_inner()
    }

    /// Whether the check saw only skipped keys in the task that starts at a position, so that none need be read again.
    pub(super) fn is_skipped(&self, position: usize) -> bool {
        const { assert!(GRAIN.is_multiple_of(KEYS_A_TASK)) };
        let stretch = position / GRAIN;
        self.skipped.get(stretch / 64).is_some_and(|bits| bits.load(Relaxed) >> (stretch % 64) & 1 == 1)
    }

    /// Whether the step's operands hold nothing out of range.
    pub(super) fn check(&self) -> bool {
        let (args, ways, table_rows) = (self.args, self.ways(), self.args.table.len as i64);
        let (keys, offsets) = (args.keys, args.offsets);
        // SAFETY: `none_bad` asks only for elements below the count that it is given.
        let (key, offset, tag) = unsafe {
            (
                move |index| integer(&keys, index),
                move |index| integer(&offsets, index),
                |slot: usize| *args.data.at(slot / ways, slot % ways).cast::<i64>(),
            )
        };
        let (count, bounds, slots) = (keys.len as usize, offsets.len as usize, self.problem.slots());
        let is_bad_offset = |index, at: i64| at as u64 > keys.len || (index + 1 < bounds && at > offset(index + 1));
        self.none_bad(Fault::Offset, bounds, offset, is_bad_offset)
            && match self.problem.step {
                CacheStep::MapKeys => {
                    self.none_bad(Fault::Index, count, key, |position, index| self.key_of(position, index).is_none())
                }
                CacheStep::Unpin => self.none_bad(Fault::Slot, count, key, |_, slot| slot >= slots as i64),
                CacheStep::Import => self.none_bad(Fault::Tag, slots, tag, |slot, key| {
                    let is_home = (0..table_rows).contains(&key) && self.sets.of(key) == slot / ways;
                    let mut lower = (0..slot % ways).map(|way| tag(slot / ways * ways + way));
                    key != -1 && (!is_home || lower.any(|other| other == key))
                }),
                _ => {
                    self.has_only_good_keys() || self.none_bad(Fault::Key, count, key, move |_, key| key >= table_rows)
                }
            }
    }

    /// The key of the index at a position, or `None` if the index is out of range.
    fn key_of(&self, position: usize, index: i64) -> Option<i64> {
        let (offsets, features) = (&self.args.offsets, &self.args.features);
        let (count, bags) = (features.len as usize, ((offsets.len - 1) / features.len) as usize);
        // This closes in on the number of features that start at or before the position, the end counting as one more.
        let mut started: Range<usize> = 0..count + 1;
        while !started.is_empty() {
            let middle = started.start.midpoint(started.end);
            // SAFETY: there is an offset for the start of each feature, and one for the end.
            let has_started = unsafe { integer(offsets, middle * bags) } <= position as i64;
            started = if has_started { middle + 1..started.end } else { started.start..middle };
        }
        if index < 0 || !(1..=count).contains(&started.start) {
            return Some(-1);
        }
        // SAFETY: the feature exists.
        let [start, rows] = [0, 1].map(|col| unsafe { *features.at(started.start - 1, col).cast::<i64>() });
        if start < 0 { Some(-1) } else { (index < rows.min(self.args.table.len as i64 - start)).then(|| start + index) }
    }

    pub(super) fn map_keys(&self) {
        for_ranges(self.args.keys.len as usize, GRAIN, |positions| {
            for position in positions {
                // SAFETY: there is an index and a key at each position.
                unsafe {
                    let key = self.key_of(position, integer(&self.args.keys, position));
                    *self.args.data.at(position, 0).cast() = key.unwrap_or(-1);
                }
            }
        });
    }
}
