//! Streams, which are in-order immediate command lists, and what has to wait for them.
//!
//! Level Zero frees and destroys at once, whether or not queued work still uses the object. So objects are handed to
//! [`Streams::release_after`], and dropped by a later call that finds the stream past that point.

use std::{
    collections::{HashMap, VecDeque},
    ptr::null_mut,
    sync::Arc,
};

use parking_lot::{Mutex, RwLock};
use polygemm_core::{Handle, Result};

use crate::{
    api::{sys, tagged, ze},
    context::Context,
    marks::{Mark, Marks},
};

/// Runs `append` with a command list to itself, as the API demands.
#[inline]
pub(crate) fn appending<T>(stream: Handle, append: impl FnOnce(sys::ze_command_list_handle_t) -> T) -> T {
    // Locking by address also covers a list that is imported twice. A prime spreads aligned addresses evenly.
    static LOCKS: [Mutex<()>; 127] = [const { Mutex::new(()) }; 127];
    let _held = LOCKS[stream.0.addr() % LOCKS.len()].lock();
    append(stream.0.cast())
}

/// A mark that is queued, and an object that the work before it may use.
type Pending = (Arc<Mark>, Option<Box<dyn Send>>);

/// The streams of one open device.
pub(crate) struct Streams {
    /// How often each list has been created or imported and not let go.
    live: RwLock<HashMap<Handle, usize>>,
    /// In the order of each stream. An entry may outlive its list.
    pending: Mutex<HashMap<Handle, VecDeque<Pending>>>,
    marks: Arc<Marks>,
    pub(crate) context: Arc<Context>,
}

impl Streams {
    pub(crate) fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self { live: RwLock::default(), pending: Mutex::default(), marks: Marks::new(&context), context })
    }

    pub(crate) fn create(&self) -> Result<Handle> {
        let Context { handle, card, .. } = &*self.context;
        let queue = tagged!(ze_command_queue_desc_t: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
            ordinal: card.compute_group.unwrap_or_default(),
            flags: sys::ZE_COMMAND_QUEUE_FLAG_IN_ORDER,
            mode: sys::ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS);
        let (context, device, mut list) = (handle.0.cast(), card.device.0.cast(), null_mut());
        // SAFETY: the handles are live, and the last pointer is to room for the answer.
        unsafe { ze!(zeCommandListCreateImmediate(context, device, &raw const queue, &raw mut list)) }?;
        Ok(self.adopt(Handle(list.cast())))
    }

    pub(crate) fn adopt(&self, stream: Handle) -> Handle {
        *self.live.write().entry(stream).or_default() += 1;
        stream
    }

    /// Lets go of a list. One that is `owned` is destroyed, which has to wait for its work.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub(crate) unsafe fn let_go(&self, stream: Handle, owned: bool) {
        // SAFETY: the stream is live. A mark stands in for a foreign list, whose owner may destroy it after this.
        let covered = unsafe { if owned { self.synchronize(stream) } else { self.release_after(stream, ()) } };
        covered.unwrap_or_else(|error| log::debug!("{error}"));
        self.live.write().retain(|list, uses| {
            *uses -= usize::from(*list == stream);
            *uses > 0
        });
        if owned {
            // SAFETY: the list is idle, or its device is lost, and nothing can find it any more.
            let _ = unsafe { ze!(zeCommandListDestroy(stream.0.cast())) };
        }
    }

    /// # Safety
    ///
    /// The stream is live.
    pub(crate) unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: the stream is live, and may be waited for while other threads append to it.
        let waited = unsafe { ze!(zeCommandListHostSynchronize(stream.0.cast(), u64::MAX)) };
        self.collect();
        waited
    }

    /// Queues a mark that has its time written.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub(crate) unsafe fn timed_mark(&self, stream: Handle) -> Result<Arc<Mark>> {
        // SAFETY: the stream is live, and the mark's time lives as long as its event.
        unsafe {
            self.mark(stream, None, |list, mark| {
                ze!(zeCommandListAppendWriteGlobalTimestamp(list, mark.time(), mark.event(), 0, null_mut()))
            })
        }
    }

    /// Drops `object` once the work that is queued on `stream` is done.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub(crate) unsafe fn release_after(&self, stream: Handle, object: impl Send + 'static) -> Result<()> {
        // SAFETY: the stream is live.
        unsafe {
            let signal = |list, mark: &Mark| ze!(zeCommandListAppendSignalEvent(list, mark.event()));
            self.mark(stream, Some(Box::new(object)), signal).map(drop)
        }
    }

    /// Has `signal` append a new mark to a live stream, and keeps that and `object` until it is passed.
    unsafe fn mark(
        &self,
        stream: Handle,
        object: Option<Box<dyn Send>>,
        signal: impl FnOnce(sys::ze_command_list_handle_t, &Mark) -> Result<()>,
    ) -> Result<Arc<Mark>> {
        self.collect();
        let queued = self.marks.take().and_then(|mark| appending(stream, |list| signal(list, &mark)).map(|()| mark));
        let queued = queued.map(Arc::new);
        match &queued {
            Ok(mark) => self.pending.lock().entry(stream).or_default().push_back((mark.clone(), object)),
            // SAFETY: the stream is live. Without a mark, only waiting makes it safe to drop the object.
            Err(_) => drop(unsafe { self.synchronize(stream) }),
        }
        queued
    }

    /// Drops what the streams have passed. After an error the device runs nothing more, so that counts as passed.
    pub(crate) fn collect(&self) {
        // What is passed is dropped after the lock, since freeing can be slow.
        let mut passed = Vec::new();
        self.pending.lock().retain(|_, queue| {
            let count = queue.iter().take_while(|(mark, _)| mark.is_passed(false).unwrap_or(true)).count();
            passed.extend(queue.drain(..count));
            !queue.is_empty()
        });
    }

    /// Waits for all work that has been queued through this device, and drops what it held.
    pub(crate) fn finish(&self) {
        for list in self.live.read().keys() {
            // SAFETY: a list is not destroyed while it is in the map.
            let _ = unsafe { ze!(zeCommandListHostSynchronize(list.0.cast(), u64::MAX)) };
        }
        let marks: Vec<_> = self.pending.lock().values().flatten().map(|(mark, _)| mark.clone()).collect();
        marks.into_iter().for_each(|mark| drop(mark.is_passed(true)));
        self.collect();
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.finish();
    }
}
