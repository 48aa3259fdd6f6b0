//! The back end that every GPU driver becomes.

use std::{any::Any, collections::HashMap, ffi::CStr, sync::Arc, time::Instant};

use bytemuck::NoUninit;
use parking_lot::Mutex;
use polygemm_core::{Backend, DeviceInfo, Direction, Handle, Registry, Result, Schedules};
use twox_hash::XxHash3_128;

use crate::{
    Caps, DiskCache, Driver, Grid, Program, Resident,
    check::{self, Verdicts},
    portable,
    workspace::Workspaces,
};

/// A program's function and its binary's hash. A lock for each lets different programs compile at the same time.
type Loaded<F> = Arc<Mutex<Option<(Arc<F>, u128)>>>;

/// One open GPU.
pub struct Gpu<D: Driver> {
    functions: Mutex<HashMap<String, Loaded<D::Function>>>,
    binaries: DiskCache,
    pub(crate) verdicts: Verdicts,
    schedules: Schedules,
    pub(crate) workspaces: Workspaces<D>,
    private_stream: Handle,
    driver: Arc<D>,
}

impl<D: Driver> Gpu<D> {
    /// The vendor's driver.
    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// What kernel selection needs to know.
    pub fn caps(&self) -> &Caps {
        self.driver.caps()
    }

    /// What kernels have derived from sparse matrices' indices.
    pub fn schedules(&self) -> &Schedules {
        &self.schedules
    }

    /// A program, loaded: from memory, from the disk cache or from the compiler.
    pub fn function(&self, program: &Program) -> Result<Arc<D::Function>> {
        let loaded = self.functions.lock().entry(program.to_string()).or_default().clone();
        let mut loaded = loaded.lock();
        let (function, hash) = match &mut *loaded {
            Some(loaded) => loaded,
            vacant => {
                let binary = self.binary(program)?;
                // SAFETY: the binary is the compiler's for this program; the disk cache checks that it is whole.
                let function = unsafe { self.driver.load(program, &binary) }?;
                vacant.insert((Arc::new(function), XxHash3_128::oneshot(&binary)))
            }
        };
        check::note_binary(*hash);
        Ok(function.clone())
    }

    /// A program's binary, from the disk cache or from the compiler.
    pub fn binary(&self, program: &Program) -> Result<Vec<u8>> {
        let Some(compiler) = self.driver.compiler()? else { return self.driver.compile(program) };
        let sources: String = program.sources.iter().map(|source| source.text).collect();
        let key = format!("{compiler}\n{}\n{program}\n{sources}", self.caps().architecture);
        if let Some(binary) = self.binaries.get(key.as_bytes()) {
            return Ok(binary);
        }
        let start = Instant::now();
        let binary = self.driver.compile(program)?;
        log::debug!("compiled {program} in {:.2?}", start.elapsed());
        self.binaries.put(key.as_bytes(), &binary);
        Ok(binary)
    }

    /// Queues a kernel with its one parameter.
    ///
    /// # Safety
    ///
    /// The stream is live, and `grid` and `params` are what the kernel expects.
    #[inline]
    pub unsafe fn launch(
        &self,
        function: &D::Function,
        stream: Handle,
        grid: Grid,
        params: &impl NoUninit,
    ) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { self.driver.launch(function, stream, grid, bytemuck::bytes_of(params)) }
    }

    /// Uninitialised memory that any stream may use.
    pub fn resident(&self, bytes: usize) -> Result<Resident<D>> {
        Resident::new(&self.driver, bytes)
    }

    /// A copy of `data` that any stream may use at once. Making it disturbs no graph capture.
    pub fn upload(&self, data: &[impl NoUninit]) -> Result<Resident<D>> {
        let (resident, bytes) = (self.resident(size_of_val(data))?, size_of_val(data));
        if bytes > 0 {
            let (to, from) = (resident.address() as *mut u8, data.as_ptr().cast());
            // SAFETY: both ranges hold `bytes` bytes, and the copy is over before `data` is released.
            self.on_private_stream(|stream| unsafe { self.driver.copy(stream, Direction::Upload, to, from, bytes) })?;
        }
        Ok(resident)
    }

    /// Queues `work` on a stream that no caller knows, and waits for it.
    pub fn on_private_stream(&self, work: impl FnOnce(Handle) -> Result<()>) -> Result<()> {
        let queued = work(self.private_stream);
        // SAFETY: the stream lives as long as the device.
        queued.and(unsafe { self.driver.synchronize(self.private_stream) })
    }

    /// If `stream` is being captured, keeps `object` alive as long as the graph.
    ///
    /// # Safety
    ///
    /// The stream is live.
    #[inline]
    pub unsafe fn retain(&self, stream: Handle, object: &Arc<impl Any + Send + Sync>) -> Result<()> {
        // SAFETY: the stream is live, and is being captured where that is needed.
        unsafe {
            match self.driver.capture_id(stream)? {
                Some(_) => self.driver.retain_in_capture(stream, object.clone()),
                None => Ok(()),
            }
        }
    }
}

impl<D: Driver> Backend for Gpu<D> {
    const NAME: &'static CStr = D::NAME;
    const HOST_MEMORY: bool = false;
    type Runtime = D;

    fn devices() -> Result<Vec<DeviceInfo>> {
        D::devices()
    }

    unsafe fn open(ordinal: usize, context: Handle) -> Result<Self> {
        // SAFETY: the contract is the caller's.
        let driver = Arc::new(unsafe { D::open(ordinal, context) }?);
        Ok(Self {
            functions: Mutex::default(),
            binaries: DiskCache::open("kernels"),
            verdicts: Verdicts::new(),
            schedules: Schedules::default(),
            workspaces: Workspaces::new(),
            private_stream: driver.create_stream()?,
            driver,
        })
    }

    fn runtime(&self) -> &D {
        &self.driver
    }

    fn register(&self, registry: &mut Registry<Self>) {
        self.driver.register(registry);
        portable::register(registry);
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let caps = self.caps();
        let mut facts = self.driver.describe();
        facts.extend([
            ("architecture", caps.architecture.clone()),
            ("units", caps.units.to_string()),
            ("memory_bytes", caps.memory_bytes.to_string()),
            ("cache_bytes", caps.cache_bytes.to_string()),
        ]);
        facts
    }

    unsafe fn retire_stream(&self, stream: Handle) {
        // SAFETY: the stream is live.
        unsafe { self.workspaces.retire(&self.driver, stream) }
    }
}

impl<D: Driver> Drop for Gpu<D> {
    fn drop(&mut self) {
        // SAFETY: the stream is this device's own, and is not used again.
        unsafe {
            self.retire_stream(self.private_stream);
            self.driver.destroy_stream(self.private_stream, true);
        }
    }
}
