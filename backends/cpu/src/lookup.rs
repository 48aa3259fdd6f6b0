//! CacheLookup. A key's whole set is asked for some keys ahead and compared without a branch, so many loads are in
//! flight and none waits for another. Where the sets are mostly empty, their first lines are tried first.

use std::{
    hint::select_unpredictable,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
};

use polygemm_core::{
    Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{LookupArgs, LookupProblem, Sets, cache::CacheOperand},
    rank,
};

use crate::{
    Cpu,
    compare::{self, Compare, Comparing},
    kernels::copy_strided,
    keys::{BLOCK, KEYS_A_TASK, fetch, for_blocks_of, for_ranges, search_chosen},
};

/// The tags of one cache line.
const LINE: usize = 8;
/// The cache lines that are in flight.
const AHEAD: usize = 48;
/// The sets from which the fullness of all is judged.
const SAMPLE: u32 = 16;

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
#[derive(Clone, Copy)]
struct Search<'a> {
    problem: &'a LookupProblem,
    args: &'a LookupArgs,
    sets: Sets,
}

// SAFETY: threads write disjoint results, and only read the rest.
unsafe impl Sync for Search<'_> {}

impl Search<'_> {
    #[cfg_attr(optimised, inline(always))]
    fn tag(self, set: u32, way: usize) -> *const i64 {
        let tags = self.problem.tags;
        self.args.tags.wrapping_offset(set as isize * tags.row as isize + way as isize * tags.col as isize)
    }

    /// Whether the ways are contiguous, in whole runs of this length.
    #[cfg_attr(optimised, inline(always))]
    fn has_runs(self, len: usize) -> bool {
        self.problem.tags.col == 1 && (self.problem.ways as usize).is_multiple_of(len)
    }

    /// Whether the keys seem to lie in their sets' first lines, as they do while a cache fills.
    fn is_shallow(self) -> bool {
        let sample = SAMPLE.min(self.problem.sets);
        // SAFETY: the set and the way exist.
        let is_deep = |&set: &u32| unsafe { *self.tag(set, LINE + LINE / 2) } != -1;
        self.problem.ways as usize > LINE
            && self.has_runs(LINE)
            && 2 * (0..sample).filter(is_deep).count() < sample as usize
    }

    /// Writes the slot of each key of a block among the leading `ways` of its set, or else -1.
    ///
    /// # Safety
    ///
    /// The sets have so many ways, in whole runs of `RUN` contiguous ones.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn scan<const RUN: usize, const AVX2: bool>(
        self,
        compare: Compare<AVX2>,
        ways: usize,
        keys: &[i64],
        slots: &mut [i32],
    ) {
        let (this, mut sets) = (Search { problem: &{ *self.problem }, args: &{ *self.args }, ..self }, [0; BLOCK]);
        let (count, ahead) = (keys.len(), (AHEAD / ways.div_ceil(LINE)).max(1));
        let (sets, slots) = (&mut sets[..count], &mut slots[..count]);
        for turn in 0..count + ahead {
            if turn < count {
                let set = this.sets.of(keys[turn]) as u32;
                sets[turn] = set;
                // Tags need not start at a cache line, so the last may be in one more.
                (0..ways).step_by(LINE).chain((RUN > 1).then(|| ways - 1)).for_each(|way| fetch(this.tag(set, way)));
            }
            if let index = turn.wrapping_sub(ahead)
                && index < count
            {
                let (set, mut slot) = (sets[index], -1);
                for way in (0..ways / RUN).rev().map(|run| run * RUN) {
                    // SAFETY: the caller vouches for the run.
                    let found = compare.tags::<RUN>(unsafe { &*this.tag(set, way).cast() }, keys[index]);
                    let place = set * this.problem.ways + way as u32 + found.trailing_zeros();
                    slot = select_unpredictable(found != 0, place as i32, slot);
                }
                slots[index] = slot;
            }
        }
    }
}

/// Up to [`BLOCK`] keys, and room for their slots.
struct Block<'a> {
    search: Search<'a>,
    is_shallow: bool,
    keys: &'a [i64],
    slots: &'a mut [i32],
}

impl Comparing for Block<'_> {
    /// The number of misses.
    type Output = usize;

    #[cfg_attr(optimised, inline(always))]
    fn run<const AVX2: bool>(self, compare: Compare<AVX2>) -> usize {
        let Self { search, is_shallow, keys, slots } = self;
        let (ways, skipped) = (search.problem.ways as usize, search.args.invalid_index);
        slots.fill(-1);
        for ways in is_shallow.then_some(LINE).into_iter().chain([ways]) {
            // A key of -1 would equal an empty way's tag.
            let is_wanted = |key, slot| (key != skipped) & (key != -1) & (slot < 0);
            search_chosen(
                compare,
                keys,
                slots,
                is_wanted,
                #[cfg_attr(optimised, inline(always))]
                |keys, slots| {
                    // SAFETY: each arm has checked its runs. The common sizes are constants, so that their loops unroll.
                    unsafe {
                        match ways {
                            1 => search.scan::<1, AVX2>(compare, 1, keys, slots),
                            LINE if search.has_runs(LINE) => search.scan::<LINE, AVX2>(compare, LINE, keys, slots),
                            32 if search.has_runs(32) => search.scan::<32, AVX2>(compare, 32, keys, slots),
                            _ if search.has_runs(LINE) => search.scan::<LINE, AVX2>(compare, ways, keys, slots),
                            _ => search.scan::<1, AVX2>(compare, ways, keys, slots),
                        }
                    }
                },
            );
        }
        keys.iter().zip(&*slots).filter(|&(&key, &slot)| (key != skipped) & (slot < 0)).count()
    }
}

impl Kernel<Cpu, LookupProblem> for Prepared {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &LookupArgs) -> Result<()> {
        // SAFETY: the limit is null or an i32.
        let limit = unsafe { args.limit.as_ref() }.map_or(args.count, |&limit| limit.max(0) as u64);
        let (len, bytes, misses) = (args.count.min(limit), self.0.key_type.size() as u64, AtomicI64::new(0));
        let keys =
            CacheOperand { address: args.keys as u64, len, row: self.0.key_stride * bytes as i64, col: 0, bytes };
        let search = &Search { problem: &self.0, args, sets: Sets::new(self.0.sets) };
        let (is_shallow, stride) = (len >= SAMPLE.into() && search.is_shallow(), self.0.out_stride as isize);
        // SAFETY: the positions are below the number of keys, and there is a result for each.
        for_ranges(len as usize, KEYS_A_TASK, |range| unsafe {
            let (mut slots, mut missed) = ([0; BLOCK], 0);
            for_blocks_of(&keys, range, |first, keys| {
                let (slots, out) = (&mut slots[..keys.len()], search.args.out.offset(first as isize * stride));
                missed += compare::run(Block { search: *search, is_shallow, keys, slots });
                copy_strided((out.cast(), 4 * stride), (slots.as_ptr().cast(), 4), 4, slots.len());
            });
            misses.fetch_add(missed as i64, Relaxed);
        });
        // SAFETY: the counter is null or an i64 that only this call uses.
        if let Some(counter) = unsafe { args.misses.as_mut() } {
            *counter = counter.wrapping_add(misses.into_inner());
        }
        Ok(())
    }
}
