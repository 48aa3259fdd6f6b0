//! A cache's state, and the steps that move no rows.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use polygemm_core::ops::{
    Sets,
    cache::{CacheArgs, CacheHeader, CacheProblem, CacheStats, Tag},
};

use crate::{
    kernels::copy_strided,
    keys::{KEYS_A_TASK, for_ranges, integer},
};

/// One step with its operands. Making one vouches for them, which is what makes its methods safe.
///
/// Within a step, threads write only elements that are theirs alone, or use atomics.
pub(super) struct Cache<'a> {
    pub(super) problem: &'a CacheProblem,
    pub(super) args: &'a CacheArgs,
    pub(super) sets: Sets,
    /// A bit for each of the leading stretches of keys in which the check found all to be skipped.
    pub(super) skipped: [AtomicU64; 16],
}

/// The address of an element of the array at `address`.
#[inline]
pub(super) fn at<T>(address: u64, index: usize) -> *mut T {
    (address as *mut T).wrapping_add(index)
}

impl<'a> Cache<'a> {
    /// # Safety
    ///
    /// `args` are valid for `problem`, as for a launch.
    pub(super) unsafe fn new(problem: &'a CacheProblem, args: &'a CacheArgs) -> Self {
        Self { problem, args, sets: Sets::new(problem.sets), skipped: Default::default() }
    }

    pub(super) fn ways(&self) -> usize {
        self.problem.ways as usize
    }

    pub(super) fn header(&self) -> *mut CacheHeader {
        at(self.args.state.header, 0)
    }

    /// Adds to the counter at a byte offset of [`CacheStats`].
    pub(super) fn count(&self, offset: usize, amount: u64) {
        assert!(offset < size_of::<CacheStats>());
        if amount > 0 {
            // SAFETY: the header starts with the counters, which threads change only through atomics.
            unsafe { AtomicU64::from_ptr(self.header().byte_add(offset).cast()) }.fetch_add(amount, Relaxed);
        }
    }

    /// # Safety
    ///
    /// The slot exists, and no other thread is changing it.
    #[inline]
    pub(super) unsafe fn tag(&self, slot: usize) -> Tag {
        // SAFETY: the contract is the caller's.
        unsafe { Tag { print: *at(self.args.state.prints, slot), low: *at(self.args.state.lows, slot) } }
    }

    /// Puts a key in a slot, and loads its row.
    ///
    /// # Safety
    ///
    /// The slot exists and is this thread's alone, and the key is in the table.
    pub(super) unsafe fn occupy(&self, slot: usize, key: i64, stamp: u32) {
        let (state, tag) = (&self.args.state, Tag::of(key));
        // SAFETY: the contract is the caller's.
        unsafe {
            *at(state.prints, slot) = tag.print;
            *at(state.lows, slot) = tag.low;
            *at(state.stamps, slot) = stamp;
            self.cache_row(slot).copy_from_nonoverlapping(self.table_row(key), self.problem.row_bytes());
        }
    }

    #[inline]
    pub(super) fn cache_row(&self, slot: usize) -> *mut u8 {
        at(self.args.state.rows, slot * self.problem.row_bytes())
    }

    #[inline]
    pub(super) fn table_row(&self, key: i64) -> *mut u8 {
        self.args.table.at(key as usize, 0)
    }

    /// Where the latest value of a key's row is; null for a skipped key.
    #[inline]
    pub(super) fn latest_row(&self, key: i64, slot: i32) -> *mut u8 {
        match (usize::try_from(slot), key) {
            (Ok(slot), _) => self.cache_row(slot),
            (_, 0..) => self.table_row(key),
            _ => std::ptr::null_mut(),
        }
    }

    fn write_slots(&self, first: usize, slots: &[i32]) {
        let out = self.args.data;
        // SAFETY: there is an i32 for each key.
        unsafe { copy_strided((out.at(first, 0), out.row as isize), (slots.as_ptr().cast(), 4), 4, slots.len()) };
    }

    pub(super) fn find(&self) {
        for_ranges(self.args.keys.len as usize, KEYS_A_TASK, |range| {
            if self.is_skipped(range.start) {
                return self.write_slots(range.start, &[-1; KEYS_A_TASK][..range.len()]);
            }
            // SAFETY: the positions are below the number of keys.
            unsafe { self.find_blocks(range, |first, _, slots| self.write_slots(first, slots)) };
        });
    }

    pub(super) fn pin(&self) {
        // SAFETY: no other step runs meanwhile.
        unsafe { (*self.header()).pinned = 1 };
        self.for_blocks(KEYS_A_TASK, |first, _, slots| {
            self.write_slots(first, slots);
            for slot in slots.iter().filter_map(|&slot| usize::try_from(slot).ok()) {
                // SAFETY: the slot exists.
                unsafe { AtomicU32::from_ptr(at(self.args.state.pins, slot)) }.fetch_add(1, Relaxed);
            }
        });
    }

    pub(super) fn unpin(&self) {
        for_ranges(self.args.keys.len as usize, KEYS_A_TASK, |range| {
            // SAFETY: the positions are below the number of slots, each of which was checked.
            unsafe {
                for slot in range.filter_map(|index| usize::try_from(integer(&self.args.keys, index)).ok()) {
                    let pins = AtomicU32::from_ptr(at(self.args.state.pins, slot));
                    // A slot without a pin stays as it is.
                    let _ = pins.try_update(Relaxed, Relaxed, |pins| pins.checked_sub(1));
                }
            }
        });
    }

    pub(super) fn export(&self) {
        for_ranges(self.problem.sets as usize, KEYS_A_TASK, |sets| {
            for (set, way) in sets.flat_map(|set| (0..self.ways()).map(move |way| (set, way))) {
                // SAFETY: there is a tag for each slot.
                unsafe { *self.args.data.at(set, way).cast() = self.tag(set * self.ways() + way).key() };
            }
        });
    }
}
