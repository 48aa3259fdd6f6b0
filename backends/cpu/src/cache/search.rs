//! Finding keys in a cache.
//!
//! A key needs two loads from memory, one after the other: its set's prints, and then the low of the way that matches.
//! So one loop takes three keys that are [`AHEAD`] apart through a stage each, and the loads of many are in flight.

use std::hint::select_unpredictable;

use polygemm_core::ops::cache::Tag;

use super::{
    directory::{Cache, at},
    for_blocks_of, for_ranges,
};
use crate::lookup::fetch;

/// The most keys that are searched together. Filling and draining the stages is a sixteenth of their time.
pub(super) const BLOCK: usize = 1024;
/// Keys from one stage to the next, which take about as long as a load from memory does.
const AHEAD: usize = 32;
/// The prints that are compared at once.
const RUN: usize = 32;

/// A bit for each byte that equals `print`.
#[inline]
fn equal_prints(prints: &[u8; RUN], print: u8) -> u32 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        use std::arch::x86_64::*;
        let halves: [__m128i; 2] = bytemuck::cast(*prints);
        let [low, high] = halves.map(|half| _mm_movemask_epi8(_mm_cmpeq_epi8(half, _mm_set1_epi8(print as i8))) as u32);
        low | high << 16
    }
    #[cfg(not(target_arch = "x86_64"))]
    prints.iter().enumerate().fold(0, |bits, (way, &held)| bits | u32::from(held == print) << way)
}

/// A key between stages.
#[derive(Clone, Copy)]
struct Probe {
    tag: Tag,
    /// Its set's first slot; then the first slot whose print matches, or 0.
    slot: u32,
    /// That slot's bit and those of later matches.
    matches: u32,
}

/// No thread may be changing tags while these run.
impl Cache<'_> {
    /// A bit for each of the first [`RUN`] of `count` slots that has a print.
    #[inline]
    fn matches(&self, first: usize, count: usize, print: u8) -> u32 {
        // SAFETY: the lows follow the prints in one allocation, so a run can be read from any slot on.
        let prints = unsafe { &*at::<u8>(self.args.state.prints, first).cast() };
        equal_prints(prints, print) & u32::MAX >> RUN.saturating_sub(count)
    }

    /// The first slot and the matches of each run of the set that starts at `first`.
    #[inline]
    fn runs(&self, first: usize, print: u8) -> impl Iterator<Item = (usize, u32)> {
        (0..self.ways()).step_by(RUN).map(move |way| (first + way, self.matches(first + way, self.ways() - way, print)))
    }

    /// The slot of one key, or -1.
    fn find_one(&self, key: i64) -> i32 {
        let tag = Tag::of(key);
        for (first, mut matches) in self.runs(self.sets.of(key) * self.ways(), tag.print) {
            while matches != 0 {
                let slot = first + matches.trailing_zeros() as usize;
                // SAFETY: the slot is in the key's set.
                if unsafe { self.tag(slot) } == tag {
                    return slot as i32;
                }
                matches &= matches - 1;
            }
        }
        -1
    }

    /// Writes the slot of each of up to [`BLOCK`] keys.
    pub(super) fn find_block(&self, keys: &[i64], slots: &mut [i32]) {
        if self.ways() > RUN { self.search::<true>(keys, slots) } else { self.search::<false>(keys, slots) }
    }

    /// `WIDE` says that a set has more than one run. Nothing branches on a key, because hits and misses come at random.
    #[inline(always)]
    fn search<const WIDE: bool>(&self, keys: &[i64], slots: &mut [i32]) {
        let (state, sets, ways, slots) = (self.args.state, self.sets, self.ways(), &mut slots[..keys.len()]);
        slots.fill(-1);
        // The indices of the keys that are not skipped, and in time those of the keys that need another look.
        let (mut indices, mut live, mut unsure) = ([0u16; BLOCK], 0, 0);
        for (index, &key) in keys.iter().enumerate() {
            indices[live % BLOCK] = index as u16;
            live += usize::from(key >= 0);
        }
        let mut ring = [Probe { tag: Tag::of(0), slot: 0, matches: 0 }; 2 * AHEAD];
        for turn in 0..live + 2 * AHEAD {
            if let Some(oldest) = turn.checked_sub(2 * AHEAD) {
                let (Probe { tag, slot, matches }, index) = (ring[turn % ring.len()], indices[oldest % BLOCK]);
                // SAFETY: the slot exists.
                let is_hit = (matches != 0) & (unsafe { *at::<u32>(state.lows, slot as usize) } == tag.low);
                slots[usize::from(index)] = select_unpredictable(is_hit, slot as i32, -1);
                indices[unsure % BLOCK] = index;
                unsure += usize::from(!is_hit & (if WIDE { matches } else { matches & matches.wrapping_sub(1) } != 0));
            }
            if turn.wrapping_sub(AHEAD) < live {
                let probe = &mut ring[(turn + AHEAD) % (2 * AHEAD)];
                let (first, print) = (probe.slot as usize, probe.tag.print);
                let (first, matches) = match WIDE {
                    true => self.runs(first, print).find(|&(_, matches)| matches != 0).unwrap_or_default(),
                    false => (first, self.matches(first, ways, print)),
                };
                probe.slot = select_unpredictable(matches != 0, first as u32 + matches.trailing_zeros(), 0);
                probe.matches = matches;
                fetch(at::<u32>(state.lows, probe.slot as usize));
            }
            if turn < live {
                let key = keys[usize::from(indices[turn % BLOCK])];
                let first = sets.of(key) * ways;
                fetch(at::<u8>(state.prints, first));
                if WIDE {
                    fetch(at::<u8>(state.prints, first + ways - 1));
                }
                ring[turn % (2 * AHEAD)] = Probe { tag: Tag::of(key), slot: first as u32, matches: 0 };
            }
        }
        // These met another key's equal print first, as one hit in sixteen does in a full set of 32.
        let unsure = indices[..unsure].iter().map(|&index| usize::from(index));
        for first in unsure.clone().map(|index| sets.of(keys[index]) * ways) {
            [first, first + ways - 1].into_iter().for_each(|slot| fetch(at::<u32>(state.lows, slot)));
        }
        unsure.for_each(|index| slots[index] = self.find_one(keys[index]));
    }

    /// Calls `visit` with the first position, the keys and the slots of each block of the step's keys, on any thread.
    #[inline]
    pub(super) fn for_blocks(&self, grain: usize, visit: impl Fn(usize, &[i64], &[i32]) + Sync) {
        for_ranges(self.args.keys.len as usize, grain, |range| {
            let mut slots = [0; BLOCK];
            // SAFETY: the positions are below the number of keys.
            unsafe {
                for_blocks_of(&self.args.keys, range, |first, keys| {
                    self.find_block(keys, &mut slots);
                    visit(first, keys, &slots[..keys.len()]);
                });
            }
        });
    }
}
