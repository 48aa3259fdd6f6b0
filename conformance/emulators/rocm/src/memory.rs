//! Device and pinned memory.
//!
//! Each allocation ends at a page that nothing may touch. Device memory is such a page too, except while queued work
//! runs. A stray access ends the process, as it does on a real card.

use std::{collections::BTreeMap, ops::Range, ptr};

use polygemm_hip_sys::hip::*;

use crate::refuse;

/// The size of each kind of memory.
pub(crate) const CAPACITY: usize = 4 << 30;
const ALIGN: usize = 256;
const PAGE: usize = 4096;
/// How much of a new allocation is filled with NaN. Touching more would only cost time.
const SPOILT: usize = 4 << 20;

struct Allocation {
    bytes: usize,
    /// The pages that hold it. One more on either side is mapped.
    pages: Range<usize>,
    pinned: bool,
}

impl Allocation {
    fn protect(&self, access: i32) {
        // SAFETY: the pages are this allocation's own.
        assert_eq!(unsafe { libc::mprotect(self.pages.start as _, self.pages.len(), access) }, 0);
    }
}

/// All allocations, by address.
#[derive(Default)]
pub(crate) struct Memory(BTreeMap<usize, Allocation>);

impl Memory {
    pub(crate) fn allocate(&mut self, bytes: usize, pinned: bool) -> Result<usize, hipError_t> {
        let used: usize = self.0.values().filter(|other| other.pinned == pinned).map(|other| other.bytes).sum();
        if bytes > CAPACITY - used {
            return Err(hipErrorOutOfMemory);
        }
        let (length, flags) =
            (bytes.next_multiple_of(PAGE), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        // SAFETY: this makes a new mapping.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), length + 2 * PAGE, libc::PROT_NONE, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            return Err(hipErrorOutOfMemory);
        }
        let pages = mapping as usize + PAGE..mapping as usize + PAGE + length;
        let (address, allocation) = (pages.end - bytes.next_multiple_of(ALIGN), Allocation { bytes, pages, pinned });
        allocation.protect(libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the pages are writable now.
        unsafe { ptr::write_bytes(allocation.pages.start as *mut u8, 0xff, length.min(SPOILT)) };
        if !pinned {
            allocation.protect(libc::PROT_NONE);
        }
        self.0.insert(address, allocation);
        Ok(address)
    }

    pub(crate) fn free(&mut self, address: usize, pinned: bool) -> Result<(), hipError_t> {
        let Some(Allocation { pages, .. }) = self.0.remove(&address).filter(|allocation| allocation.pinned == pinned)
        else {
            return refuse(hipErrorInvalidValue, "what is freed must be a live allocation of that kind");
        };
        // SAFETY: the mapping is the allocation's own.
        unsafe { libc::munmap((pages.start - PAGE) as _, pages.len() + 2 * PAGE) };
        Ok(())
    }

    /// Opens device memory for queued work, or closes it again.
    pub(crate) fn set_open(&self, open: bool) {
        let access = if open { libc::PROT_READ | libc::PROT_WRITE } else { libc::PROT_NONE };
        self.0.values().filter(|allocation| !allocation.pinned).for_each(|allocation| allocation.protect(access));
    }

    /// Whether a range lies inside one allocation.
    pub(crate) fn holds(&self, address: usize, bytes: usize) -> bool {
        let before = self.0.range(..=address).next_back();
        before.is_some_and(|(start, allocation)| (address - start).saturating_add(bytes) <= allocation.bytes)
    }
}
