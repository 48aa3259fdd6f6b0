//! Memory, streams and events. Each handle is the runtime's own.

use std::ptr;

use parking_lot::Mutex;
use polygemm_core::{Direction, Error, Handle, MemoryKind, Result, Runtime};
use polygemm_gpu::{Driver, graphs::bury};
use polygemm_hip_sys::hip as sys;

use crate::{Rocm, api::within, graphs};

struct Created {
    ordinal: i32,
    stream: Handle,
    in_use: bool,
}

/// Every stream made here. They are reused and never destroyed, because HIP's events keep a pointer to their stream,
/// and a wait for an event whose stream is gone does not wait.
static STREAMS: Mutex<Vec<Created>> = Mutex::new(Vec::new());

/// Whether a stream was made here, and not imported.
pub(crate) fn is_ours(stream: Handle) -> bool {
    STREAMS.lock().iter().any(|created| created.stream == stream)
}

impl Runtime for Rocm {
    const ASYNCHRONOUS: bool = true;
    const GRAPHS: bool = true;

    unsafe fn allocate(&self, stream: Handle, kind: MemoryKind, bytes: usize) -> Result<*mut u8> {
        bury();
        let (mut host, memory_bytes) = (ptr::null_mut(), self.caps().memory_bytes);
        let allocated = match kind {
            MemoryKind::Pinned => {
                let flags = sys::hipHostMallocPortable | sys::hipHostMallocMapped | sys::hipHostMallocCoherent;
                within!(self.setup, hipHostMalloc(&raw mut host, bytes, flags)).map(|()| host.cast())
            }
            _ if bytes as u64 > memory_bytes => Err(Error::OutOfMemory(format!("the device has {memory_bytes}"))),
            MemoryKind::Device => self.spares.take(stream, bytes),
        };
        allocated.map_err(|error| match error {
            Error::OutOfMemory(cause) => Error::OutOfMemory(format!("cannot allocate {bytes} bytes: {cause}")),
            other => other,
        })
    }

    unsafe fn free(&self, stream: Handle, kind: MemoryKind, memory: *mut u8, bytes: usize) -> Result<()> {
        match kind {
            MemoryKind::Device => self.spares.give(stream, memory, bytes),
            // This waits for every stream of the device.
            MemoryKind::Pinned => within!(self.setup, hipHostFree(memory.cast())),
        }
    }

    unsafe fn copy(&self, stream: Handle, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // The device's side may be pinned host memory, so the runtime tells the direction from the addresses.
        within!(self.setup, hipMemcpyAsync(to.cast(), from.cast(), bytes, sys::hipMemcpyDefault, stream.0.cast()))
    }

    unsafe fn fill(&self, stream: Handle, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        within!(self.setup, hipMemsetAsync(to.cast(), byte.into(), bytes, stream.0.cast()))
    }

    fn create_stream(&self) -> Result<Handle> {
        let (ordinal, mut streams) = (self.card.ordinal, STREAMS.lock());
        if let Some(idle) = streams.iter_mut().find(|created| created.ordinal == ordinal && !created.in_use) {
            idle.in_use = true;
            return Ok(idle.stream);
        }
        let mut stream = ptr::null_mut();
        within!(self.setup, hipStreamCreateWithFlags(&raw mut stream, sys::hipStreamNonBlocking))?;
        streams.push(Created { ordinal, stream: Handle(stream.cast()), in_use: true });
        Ok(Handle(stream.cast()))
    }

    unsafe fn import_stream(&self, native: Handle) -> Result<Handle> {
        polygemm_gpu::refuse_per_thread_stream(native)
    }

    unsafe fn destroy_stream(&self, stream: Handle, owned: bool) {
        // A stream that a panic left in a capture is of no use to anybody.
        if owned && self.capture(stream).is_ok_and(|capture| capture.is_none()) {
            STREAMS.lock().iter_mut().filter(|created| created.stream == stream).for_each(|it| it.in_use = false);
        } else if !is_ours(stream) {
            // Its owner may destroy it, and another stream may then get its address.
            self.spares.release(|home| home == stream).unwrap_or_else(|error| log::debug!("{error}"));
        }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        within!(self.setup, hipStreamSynchronize(stream.0.cast()))
    }

    fn create_event(&self) -> Result<Handle> {
        let mut event = ptr::null_mut();
        within!(self.enter, hipEventCreateWithFlags(&raw mut event, sys::hipEventDefault))?;
        Ok(Handle(event.cast()))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        let _ = within!(self.enter, hipEventDestroy(event.0.cast()));
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        within!(self.enter, hipEventRecord(event.0.cast(), stream.0.cast()))
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        within!(self.enter, hipStreamWaitEvent(stream.0.cast(), event.0.cast(), 0))
    }

    unsafe fn poll_event(&self, event: Handle, block: bool) -> Result<bool> {
        if block {
            return within!(self.setup, hipEventSynchronize(event.0.cast())).map(|()| true);
        }
        // SAFETY: the event is live.
        self.card.setup(|| match unsafe { self.card.api.functions.hipEventQuery(event.0.cast()) } {
            sys::hipErrorNotReady => Ok(false),
            status => self.card.api.check("hipEventQuery", status).map(|()| true),
        })
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<f64> {
        let mut milliseconds = 0.0;
        within!(self.setup, hipEventElapsedTime(&raw mut milliseconds, start.0.cast(), end.0.cast()))?;
        Ok(f64::from(milliseconds) / 1e3)
    }

    unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        Ok(self.capture(stream)?.map(|(id, _)| id + 1))
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        within!(self.enter, hipStreamBeginCapture(stream.0.cast(), sys::hipStreamCaptureModeRelaxed))
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        Ok(Handle(Box::into_raw(Box::new(graphs::Graph::end_capture(self.card, stream)?)).cast()))
    }

    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        // SAFETY: the handle came from `end_capture`.
        unsafe { &*graph.0.cast::<graphs::Graph>() }.launch(stream)
    }

    unsafe fn destroy_graph(&self, graph: Handle) {
        // SAFETY: the handle came from `end_capture`, and is not used again.
        drop(unsafe { Box::from_raw(graph.0.cast::<graphs::Graph>()) });
        bury();
    }
}
