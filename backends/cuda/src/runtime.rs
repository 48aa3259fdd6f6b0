//! Memory, streams, events and graphs. Every handle is the driver's own.
//!
//! The unsafe code of the [`Runtime`] methods is sound because their callers pass live handles and valid ranges.

use std::ptr;

use polygemm_core::{Direction, Error, Handle, MemoryKind, Result, Runtime};
use polygemm_gpu::{
    Driver,
    graphs::{Retained, bury, user_object},
};

use crate::{
    Cuda,
    api::{
        self, check, cuda,
        sys::{self, CUresult, CUstreamCaptureMode::*, CUstreamCaptureStatus::*},
    },
};

impl Cuda {
    /// The id and the graph of the capture that a stream is in.
    unsafe fn capture(&self, stream: Handle) -> Result<Option<(u64, sys::CUgraph)>> {
        let (mut status, mut id, mut graph) = (CU_STREAM_CAPTURE_STATUS_NONE, 0, ptr::null_mut());
        let mut ask = || {
            // SAFETY: the stream is live, and the last two answers are optional.
            check("cuStreamGetCaptureInfo", unsafe {
                (self.api.capture_info)(
                    stream.0.cast(),
                    &raw mut status,
                    &raw mut id,
                    &raw mut graph,
                    ptr::null_mut(),
                    ptr::null_mut(),
                )
            })
        };
        self.context.enter(&mut ask)?;
        Ok((status != CU_STREAM_CAPTURE_STATUS_NONE).then_some((id, graph)))
    }

    /// # Safety
    ///
    /// The stream is live.
    pub(crate) unsafe fn attach_to_graph(&self, stream: Handle, object: Retained) -> Result<()> {
        // SAFETY: the stream is live, so is its graph, and that takes over the object's one reference.
        self.context.setup(|| unsafe {
            let Some((_, graph)) = self.capture(stream)? else { return Ok(()) };
            let (mut user, flags) =
                (ptr::null_mut(), sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32);
            let (object, release) = user_object(object);
            cuda!(cuUserObjectCreate(&raw mut user, object, Some(release), 1, flags))?;
            cuda!(cuGraphRetainUserObject(
                graph,
                user,
                1,
                sys::CUuserObjectRetain_flags::CU_GRAPH_USER_OBJECT_MOVE as u32
            ))
        })
    }
}

/// Makes one call of the driver through [`Context::enter`] or [`Context::setup`].
macro_rules! within {
    ($self:ident.$how:ident, $name:ident $arguments:tt) => {
        // SAFETY: see the module's documentation.
        $self.context.$how(|| unsafe { cuda!($name $arguments) })
    };
}

impl Runtime for Cuda {
    const ASYNCHRONOUS: bool = true;
    const GRAPHS: bool = true;

    unsafe fn allocate(&self, stream: Handle, kind: MemoryKind, bytes: usize) -> Result<*mut u8> {
        bury();
        let (mut device, mut host, memory_bytes) = (0, ptr::null_mut(), self.caps().memory_bytes);
        let allocated = match (kind, &self.pool) {
            (MemoryKind::Pinned, _) => {
                let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                within!(self.setup, cuMemHostAlloc(&raw mut host, bytes, flags)).map(|()| host.cast())
            }
            _ if bytes as u64 > memory_bytes => Err(Error::OutOfMemory(format!("the device has {memory_bytes}"))),
            (_, Some(pool)) => {
                within!(self.setup, cuMemAllocFromPoolAsync(&raw mut device, bytes, pool.0.0.cast(), stream.0.cast()))
                    .map(|()| device as _)
            }
            (_, None) => self.allocate_resident(bytes),
        };
        allocated.map_err(|error| match error {
            Error::OutOfMemory(cause) => Error::OutOfMemory(format!("cannot allocate {bytes} bytes: {cause}")),
            other => other,
        })
    }

    unsafe fn free(&self, stream: Handle, kind: MemoryKind, memory: *mut u8, _: usize) -> Result<()> {
        if kind == MemoryKind::Device && self.pool.is_some() {
            return within!(self.setup, cuMemFreeAsync(memory as u64, stream.0.cast()));
        }
        within!(self.setup, cuStreamSynchronize(stream.0.cast()))?;
        match kind {
            MemoryKind::Pinned => within!(self.setup, cuMemFreeHost(memory.cast())),
            MemoryKind::Device => within!(self.setup, cuMemFree_v2(memory as u64)),
        }
    }

    unsafe fn copy(&self, stream: Handle, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        within!(self.setup, cuMemcpyAsync(to as u64, from as u64, bytes, stream.0.cast()))
    }

    unsafe fn fill(&self, stream: Handle, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        within!(self.setup, cuMemsetD8Async(to as u64, byte, bytes, stream.0.cast()))
    }

    fn native_context(&self) -> Handle {
        self.context.handle
    }

    fn create_stream(&self) -> Result<Handle> {
        let mut stream = ptr::null_mut();
        within!(self.setup, cuStreamCreate(&raw mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        Ok(Handle(stream.cast()))
    }

    unsafe fn import_stream(&self, native: Handle) -> Result<Handle> {
        polygemm_gpu::refuse_per_thread_stream(native)
    }

    unsafe fn destroy_stream(&self, stream: Handle, owned: bool) {
        if owned {
            let _ = within!(self.setup, cuStreamDestroy_v2(stream.0.cast()));
        }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        within!(self.setup, cuStreamSynchronize(stream.0.cast()))
    }

    fn create_event(&self) -> Result<Handle> {
        let mut event = ptr::null_mut();
        within!(self.enter, cuEventCreate(&raw mut event, sys::CUevent_flags::CU_EVENT_DEFAULT as u32))?;
        Ok(Handle(event.cast()))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = within!(self.enter, cuEventDestroy_v2(event.0.cast()));
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        within!(self.enter, cuEventRecord(event.0.cast(), stream.0.cast()))
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        within!(self.enter, cuStreamWaitEvent(stream.0.cast(), event.0.cast(), 0))
    }

    unsafe fn poll_event(&self, event: Handle, block: bool) -> Result<bool> {
        if block {
            return within!(self.setup, cuEventSynchronize(event.0.cast())).map(|()| true);
        }
        // SAFETY: see the module's documentation.
        self.context.setup(|| match unsafe { api::cuEventQuery(event.0.cast()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
        })
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<f64> {
        let mut milliseconds = 0.0;
        self.context.setup(|| {
            // SAFETY: see the module's documentation.
            check("cuEventElapsedTime", unsafe {
                (self.api.elapsed)(&raw mut milliseconds, start.0.cast(), end.0.cast())
            })
        })?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        // SAFETY: see the module's documentation.
        Ok(unsafe { self.capture(stream) }?.map(|(id, _)| id + 1))
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        within!(self.enter, cuStreamBeginCapture_v2(stream.0.cast(), CU_STREAM_CAPTURE_MODE_RELAXED))
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let (mut graph, mut ready) = (ptr::null_mut(), ptr::null_mut());
        within!(self.enter, cuStreamEndCapture(stream.0.cast(), &raw mut graph))?;
        let instantiated = within!(self.setup, cuGraphInstantiateWithFlags(&raw mut ready, graph, 0));
        within!(self.setup, cuGraphDestroy(graph)).and(instantiated).map(|()| Handle(ready.cast()))
    }

    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        within!(self.enter, cuGraphLaunch(graph.0.cast(), stream.0.cast()))
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        let _ = within!(self.setup, cuGraphExecDestroy(graph.0.cast()));
        bury();
    }
}
