//! Streams, events and graphs, and the state that all calls share.
//!
//! Waiting for a stream runs only that stream's work, and what it was told to wait for. So a missing wait shows.

use std::{
    cell::Cell,
    collections::{HashMap, VecDeque},
    sync::{Arc, LazyLock, OnceLock},
    time::Instant,
};

use parking_lot::Mutex;
use polygemm_hip_sys::hip::*;

use crate::{lanes::Processor, memory::Memory, refuse, require};

pub(crate) static MACHINE: LazyLock<Mutex<Machine>> = LazyLock::new(Mutex::default);

thread_local! {
    pub(crate) static CURRENT_DEVICE: Cell<usize> = const { Cell::new(0) };
    pub(crate) static CAPTURE_MODE: Cell<hipStreamCaptureMode> = const { Cell::new(hipStreamCaptureModeGlobal) };
}

/// A copy, a kernel or a product. It fails with the rule that it broke.
pub(crate) type Work = Arc<dyn Fn(&Memory, &mut Processor) -> Result<(), &'static str> + Send + Sync>;

/// One recording of an event.
pub(crate) struct Mark {
    pub(crate) stream: usize,
    pub(crate) passed: OnceLock<Instant>,
}

/// An object that graphs keep alive.
pub(crate) struct UserObject {
    pub(crate) data: usize,
    pub(crate) destroy: unsafe extern "C" fn(*mut std::ffi::c_void),
}

impl Drop for UserObject {
    fn drop(&mut self) {
        // SAFETY: the function was given for this data.
        unsafe { (self.destroy)(self.data as _) }
    }
}

#[derive(Clone, Default)]
pub(crate) struct Graph {
    pub(crate) work: Vec<Work>,
    pub(crate) objects: Vec<Arc<UserObject>>,
}

pub(crate) enum Item {
    Work(Work),
    Graph(Graph),
    Mark(Arc<Mark>),
    Wait(Arc<Mark>),
}

pub(crate) struct Capture {
    pub(crate) graph: usize,
    pub(crate) mode: hipStreamCaptureMode,
    pub(crate) status: hipStreamCaptureStatus,
}

#[derive(Default)]
pub(crate) struct Stream {
    pub(crate) device: usize,
    pub(crate) queue: VecDeque<Item>,
    pub(crate) capture: Option<Capture>,
}

/// Each handle is a number that no other object has had.
#[derive(Default)]
pub(crate) struct Machine {
    pub(crate) memory: Memory,
    processor: Processor,
    handles: usize,
    pub(crate) streams: HashMap<usize, Stream>,
    pub(crate) events: HashMap<usize, Option<Arc<Mark>>>,
    pub(crate) graphs: HashMap<usize, Graph>,
    faulted: bool,
}

/// The object behind a handle.
pub(crate) fn live<T>(objects: &mut HashMap<usize, T>, handle: usize) -> Result<&mut T, hipError_t> {
    objects.get_mut(&handle).map_or_else(|| refuse(hipErrorInvalidHandle, "a handle must be live"), Ok)
}

impl Machine {
    pub(crate) fn new_handle(&mut self) -> usize {
        self.handles += 16;
        self.handles
    }

    pub(crate) fn stream(&mut self, handle: usize) -> Result<&mut Stream, hipError_t> {
        if handle == 0 {
            return Ok(self.streams.entry(0).or_default());
        }
        live(&mut self.streams, handle)
    }

    /// Queues or captures work.
    pub(crate) fn submit(&mut self, stream: usize, work: Work) -> Result<(), hipError_t> {
        let stream = self.stream(stream)?;
        require(stream.device == CURRENT_DEVICE.get(), hipErrorInvalidDevice, "work must go to the current device")?;
        match stream.capture {
            Some(Capture { graph, status: hipStreamCaptureStatusActive, .. }) => {
                live(&mut self.graphs, graph)?.work.push(work)
            }
            Some(_) => return Err(hipErrorStreamCaptureInvalidated),
            None => stream.queue.push_back(Item::Work(work)),
        }
        Ok(())
    }

    /// Refuses a call that may wait for the device, if the thread's mode and a capture that is under way forbid that.
    pub(crate) fn guard_captures(&mut self) -> Result<(), hipError_t> {
        if CAPTURE_MODE.get() == hipStreamCaptureModeRelaxed {
            return Ok(());
        }
        let captures = self.streams.values_mut().filter_map(|stream| stream.capture.as_mut());
        let strict = captures.filter(|capture| capture.mode != hipStreamCaptureModeRelaxed);
        let broken = strict.map(|capture| capture.status = hipStreamCaptureStatusInvalidated).count();
        require(broken == 0, hipErrorStreamCaptureUnsupported, "this call needs the relaxed mode during a capture")
    }

    /// Runs a stream's work up to a mark, or all of it.
    pub(crate) fn finish(&mut self, stream: usize, until: Option<&Mark>) -> Result<(), hipError_t> {
        if !self.stream(stream)?.queue.is_empty() {
            self.memory.set_open(true);
            self.advance(stream, until);
            self.memory.set_open(false);
        }
        if self.faulted { Err(hipErrorLaunchFailure) } else { Ok(()) }
    }

    pub(crate) fn finish_all(&mut self) -> Result<(), hipError_t> {
        let streams: Vec<_> = self.streams.keys().copied().collect();
        streams.into_iter().try_for_each(|stream| self.finish(stream, None))
    }

    fn advance(&mut self, stream: usize, until: Option<&Mark>) {
        while until.is_none_or(|mark| mark.passed.get().is_none()) {
            match self.streams.get_mut(&stream).and_then(|stream| stream.queue.pop_front()) {
                Some(Item::Work(work)) => self.run(&work),
                Some(Item::Graph(graph)) => graph.work.iter().for_each(|work| self.run(work)),
                Some(Item::Mark(mark)) => _ = mark.passed.set(Instant::now()),
                Some(Item::Wait(mark)) => self.advance(mark.stream, Some(&mark)),
                None => break,
            }
        }
    }

    fn run(&mut self, work: &Work) {
        self.faulted |= work(&self.memory, &mut self.processor).or_else(|rule| refuse(0, rule)).is_err();
    }
}
