//! What CacheLookup and an embedding cache share: taking keys in tasks and in blocks.

use std::{ops::Range, slice};

use polygemm_core::ops::cache::CacheOperand;

use crate::{compare::Compare, parts, threads};

/// Keys that one task looks up, which is some microseconds of work.
pub(crate) const KEYS_A_TASK: usize = 2048;
/// The most keys that are searched together. Filling and draining a search's stages is a sixteenth of their time.
pub(crate) const BLOCK: usize = 1024;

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

/// An element of a vector of i32 or i64.
///
/// # Safety
///
/// The element exists.
#[inline]
pub(crate) unsafe fn integer(vector: &CacheOperand, index: usize) -> i64 {
    let address = vector.at(index, 0);
    // SAFETY: the caller vouches for the element, and the operand tells its size.
    unsafe { if vector.bytes == 8 { *address.cast() } else { (*address.cast::<i32>()).into() } }
}

/// Calls `visit` with the first position and the elements of each [`BLOCK`] of a range of such a vector.
///
/// # Safety
///
/// The elements exist.
#[inline]
pub(crate) unsafe fn for_blocks_of(vector: &CacheOperand, range: Range<usize>, mut visit: impl FnMut(usize, &[i64])) {
    let mut copy = None;
    for Range { start: first, end } in parts(range, BLOCK) {
        let (start, len) = (vector.at(first, 0), end - first);
        // SAFETY: the caller vouches for the elements.
        let block = unsafe {
            match (vector.bytes, vector.row) {
                (8, 8) => slice::from_raw_parts(start.cast(), len),
                layout => {
                    let copy = &mut copy.get_or_insert([0; BLOCK])[..len];
                    for (index, to) in copy.iter_mut().enumerate() {
                        *to = if layout == (4, 4) {
                            (*start.cast::<i32>().add(index)).into()
                        } else {
                            integer(vector, first + index)
                        };
                    }
                    copy
                }
            }
        };
        visit(first, block);
    }
}

/// Divides `0..count` among the threads, in ranges of `grain`.
pub(crate) fn for_ranges(count: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
    threads::parallel_for(threads::count(), count.div_ceil(grain), |index| {
        task(index * grain..count.min((index + 1) * grain));
    });
}

/// Has `search` write the slots of those keys of a block that `is_chosen` picks by key and slot. It sees no others.
#[cfg_attr(optimised, inline(always))]
pub(crate) fn search_chosen<const AVX2: bool>(
    compare: Compare<AVX2>,
    keys: &[i64],
    slots: &mut [i32],
    is_chosen: impl Fn(i64, i32) -> bool,
    search: impl FnOnce(&[i64], &mut [i32]),
) {
    let mut flags = [0; BLOCK];
    flags
        .iter_mut()
        .zip(keys.iter().zip(&*slots))
        .for_each(|(flag, (&key, &slot))| *flag = is_chosen(key, slot).into());
    let flags = &flags[..keys.len().next_multiple_of(32)];
    let count = flags.iter().map(|&flag| u16::from(flag)).sum::<u16>().into();
    if count == 0 {
        return;
    }
    let mut few = None;
    let (chosen, found) = if count == keys.len() {
        (keys, &mut *slots)
    } else {
        let (chosen, found, indices) = few.insert(([0; BLOCK], [0; BLOCK], [0u16; BLOCK]));
        let mut next = 0;
        compare.for_ones(flags, |index| (chosen[next], indices[next], next) = (keys[index], index as u16, next + 1));
        (&chosen[..count], &mut found[..count])
    };
    search(chosen, found);
    if let Some((_, found, indices)) = &few {
        indices[..count].iter().zip(found).for_each(|(&index, &slot)| slots[usize::from(index)] = slot);
    }
}
