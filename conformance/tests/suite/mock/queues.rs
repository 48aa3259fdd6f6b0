//! Streams that do no work until somebody waits for it, so that any missing wait gives a wrong result.

use std::{
    alloc::{self, Layout},
    collections::VecDeque,
    env, fs, ptr,
    rc::Rc,
    sync::{
        Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering},
    },
};

use polygemm::{
    Error, Handle, Result,
    backend::{Direction, MemoryKind, Runtime},
};

use super::{Flaw, flaw};

/// How many streams of all mock devices have not been destroyed.
pub static LIVE_STREAMS: AtomicUsize = AtomicUsize::new(0);

/// The variable that names a file which exists once a run's kernel has crashed.
pub const CRASH_MARKER: &str = "POLYGEMM_MOCK_MARKER";

/// Whether no worker of this run has asked before.
pub fn is_first_in_run() -> bool {
    fs::File::create_new(env::var_os(CRASH_MARKER).unwrap()).is_ok()
}

type Work = Rc<dyn Fn()>;
/// A stream, and how many items have been queued on it.
type Mark = (usize, usize);

enum Item {
    Work(Work),
    Wait(Mark),
}

#[derive(Default)]
struct Queue {
    waiting: VecDeque<Item>,
    done: usize,
    captured: Option<Vec<Work>>,
}

#[derive(Default)]
struct State {
    streams: Vec<Queue>,
    events: Vec<Mark>,
    /// Each graph's work, and the end of its latest launch.
    graphs: Vec<(Vec<Work>, Mark)>,
    lost: bool,
}

// SAFETY: the work is only cloned, run and dropped under the lock, and its pointers are for any thread.
unsafe impl Send for State {}

impl State {
    fn mark(&self, stream: Handle) -> Mark {
        let queue = &self.streams[index(stream)];
        (index(stream), queue.done + queue.waiting.len())
    }

    fn push(&mut self, stream: Handle, item: Item) {
        let queue = &mut self.streams[index(stream)];
        match (&mut queue.captured, item) {
            (Some(captured), Item::Work(work)) => {
                if flaw() == Flaw::RunsDuringCapture {
                    work();
                }
                captured.push(work);
            }
            (_, item) => queue.waiting.push_back(item),
        }
    }

    fn reach(&mut self, (stream, count): Mark) -> Result<()> {
        while self.streams[stream].done < count {
            self.streams[stream].done += 1;
            match self.streams[stream].waiting.pop_front().unwrap() {
                Item::Work(work) => work(),
                Item::Wait(mark) => self.reach(mark)?,
            }
        }
        if self.lost { Err(Error::Backend("an illegal address was accessed".into())) } else { Ok(()) }
    }
}

fn index(handle: Handle) -> usize {
    handle.0.addr() - 1
}

fn add<T>(list: &mut Vec<T>, item: T) -> Result<Handle> {
    list.push(item);
    Ok(Handle(ptr::without_provenance_mut(list.len())))
}

#[derive(Default)]
pub struct Queues(Mutex<State>);

impl Queues {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub fn queue(&self, stream: Handle, work: impl Fn() + 'static) {
        self.state().push(stream, Item::Work(Rc::new(work)));
    }

    pub fn lose(&self) {
        self.state().lost = true;
    }
}

impl Runtime for Queues {
    const ASYNCHRONOUS: bool = true;
    const GRAPHS: bool = true;

    unsafe fn allocate(&self, _: Handle, _: MemoryKind, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the host asks for at least one byte.
        let memory = unsafe { alloc::alloc(Layout::from_size_align(bytes, 64).unwrap()) };
        if memory.is_null() { Err(Error::OutOfMemory(format!("{bytes} bytes"))) } else { Ok(memory) }
    }

    unsafe fn free(&self, stream: Handle, _: MemoryKind, memory: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: the memory is ours. It is spoilt, as reuse would, and then freed once.
        unsafe {
            if flaw() == Flaw::FreesAtOnce {
                memory.write_bytes(0xdd, bytes);
            }
            self.queue(stream, move || {
                memory.write_bytes(0xdd, bytes);
                alloc::dealloc(std::hint::black_box(memory), Layout::from_size_align(bytes, 64).unwrap());
            });
        }
        Ok(())
    }

    unsafe fn copy(&self, stream: Handle, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the ranges stay valid until the stream has passed the copy.
        self.queue(stream, move || unsafe { to.copy_from(from, bytes) });
        Ok(())
    }

    unsafe fn fill(&self, stream: Handle, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the range stays valid until the stream has passed the fill.
        self.queue(stream, move || unsafe { to.write_bytes(byte, bytes) });
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        LIVE_STREAMS.fetch_add(1, Ordering::Relaxed);
        add(&mut self.state().streams, Queue::default())
    }

    unsafe fn destroy_stream(&self, _: Handle, owned: bool) {
        LIVE_STREAMS.fetch_sub(owned.into(), Ordering::Relaxed);
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        let mut state = self.state();
        let end = state.mark(stream);
        state.reach(end)
    }

    fn create_event(&self) -> Result<Handle> {
        add(&mut self.state().events, (0, 0))
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        let mut state = self.state();
        state.events[index(event)] = state.mark(stream);
        Ok(())
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        let mut state = self.state();
        let mark = state.events[index(event)];
        if flaw() != Flaw::IgnoresEvents {
            state.push(stream, Item::Wait(mark));
        }
        Ok(())
    }

    unsafe fn poll_event(&self, event: Handle, _: bool) -> Result<bool> {
        let mut state = self.state();
        let mark = state.events[index(event)];
        state.reach(mark).map(|()| true)
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<f64> {
        let events = &self.state().events;
        Ok(events[index(end)].1.abs_diff(events[index(start)].1) as f64 * 1e-6)
    }

    unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        Ok(self.state().streams[index(stream)].captured.as_ref().map(|_| stream.0.addr() as u64))
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        self.state().streams[index(stream)].captured = Some(Vec::new());
        Ok(())
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        let mut state = self.state();
        let work = state.streams[index(stream)].captured.take().unwrap();
        add(&mut state.graphs, (work, (0, 0)))
    }

    unsafe fn launch_graph(&self, stream: Handle, graph: Handle) -> Result<()> {
        let mut state = self.state();
        let (work, previous) = state.graphs[index(graph)].clone();
        state.push(stream, Item::Wait(previous));
        work.into_iter().for_each(|work| state.push(stream, Item::Work(work)));
        state.graphs[index(graph)].1 = state.mark(stream);
        Ok(())
    }
}
