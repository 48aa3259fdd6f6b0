//! The CPU's memory, which is the process's own.

use std::alloc::{self, Layout};

use polygemm_core::{Direction, Error, Handle, MemoryKind, Result, Runtime};

/// Memory from the global allocator. Every call finishes before it returns.
pub struct HostMemory;

fn layout(bytes: usize) -> Result<Layout> {
    Layout::from_size_align(bytes.max(1), 64).map_err(|_| refused(bytes))
}

fn refused(bytes: usize) -> Error {
    Error::OutOfMemory(format!("the host refused {bytes} bytes"))
}

/// Asks for huge pages for the whole ones inside an allocation. Without them, nearly every random access to a large
/// array also misses the TLB.
#[cfg_attr(not(target_os = "linux"), allow(unused_variables))]
pub(crate) fn prefer_huge_pages(memory: *mut u8, bytes: usize) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let before = memory.align_offset(HUGE_PAGE);
        if let pages @ 1.. = bytes.saturating_sub(before) / HUGE_PAGE {
            // SAFETY: the advice changes no contents. Refusing it costs only speed.
            unsafe { libc::madvise(memory.wrapping_add(before).cast(), pages * HUGE_PAGE, libc::MADV_HUGEPAGE) };
        }
    }
}

impl Runtime for HostMemory {
    const ASYNCHRONOUS: bool = false;

    unsafe fn allocate(&self, _: Handle, _: MemoryKind, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc::alloc(layout(bytes)?) };
        if memory.is_null() {
            return Err(refused(bytes));
        }
        prefer_huge_pages(memory, bytes);
        Ok(memory)
    }

    unsafe fn free(&self, _: Handle, _: MemoryKind, memory: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the memory came from `allocate` with this size.
        unsafe { alloc::dealloc(memory, layout(bytes)?) };
        Ok(())
    }

    unsafe fn copy(&self, _: Handle, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller passes two valid, disjoint ranges.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }

    unsafe fn fill(&self, _: Handle, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller passes a valid range.
        unsafe { to.write_bytes(byte, bytes) };
        Ok(())
    }
}
