//! What a back end written in Rust implements.

use std::ffi::c_void;

use bytemuck::{CheckedBitPattern, NoUninit};

use crate::{Error, Registry, Result};

/// A context, stream, event or graph. Its meaning is the back end's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Handle(pub *mut c_void);

// SAFETY: a handle is only a name. Every use of one is an unsafe call into a driver that is thread-safe.
unsafe impl Send for Handle {}
// SAFETY: as for `Send`.
unsafe impl Sync for Handle {}

impl Handle {
    /// No object. As a stream of a CUDA or HIP device it is the default stream.
    pub const NULL: Self = Self(std::ptr::null_mut());
}

/// Where an allocation lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum MemoryKind {
    /// The device's own memory.
    Device = 0,
    /// Host memory that the device can address too, through the same pointer.
    Pinned = 1,
}

/// Which sides of a copy are ordinary host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Direction {
    /// From the host to the device.
    Upload = 0,
    /// From the device to the host.
    Download = 1,
    /// Between two allocations that the device can address.
    Within = 2,
}

/// One device that a back end found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// Why the device cannot be opened, if it cannot.
    pub unusable: Option<String>,
}

/// Memory, streams, events and graphs of one open device. Every method may be called from any thread.
///
/// A runtime that is not [`ASYNCHRONOUS`](Self::ASYNCHRONOUS) implements only the four memory methods.
///
/// # Safety
///
/// For every unsafe method: each handle came from this runtime and is not destroyed, and each pointer is valid for the
/// stated bytes until the stream has passed the call.
#[allow(clippy::missing_safety_doc, reason = "the trait states the one contract that all methods share")]
#[allow(unused_variables, reason = "the defaults name their arguments for the documentation")]
pub trait Runtime: Send + Sync + 'static {
    /// Whether work is queued on streams. If not, every call finishes before it returns and gets a null stream.
    const ASYNCHRONOUS: bool;
    /// Whether the five methods for graphs are implemented.
    const GRAPHS: bool = false;

    /// Allocates at least one byte, aligned to 64 or more, for use in the order of `stream`.
    unsafe fn allocate(&self, stream: Handle, kind: MemoryKind, bytes: usize) -> Result<*mut u8>;
    /// Frees an allocation once the work queued on `stream` is done.
    unsafe fn free(&self, stream: Handle, kind: MemoryKind, memory: *mut u8, bytes: usize) -> Result<()>;
    /// Queues a copy between two disjoint ranges.
    unsafe fn copy(
        &self,
        stream: Handle,
        direction: Direction,
        to: *mut u8,
        from: *const u8,
        bytes: usize,
    ) -> Result<()>;
    /// Queues the setting of every byte of a range to `byte`.
    unsafe fn fill(&self, stream: Handle, to: *mut u8, byte: u8, bytes: usize) -> Result<()>;

    /// The vendor's context, for an engine that mixes in its own kernels.
    fn native_context(&self) -> Handle {
        Handle::NULL
    }
    /// Makes an in-order stream that does not synchronise with any other.
    fn create_stream(&self) -> Result<Handle> {
        Err(missing("streams"))
    }
    /// Adopts a vendor's stream without owning it.
    unsafe fn import_stream(&self, native: Handle) -> Result<Handle> {
        Ok(native)
    }
    /// The vendor's stream behind a handle.
    unsafe fn native_stream(&self, stream: Handle) -> Handle {
        stream
    }
    /// Lets go of a stream, which is `owned` if it was created and not imported. Queued work still completes.
    unsafe fn destroy_stream(&self, stream: Handle, owned: bool) {}
    /// Waits for all that is queued on a stream.
    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        Ok(())
    }

    /// Makes an event that can be timed and recorded again.
    fn create_event(&self) -> Result<Handle> {
        Err(missing("events"))
    }
    /// Destroys an event. Waits that are already queued on it still hold.
    unsafe fn destroy_event(&self, event: Handle) {}
    /// Queues an event.
    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        Err(missing("events"))
    }
    /// Makes later work on `stream` wait for the event's latest recording.
    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        Err(missing("events"))
    }
    /// Whether the device has passed a recorded event. With `block`, waits until it has.
    unsafe fn poll_event(&self, event: Handle, block: bool) -> Result<bool> {
        Err(missing("events"))
    }
    /// Seconds between two events that the device has passed.
    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<f64> {
        Err(missing("events"))
    }

    /// If the stream is being captured into a graph, a non-zero number that no other capture has.
    unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        Ok(None)
    }
    /// Starts to record the stream's work instead of running it.
    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        Err(missing("graphs"))
    }
    /// Ends a capture and returns a graph that is ready to launch.
    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        Err(missing("graphs"))
    }
    /// Queues a graph. Launches of one graph run one after another, also on different streams.
    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        Err(missing("graphs"))
    }
    /// Destroys a graph. Launches that are already queued still complete.
    unsafe fn destroy_graph(&self, graph: Handle) {}
}

fn missing(what: &str) -> Error {
    Error::Unsupported(format!("this back end has no {what}"))
}

/// One open device of a back end.
pub trait Backend: Sized + Send + Sync + 'static {
    /// The name that `POLYGEMM_BACKEND` selects, in lower case.
    const NAME: &'static std::ffi::CStr;
    /// Whether the device's memory is the host's, so that calls take plain slices.
    const HOST_MEMORY: bool;
    /// The device's memory and streams.
    type Runtime: Runtime;

    /// The devices, by ordinal; or why there are none.
    fn devices() -> Result<Vec<DeviceInfo>>;

    /// Opens a device, in the caller's context unless that is null.
    ///
    /// # Safety
    ///
    /// `context` is null, or a context of this vendor and device that outlives the result.
    unsafe fn open(ordinal: usize, context: Handle) -> Result<Self>;

    /// The device's memory and streams.
    fn runtime(&self) -> &Self::Runtime;

    /// Adds the kernel families that this device can run.
    fn register(&self, registry: &mut Registry<Self>);

    /// Facts for reports and tuning keys. This may load libraries, so it is never called to open a device.
    ///
    /// The host knows these keys: `driver` and `libraries` (versions), `architecture`, `emulated` (`true` or
    /// `false`), `memory_bytes`, `cache_bytes` (the last-level cache) and `prebuilt` (the families, with commas
    /// between them, whose kernels cost no compilation).
    fn describe(&self) -> Vec<(&'static str, String)>;

    /// Frees what the back end keeps for a stream that is about to be destroyed.
    ///
    /// # Safety
    ///
    /// The stream is live and came from this device.
    unsafe fn retire_stream(&self, _stream: Handle) {}
}
