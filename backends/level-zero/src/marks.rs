//! Marks: events that are signalled once.
//!
//! A Level Zero event may be reset only when nothing refers to it any more, while ours can be recorded again at any
//! time. So each recording takes a new mark, which goes back to its pool when the last reference is dropped.

use std::{ptr, sync::Arc};

use parking_lot::Mutex;
use polygemm_core::{Handle, MemoryKind, Result};

use crate::{
    api::{check, loader, sys, tagged, ze},
    context::{Context, Memory},
};

const POOL_EVENTS: u32 = 64;

/// An event, and a word of host memory for the time at which it was passed.
#[derive(Clone, Copy)]
struct Slot {
    event: Handle,
    time: Handle,
}

#[derive(Default)]
struct Pools {
    pools: Vec<(Handle, Memory)>,
    events: Vec<Handle>,
    free: Vec<Slot>,
}

/// Where a context's marks come from.
pub(crate) struct Marks {
    pools: Mutex<Pools>,
    context: Arc<Context>,
}

impl Marks {
    pub(crate) fn new(context: &Arc<Context>) -> Arc<Self> {
        Arc::new(Self { pools: Mutex::default(), context: context.clone() })
    }

    /// A mark that is not signalled.
    pub(crate) fn take(self: &Arc<Self>) -> Result<Mark> {
        let mut pools = self.pools.lock();
        loop {
            match pools.free.pop() {
                Some(slot) => return Ok(Mark { slot, marks: self.clone() }),
                None => self.grow(&mut pools)?,
            }
        }
    }

    fn grow(&self, pools: &mut Pools) -> Result<()> {
        let times = self.context.allocate(MemoryKind::Pinned, size_of::<[u64; POOL_EVENTS as usize]>())?;
        let description = tagged!(ze_event_pool_desc_t: ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
            flags: sys::ZE_EVENT_POOL_FLAG_HOST_VISIBLE, count: POOL_EVENTS);
        let (context, mut device) = (self.context.handle.0.cast(), self.context.card.device.0.cast());
        // SAFETY: the handles are live, each last pointer is to room for the answer, and the times outlive every mark.
        unsafe {
            let (memory, mut pool) = (Memory::new(&self.context, times), ptr::null_mut());
            ze!(zeEventPoolCreate(context, &raw const description, 1, &raw mut device, &raw mut pool))?;
            pools.pools.push((Handle(pool.cast()), memory));
            for index in 0..POOL_EVENTS {
                // These scopes make earlier writes visible to the host, and to another stream that waits.
                let description = tagged!(ze_event_desc_t: ZE_STRUCTURE_TYPE_EVENT_DESC,
                    index: index, signal: sys::ZE_EVENT_SCOPE_FLAG_HOST, wait: sys::ZE_EVENT_SCOPE_FLAG_DEVICE);
                let mut event = ptr::null_mut();
                ze!(zeEventCreate(pool, &raw const description, &raw mut event))?;
                let (event, time) = (Handle(event.cast()), Handle(times.cast::<u64>().add(index as usize).cast()));
                pools.events.push(event);
                pools.free.push(Slot { event, time });
            }
        }
        Ok(())
    }
}

impl Drop for Marks {
    fn drop(&mut self) {
        let Pools { pools, events, .. } = self.pools.get_mut();
        // SAFETY: no mark is left, so the device refers to no event.
        unsafe {
            events.iter().for_each(|event| drop(ze!(zeEventDestroy(event.0.cast()))));
            pools.iter().for_each(|(pool, _)| drop(ze!(zeEventPoolDestroy(pool.0.cast()))));
        }
    }
}

/// One signalling of an event. Whoever appends a command that refers to it keeps it until that command is done.
pub(crate) struct Mark {
    slot: Slot,
    marks: Arc<Marks>,
}

impl Mark {
    pub(crate) fn event(&self) -> sys::ze_event_handle_t {
        self.slot.event.0.cast()
    }

    pub(crate) fn time(&self) -> *mut u64 {
        self.slot.time.0.cast()
    }

    /// Whether the device has passed the mark. With `block`, waits until it has.
    pub(crate) fn is_passed(&self, block: bool) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { (loader()?.zeEventHostSynchronize)(self.event(), if block { u64::MAX } else { 0 }) } {
            sys::ZE_RESULT_NOT_READY => Ok(false),
            status => check("zeEventHostSynchronize", status).map(|()| true),
        }
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        // SAFETY: the event is live, and no command refers to it any more.
        if unsafe { ze!(zeEventHostReset(self.event())) }.is_ok() {
            self.marks.pools.lock().free.push(self.slot);
        }
    }
}
