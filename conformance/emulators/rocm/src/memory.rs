//! Device and pinned memory.
//!
//! Nothing may touch device memory except while queued work runs. From Linux 6.13 on, each allocation also ends at a
//! page that nothing may ever touch. A stray access ends the process, as it does on a real card.

use std::{collections::BTreeMap, ops::Range, ptr};

use polygemm_hip_sys::hip::*;

use crate::refuse;

/// The size of each kind of memory.
pub(crate) const CAPACITY: usize = 4 << 30;
/// The addresses of each kind, with room for gaps.
const SPAN: usize = 4 * CAPACITY;
const ALIGN: usize = 256;
const PAGE: usize = 4096;
/// How much of a new allocation is filled with NaN. Touching more would only cost time.
const SPOILT: usize = 4 << 20;
/// From Linux's `mman-common.h`. Unlike a page's protection, a guard leaves the mapping in one piece.
const MADV_GUARD_INSTALL: i32 = 102;
const MADV_GUARD_REMOVE: i32 = 103;

fn advise(pages: Range<usize>, advice: i32) {
    // SAFETY: the pages are an arena's, and no live allocation's.
    unsafe { libc::madvise(pages.start as _, pages.len(), advice) };
}

/// Opens or closes pages of an arena. It takes time for each page that was ever used.
fn protect(pages: Range<usize>, open: bool) {
    let access = if open { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_NONE };
    // SAFETY: no reference points into an arena's pages.
    assert_eq!(unsafe { libc::mprotect(pages.start as _, pages.len(), access) }, 0);
}

/// The pages that hold an allocation.
fn pages(address: usize, bytes: usize) -> Range<usize> {
    address / PAGE * PAGE..(address + bytes).next_multiple_of(PAGE)
}

/// One mapping, so that one call opens or closes all its allocations.
struct Arena {
    start: usize,
    /// Sizes by address.
    allocations: BTreeMap<usize, usize>,
}

impl Default for Arena {
    fn default() -> Self {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: this makes a new mapping.
        let start = unsafe { libc::mmap(ptr::null_mut(), SPAN, libc::PROT_NONE, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED, "there are no addresses for the emulated memory");
        Self { start: start as usize, allocations: BTreeMap::new() }
    }
}

impl Arena {
    /// Allocates in the first gap that is wide enough, and leaves those pages `open` or closed.
    fn allocate(&mut self, bytes: usize, open: bool) -> Option<usize> {
        if bytes > CAPACITY - self.allocations.values().sum::<usize>() {
            return None;
        }
        let (length, mut start) = (bytes.next_multiple_of(PAGE), self.start + PAGE);
        for taken in self.allocations.iter().map(|(&address, &bytes)| pages(address, bytes)) {
            if start + length + PAGE > taken.start {
                start = taken.end + PAGE;
            }
        }
        let end = Some(start + length).filter(|end| end + PAGE <= self.start + SPAN)?;
        advise(start - PAGE..start, MADV_GUARD_INSTALL);
        advise(start..end, MADV_GUARD_REMOVE);
        advise(end..end + PAGE, MADV_GUARD_INSTALL);
        protect(start..end, true);
        // SAFETY: the pages are free and writable.
        unsafe { ptr::write_bytes(start as *mut u8, 0xff, length.min(SPOILT)) };
        protect(start..end, open);
        let address = end - bytes.next_multiple_of(ALIGN);
        self.allocations.insert(address, bytes);
        Some(address)
    }

    fn holds(&self, address: usize, bytes: usize) -> bool {
        let before = self.allocations.range(..=address).next_back();
        before.is_some_and(|(start, &size)| (address - start).saturating_add(bytes) <= size)
    }
}

/// All allocations.
#[derive(Default)]
pub(crate) struct Memory {
    device: Arena,
    pinned: Arena,
}

impl Memory {
    fn arena(&mut self, pinned: bool) -> &mut Arena {
        if pinned { &mut self.pinned } else { &mut self.device }
    }

    pub(crate) fn allocate(&mut self, bytes: usize, pinned: bool) -> Result<usize, hipError_t> {
        self.arena(pinned).allocate(bytes.max(1), pinned).ok_or(hipErrorOutOfMemory)
    }

    pub(crate) fn free(&mut self, address: usize, pinned: bool) -> Result<(), hipError_t> {
        let Some(bytes) = self.arena(pinned).allocations.remove(&address) else {
            return refuse(hipErrorInvalidValue, "what is freed must be a live allocation of that kind");
        };
        advise(pages(address, bytes), libc::MADV_DONTNEED);
        protect(pages(address, bytes), false);
        advise(pages(address, bytes.min(SPOILT)), MADV_GUARD_INSTALL);
        Ok(())
    }

    /// Opens device memory for queued work, or closes it again.
    pub(crate) fn set_open(&self, open: bool) {
        let Arena { start, allocations } = &self.device;
        let used = allocations.last_key_value().map_or(*start, |(&address, &bytes)| pages(address, bytes).end);
        protect(*start..used, open);
    }

    /// Whether a range lies inside one allocation.
    pub(crate) fn holds(&self, address: usize, bytes: usize) -> bool {
        self.device.holds(address, bytes) || self.pinned.holds(address, bytes)
    }
}
