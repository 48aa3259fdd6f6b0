//! Memory for one operand: a device's buffer, or on the host a mapping between two no-access pages.

use polygemm::{Buffer, Stream};

use crate::Fault;

/// What a region's size is a multiple of. No platform's pages are larger.
const PAGE: usize = 64 << 10;

/// Uninitialised memory.
pub(crate) enum Memory {
    Buffer(Buffer<u8>),
    #[cfg(unix)]
    Fenced(fenced::Mapping),
}

impl Memory {
    /// Whether [`new`](Self::new) puts no-access pages on both sides.
    pub(crate) fn is_fenced(stream: &Stream) -> bool {
        cfg!(unix) && stream.device().has_host_memory()
    }

    /// At least `bytes` bytes, at an address that is a multiple of 64.
    pub(crate) fn new(stream: &Stream, bytes: usize) -> Result<Self, Fault> {
        #[cfg(unix)]
        if Self::is_fenced(stream) {
            return fenced::Mapping::new(bytes.next_multiple_of(PAGE)).map(Self::Fenced);
        }
        // SAFETY: the suite writes every byte that it later reads.
        unsafe { stream.uninitialized(bytes) }.map(Self::Buffer).map_err(Fault::from_allocating)
    }

    /// The first byte, and how many there are.
    pub(crate) fn extent(&self) -> (*mut u8, usize) {
        match self {
            Self::Buffer(buffer) => (buffer.as_ptr(), buffer.len()),
            #[cfg(unix)]
            Self::Fenced(mapping) => (mapping.start.wrapping_add(PAGE), mapping.bytes),
        }
    }
}

#[cfg(unix)]
mod fenced {
    use std::{io, ptr};

    use super::PAGE;
    use crate::Fault;

    /// A no-access page, `bytes` bytes, and another such page. Pages that are never touched take no memory.
    pub(crate) struct Mapping {
        pub(super) start: *mut u8,
        pub(super) bytes: usize,
    }

    // SAFETY: this owns its pages, and only hands out their address.
    unsafe impl Send for Mapping {}
    // SAFETY: as for `Send`.
    unsafe impl Sync for Mapping {}

    impl Mapping {
        pub(super) fn new(bytes: usize) -> Result<Self, Fault> {
            let refused = || Fault::NotRun(format!("cannot map {bytes} bytes: {}", io::Error::last_os_error()));
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: a new anonymous mapping touches nothing that exists.
            let start = unsafe { libc::mmap(ptr::null_mut(), bytes + 2 * PAGE, libc::PROT_NONE, flags, -1, 0) };
            if start == libc::MAP_FAILED {
                return Err(refused());
            }
            let mapping = Self { start: start.cast(), bytes };
            // SAFETY: the range is whole pages of the new mapping.
            let opened = unsafe { libc::mprotect(start.byte_add(PAGE), bytes, libc::PROT_READ | libc::PROT_WRITE) };
            if opened == 0 { Ok(mapping) } else { Err(refused()) }
        }
    }

    impl Drop for Mapping {
        fn drop(&mut self) {
            // SAFETY: the mapping is ours, and the calls that used it are over.
            unsafe { libc::munmap(self.start.cast(), self.bytes + 2 * PAGE) };
        }
    }
}
