//! The context and the memory pool that a device works in.

use std::{mem, ptr};

use polygemm_core::{Handle, Result};
use polygemm_gpu::WORKSPACE_LIMIT;

use crate::api::{
    cuda,
    sys::{self, CUstreamCaptureMode::*},
};

/// A context: the device's primary one, which the runtime API and PyTorch use too, or the caller's own.
pub(crate) struct Context {
    pub(crate) handle: Handle,
    primary_of: Option<sys::CUdevice>,
}

impl Context {
    pub(crate) fn primary(device: sys::CUdevice) -> Result<Self> {
        let mut context = ptr::null_mut();
        // SAFETY: the pointer is to room for the answer.
        unsafe { cuda!(cuDevicePrimaryCtxRetain(&raw mut context, device)) }?;
        Ok(Self { handle: Handle(context.cast()), primary_of: Some(device) })
    }

    pub(crate) fn foreign(handle: Handle) -> Self {
        Self { handle, primary_of: None }
    }

    /// Runs `work` with this context current, and leaves the thread as it was.
    #[inline]
    pub(crate) fn enter<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = ptr::null_mut();
        // SAFETY: the context is live, and each push is followed by its pop.
        unsafe {
            cuda!(cuCtxGetCurrent(&raw mut current))?;
            if current.cast() == self.handle.0 {
                return work();
            }
            cuda!(cuCtxPushCurrent_v2(self.handle.0.cast()))?;
            let result = work();
            cuda!(cuCtxPopCurrent_v2(&raw mut current)).and(result)
        }
    }

    /// As [`enter`](Self::enter), for calls that would otherwise invalidate a capture that some thread has under way.
    pub(crate) fn setup<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: the second exchange puts the thread's mode back.
        self.enter(|| unsafe {
            cuda!(cuThreadExchangeStreamCaptureMode(&raw mut mode))?;
            let result = work();
            cuda!(cuThreadExchangeStreamCaptureMode(&raw mut mode)).and(result)
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let Some(device) = self.primary_of {
            // SAFETY: this balances the retain.
            let _ = unsafe { cuda!(cuDevicePrimaryCtxRelease_v2(device)) };
        }
    }
}

/// A memory pool of our own, so that its settings are not forced on the application's.
pub(crate) struct Pool(pub(crate) Handle);

impl Pool {
    pub(crate) fn new(device: sys::CUdevice) -> Result<Self> {
        // Freed memory up to this much is kept for reuse, and the rest goes back at the next synchronisation.
        let (mut pool, mut kept) = (ptr::null_mut(), 2 * WORKSPACE_LIMIT as u64);
        // SAFETY: zero is the default of every property, and a location is two integers in every CUDA version.
        unsafe {
            let mut properties: sys::CUmemPoolProps = mem::zeroed();
            properties.allocType = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
            (&raw mut properties.location)
                .cast::<[i32; 2]>()
                .write([sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, device]);
            cuda!(cuMemPoolCreate(&raw mut pool, &raw const properties))?;
            let this = Self(Handle(pool.cast()));
            cuda!(cuMemPoolSetAttribute(
                pool,
                sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
                (&raw mut kept).cast()
            ))?;
            Ok(this)
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: the pool is live, and the driver keeps it until its queued frees are done.
        let _ = unsafe { cuda!(cuMemPoolDestroy(self.0.0.cast())) };
    }
}
