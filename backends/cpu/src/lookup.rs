//! CacheLookup. Keys go in blocks, and a block's sets are read in rounds of one cache line each, so that many loads are
//! in flight and a key that has been found costs no more of them.

use std::{
    hint::select_unpredictable,
    ops::Range,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
};

use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{LookupArgs, LookupProblem, Sets},
    rank,
};

use crate::{Cpu, threads};

/// Keys whose loads overlap.
pub(crate) const BLOCK: usize = 128;
/// Keys that one task looks up, which is some microseconds of work.
pub(crate) const KEYS_A_TASK: usize = 2048;
/// The tags of one cache line.
const LINE: usize = 8;

/// Asks for the cache line at an address, which need not be valid.
#[inline]
pub(crate) fn fetch<T>(address: *const T) {
    // SAFETY: a prefetch never faults and changes nothing.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

pub(crate) fn register(registry: &mut Registry<Cpu>) {
    registry.add(Lookup);
}

struct Lookup;

impl Family<Cpu, LookupProblem> for Lookup {
    type Config = &'static str;

    fn name(&self) -> &str {
        "lookup"
    }

    fn offers(&self, _: &Cpu, _: &LookupProblem) -> Vec<Offer<&'static str>> {
        vec![Offer { rank: rank::NATIVE, config: "" }]
    }

    fn prepare(
        &self,
        _: &Cpu,
        request: &Request<'_, LookupProblem>,
        _: &str,
    ) -> Result<Box<dyn Kernel<Cpu, LookupProblem>>> {
        Ok(Box::new(Prepared(*request.problem)))
    }
}

struct Prepared(LookupProblem);

/// One call. Making one vouches for its arguments.
struct Search<'a> {
    problem: &'a LookupProblem,
    args: &'a LookupArgs,
    sets: Sets,
}

// SAFETY: threads write disjoint results, and only read the rest.
unsafe impl Sync for Search<'_> {}

/// A key that has not been found yet.
#[derive(Clone, Copy)]
struct Pending {
    key: i64,
    set: u32,
    index: u32,
}

impl Search<'_> {
    /// Looks up at most [`BLOCK`] keys, and gives the number of misses. `way_stride` is the problem's.
    #[inline(always)]
    fn block(&self, positions: Range<usize>, way_stride: isize) -> i64 {
        let LookupProblem { key_type, ways, key_stride, out_stride, tags, .. } = *self.problem;
        let (args, ways) = (*self.args, ways as usize);
        let tag = |set: u32, way: usize| {
            args.tags.wrapping_offset(set as isize * tags.row as isize + way as isize * way_stride)
        };
        let (mut pending, mut waiting) = ([Pending { key: 0, set: 0, index: 0 }; BLOCK], 0);
        let (mut results, mut misses) = ([-1; BLOCK], 0);
        for (position, index) in positions.clone().zip(0..) {
            let at = position as isize * key_stride as isize;
            // SAFETY: the position is below the number of keys.
            let key = unsafe {
                if key_type == DType::I64 {
                    *args.keys.cast::<i64>().offset(at)
                } else {
                    (*args.keys.cast::<i32>().offset(at)).into()
                }
            };
            if key != args.invalid_index && key != -1 {
                let set = self.sets.of(key) as u32;
                fetch(tag(set, 0));
                fetch(tag(set, LINE.min(ways) - 1));
                pending[waiting] = Pending { key, set, index };
                waiting += 1;
            } else {
                misses += i64::from(key != args.invalid_index);
            }
        }
        for first in (0..ways).step_by(LINE) {
            let (width, ahead) = (LINE.min(ways - first), ways.min(first + 2 * LINE) - 1);
            for place in 0..std::mem::take(&mut waiting) {
                let entry @ Pending { key, set, index } = pending[place];
                // SAFETY: the ways are inside the set.
                let lower = |found, way| select_unpredictable(unsafe { *tag(set, first + way) } == key, way, found);
                // A constant width unrolls.
                let way =
                    if width == LINE { (0..LINE).rev().fold(LINE, lower) } else { (0..width).rev().fold(LINE, lower) };
                results[index as usize] =
                    select_unpredictable(way < LINE, (set as usize * ways + first + way) as i32, -1);
                fetch(tag(set, select_unpredictable(way < LINE, first, ahead)));
                pending[waiting] = entry;
                waiting += usize::from(way == LINE);
            }
        }
        for (position, result) in positions.zip(results) {
            // SAFETY: there is a result for each key.
            unsafe { *args.out.offset(position as isize * out_stride as isize) = result };
        }
        misses + waiting as i64
    }
}

impl Kernel<Cpu, LookupProblem> for Prepared {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &LookupArgs) -> Result<()> {
        // SAFETY: the limit is null or an i32.
        let limit = unsafe { args.limit.as_ref() }.map_or(args.count, |&limit| limit.max(0) as u64);
        let (count, misses) = (args.count.min(limit) as usize, AtomicI64::new(0));
        let search = &Search { problem: &self.0, args, sets: Sets::new(self.0.sets) };
        threads::parallel_for(threads::count(), count.div_ceil(KEYS_A_TASK), |task| {
            let (start, end) = (task * KEYS_A_TASK, count.min((task + 1) * KEYS_A_TASK));
            let blocks = (start..end).step_by(BLOCK).map(|first| first..end.min(first + BLOCK));
            let missed = blocks.map(|block| match search.problem.tags.col {
                1 => search.block(block, 1),
                stride => search.block(block, stride as isize),
            });
            misses.fetch_add(missed.sum(), Relaxed);
        });
        // SAFETY: the counter is null or an i64 that only this call uses.
        if let Some(counter) = unsafe { args.misses.as_mut() } {
            *counter = counter.wrapping_add(misses.into_inner());
        }
        Ok(())
    }
}
