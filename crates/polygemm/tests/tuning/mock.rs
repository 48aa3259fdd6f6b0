//! A GPU whose kernels are scripted. Its clock is virtual, so that no test depends on the host's speed.

use std::{
    alloc::{self, Layout},
    cell::RefCell,
    collections::HashMap,
    ffi::CStr,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use polygemm::{
    Device, Error, Handle, Result,
    backend::{
        Backend, DeviceInfo, Direction, Family, Kernel, MemoryKind, Offer, Registry, Request, Runtime,
        ops::{self, GemmProblem, Input, Math, ProductArgs},
        rank,
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    Sound,
    /// It leaves the last row out.
    Wrong,
    /// It multiplies the old output by a beta of zero.
    ReadsOutput,
    /// It rounds f32 to TF32, and is offered whether that is allowed or not.
    RoundsUnasked,
    /// It rounds too, but is offered only for aligned, packed operands under TF32.
    Picky,
    FailsToPrepare,
    FailsToLaunch,
    /// Its time alternates between half and one and a half of its cost.
    Noisy,
    /// It takes its cost in real time too.
    Sleeps,
}

/// A kernel's settings, its microseconds, and its quirk.
pub type Scripted = (String, f64, Quirk);

#[derive(Default)]
pub struct World {
    pub kernels: Vec<Scripted>,
    pub driver: String,
    pub refuses_memory: bool,
    /// The settings of each kernel that was launched or captured.
    pub launches: Vec<String>,
    pub allocations: usize,
    pub waits: usize,
    pub descriptions: usize,
    pub clock: f64,
    handles: usize,
    replays: usize,
    events: HashMap<Handle, f64>,
    capturing: Option<Handle>,
    graphs: HashMap<Handle, Vec<Work>>,
}

#[derive(Clone)]
pub struct Mock(Arc<Mutex<World>>);

thread_local!(static NEXT: RefCell<Option<Mock>> = const { RefCell::new(None) });

impl Mock {
    /// The first kernel is the default.
    pub fn new(kernels: &[(&str, f64, Quirk)]) -> Self {
        let kernels = kernels.iter().map(|&(name, micros, quirk)| (name.to_owned(), micros, quirk)).collect();
        Self(Arc::new(Mutex::new(World { kernels, driver: "driver 1".into(), ..World::default() })))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    /// Opens the device afresh, as a new process would. Devices 0 and 1 have different names.
    pub fn device(&self, ordinal: usize) -> Device {
        NEXT.set(Some(self.clone()));
        // SAFETY: the kernels touch only their operands.
        unsafe { Device::from_backend::<Self>(ordinal) }.unwrap()
    }

    fn handle(&self) -> Result<Handle> {
        let mut world = self.world();
        world.handles += 1;
        Ok(Handle(std::ptr::without_provenance_mut(world.handles)))
    }
}

impl Backend for Mock {
    const NAME: &'static CStr = c"mock";
    const HOST_MEMORY: bool = false;
    type Runtime = Self;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(["first", "second"].map(|name| DeviceInfo { name: name.into(), unusable: None }).into())
    }

    unsafe fn open(_: usize, _: Handle) -> Result<Self> {
        Ok(NEXT.take().unwrap())
    }

    fn runtime(&self) -> &Self {
        self
    }

    fn register(&self, registry: &mut Registry<Self>) {
        registry.add(Scripts);
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let mut world = self.world();
        world.descriptions += 1;
        vec![("driver", world.driver.clone())]
    }
}

#[allow(unsafe_op_in_unsafe_fn, reason = "the trait's contract is all that each method needs")]
impl Runtime for Mock {
    const ASYNCHRONOUS: bool = true;
    const GRAPHS: bool = true;

    unsafe fn allocate(&self, _: Handle, _: MemoryKind, bytes: usize) -> Result<*mut u8> {
        self.world().allocations += 1;
        if self.world().refuses_memory {
            return Err(Error::OutOfMemory("the mock is full".into()));
        }
        Ok(alloc::alloc_zeroed(Layout::from_size_align(bytes, 64).unwrap()))
    }

    unsafe fn free(&self, _: Handle, _: MemoryKind, memory: *mut u8, bytes: usize) -> Result<()> {
        alloc::dealloc(memory, Layout::from_size_align(bytes, 64).unwrap());
        Ok(())
    }

    unsafe fn copy(&self, _: Handle, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        to.copy_from_nonoverlapping(from, bytes);
        Ok(())
    }

    unsafe fn fill(&self, _: Handle, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        to.write_bytes(byte, bytes);
        Ok(())
    }

    fn create_stream(&self) -> Result<Handle> {
        self.handle()
    }

    unsafe fn synchronize(&self, _: Handle) -> Result<()> {
        self.world().waits += 1;
        Ok(())
    }

    fn create_event(&self) -> Result<Handle> {
        self.handle()
    }

    unsafe fn record_event(&self, _: Handle, event: Handle) -> Result<()> {
        let world = &mut *self.world();
        world.events.insert(event, world.clock);
        Ok(())
    }

    unsafe fn wait_event(&self, _: Handle, _: Handle) -> Result<()> {
        Ok(())
    }

    unsafe fn poll_event(&self, _: Handle, _: bool) -> Result<bool> {
        self.world().waits += 1;
        Ok(true)
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<f64> {
        let world = self.world();
        Ok((world.events[&end] - world.events[&start]) / 1e6)
    }

    unsafe fn capture_id(&self, stream: Handle) -> Result<Option<u64>> {
        Ok((self.world().capturing == Some(stream)).then_some(stream.0.addr() as u64))
    }

    unsafe fn begin_capture(&self, stream: Handle) -> Result<()> {
        self.world().capturing = Some(stream);
        Ok(())
    }

    unsafe fn end_capture(&self, stream: Handle) -> Result<Handle> {
        self.world().capturing = None;
        Ok(stream)
    }

    unsafe fn launch_graph(&self, _: Handle, graph: Handle) -> Result<()> {
        let world = &mut *self.world();
        world.graphs[&graph].clone().iter().for_each(|work| work.run(world));
        Ok(())
    }
}

struct Scripts;

impl Family<Mock, GemmProblem> for Scripts {
    type Config = String;

    fn name(&self) -> &str {
        "mock"
    }

    fn offers(&self, device: &Mock, problem: &GemmProblem) -> Vec<Offer<String>> {
        let is_easy = problem.math == Math::Tf32 && problem.a.align == 16 && problem.a.row == problem.k as i64;
        let kernels = device.world().kernels.clone().into_iter().filter(|kernel| kernel.2 != Quirk::Picky || is_easy);
        kernels.map(|(config, ..)| Offer { rank: rank::ALTERNATIVE, config }).collect()
    }

    fn prepare(
        &self,
        device: &Mock,
        request: &Request<'_, GemmProblem>,
        config: String,
    ) -> Result<Box<dyn Kernel<Mock, GemmProblem>>> {
        match device.world().kernels.iter().find(|kernel| kernel.0 == config).unwrap() {
            (.., Quirk::FailsToPrepare) => Err(Error::Backend("the mock cannot compile this".into())),
            script => Ok(Box::new(Ready(script.clone(), request.problem.product))),
        }
    }
}

#[derive(Clone)]
struct Ready(Scripted, ops::Product);

impl Kernel<Mock, GemmProblem> for Ready {
    unsafe fn launch(&self, device: &Mock, stream: Handle, args: &ProductArgs) -> Result<()> {
        let (world, work) = (&mut *device.world(), Work(self.clone(), *args));
        world.launches.push(self.0.0.clone());
        match self.0.2 {
            Quirk::FailsToLaunch => return Err(Error::Backend("the mock cannot launch this".into())),
            _ if world.capturing == Some(stream) => world.graphs.entry(stream).or_default().push(work),
            // SAFETY: the arguments fit the problem.
            _ => unsafe { work.run(world) },
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Work(Ready, ProductArgs);

// SAFETY: the operands are plain memory, which is used only under the world's lock.
unsafe impl Send for Work {}

impl Work {
    /// A single f32 product.
    unsafe fn run(&self, world: &mut World) {
        let Self(Ready((_, micros, quirk), product), args) = self;
        world.replays += usize::from(*quirk == Quirk::Noisy);
        world.clock += micros * if *quirk == Quirk::Noisy { 0.5 + (world.replays % 2) as f64 } else { 1.0 };
        if *quirk == Quirk::Sleeps {
            std::thread::sleep(Duration::from_micros(*micros as u64));
        }
        let mask = if matches!(quirk, Quirk::RoundsUnasked | Quirk::Picky) { !0x1fff } else { !0 };
        let at = |start: *const std::ffi::c_void, layout: &ops::Layout, row: u64, col: u64| {
            start.cast::<f32>().cast_mut().wrapping_offset((row as i64 * layout.row + col as i64 * layout.col) as isize)
        };
        for (i, j) in
            (0..product.m - u64::from(*quirk == Quirk::Wrong)).flat_map(|i| (0..product.n).map(move |j| (i, j)))
        {
            // SAFETY: the arguments fit the problem.
            unsafe {
                let read = |element: *mut f32| f32::from_bits((*element).to_bits() & mask);
                let terms =
                    (0..product.k).map(|l| read(at(args.a, &product.a, i, l)) * read(at(args.b, &product.b, l, j)));
                let out = at(args.out, &product.out.layout, i, j);
                let reads = product.out.input == Input::Out || *quirk == Quirk::ReadsOutput;
                *out = args.alpha as f32 * terms.sum::<f32>() + if reads { args.beta as f32 * *out } else { 0.0 };
            }
        }
    }
}
