//! Scratch memory for launches. It belongs to the stream, except under capture, where it belongs to the graph: two
//! graphs may replay at once, and after the stream's workspace has grown.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};
use polygemm_core::{Error, Handle, MemoryKind, Result};

use crate::{Driver, Gpu, Resident};

/// The most workspace that a product may ask for. Larger ones go in panels.
pub const WORKSPACE_LIMIT: usize = 256 << 20;
/// The size of [`Workspace::counters`].
pub const COUNTER_BYTES: usize = 64 << 10;
const ALIGN: usize = 256;

/// Device addresses, aligned to 256, that a sequence of launches has to itself.
#[derive(Clone, Copy, Debug)]
pub struct Workspace {
    /// [`COUNTER_BYTES`] bytes that are zero, and that the launches must leave zero.
    pub counters: u64,
    /// The bytes that were asked for, with arbitrary contents.
    pub data: u64,
}

impl Workspace {
    fn inside(allocation: u64) -> Self {
        let counters = allocation.next_multiple_of(ALIGN as u64);
        Self { counters, data: counters + COUNTER_BYTES as u64 }
    }
}

/// The workspaces of one stream.
struct Slot<D: Driver> {
    /// The stream's own: its address and size.
    own: Option<(u64, usize)>,
    /// That of the latest capture, with the capture's id.
    captured: (u64, Weak<Resident<D>>),
}

/// The workspaces of all streams of a device.
pub(crate) struct Workspaces<D: Driver>(RwLock<HashMap<Handle, Arc<Mutex<Slot<D>>>>>);

impl<D: Driver> Workspaces<D> {
    pub(crate) fn new() -> Self {
        Self(RwLock::default())
    }

    fn slot(&self, stream: Handle) -> Arc<Mutex<Slot<D>>> {
        let known = self.0.read().get(&stream).cloned();
        let empty = || Arc::new(Mutex::new(Slot { own: None, captured: (0, Weak::new()) }));
        known.unwrap_or_else(|| self.0.write().entry(stream).or_insert_with(empty).clone())
    }

    /// Frees a stream's workspace.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub(crate) unsafe fn retire(&self, driver: &D, stream: Handle) {
        // The lock is held to the end, since another import of the same stream may be about to use the slot.
        let mut slots = self.0.write();
        // SAFETY: the stream is live. Freeing under capture would break the capture, so the slot then stays.
        if unsafe { driver.capture_id(stream) }.is_ok_and(|capture| capture.is_some()) {
            return;
        }
        if slots.get(&stream).is_some_and(|slot| Arc::strong_count(slot) == 1)
            && let Some((address, bytes)) = slots.remove(&stream).and_then(|slot| slot.lock().own.take())
        {
            // SAFETY: the memory was allocated for this stream, and only its queued work uses it.
            let freed = unsafe { driver.free(stream, MemoryKind::Device, address as *mut u8, bytes) };
            freed.unwrap_or_else(|error| log::debug!("cannot free a stream's workspace: {error}"));
        }
    }
}

impl<D: Driver> Gpu<D> {
    /// Runs `launches` with `bytes` of workspace. No other thread's use of this stream's workspace comes between them.
    ///
    /// # Safety
    ///
    /// The stream is live, and the launches go to it and keep the rules of [`Workspace`].
    pub unsafe fn with_workspace(
        &self,
        stream: Handle,
        bytes: usize,
        launches: impl FnOnce(Workspace) -> Result<()>,
    ) -> Result<()> {
        let needed = ALIGN + COUNTER_BYTES + bytes;
        // Growing in powers of two bounds how often a stream reallocates, and what one graph holds in all.
        let grown = ALIGN + COUNTER_BYTES + bytes.next_power_of_two().min(WORKSPACE_LIMIT).max(bytes);
        let (driver, slot) = (self.driver(), self.workspaces.slot(stream));
        let mut slot = slot.lock();
        // SAFETY: the stream is live; each allocation holds the counters; and only queued work uses the old one.
        let address = unsafe {
            if let Some(capture) = driver.capture_id(stream)? {
                let held =
                    slot.captured.1.upgrade().filter(|held| slot.captured.0 == capture && held.bytes() >= needed);
                if let Some(held) = held {
                    held.address()
                } else {
                    let fresh = Arc::new(self.resident(grown)?);
                    let counters = Workspace::inside(fresh.address()).counters as *mut u8;
                    self.on_private_stream(|private| driver.fill(private, counters, 0, COUNTER_BYTES))?;
                    driver.retain_in_capture(stream, fresh.clone())?;
                    slot.captured = (capture, Arc::downgrade(&fresh));
                    fresh.address()
                }
            } else if let Some((address, _)) = slot.own.filter(|&(_, bytes)| bytes >= needed) {
                address
            } else {
                if let Some((address, bytes)) = slot.own.take() {
                    driver.free(stream, MemoryKind::Device, address as *mut u8, bytes)?;
                }
                let address = driver.allocate(stream, MemoryKind::Device, grown)? as u64;
                let cleared = driver.fill(stream, Workspace::inside(address).counters as *mut u8, 0, COUNTER_BYTES);
                if cleared.is_err() {
                    driver.free(stream, MemoryKind::Device, address as *mut u8, grown)?;
                }
                cleared?;
                slot.own = Some((address, grown));
                address
            }
        };
        launches(Workspace::inside(address))
    }
}

/// An imported stream of CUDA or HIP, unless its handle names another stream on each thread. A workspace could not
/// belong to that one.
pub fn refuse_per_thread_stream(native: Handle) -> Result<Handle> {
    const PER_THREAD: usize = 2;
    if native.0.addr() == PER_THREAD {
        return Err(Error::Unsupported("the per-thread default stream cannot be imported".into()));
    }
    Ok(native)
}
