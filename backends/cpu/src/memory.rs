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

impl Runtime for HostMemory {
    const ASYNCHRONOUS: bool = false;

    unsafe fn allocate(&self, _: Handle, _: MemoryKind, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the layout is not empty.
        let memory = unsafe { alloc::alloc(layout(bytes)?) };
        if memory.is_null() { Err(refused(bytes)) } else { Ok(memory) }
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
