//! CacheLookup. A set is read one cache line at a time, so that a key that has been found costs no more loads. Keys wait
//! in a queue while their lines arrive, and go to its back again until they are found or their set has ended.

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

/// Keys in the queue, and those that leave it before it is filled up again.
const QUEUE: usize = 64;
const TURN: usize = 16;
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
#[derive(Clone, Copy, Default)]
struct Pending {
    key: i64,
    set: u32,
    /// The first way that has not been read, and the key's place in its task.
    way: u16,
    index: u16,
}

/// The place of the first tag that equals `key`, or [`LINE`].
#[inline]
fn first_equal(tags: [i64; LINE], key: i64) -> usize {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE2.
    unsafe {
        use std::arch::x86_64::*;
        let [a, b, c, d] =
            bytemuck::cast::<_, [__m128i; 4]>(tags).map(|two| _mm_cmpeq_epi32(two, _mm_set1_epi64x(key)));
        let halves = _mm_movemask_epi8(_mm_packs_epi16(_mm_packs_epi32(a, b), _mm_packs_epi32(c, d)));
        (halves & halves >> 1 & 0x5555 | 1 << (2 * LINE)).trailing_zeros() as usize / 2
    }
    #[cfg(not(target_arch = "x86_64"))]
    (0..LINE).rev().fold(LINE, |found, way| select_unpredictable(tags[way] == key, way, found))
}

impl Search<'_> {
    /// Looks up a task's keys, and gives the number of misses. With `LINES`, a set is whole lines of contiguous tags.
    #[inline(always)]
    fn task<const LINES: bool>(&self, mut positions: Range<usize>) -> i64 {
        let LookupProblem { key_type, ways, key_stride, out_stride, tags, .. } = *self.problem;
        let (args, sets, ways, start) = (*self.args, self.sets, ways as usize, positions.start);
        let way_stride = if LINES { 1 } else { tags.col as isize };
        let tag = |set: u32, way: usize| {
            args.tags.wrapping_offset(set as isize * tags.row as isize + way as isize * way_stride)
        };
        let result = |position: usize| args.out.wrapping_offset(position as isize * out_stride as isize);
        let (mut queue, mut head, mut tail, mut misses) = ([Pending::default(); QUEUE], 0, 0, 0);
        loop {
            while tail < head + QUEUE
                && let Some(position) = positions.next()
            {
                let at = position as isize * key_stride as isize;
                // SAFETY: the position is below the number of keys, and has a result.
                let key = unsafe {
                    *result(position) = -1;
                    if key_type == DType::I64 {
                        *args.keys.cast::<i64>().offset(at)
                    } else {
                        (*args.keys.cast::<i32>().offset(at)).into()
                    }
                };
                misses += i64::from(key != args.invalid_index);
                if key != args.invalid_index && key != -1 {
                    let set = sets.of(key) as u32;
                    fetch(tag(set, 0));
                    fetch(tag(set, LINE.min(ways) - 1));
                    queue[tail % QUEUE] = Pending { key, set, way: 0, index: (position - start) as u16 };
                    tail += 1;
                }
            }
            if head == tail {
                return misses;
            }
            for _ in 0..TURN.min(tail - head) {
                let entry @ Pending { key, set, way, index } = queue[head % QUEUE];
                let (first, next) = (usize::from(way), usize::from(way) + LINE);
                // SAFETY: the ways are inside the set, and the key has a result.
                let is_hit = unsafe {
                    let place = if LINES {
                        first_equal(tag(set, first).cast::<[i64; LINE]>().read(), key)
                    } else {
                        let lower = |found, way| select_unpredictable(*tag(set, way) == key, way - first, found);
                        (first..next.min(ways)).rev().fold(LINE, lower)
                    };
                    let slot = (set as usize * ways + first + place) as i32;
                    *result(start + usize::from(index)) = select_unpredictable(place < LINE, slot, -1);
                    place < LINE
                };
                fetch(tag(set, select_unpredictable(is_hit, first, ways.min(next + LINE) - 1)));
                queue[tail % QUEUE] = Pending { way: next as u16, ..entry };
                (head, tail) = (head + 1, tail + usize::from(!is_hit & (next < ways)));
                misses -= i64::from(is_hit);
            }
        }
    }
}

impl Kernel<Cpu, LookupProblem> for Prepared {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &LookupArgs) -> Result<()> {
        // SAFETY: the limit is null or an i32.
        let limit = unsafe { args.limit.as_ref() }.map_or(args.count, |&limit| limit.max(0) as u64);
        let (count, misses) = (args.count.min(limit) as usize, AtomicI64::new(0));
        let search = &Search { problem: &self.0, args, sets: Sets::new(self.0.sets) };
        threads::parallel_for(threads::count(), count.div_ceil(KEYS_A_TASK), |task| {
            let (positions, problem) = (task * KEYS_A_TASK..count.min((task + 1) * KEYS_A_TASK), search.problem);
            let has_lines = problem.tags.col == 1 && (problem.ways as usize).is_multiple_of(LINE);
            misses.fetch_add(
                if has_lines { search.task::<true>(positions) } else { search.task::<false>(positions) },
                Relaxed,
            );
        });
        // SAFETY: the counter is null or an i64 that only this call uses.
        if let Some(counter) = unsafe { args.misses.as_mut() } {
            *counter = counter.wrapping_add(misses.into_inner());
        }
        Ok(())
    }
}
