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

use crate::{
    Cpu,
    compare::{self, Compare, Comparing},
    threads,
};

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
#[derive(Clone, Copy)]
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
    /// The first slot that has not been read, the number of them, and the key's place in its task.
    slot: u32,
    left: u16,
    index: u16,
}

/// The keys at some positions, of which there are at most [`KEYS_A_TASK`].
struct Task<'a>(&'a Search<'a>, Range<usize>);

impl Comparing for Task<'_> {
    /// The number of misses.
    type Output = i64;

    #[inline(always)]
    fn run<const AVX2: bool>(self, compare: Compare<AVX2>) -> i64 {
        let (LookupProblem { ways, tags, .. }, first) = (*self.0.problem, self.0.args.tags);
        let (ways, mut results) = (ways as usize, [-1; KEYS_A_TASK]);
        let wanted = if tags.col == 1 && tags.row == ways as i64 && ways.is_multiple_of(LINE) {
            // SAFETY: a set is whole lines, so one starts at every slot that is asked for.
            let equal = |slot, _, key| compare.tags(unsafe { first.add(slot).cast::<[i64; LINE]>().read() }, key);
            self.find(&mut results, |slot| fetch(first.wrapping_add(slot)), equal)
        } else {
            let tag = |slot: u32| {
                let (set, way) = (slot / ways as u32, slot % ways as u32);
                first.wrapping_offset((i64::from(set) * tags.row + i64::from(way) * tags.col) as isize)
            };
            let equal = |slot: usize, left: usize, key| {
                let line = tag(slot as u32);
                // SAFETY: the ways are inside the set.
                let holds = |way: usize| unsafe { *line.offset(way as isize * tags.col as isize) } == key;
                (0..LINE.min(left)).fold(0, |bits, way| bits | u32::from(holds(way)) << way)
            };
            self.find(&mut results, |slot| fetch(tag(slot as u32)), equal)
        };
        let Self(Search { problem, args, .. }, positions) = self;
        let (results, stride) = (&results[..positions.len()], problem.out_stride as isize);
        // SAFETY: there is a result for each key.
        unsafe {
            let out = args.out.offset(positions.start as isize * stride);
            if stride == 1 {
                out.copy_from_nonoverlapping(results.as_ptr(), results.len());
            } else {
                results.iter().zip(0..).for_each(|(&result, index)| *out.offset(index * stride) = result);
            }
        }
        wanted - i64::from(results.iter().map(|&result| u32::from(result >= 0)).sum::<u32>())
    }
}

impl Task<'_> {
    /// Writes the slots of the keys that it finds, and gives the number that were not skipped.
    ///
    /// `request` prefetches a slot's tag. `equal` has a bit for each tag that is a key, among a line's worth from a slot
    /// on, of which so many are left in the set.
    #[inline(always)]
    fn find(
        &self,
        results: &mut [i32; KEYS_A_TASK],
        request: impl Fn(usize),
        equal: impl Fn(usize, usize, i64) -> u32,
    ) -> i64 {
        let (Search { problem, args, sets }, mut positions) = (*self.0, self.1.clone().zip(0..));
        let (LookupProblem { key_type, ways, key_stride, .. }, args) = (*problem, *args);
        let (mut queue, mut head, mut tail, mut wanted) = ([Pending::default(); QUEUE], 0, 0, 0);
        loop {
            while tail < head + QUEUE
                && let Some((position, index)) = positions.next()
            {
                let at = position as isize * key_stride as isize;
                // SAFETY: the position is below the number of keys.
                let key = unsafe {
                    if key_type == DType::I64 {
                        *args.keys.cast::<i64>().offset(at)
                    } else {
                        (*args.keys.cast::<i32>().offset(at)).into()
                    }
                };
                wanted += i64::from(key != args.invalid_index);
                if key != args.invalid_index && key != -1 {
                    let slot = sets.of(key) * ways as usize;
                    request(slot);
                    if ways > 1 {
                        request(slot + LINE.min(ways as usize) - 1);
                    }
                    queue[tail % QUEUE] = Pending { key, slot: slot as u32, left: ways as u16, index };
                    tail += 1;
                }
            }
            if head == tail {
                return wanted;
            }
            for _ in 0..TURN.min(tail - head) {
                let Pending { key, slot, left, index } = queue[head % QUEUE];
                let found = equal(slot as usize, left.into(), key);
                results[usize::from(index) % KEYS_A_TASK] =
                    select_unpredictable(found != 0, (slot + found.trailing_zeros()) as i32, -1);
                let goes_on = (found == 0) & (left > LINE as u16);
                // Tags need not start at a cache line, so this asks for the last of the next line's worth.
                request(slot as usize + select_unpredictable(goes_on, (2 * LINE).min(left.into()) - 1, 0));
                queue[tail % QUEUE] =
                    Pending { key, slot: slot + LINE as u32, left: left.wrapping_sub(LINE as u16), index };
                (head, tail) = (head + 1, tail + usize::from(goes_on));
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
            let positions = task * KEYS_A_TASK..count.min((task + 1) * KEYS_A_TASK);
            misses.fetch_add(compare::run(Task(search, positions)), Relaxed);
        });
        // SAFETY: the counter is null or an i64 that only this call uses.
        if let Some(counter) = unsafe { args.misses.as_mut() } {
            *counter = counter.wrapping_add(misses.into_inner());
        }
        Ok(())
    }
}
