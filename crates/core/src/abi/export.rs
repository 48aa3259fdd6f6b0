//! Fills a [`Table`] from a [`Backend`].
//!
//! Each function here is one entry of the table. Its unsafe code is sound for one reason: the host keeps the entry's
//! documented contract, so handles are live ones that this back end made and pointers are valid.

use std::{
    cmp::Reverse,
    ffi::{CStr, CString, c_char, c_void},
    panic::{AssertUnwindSafe, catch_unwind},
    ptr,
};

use bytemuck::CheckedBitPattern;

use super::{ABI_MAJOR, FLAG_HOST_MEMORY, Failure, PREPARE_UNCHECKED, Sink, Table};
use crate::{Backend, Error, Handle, Registry, Result, Runtime, environment, family::AnyKernel, ops::size_tag};

/// The table of a back end.
pub const fn table<B: Backend>() -> Table {
    macro_rules! queued {
        ($entry:ident) => {
            if B::Runtime::ASYNCHRONOUS { Some($entry::<B>) } else { None }
        };
    }
    macro_rules! graphs {
        ($entry:ident) => {
            if B::Runtime::GRAPHS { Some($entry::<B>) } else { None }
        };
    }
    Table {
        size: size_tag::<Table>(),
        abi_major: ABI_MAJOR,
        flags: if B::HOST_MEMORY { FLAG_HOST_MEMORY } else { 0 },
        name: B::NAME.as_ptr(),
        devices: Some(devices::<B>),
        open: Some(open::<B>),
        close: Some(close::<B>),
        allocate: Some(allocate::<B>),
        free: Some(free::<B>),
        copy: Some(copy::<B>),
        families: Some(families::<B>),
        candidates: Some(candidates::<B>),
        prepare: Some(prepare::<B>),
        launch: Some(launch::<B>),
        release: Some(release::<B>),
        describe: Some(describe::<B>),
        workspace: Some(workspace::<B>),
        fill: Some(fill::<B>),
        native_context: Some(native_context::<B>),
        create_stream: queued!(create_stream),
        import_stream: queued!(import_stream),
        native_stream: queued!(native_stream),
        destroy_stream: queued!(destroy_stream),
        synchronize: queued!(synchronize),
        create_event: queued!(create_event),
        destroy_event: queued!(destroy_event),
        record_event: queued!(record_event),
        wait_event: queued!(wait_event),
        poll_event: queued!(poll_event),
        elapsed: queued!(elapsed),
        capture_id: graphs!(capture_id),
        begin_capture: graphs!(begin_capture),
        end_capture: graphs!(end_capture),
        launch_graph: graphs!(launch_graph),
        destroy_graph: graphs!(destroy_graph),
    }
}

/// What a device handle points at. The families go first, since they may hold on to the device's resources.
struct Opened<B> {
    registry: Registry<B>,
    backend: B,
}

type Prepared<B> = Box<dyn AnyKernel<B>>;

unsafe fn opened<'a, B>(device: Handle) -> &'a Opened<B> {
    // SAFETY: the handle came from `open`.
    unsafe { &*device.0.cast() }
}

unsafe fn runtime<'a, B: Backend>(device: Handle) -> &'a B::Runtime {
    // SAFETY: the handle came from `open`.
    unsafe { opened::<B>(device) }.backend.runtime()
}

fn boxed<T>(value: T) -> Handle {
    Handle(Box::into_raw(Box::new(value)).cast())
}

fn decode<T: CheckedBitPattern>(code: u32) -> Result<T> {
    bytemuck::checked::try_cast(code)
        .map_err(|_| Error::Unsupported(format!("code {code} is newer than this back end")))
}

/// Runs an entry's body, and reports its error or panic through `failure`.
#[inline]
unsafe fn guard(failure: *mut Failure, body: impl FnOnce() -> Result<()>) -> u32 {
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or_else(|| panic.downcast_ref::<&str>().copied());
        Err(Error::Backend(format!("the back end panicked: {}", text.unwrap_or("no message"))))
    });
    // SAFETY: the host passes its own buffer.
    result.map_or_else(|error| unsafe { &mut *failure }.write(error), |()| 0)
}

unsafe fn emit(sink: *const Sink, name: &str, detail: Option<&str>) {
    let terminated = |text: &str| CString::new(text.replace('\0', " ")).unwrap_or_default();
    let (name, detail) = (terminated(name), detail.map(terminated));
    // SAFETY: the host passes a live sink, and both strings outlive the call.
    unsafe { ((*sink).emit)((*sink).context, name.as_ptr(), detail.as_deref().map_or(ptr::null(), CStr::as_ptr)) }
}

/// Defines entries that can fail. Each gains a last `failure` argument and returns a status.
macro_rules! fallible {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        unsafe extern "C" fn $name<B: Backend>($($argument: $type,)* failure: *mut Failure) -> u32 {
            // SAFETY: see the module's documentation.
            unsafe { guard(failure, || { $body; Ok(()) }) }
        }
    )*};
}

/// Defines entries that let go of something. They have nobody to report to, so a panic ends in a leak.
macro_rules! releasing {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $body:block)*) => {$(
        unsafe extern "C" fn $name<B: Backend>($($argument: $type),*) {
            // SAFETY: see the module's documentation.
            let _ = catch_unwind(AssertUnwindSafe(|| unsafe { $body }));
        }
    )*};
}

fallible! {
    fn devices(sink: *const Sink) {
        environment::start_logging();
        for device in B::devices()? {
            emit(sink, &device.name, device.unusable.as_deref());
        }
    }
    fn open(ordinal: u32, context: Handle, device: *mut Handle) {
        let (backend, mut registry) = (B::open(ordinal as usize, context)?, Registry::new());
        backend.register(&mut registry);
        *device = boxed(Opened { registry, backend });
    }
    fn describe(device: Handle, sink: *const Sink) {
        for (key, value) in opened::<B>(device).backend.describe() {
            emit(sink, key, Some(&value));
        }
    }
    fn families(device: Handle, op: u32, sink: *const Sink) {
        for family in opened::<B>(device).registry.of(op) {
            emit(sink, family.name(), None);
        }
    }
    fn candidates(device: Handle, op: u32, problem: *const c_void, sink: *const Sink) {
        let Opened { registry, backend } = opened::<B>(device);
        let mut offers: Vec<_> = registry.of(op).flat_map(|family| family.offers(backend, problem)).collect();
        offers.sort_by_key(|offer| Reverse(offer.rank));
        for offer in offers {
            emit(sink, &offer.config, Some(&offer.rank.to_string()));
        }
    }
    fn prepare(
        device: Handle, op: u32, problem: *const c_void, structure: *const c_void, name: *const c_char, flags: u32,
        kernel: *mut Handle
    ) {
        let Opened { registry, backend } = opened::<B>(device);
        let name = CStr::from_ptr(name).to_string_lossy();
        let family = registry.of(op).find(|family| name.split(':').next() == Some(family.name()));
        let family = family.ok_or_else(|| Error::Unsupported(format!("there is no kernel {name}")))?;
        *kernel = boxed(family.prepare(backend, problem, structure, &name, flags & PREPARE_UNCHECKED != 0)?);
    }
    fn launch(device: Handle, stream: Handle, kernel: Handle, args: *const c_void) {
        (*kernel.0.cast::<Prepared<B>>()).launch(&opened::<B>(device).backend, stream, args)?;
    }

    fn allocate(device: Handle, stream: Handle, kind: u32, bytes: usize, memory: *mut *mut u8) {
        *memory = runtime::<B>(device).allocate(stream, decode(kind)?, bytes)?;
    }
    fn free(device: Handle, stream: Handle, kind: u32, memory: *mut u8, bytes: usize) {
        runtime::<B>(device).free(stream, decode(kind)?, memory, bytes)?;
    }
    fn copy(device: Handle, stream: Handle, direction: u32, to: *mut u8, from: *const u8, bytes: usize) {
        runtime::<B>(device).copy(stream, decode(direction)?, to, from, bytes)?;
    }
    fn fill(device: Handle, stream: Handle, to: *mut u8, byte: u8, bytes: usize) {
        runtime::<B>(device).fill(stream, to, byte, bytes)?;
    }

    fn create_stream(device: Handle, stream: *mut Handle) {
        *stream = runtime::<B>(device).create_stream()?;
    }
    fn import_stream(device: Handle, native: Handle, stream: *mut Handle) {
        *stream = runtime::<B>(device).import_stream(native)?;
    }
    fn synchronize(device: Handle, stream: Handle) {
        runtime::<B>(device).synchronize(stream)?;
    }

    fn create_event(device: Handle, event: *mut Handle) {
        *event = runtime::<B>(device).create_event()?;
    }
    fn record_event(device: Handle, stream: Handle, event: Handle) {
        runtime::<B>(device).record_event(stream, event)?;
    }
    fn wait_event(device: Handle, stream: Handle, event: Handle) {
        runtime::<B>(device).wait_event(stream, event)?;
    }
    fn poll_event(device: Handle, event: Handle, block: bool, done: *mut bool) {
        *done = runtime::<B>(device).poll_event(event, block)?;
    }
    fn elapsed(device: Handle, start: Handle, end: Handle, seconds: *mut f64) {
        *seconds = runtime::<B>(device).elapsed(start, end)?;
    }

    fn capture_id(device: Handle, stream: Handle, id: *mut u64) {
        *id = runtime::<B>(device).capture_id(stream)?.unwrap_or(0);
    }
    fn begin_capture(device: Handle, stream: Handle) {
        runtime::<B>(device).begin_capture(stream)?;
    }
    fn end_capture(device: Handle, stream: Handle, graph: *mut Handle) {
        *graph = runtime::<B>(device).end_capture(stream)?;
    }
    fn launch_graph(device: Handle, stream: Handle, graph: Handle) {
        runtime::<B>(device).launch_graph(stream, graph)?;
    }
}

releasing! {
    fn close(device: Handle) {
        drop(Box::from_raw(device.0.cast::<Opened<B>>()));
    }
    fn release(_device: Handle, kernel: Handle) {
        drop(Box::from_raw(kernel.0.cast::<Prepared<B>>()));
    }
    fn destroy_stream(device: Handle, stream: Handle, owned: bool) {
        opened::<B>(device).backend.retire_stream(stream);
        runtime::<B>(device).destroy_stream(stream, owned);
    }
    fn destroy_event(device: Handle, event: Handle) {
        runtime::<B>(device).destroy_event(event);
    }
    fn destroy_graph(device: Handle, graph: Handle) {
        runtime::<B>(device).destroy_graph(graph);
    }
}

unsafe extern "C" fn workspace<B: Backend>(kernel: Handle) -> usize {
    // SAFETY: see the module's documentation.
    catch_unwind(AssertUnwindSafe(|| unsafe { (*kernel.0.cast::<Prepared<B>>()).workspace() })).unwrap_or(0)
}

unsafe extern "C" fn native_context<B: Backend>(device: Handle) -> Handle {
    // SAFETY: see the module's documentation.
    catch_unwind(AssertUnwindSafe(|| unsafe { runtime::<B>(device) }.native_context())).unwrap_or(Handle::NULL)
}

unsafe extern "C" fn native_stream<B: Backend>(device: Handle, stream: Handle) -> Handle {
    // SAFETY: see the module's documentation.
    catch_unwind(AssertUnwindSafe(|| unsafe { runtime::<B>(device).native_stream(stream) })).unwrap_or(Handle::NULL)
}
