//! A context, and the memory that is allocated in it.

use std::{ptr, sync::Arc};

use polygemm_core::{Error, Handle, MemoryKind, Result};

use crate::{
    api::{sys, tagged, ze},
    card::Card,
};

const ALIGN: usize = 256;

/// A context of our own or the caller's, with the one device that we use in it.
pub(crate) struct Context {
    pub(crate) handle: Handle,
    owned: bool,
    pub(crate) card: Card,
}

impl Context {
    /// # Safety
    ///
    /// `foreign` is null, or a context that has this card and outlives the result.
    pub(crate) unsafe fn new(card: Card, foreign: Handle) -> Result<Arc<Self>> {
        let (mut handle, owned) = (foreign.0.cast(), foreign == Handle::NULL);
        if owned {
            let description = tagged!(ze_context_desc_t: ZE_STRUCTURE_TYPE_CONTEXT_DESC);
            // SAFETY: the driver is live, and the last pointer is to room for the answer.
            unsafe { ze!(zeContextCreate(card.driver.0.cast(), &raw const description, &raw mut handle)) }?;
        }
        Ok(Arc::new(Self { handle: Handle(handle.cast()), owned, card }))
    }

    /// Allocates memory that is aligned to 256.
    pub(crate) fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<*mut u8> {
        let Card { device, usual_limit, caps, .. } = &self.card;
        let refused = |cause| Error::OutOfMemory(format!("cannot allocate {bytes} bytes: {cause}"));
        if kind == MemoryKind::Device && bytes as u64 > caps.memory_bytes {
            return Err(refused(format!("the device has {}", caps.memory_bytes)));
        }
        // Most cards stop at 4 GiB unless they are asked not to. Modules are built to address more than that.
        let relaxed = tagged!(
            ze_relaxed_allocation_limits_exp_desc_t: ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
            flags: sys::ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE);
        let large = bytes as u64 > *usual_limit;
        let next = if large { (&raw const relaxed).cast() } else { ptr::null() };
        let on_device = tagged!(ze_device_mem_alloc_desc_t: ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC, pNext: next);
        let on_host = tagged!(ze_host_mem_alloc_desc_t: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, pNext: next);
        let (context, device, mut memory) = (self.handle.0.cast(), device.0.cast(), ptr::null_mut());
        // SAFETY: the handles are live, and the last pointer is to room for the answer.
        let allocated = unsafe {
            match kind {
                MemoryKind::Device => {
                    ze!(zeMemAllocDevice(context, &raw const on_device, bytes, ALIGN, device, &raw mut memory))
                }
                MemoryKind::Pinned => ze!(zeMemAllocHost(context, &raw const on_host, bytes, ALIGN, &raw mut memory)),
            }
        };
        allocated.map(|()| memory.cast()).map_err(|error| match error {
            Error::OutOfMemory(cause) if large => {
                refused(format!("the driver's limit for one allocation is {usual_limit}, and {cause}"))
            }
            Error::OutOfMemory(cause) => refused(cause),
            other => other,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: all that was made in the context holds it, and so is gone.
            let _ = unsafe { ze!(zeContextDestroy(self.handle.0.cast())) };
        }
    }
}

/// An allocation that is freed when this is dropped.
pub(crate) struct Memory {
    address: Handle,
    context: Arc<Context>,
}

impl Memory {
    /// # Safety
    ///
    /// `memory` came from this context, and the device is done with it when the result is dropped.
    pub(crate) unsafe fn new(context: &Arc<Context>, memory: *mut u8) -> Self {
        Self { address: Handle(memory.cast()), context: context.clone() }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: see `new`.
        let freed = unsafe { ze!(zeMemFree(self.context.handle.0.cast(), self.address.0)) };
        freed.unwrap_or_else(|error| log::debug!("{error}"));
    }
}
