//! Finding and opening a device, and loading and launching its kernels.

use std::{
    any::Any,
    collections::BTreeMap,
    ffi::{CStr, CString, c_char},
    ptr,
    sync::{Arc, Once},
};

use parking_lot::Mutex;
use polygemm_core::{DeviceInfo, Error, Handle, Registry, Result, environment};
use polygemm_gpu::{
    Caps, Driver, Grid, Program,
    graphs::{self, Retained},
    tiles,
};
use polygemm_hip_sys::hip as sys;

use crate::{
    Backend, Compiler, Unit,
    api::{Api, Card, hip, within},
    rocblas::{self, Blas},
    spares::Spares,
};

/// One open AMD GPU.
pub struct Rocm {
    pub(crate) card: Card,
    compiler: &'static Compiler,
    caps: Caps,
    emulated: bool,
    pub(crate) blas: Result<Blas>,
    pub(crate) spares: Spares,
    /// What the application's graphs use, on a runtime that cannot tell when they are gone.
    pub(crate) kept: Mutex<Vec<Retained>>,
}

/// A loaded kernel.
pub struct Function {
    handle: Handle,
    threads: u32,
}

/// What the runtime says of a device.
struct Facts {
    name: String,
    caps: Caps,
}

fn text(field: &[c_char]) -> String {
    field.iter().take_while(|&&byte| byte != 0).map(|&byte| char::from(byte as u8)).collect()
}

impl Facts {
    fn of(Card { api, ordinal }: Card) -> Result<Self> {
        let mut properties = sys::hipDeviceProp_tR0600::default();
        // SAFETY: the pointer is to room for the answer.
        unsafe { hip!(api, hipGetDevicePropertiesR0600(&raw mut properties, ordinal)) }?;
        // Code for the bare processor runs under any setting of the features that follow it, as in `gfx90a:xnack-`.
        let architecture = text(&properties.gcnArchName).split(':').next().unwrap_or_default().to_owned();
        let caps = Caps {
            architecture,
            units: properties.multiProcessorCount as u32,
            shared_bytes: properties.sharedMemPerBlock as u32,
            cache_bytes: properties.l2CacheSize as u64,
            memory_bytes: properties.totalGlobalMem as u64,
            f64: true,
        };
        Ok(Self { name: text(&properties.name), caps })
    }

    /// The compiler, if the device is usable.
    fn compiler(&self) -> Result<&'static Compiler> {
        // A name is `gfx`, the generation, and two more digits.
        let architecture = &self.caps.architecture;
        let generation =
            architecture.get(3..architecture.len().saturating_sub(2)).and_then(|digits| digits.parse().ok());
        if generation.is_none_or(|generation: u32| generation < 9) {
            return Err(Error::Unavailable(format!("it is a {architecture}, and gfx900 or newer is needed")));
        }
        let usable = Compiler::get().and_then(|compiler| compiler.check_target(architecture).map(|()| compiler));
        // Said aloud, because `auto` goes on to the CPU, and the user has a GPU that an install would put to work.
        static WARNED: Once = Once::new();
        usable.inspect_err(|error| {
            WARNED.call_once(|| environment::warn(format_args!("an AMD GPU is unusable: {error}")))
        })
    }
}

/// The runtime, and its number of devices.
fn start() -> Result<(&'static Api, i32)> {
    let (api, mut count) = (Api::get()?, 0);
    // SAFETY: the pointer is to room for the answer.
    let counted = unsafe {
        match api.functions.hipInit(0) {
            // Releases differ in which of these they give when there is no device.
            sys::hipErrorNoDevice | sys::hipErrorInvalidDevice => Ok(()),
            status => api.check("hipInit", status).and_then(|()| hip!(api, hipGetDeviceCount(&raw mut count))),
        }
    };
    counted.map_err(|error| Error::Unavailable(format!("{} does not start: {error}", api.name())))?;
    if count == 0 {
        return Err(Error::Unavailable(format!(
            "{} finds no AMD GPU. If there is one, check that you may open /dev/kfd and /dev/dri, and that \
             HIP_VISIBLE_DEVICES and ROCR_VISIBLE_DEVICES do not hide it",
            api.name()
        )));
    }
    Ok((api, count))
}

impl Driver for Rocm {
    const NAME: &'static CStr = c"rocm";
    const CHECK_KERNELS: bool = true;
    type Function = Function;

    fn devices() -> Result<Vec<DeviceInfo>> {
        let (api, count) = start()?;
        let info = |ordinal| {
            let facts = Facts::of(Card { api, ordinal })?;
            Ok(DeviceInfo { unusable: facts.compiler().err().map(|error| error.to_string()), name: facts.name })
        };
        (0..count).map(info).collect()
    }

    /// Every user of a HIP device shares its one context, so the caller's needs no adopting.
    unsafe fn open(ordinal: usize, _context: Handle) -> Result<Self> {
        let card = Card { api: start()?.0, ordinal: ordinal as i32 };
        let facts = Facts::of(card)?;
        Ok(Self {
            card,
            compiler: facts.compiler()?,
            emulated: facts.name.starts_with("Emulated "),
            blas: Blas::new(card, &facts.caps.architecture)
                .inspect_err(|error| log::info!("rocBLAS is not used: {error}")),
            caps: facts.caps,
            spares: Spares::new(card),
            kept: Mutex::default(),
        })
    }

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let libraries = match &self.blas {
            Ok(blas) => format!("hiprtc, rocBLAS {}", blas.library.version),
            Err(error) => format!("hiprtc, no rocBLAS ({error})"),
        };
        vec![
            ("driver", self.card.api.name()),
            ("libraries", libraries),
            ("emulated", self.emulated.to_string()),
            ("prebuilt", "rocblas".into()),
        ]
    }

    fn register(&self, registry: &mut Registry<Backend>) {
        if self.blas.is_ok() {
            rocblas::register(registry);
        }
        if let Some(unit) = Unit::of(&self.caps.architecture) {
            tiles::register(registry, unit);
        }
    }

    fn compiler(&self) -> Result<Option<String>> {
        Ok(Some(self.compiler.identity()))
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>> {
        self.compiler.compile(program, &self.caps.architecture)
    }

    unsafe fn load(&self, program: &Program, binary: &[u8]) -> Result<Function> {
        // Unloading does not wait for queued launches, so a binary is loaded once on a device and stays. So do its
        // bytes, which the runtime may go on reading.
        static MODULES: Mutex<BTreeMap<(i32, Vec<u8>), Handle>> = Mutex::new(BTreeMap::new());
        let (key, mut modules) = ((self.card.ordinal, binary.to_vec()), MODULES.lock());
        let mut module: sys::hipModule_t = modules.get(&key).map_or(ptr::null_mut(), |module| module.0.cast());
        if module.is_null() {
            within!(self.setup, hipModuleLoadData(&raw mut module, key.1.as_ptr().cast()))
                .map_err(|error| Error::Unavailable(format!("{} refused {program}: {error}", self.card.api.name())))?;
            modules.insert(key, Handle(module.cast()));
        }
        let entry = CString::new(program.entry).expect("a kernel's name holds no zero byte");
        let mut function = ptr::null_mut();
        within!(self.setup, hipModuleGetFunction(&raw mut function, module, entry.as_ptr()))?;
        Ok(Function { handle: Handle(function.cast()), threads: program.threads })
    }

    #[inline]
    unsafe fn launch(&self, function: &Function, stream: Handle, grid: Grid, params: &[u8]) -> Result<()> {
        let (handle, stream, mut parameter) = (function.handle.0.cast(), stream.0.cast(), params.as_ptr());
        let (parameters, extra, shared) = ((&raw mut parameter).cast(), ptr::null_mut(), grid.shared_bytes);
        within!(
            self.enter,
            hipModuleLaunchKernel(handle, grid.blocks, 1, 1, function.threads, 1, 1, shared, stream, parameters, extra)
        )
    }

    fn allocate_resident(&self, bytes: usize) -> Result<*mut u8> {
        graphs::bury();
        self.spares.allocate(bytes)
    }

    unsafe fn free_resident(&self, memory: *mut u8) {
        within!(self.setup, hipFree(memory.cast())).unwrap_or_else(|error| log::debug!("{error}"));
    }

    unsafe fn retain_in_capture(&self, stream: Handle, object: Arc<dyn Any + Send + Sync>) -> Result<()> {
        self.attach_to_graph(stream, object)
    }
}
