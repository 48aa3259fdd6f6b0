//! Each thread's working memory, whose size no problem changes.

use std::{
    alloc::{self, Layout},
    cell::Cell,
    ptr,
};

use polygemm_core::{Error, Result};

/// Bytes for each thread. Only the pages that a kernel touches take up memory.
pub(crate) const BYTES: usize = 8 << 20;

/// Aligned for huge pages. They are contiguous in physical memory, so a packed block spreads evenly over the L2 cache.
const LAYOUT: Layout = match Layout::from_size_align(BYTES, 2 << 20) {
    Ok(layout) => layout,
    Err(_) => unreachable!(),
};

struct Owned(Cell<*mut u8>);

impl Drop for Owned {
    fn drop(&mut self) {
        if !self.0.get().is_null() {
            // SAFETY: the memory came from `allocate`, and its thread is ending.
            unsafe { alloc::dealloc(self.0.get(), LAYOUT) }
        }
    }
}

thread_local!(static MEMORY: Owned = const { Owned(Cell::new(ptr::null_mut())) });

#[cold]
fn allocate() -> *mut u8 {
    // SAFETY: the layout is not empty.
    let memory = unsafe { alloc::alloc(LAYOUT) };
    if !memory.is_null() {
        crate::memory::prefer_huge_pages(memory, BYTES);
    }
    memory
}

/// This thread's [`BYTES`] of scratch memory. After one success on a thread it cannot fail there, nor allocate.
#[inline]
pub(crate) fn get() -> Result<*mut u8> {
    let memory = MEMORY.try_with(|Owned(memory)| {
        if memory.get().is_null() {
            memory.set(allocate());
        }
        memory.get()
    });
    let refused = || Error::OutOfMemory(format!("this thread cannot get {BYTES} bytes of scratch memory"));
    memory.ok().filter(|memory| !memory.is_null()).ok_or_else(refused)
}
