//! The C table through which the host reaches every back end, linked or loaded.
//!
//! A plug-in exports `polygemm_backend_v1`, which returns its [`Table`]. Structs start with their size and grow only at
//! the end. Enums cross as integers, no panic crosses, whoever allocates frees, and nothing is ever unloaded.

mod export;

use std::{
    ffi::{CStr, c_char, c_void},
    mem::MaybeUninit,
    ptr, slice,
};

use bytemuck::Zeroable;
pub use export::table;

use crate::{Error, Handle, Result, Status, ops::Op};

/// The major version, which is also the suffix of the entry symbol.
pub const ABI_MAJOR: u32 = 1;
/// A flag of the table: the device's memory is the host's, so calls take plain host pointers.
pub const FLAG_HOST_MEMORY: u32 = 1;
/// A flag of `prepare`: hand the kernel over without any check of the back end's own.
pub const PREPARE_UNCHECKED: u32 = 1;
/// The size of a failure's text, with its terminating zero.
pub const FAILURE_BYTES: usize = 2048;

/// The caller's buffer for the text of a failure. The callee writes a zero-terminated UTF-8 string into it.
#[repr(C)]
pub struct Failure {
    /// The text.
    pub text: [MaybeUninit<c_char>; FAILURE_BYTES],
}

impl Failure {
    /// Runs one call of the table, and turns its status and text into a result.
    #[inline]
    pub fn check(call: impl FnOnce(*mut Self) -> u32) -> Result<()> {
        let mut failure = Self { text: [MaybeUninit::uninit(); FAILURE_BYTES] };
        failure.text[0].write(0);
        failure.text[FAILURE_BYTES - 1].write(0);
        match call(&raw mut failure) {
            0 => Ok(()),
            status => Err(failure.read(status)),
        }
    }

    #[cold]
    fn read(&self, status: u32) -> Error {
        // SAFETY: the buffer starts as an empty string, and a callee replaces it only with a terminated one.
        let text = unsafe { CStr::from_ptr(self.text.as_ptr().cast()) }.to_string_lossy().into_owned();
        match bytemuck::checked::try_cast(status) {
            Ok(Status::OutOfMemory) => Error::OutOfMemory(text),
            Ok(Status::Unsupported) => Error::Unsupported(text),
            Ok(Status::Unavailable) => Error::Unavailable(text),
            Ok(Status::Invalid) => Error::invalid("back end", text),
            _ if text.is_empty() => Error::Backend(format!("the back end failed with status {status}")),
            _ => Error::Backend(text),
        }
    }

    #[cold]
    fn write(&mut self, error: Error) -> u32 {
        let status = error.status();
        let text = match error {
            Error::OutOfMemory(text) | Error::Unsupported(text) => text,
            other => other.to_string(),
        };
        let bytes = text.bytes().take(FAILURE_BYTES - 1).chain([0]);
        for (slot, byte) in self.text.iter_mut().zip(bytes) {
            slot.write(byte as c_char);
        }
        status as u32
    }
}

/// Receives a list, one item a call. The strings need to live only during that call.
#[repr(C)]
pub struct Sink {
    /// The first argument of `emit`.
    pub context: *mut c_void,
    /// Takes an item: a name, and a detail that may be null.
    pub emit: unsafe extern "C" fn(context: *mut c_void, name: *const c_char, detail: *const c_char),
}

impl Sink {
    /// Runs one call of the table, and returns the items that it emitted.
    pub fn collect(call: impl FnOnce(*const Self, *mut Failure) -> u32) -> Result<Vec<(String, Option<String>)>> {
        type Items = Vec<(String, Option<String>)>;
        unsafe extern "C" fn emit(context: *mut c_void, name: *const c_char, detail: *const c_char) {
            let owned = |text: *const c_char| {
                // SAFETY: the callee passes null or a terminated string.
                (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
            };
            // SAFETY: the context is the vector below, which nothing else touches during the call.
            unsafe { &mut *context.cast::<Items>() }.push((owned(name).unwrap_or_default(), owned(detail)));
        }
        let mut items = Items::new();
        let sink = Self { context: (&raw mut items).cast(), emit };
        Failure::check(|failure| call(&raw const sink, failure))?;
        Ok(items)
    }
}

/// A back end. Entries that can fail return a status, and describe the failure in their last argument.
///
/// The entries from `devices` to `release` are required. The rest may be null, or lie past `size`. A back end without
/// `create_stream` finishes every call before it returns, and gets null streams; one with it needs every stream and
/// event entry. Any entry may be called from any thread.
#[derive(Clone, Copy, Zeroable)]
#[repr(C)]
pub struct Table {
    /// This struct's size in bytes.
    pub size: u32,
    /// The major version that the back end was built for.
    pub abi_major: u32,
    /// Any of the `FLAG_` bits.
    pub flags: u32,
    /// The name that `POLYGEMM_BACKEND` selects.
    pub name: *const c_char,

    /// Emits each device's name, with the reason as the detail if it is unusable.
    pub devices: Option<unsafe extern "C" fn(sink: *const Sink, failure: *mut Failure) -> u32>,
    /// Opens a device, in the caller's context unless that is null.
    pub open:
        Option<unsafe extern "C" fn(ordinal: u32, context: Handle, device: *mut Handle, failure: *mut Failure) -> u32>,
    /// Closes a device, after everything that came from it has been released.
    pub close: Option<unsafe extern "C" fn(device: Handle)>,
    /// Allocates at least one byte of a `MemoryKind`, aligned to 64 or more, for use in the order of the stream.
    pub allocate: Option<
        unsafe extern "C" fn(
            device: Handle,
            stream: Handle,
            kind: u32,
            bytes: usize,
            memory: *mut *mut u8,
            failure: *mut Failure,
        ) -> u32,
    >,
    /// Frees an allocation once the work queued on the stream is done.
    pub free: Option<
        unsafe extern "C" fn(
            device: Handle,
            stream: Handle,
            kind: u32,
            memory: *mut u8,
            bytes: usize,
            failure: *mut Failure,
        ) -> u32,
    >,
    /// Queues a copy in a `Direction`.
    pub copy: Option<
        unsafe extern "C" fn(
            device: Handle,
            stream: Handle,
            direction: u32,
            to: *mut u8,
            from: *const u8,
            bytes: usize,
            failure: *mut Failure,
        ) -> u32,
    >,
    /// Emits the name of every kernel family for an op: each candidate's name up to its colon.
    pub families:
        Option<unsafe extern "C" fn(device: Handle, op: u32, sink: *const Sink, failure: *mut Failure) -> u32>,
    /// Emits the names of the kernels that serve a problem, best guess first; none for an unknown op. The detail, if
    /// there is one, is the kernel's [`rank`](crate::rank) in decimal.
    pub candidates: Option<
        unsafe extern "C" fn(
            device: Handle,
            op: u32,
            problem: *const c_void,
            sink: *const Sink,
            failure: *mut Failure,
        ) -> u32,
    >,
    /// Readies the named kernel for a problem, or answers "unsupported". `flags` holds `PREPARE_` bits.
    pub prepare: Option<
        unsafe extern "C" fn(
            device: Handle,
            op: u32,
            problem: *const c_void,
            structure: *const c_void,
            name: *const c_char,
            flags: u32,
            kernel: *mut Handle,
            failure: *mut Failure,
        ) -> u32,
    >,
    /// Runs or queues a prepared kernel.
    pub launch: Option<
        unsafe extern "C" fn(
            device: Handle,
            stream: Handle,
            kernel: Handle,
            args: *const c_void,
            failure: *mut Failure,
        ) -> u32,
    >,
    /// Releases a prepared kernel. Launches that are queued or captured must still work.
    pub release: Option<unsafe extern "C" fn(device: Handle, kernel: Handle)>,

    /// Emits facts about an open device, as names and details.
    pub describe: Option<unsafe extern "C" fn(device: Handle, sink: *const Sink, failure: *mut Failure) -> u32>,
    /// Bytes of workspace that a launch of a prepared kernel uses.
    pub workspace: Option<unsafe extern "C" fn(kernel: Handle) -> usize>,
    /// Queues the setting of every byte of a range.
    pub fill: Option<
        unsafe extern "C" fn(
            device: Handle,
            stream: Handle,
            to: *mut u8,
            byte: u8,
            bytes: usize,
            failure: *mut Failure,
        ) -> u32,
    >,
    /// The vendor's context.
    pub native_context: Option<unsafe extern "C" fn(device: Handle) -> Handle>,

    /// Makes an in-order stream.
    pub create_stream: Option<unsafe extern "C" fn(device: Handle, stream: *mut Handle, failure: *mut Failure) -> u32>,
    /// Adopts a vendor's stream without owning it.
    pub import_stream:
        Option<unsafe extern "C" fn(device: Handle, native: Handle, stream: *mut Handle, failure: *mut Failure) -> u32>,
    /// The vendor's stream behind a handle.
    pub native_stream: Option<unsafe extern "C" fn(device: Handle, stream: Handle) -> Handle>,
    /// Lets go of a stream, which is `owned` if it was created and not imported. Queued work still completes.
    pub destroy_stream: Option<unsafe extern "C" fn(device: Handle, stream: Handle, owned: bool)>,
    /// Waits for all that is queued on a stream.
    pub synchronize: Option<unsafe extern "C" fn(device: Handle, stream: Handle, failure: *mut Failure) -> u32>,
    /// Makes an event that can be timed and recorded again.
    pub create_event: Option<unsafe extern "C" fn(device: Handle, event: *mut Handle, failure: *mut Failure) -> u32>,
    /// Destroys an event. Waits that are already queued on it still hold.
    pub destroy_event: Option<unsafe extern "C" fn(device: Handle, event: Handle)>,
    /// Queues an event.
    pub record_event:
        Option<unsafe extern "C" fn(device: Handle, stream: Handle, event: Handle, failure: *mut Failure) -> u32>,
    /// Makes later work on the stream wait for the event's latest recording.
    pub wait_event:
        Option<unsafe extern "C" fn(device: Handle, stream: Handle, event: Handle, failure: *mut Failure) -> u32>,
    /// Tells whether the device has passed an event. With `block`, waits until it has.
    pub poll_event: Option<
        unsafe extern "C" fn(device: Handle, event: Handle, block: bool, done: *mut bool, failure: *mut Failure) -> u32,
    >,
    /// Gives the seconds between two events that the device has passed.
    pub elapsed: Option<
        unsafe extern "C" fn(
            device: Handle,
            start: Handle,
            end: Handle,
            seconds: *mut f64,
            failure: *mut Failure,
        ) -> u32,
    >,

    /// Gives a number that no other capture has if the stream is being captured into a graph, else zero.
    pub capture_id:
        Option<unsafe extern "C" fn(device: Handle, stream: Handle, id: *mut u64, failure: *mut Failure) -> u32>,
    /// Starts to record the stream's work instead of running it.
    pub begin_capture: Option<unsafe extern "C" fn(device: Handle, stream: Handle, failure: *mut Failure) -> u32>,
    /// Ends a capture and gives a graph that is ready to launch.
    pub end_capture:
        Option<unsafe extern "C" fn(device: Handle, stream: Handle, graph: *mut Handle, failure: *mut Failure) -> u32>,
    /// Queues a graph. Launches of one graph run one after another.
    pub launch_graph:
        Option<unsafe extern "C" fn(device: Handle, stream: Handle, graph: Handle, failure: *mut Failure) -> u32>,
    /// Destroys a graph. Launches that are already queued still complete.
    pub destroy_graph: Option<unsafe extern "C" fn(device: Handle, graph: Handle)>,
}

// SAFETY: the only pointer is to a name that is never written or freed.
unsafe impl Send for Table {}
// SAFETY: as for `Send`.
unsafe impl Sync for Table {}

/// Exports a [`Backend`](crate::Backend) from a `cdylib` as a plug-in.
#[macro_export]
macro_rules! export_backend {
    ($backend:ty) => {
        /// The plug-in's entry point.
        // SAFETY: the name is this project's own, and a plug-in exports one back end.
        #[unsafe(no_mangle)]
        pub extern "C" fn polygemm_backend_v1() -> *const $crate::abi::Table {
            static TABLE: $crate::abi::Table = $crate::abi::table::<$backend>();
            &raw const TABLE
        }
    };
}

/// Reads a size-prefixed struct that may be shorter or longer than this side's. Missing fields are zero.
///
/// # Safety
///
/// `from` points at a version of `T` that is as long as its leading `u32` says.
#[inline]
pub unsafe fn read_sized<T: Zeroable>(from: *const c_void) -> T {
    // SAFETY: the caller vouches for the size, and no more than that is read.
    unsafe {
        let size = from.cast::<u32>().read() as usize;
        if size >= size_of::<T>() {
            return from.cast::<T>().read();
        }
        let mut value = T::zeroed();
        ptr::copy_nonoverlapping(from.cast::<u8>(), (&raw mut value).cast(), size);
        value
    }
}

/// Reads a problem. It is `None` if it uses a field or a code that this side does not know.
///
/// # Safety
///
/// `from` points at a version of `O` that is as long as its leading `u32` says, and has no padding.
pub(crate) unsafe fn read_problem<O: Op>(from: *const c_void) -> Option<O> {
    // SAFETY: the caller vouches for the size.
    let mut bytes = unsafe { slice::from_raw_parts(from.cast::<u8>(), from.cast::<u32>().read() as usize) }.to_vec();
    if bytes.iter().skip(size_of::<O>()).any(|&byte| byte != 0) {
        return None;
    }
    bytes.resize(size_of::<O>(), 0);
    bytemuck::checked::try_pod_read_unaligned(&bytes).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{GemmProblem, Product};

    #[test]
    fn a_longer_problem_is_read_only_if_its_new_fields_are_zero() {
        let problem = GemmProblem::new(Product { m: 3, ..Product::default() });
        let mut words = bytemuck::pod_collect_to_vec::<u8, u32>(bytemuck::bytes_of(&problem));
        words[0] += 8;
        words.extend([0, 0]);
        // SAFETY: the words are as long as the first says.
        let read = |words: &[u32]| unsafe { read_problem::<GemmProblem>(words.as_ptr().cast()) };
        assert_eq!(read(&words).map(|problem| problem.m), Some(3));
        *words.last_mut().unwrap() = 1;
        assert_eq!(read(&words), None);
    }

    #[test]
    fn a_failure_keeps_its_kind_and_text() {
        for error in
            [Error::OutOfMemory("8 bytes".into()), Error::Unsupported("f64".into()), Error::Backend("lost".into())]
        {
            // SAFETY: `check` passes its own buffer.
            assert_eq!(Failure::check(|failure| unsafe { &mut *failure }.write(error.clone())), Err(error));
        }
    }
}
