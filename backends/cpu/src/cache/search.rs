//! Finding keys in a cache.
//!
//! A key needs two loads from memory, one after the other: its set's prints, and then the low of the way that matches.
//! So the keys go through three stages, a [`GROUP`] at a time and [`AHEAD`] groups apart, and many loads are in flight.

use std::{hint::select_unpredictable, ops::Range};

use polygemm_core::ops::{Sets, cache::Tag};

use super::directory::{Cache, at};
use crate::{
    compare::{self, Compare, Comparing},
    keys::{BLOCK, fetch, for_blocks_of, for_ranges, search_chosen},
};

const GROUP: usize = 16;
/// Groups from one stage to the next, which take about as long as a load from memory does.
const AHEAD: usize = 2;
/// The prints that are compared at once.
const RUN: usize = 32;

/// Up to [`BLOCK`] keys, and room for their slots. No thread may be changing tags.
struct Block<'a> {
    cache: &'a Cache<'a>,
    keys: &'a [i64],
    slots: &'a mut [i32],
}

impl Comparing for Block<'_> {
    type Output = ();

    #[cfg_attr(optimised, inline(always))]
    fn run<const AVX2: bool>(self, compare: Compare<AVX2>) {
        let (state, Self { cache, keys, slots }) = (self.cache.args.state, self);
        let tags = Tags { compare, prints: state.prints, lows: state.lows, sets: cache.sets, ways: cache.ways() };
        slots.fill(-1);
        search_chosen(
            compare,
            keys,
            slots,
            |key, _| key >= 0,
            #[cfg_attr(optimised, inline(always))]
            |keys, slots| tags.search(keys, slots),
        );
    }
}

/// Where a cache's tags are.
#[derive(Clone, Copy)]
struct Tags<const AVX2: bool> {
    compare: Compare<AVX2>,
    prints: u64,
    lows: u64,
    sets: Sets,
    ways: usize,
}

impl<const AVX2: bool> Tags<AVX2> {
    /// A bit for each slot that has a print, in the run that is `way` slots into the set at `first`.
    #[cfg_attr(optimised, inline(always))]
    fn matches(self, first: usize, way: usize, print: u8) -> u32 {
        // SAFETY: the lows follow the prints in one allocation, so a run can be read from any slot on.
        let prints = unsafe { *at::<u8>(self.prints, first + way).cast() };
        self.compare.bytes(prints, print) & u32::MAX >> RUN.saturating_sub(self.ways - way)
    }

    /// The address of a slot's low. That of slot -1 is among the prints, and so can be read too.
    #[cfg_attr(optimised, inline(always))]
    fn low(self, slot: i32) -> *const u32 {
        (self.lows as *const u32).wrapping_offset(slot as isize)
    }

    /// The slot of one key in the set at `first`, or -1.
    #[cfg_attr(optimised, inline(always))]
    fn find(self, first: usize, tag: Tag) -> i32 {
        for way in (0..self.ways).step_by(RUN) {
            let mut matches = self.matches(first, way, tag.print);
            while matches != 0 {
                let slot = (first + way) as i32 + matches.trailing_zeros() as i32;
                // SAFETY: the slot is in the set.
                if unsafe { *self.low(slot) } == tag.low {
                    return slot;
                }
                matches &= matches - 1;
            }
        }
        -1
    }

    /// Finds keys of which none is skipped.
    #[cfg_attr(optimised, inline(always))]
    fn search(self, keys: &[i64], slots: &mut [i32]) {
        if self.ways > RUN { self.stages::<true>(keys, slots) } else { self.stages::<false>(keys, slots) }
    }

    /// `WIDE` says that a set has several runs. Other sets take no branch on a key, as hits and misses come at random.
    #[cfg_attr(optimised, inline(always))]
    fn stages<const WIDE: bool>(self, keys: &[i64], slots: &mut [i32]) {
        let count = keys.len();
        // A key is unsure if more than one print may match, and the first is another key's.
        let (mut firsts, mut prints, mut unsure) = ([0u32; BLOCK], [0; BLOCK], [0; BLOCK]);
        prints.iter_mut().zip(keys).for_each(|(print, &key)| *print = Tag::of(key).print);
        let (firsts, prints, slots) = (&mut firsts[..count], &prints[..count], &mut slots[..count]);
        for turn in 0..count.div_ceil(GROUP) + 2 * AHEAD {
            let group = |stage: usize| -> Range<usize> {
                let start = turn.checked_sub(stage * AHEAD).map_or(count, |group| count.min(group * GROUP));
                start..count.min(start + GROUP)
            };
            for index in group(0) {
                let first = self.sets.of(keys[index]) * self.ways;
                firsts[index] = first as u32;
                fetch(at::<u8>(self.prints, first));
                if WIDE {
                    fetch(at::<u8>(self.prints, first + self.ways - 1));
                }
            }
            for index in group(1) {
                let (first, mut way) = (firsts[index] as usize, 0);
                let mut matches = self.matches(first, 0, prints[index]);
                while WIDE && matches == 0 && way + RUN < self.ways {
                    way += RUN;
                    matches = self.matches(first, way, prints[index]);
                }
                slots[index] =
                    select_unpredictable(matches != 0, ((first + way) as u32 + matches.trailing_zeros()) as i32, -1);
                unsure[index] = u8::from(if WIDE { matches } else { matches & matches.wrapping_sub(1) } != 0);
                fetch(self.low(slots[index]));
            }
            for index in group(2) {
                // SAFETY: the slot exists, or is -1.
                let is_own = unsafe { *self.low(slots[index]) } == keys[index] as u32;
                // A selection would become a masked store, which is slow on AMD's processors.
                slots[index] |= i32::from(is_own) - 1;
            }
        }
        // In full sets of 32, one hit in sixteen is unsure.
        unsure.iter_mut().zip(&*slots).for_each(|(unsure, &slot)| *unsure &= u8::from(slot < 0));
        let (mut indices, mut waiting) = ([0u16; BLOCK], 0);
        self.compare.for_ones(&unsure[..count.next_multiple_of(RUN)], |index| {
            [0, self.ways - 1].into_iter().for_each(|way| fetch(self.low((firsts[index] as usize + way) as i32)));
            (indices[waiting], waiting) = (index as u16, waiting + 1);
        });
        for &index in &indices[..waiting] {
            let index = usize::from(index);
            slots[index] = self.find(firsts[index] as usize, Tag::of(keys[index]));
        }
    }
}

impl Cache<'_> {
    /// Writes the slot of each of up to [`BLOCK`] keys. No thread may be changing tags.
    pub(super) fn find_block(&self, keys: &[i64], slots: &mut [i32]) {
        compare::run(Block { cache: self, keys, slots: &mut slots[..keys.len()] });
    }

    /// Calls `visit` with the first position, the keys and the slots of each block of a range of the step's keys.
    ///
    /// # Safety
    ///
    /// The keys exist.
    #[inline]
    pub(super) unsafe fn find_blocks(&self, range: Range<usize>, visit: impl Fn(usize, &[i64], &[i32])) {
        let mut slots = [0; BLOCK];
        // SAFETY: the contract is the caller's.
        unsafe {
            for_blocks_of(&self.args.keys, range, |first, keys| {
                self.find_block(keys, &mut slots);
                visit(first, keys, &slots[..keys.len()]);
            });
        }
    }

    /// The same for all of the step's keys, `grain` at a time on any thread.
    #[inline]
    pub(super) fn for_blocks(&self, grain: usize, visit: impl Fn(usize, &[i64], &[i32]) + Sync) {
        // SAFETY: the positions are below the number of keys.
        for_ranges(self.args.keys.len as usize, grain, |range| unsafe { self.find_blocks(range, &visit) });
    }
}
