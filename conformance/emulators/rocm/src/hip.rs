//! The HIP runtime's functions.

use std::{
    ffi::{CStr, c_char, c_int, c_uint, c_void},
    ptr, slice,
    sync::{Arc, OnceLock},
};

use polygemm_hip_sys::hip::*;

use crate::{
    compiler::Module,
    lanes::Function,
    machine::{CAPTURE_MODE, CURRENT_DEVICE, Capture, Graph, Item, MACHINE, Machine, Mark, Stream, UserObject, live},
    memory::CAPACITY,
    refuse, require,
    settings::{DEVICES, FAULT, wave_of},
};

const SHARED_BYTES: usize = 64 << 10;
const MOST_THREADS: u32 = 1024;

fn device(ordinal: c_int) -> Result<&'static str, hipError_t> {
    DEVICES.get(ordinal as usize).map(String::as_str).ok_or(hipErrorInvalidDevice)
}

fn write_text(field: &mut [c_char], text: &str) {
    field.iter_mut().zip(text.bytes()).for_each(|(to, byte)| *to = byte as c_char);
}

fn allocate(bytes: usize, pinned: bool) -> Result<*mut c_void, hipError_t> {
    let mut machine = MACHINE.lock();
    machine.guard_captures()?;
    Ok(machine.memory.allocate(bytes, pinned)? as _)
}

fn free(memory: *mut c_void, pinned: bool) -> Result<(), hipError_t> {
    let mut machine = MACHINE.lock();
    machine.guard_captures()?;
    let finished = machine.finish_all();
    machine.memory.free(memory as usize, pinned).and(finished)
}

impl Machine {
    /// An event's latest recording. HIP refuses to use one while the stream that made it is being captured.
    fn recording(&mut self, event: hipEvent_t) -> Result<Option<Arc<Mark>>, hipError_t> {
        let Some(mark) = live(&mut self.events, event as usize)?.clone() else { return Ok(None) };
        require(
            self.stream(mark.stream)?.capture.is_none(),
            hipErrorCapturedEvent,
            "an event's stream is being captured",
        )?;
        Ok(Some(mark))
    }

    fn uncaptured(&mut self, stream: hipStream_t) -> Result<&mut Stream, hipError_t> {
        let stream = self.stream(stream as usize)?;
        require(stream.capture.is_none(), hipErrorStreamCaptureUnsupported, "this call cannot be captured")?;
        Ok(stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn hipGetErrorName(status: hipError_t) -> *const c_char {
    match status {
        hipErrorOutOfMemory => c"hipErrorOutOfMemory",
        hipErrorLaunchFailure => c"hipErrorLaunchFailure",
        hipErrorNotReady => c"hipErrorNotReady",
        _ => c"an error that the emulator has explained",
    }
    .as_ptr()
}

exports! { Hip => hipError_t;
    fn hipInit(_flags: c_uint) {
        if DEVICES.is_empty() {
            return Err(hipErrorNoDevice);
        }
    }
    // A planted fault makes another release, so that no cache mistakes its kernels or verdicts for sound ones.
    fn hipRuntimeGetVersion(version: *mut c_int) { *version = 70_099_000 + *FAULT as c_int }
    fn hipGetLastError() {}
    fn hipGetDeviceCount(count: *mut c_int) { *count = DEVICES.len() as c_int }
    fn hipGetDevice(ordinal: *mut c_int) { *ordinal = CURRENT_DEVICE.get() as c_int }
    fn hipSetDevice(ordinal: c_int) { device(ordinal).map(|_| CURRENT_DEVICE.set(ordinal as usize))? }
    fn hipGetDevicePropertiesR0600(properties: *mut hipDeviceProp_tR0600, ordinal: c_int) {
        let target = device(ordinal)?;
        *properties = hipDeviceProp_tR0600 {
            totalGlobalMem: CAPACITY,
            sharedMemPerBlock: SHARED_BYTES,
            warpSize: wave_of(target) as c_int,
            maxThreadsPerBlock: MOST_THREADS as c_int,
            multiProcessorCount: 4,
            l2CacheSize: 1 << 20,
            ..Default::default()
        };
        let features = if target.starts_with("gfx9") { ":sramecc+:xnack-" } else { "" };
        write_text(&mut (*properties).name, &format!("Emulated {target}"));
        write_text(&mut (*properties).gcnArchName, &format!("{target}{features}"));
    }

    fn hipMalloc(memory: *mut *mut c_void, bytes: usize) { *memory = allocate(bytes, false)? }
    fn hipHostMalloc(memory: *mut *mut c_void, bytes: usize, _flags: c_uint) { *memory = allocate(bytes, true)? }
    fn hipFree(memory: *mut c_void) { free(memory, false)? }
    fn hipHostFree(memory: *mut c_void) { free(memory, true)? }
    fn hipMemcpyAsync(to: *mut c_void, from: *const c_void, bytes: usize, kind: hipMemcpyKind, stream: hipStream_t) {
        let (to, from, mut machine) = (to as usize, from as usize, MACHINE.lock());
        let known: Vec<_> = [to, from].into_iter().filter(|&side| machine.memory.holds(side, 1)).collect();
        require(kind == hipMemcpyDefault, hipErrorInvalidMemcpyDirection, "only the default direction is modelled")?;
        require(to.abs_diff(from) >= bytes, hipErrorInvalidValue, "the sides of a copy must not overlap")?;
        machine.submit(stream as usize, Arc::new(move |memory, _| {
            let inside = known.iter().all(|&side| memory.holds(side, bytes));
            inside.then(|| ptr::copy(from as *const u8, to as *mut u8, bytes)).ok_or("a copy left its allocation")
        }))?
    }
    fn hipMemsetAsync(to: *mut c_void, byte: c_int, bytes: usize, stream: hipStream_t) {
        let to = to as usize;
        MACHINE.lock().submit(stream as usize, Arc::new(move |memory, _| {
            let inside = memory.holds(to, bytes);
            inside.then(|| ptr::write_bytes(to as *mut u8, byte as u8, bytes)).ok_or("a fill left its allocation")
        }))?
    }

    fn hipStreamCreateWithFlags(stream: *mut hipStream_t, flags: c_uint) {
        require(flags == hipStreamNonBlocking, hipErrorInvalidValue, "only non-blocking streams are modelled")?;
        let mut machine = MACHINE.lock();
        *stream = machine.new_handle() as _;
        machine.streams.insert(*stream as usize, Stream { device: CURRENT_DEVICE.get(), ..Stream::default() });
    }
    fn hipStreamSynchronize(stream: hipStream_t) {
        let mut machine = MACHINE.lock();
        machine.guard_captures()?;
        machine.uncaptured(stream)?;
        machine.finish(stream as usize, None)?
    }
    fn hipStreamWaitEvent(stream: hipStream_t, event: hipEvent_t, _flags: c_uint) {
        let mut machine = MACHINE.lock();
        let mark = machine.recording(event)?;
        machine.uncaptured(stream)?.queue.extend(mark.map(Item::Wait))
    }

    fn hipEventCreateWithFlags(event: *mut hipEvent_t, _flags: c_uint) {
        let mut machine = MACHINE.lock();
        *event = machine.new_handle() as _;
        machine.events.insert(*event as usize, None);
    }
    fn hipEventDestroy(event: hipEvent_t) {
        let mut machine = MACHINE.lock();
        live(&mut machine.events, event as usize)?;
        machine.events.remove(&(event as usize));
    }
    fn hipEventRecord(event: hipEvent_t, stream: hipStream_t) {
        let (mark, mut machine) = (Arc::new(Mark { stream: stream as usize, passed: OnceLock::new() }), MACHINE.lock());
        *live(&mut machine.events, event as usize)? = Some(mark.clone());
        machine.uncaptured(stream)?.queue.push_back(Item::Mark(mark))
    }
    fn hipEventSynchronize(event: hipEvent_t) {
        let mut machine = MACHINE.lock();
        machine.guard_captures()?;
        machine.recording(event)?.map_or(Ok(()), |mark| machine.finish(mark.stream, Some(&mark)))?
    }
    // The work is done just after the first answer, so that a caller who polls sees both.
    fn hipEventQuery(event: hipEvent_t) {
        let mut machine = MACHINE.lock();
        if let Some(mark) = machine.recording(event)?.filter(|mark| mark.passed.get().is_none()) {
            machine.finish(mark.stream, Some(&mark))?;
            return Err(hipErrorNotReady);
        }
    }
    fn hipEventElapsedTime(milliseconds: *mut f32, start: hipEvent_t, end: hipEvent_t) {
        let mut machine = MACHINE.lock();
        let mut passed = |event| {
            let mark = machine.recording(event)?.ok_or(hipErrorInvalidHandle)?;
            mark.passed.get().copied().ok_or(hipErrorNotReady)
        };
        *milliseconds = (passed(end)? - passed(start)?).as_secs_f32() * 1e3;
    }

    fn hipThreadExchangeStreamCaptureMode(mode: *mut hipStreamCaptureMode) { *mode = CAPTURE_MODE.replace(*mode) }
    fn hipStreamBeginCapture(stream: hipStream_t, mode: hipStreamCaptureMode) {
        require(!stream.is_null(), hipErrorStreamCaptureUnsupported, "the default stream cannot be captured")?;
        let mut machine = MACHINE.lock();
        let graph = machine.new_handle();
        machine.uncaptured(stream)?.capture = Some(Capture { graph, mode, status: hipStreamCaptureStatusActive });
        machine.graphs.insert(graph, Graph::default());
    }
    fn hipStreamEndCapture(stream: hipStream_t, graph: *mut hipGraph_t) {
        match MACHINE.lock().stream(stream as usize)?.capture.take() {
            Some(Capture { graph: handle, status: hipStreamCaptureStatusActive, .. }) => *graph = handle as _,
            _ => return refuse(hipErrorStreamCaptureInvalidated, "the capture has failed, or never began"),
        }
    }
    fn hipStreamGetCaptureInfo_v2(
        stream: hipStream_t, status: *mut hipStreamCaptureStatus, id: *mut u64, graph: *mut hipGraph_t,
        _nodes: *mut *const hipGraphNode_t, _count: *mut usize,
    ) {
        let mut machine = MACHINE.lock();
        let capture = machine.stream(stream as usize)?.capture.as_ref();
        *status = capture.map_or(hipStreamCaptureStatusNone, |capture| capture.status);
        if let Some(capture) = capture.filter(|_| *status == hipStreamCaptureStatusActive) {
            (*id, *graph) = (capture.graph as u64, capture.graph as _);
        }
    }
    fn hipGraphInstantiateWithFlags(executable: *mut hipGraphExec_t, graph: hipGraph_t, _flags: u64) {
        let mut machine = MACHINE.lock();
        let copy = live(&mut machine.graphs, graph as usize)?.clone();
        *executable = machine.new_handle() as _;
        machine.graphs.insert(*executable as usize, copy);
    }
    fn hipGraphLaunch(executable: hipGraphExec_t, stream: hipStream_t) {
        let mut machine = MACHINE.lock();
        let graph = live(&mut machine.graphs, executable as usize)?.clone();
        machine.uncaptured(stream)?.queue.push_back(Item::Graph(graph))
    }
    fn hipGraphDestroy(graph: hipGraph_t) {
        let mut machine = MACHINE.lock();
        live(&mut machine.graphs, graph as usize)?;
        machine.graphs.remove(&(graph as usize));
    }
    fn hipGraphExecDestroy(executable: hipGraphExec_t) {
        require(hipGraphDestroy(executable.cast()) == hipSuccess, hipErrorInvalidValue, "a graph must be live")?
    }
    fn hipUserObjectCreate(
        object: *mut hipUserObject_t, data: *mut c_void, destroy: hipHostFn_t, count: c_uint, flags: c_uint,
    ) {
        let Some(destroy) = destroy.filter(|_| count == 1 && flags == hipUserObjectNoDestructorSync) else {
            return refuse(hipErrorInvalidValue, "a user object needs a destructor, one reference and its one flag");
        };
        *object = Arc::into_raw(Arc::new(UserObject { data: data as usize, destroy })) as _;
    }
    fn hipGraphRetainUserObject(graph: hipGraph_t, object: hipUserObject_t, count: c_uint, flags: c_uint) {
        require(count == 1 && flags == hipGraphUserObjectMove, hipErrorInvalidValue, "only one move is modelled")?;
        live(&mut MACHINE.lock().graphs, graph as usize)?.objects.push(Arc::from_raw(object.cast()))
    }

    fn hipModuleLoadData(module: *mut hipModule_t, image: *const c_void) {
        MACHINE.lock().guard_captures()?;
        *module = Box::into_raw(Box::new(Module::load(image.cast(), CURRENT_DEVICE.get())?)).cast();
    }
    fn hipModuleGetFunction(function: *mut hipFunction_t, module: hipModule_t, name: *const c_char) {
        let found = (*module.cast::<Module>()).function(CStr::from_ptr(name))?;
        require(found.entry.shared_bytes() <= SHARED_BYTES, hipErrorInvalidImage, "shared memory overflows")?;
        *function = ptr::from_ref(found).cast_mut().cast();
    }
    fn hipModuleLaunchKernel(
        function: hipFunction_t, blocks: c_uint, blocks_y: c_uint, blocks_z: c_uint, threads: c_uint, threads_y: c_uint,
        threads_z: c_uint, shared_bytes: c_uint, stream: hipStream_t, parameters: *mut *mut c_void,
        extra: *mut *mut c_void,
    ) {
        let function = *function.cast::<Function>();
        let modelled = [blocks_y, blocks_z, threads_y, threads_z] == [1; 4] && shared_bytes == 0 && extra.is_null();
        require(modelled, hipErrorInvalidValue, "more axes, dynamic shared memory and `extra` are not modelled")?;
        let fits = blocks.checked_mul(threads).is_some_and(|all| all > 0) && blocks <= i32::MAX as u32;
        require(fits && threads <= MOST_THREADS, hipErrorInvalidConfiguration, "a launch is empty or too large")?;
        require(threads as usize <= function.entry.threads, hipErrorLaunchFailure, "a block passes its launch bound")?;
        require(function.device == CURRENT_DEVICE.get(), hipErrorInvalidDevice, "a kernel is on another device")?;
        // Words keep the copy as aligned as the parameter.
        let mut parameter = vec![0u128; function.entry.parameter_bytes.div_ceil(16)];
        let bytes = slice::from_raw_parts((*parameters).cast::<u8>(), function.entry.parameter_bytes);
        ptr::copy(bytes.as_ptr(), parameter.as_mut_ptr().cast(), bytes.len());
        MACHINE.lock().submit(stream as usize, Arc::new(move |_, processor| {
            processor.run(function, blocks, threads, parameter.as_ptr().cast())
        }))?
    }
}
