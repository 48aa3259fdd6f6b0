//! Finding and opening a device, and loading and launching its kernels.

use std::{
    any::Any,
    ffi::{CStr, CString},
    mem, ptr,
    sync::{Arc, OnceLock},
};

use polygemm_core::{DeviceInfo, Error, Handle, Registry, Result, environment};
use polygemm_gpu::{Caps, Driver, Grid, Program};

use crate::{
    Backend, Nvrtc,
    api::{
        Api, cuda,
        sys::{self, CUdevice_attribute::*, CUfunction_attribute::*, CUlaunchAttributeID::*},
    },
    context::{Context, Pool},
    cublaslt, families,
};

/// One open NVIDIA GPU.
pub struct Cuda {
    pub(crate) api: &'static Api,
    nvrtc: &'static Nvrtc,
    caps: Caps,
    starts_early: bool,
    pub(crate) pool: Option<Pool>,
    pub(crate) context: Arc<Context>,
}

/// A loaded kernel.
pub struct Function {
    module: Handle,
    pub(crate) function: Handle,
    pub(crate) threads: u32,
    context: Arc<Context>,
}

impl Drop for Function {
    fn drop(&mut self) {
        // SAFETY: the module is loaded in this context, and the driver keeps it until queued launches are done.
        let _ = self.context.setup(|| unsafe { cuda!(cuModuleUnload(self.module.0.cast())) });
    }
}

impl Api {
    /// The major versions of the libraries that this driver runs, newest first.
    pub(crate) fn majors(&self) -> &'static [u32] {
        if self.version >= 13000 { &[13, 12] } else { &[12] }
    }

    fn nvrtc(&self) -> Result<&'static Nvrtc> {
        static NVRTC: OnceLock<Result<Nvrtc>> = OnceLock::new();
        // Said aloud, because `auto` goes on to the CPU, and the user has a GPU that one command would put to work.
        let load = || {
            Nvrtc::load(self.majors())
                .inspect_err(|error| environment::warn(format_args!("an NVIDIA GPU is unusable: {error}")))
        };
        NVRTC.get_or_init(load).as_ref().map_err(Error::clone)
    }
}

/// A device that is not open.
#[derive(Clone, Copy)]
struct Card(sys::CUdevice);

impl Card {
    fn at(ordinal: usize) -> Result<Self> {
        let mut device = 0;
        // SAFETY: the pointer is to room for the answer.
        unsafe { cuda!(cuDeviceGet(&raw mut device, ordinal as i32)) }.map(|()| Self(device))
    }

    fn attribute(self, attribute: sys::CUdevice_attribute) -> Result<i32> {
        let mut value = 0;
        // SAFETY: the pointer is to room for the answer.
        unsafe { cuda!(cuDeviceGetAttribute(&raw mut value, attribute, self.0)) }.map(|()| value)
    }

    fn capability(self) -> Result<i32> {
        Ok(10 * self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + self.attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?)
    }

    fn info(self, api: &Api) -> Result<DeviceInfo> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer has the stated length.
        unsafe { cuda!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, self.0)) }?;
        let unusable = match self.capability()? {
            old @ ..80 => Some(format!("its compute capability is {}.{}, and 8.0 is needed", old / 10, old % 10)),
            _ => api.nvrtc().err().map(|error| error.to_string()),
        };
        Ok(DeviceInfo {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            unusable,
        })
    }

    fn caps(self, nvrtc: &Nvrtc) -> Result<Caps> {
        let mut memory = 0;
        // SAFETY: the pointer is to room for the answer.
        unsafe { cuda!(cuDeviceTotalMem_v2(&raw mut memory, self.0)) }?;
        Ok(Caps {
            architecture: nvrtc.architecture(self.capability()?),
            units: self.attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32,
            shared_bytes: self.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as u32,
            cache_bytes: self.attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as u64,
            memory_bytes: memory as u64,
            f64: true,
        })
    }
}

impl Cuda {
    fn driver_version(&self) -> String {
        format!("CUDA {}.{}", self.api.version / 1000, self.api.version % 1000 / 10)
    }

    /// Calls `then` with the driver's description of a launch.
    #[inline]
    pub(crate) fn with_config<T>(
        &self,
        function: &Function,
        stream: Handle,
        grid: Grid,
        then: impl FnOnce(&sys::CUlaunchConfig) -> T,
    ) -> T {
        // SAFETY: zero is a valid attribute, which means "ignore".
        let (mut attributes, mut count) = (unsafe { mem::zeroed::<[sys::CUlaunchAttribute; 2]>() }, 0);
        if grid.cluster > 1 {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
            attributes[count].value.clusterDim =
                sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: grid.cluster, y: 1, z: 1 };
            count += 1;
        }
        // Before Hopper the kernel does not wait by itself.
        if grid.early_start && self.starts_early {
            attributes[count].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            attributes[count].value.programmaticStreamSerializationAllowed = 1;
            count += 1;
        }
        then(&sys::CUlaunchConfig {
            gridDimX: grid.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: function.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: grid.shared_bytes,
            hStream: stream.0.cast(),
            attrs: attributes.as_mut_ptr(),
            numAttrs: count as u32,
        })
    }
}

impl Driver for Cuda {
    const NAME: &'static CStr = c"cuda";
    type Function = Function;

    fn devices() -> Result<Vec<DeviceInfo>> {
        let (api, mut count) = (Api::get()?, 0);
        // SAFETY: the pointer is to room for the answer.
        unsafe { cuda!(cuDeviceGetCount(&raw mut count)) }?;
        (0..count as usize).map(|ordinal| Card::at(ordinal)?.info(api)).collect()
    }

    unsafe fn open(ordinal: usize, context: Handle) -> Result<Self> {
        let api = Api::get()?;
        let (card, nvrtc) = (Card::at(ordinal)?, api.nvrtc()?);
        let context =
            Arc::new(if context == Handle::NULL { Context::primary(card.0)? } else { Context::foreign(context) });
        let has_pools = card.attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0;
        let pool = has_pools.then(|| context.setup(|| Pool::new(card.0))).transpose()?;
        let caps = card.caps(nvrtc)?;
        let starts_early = card.capability()? >= 90 && caps.architecture.starts_with("sm_");
        Ok(Self { api, nvrtc, caps, starts_early, pool, context })
    }

    fn caps(&self) -> &Caps {
        &self.caps
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let cublaslt = cublaslt::version(self.api).map(|version| format!(", cuBLASLt {version}")).unwrap_or_default();
        let libraries = format!("NVRTC {}{cublaslt}", self.nvrtc.version());
        vec![
            ("driver", self.driver_version()),
            ("libraries", libraries),
            ("emulated", "false".into()),
            ("prebuilt", "cublaslt".into()),
        ]
    }

    fn register(&self, registry: &mut Registry<Backend>) {
        cublaslt::register(self.api, registry);
        families::register(&self.caps, registry);
    }

    fn compiler(&self) -> Result<Option<String>> {
        Ok(Some(self.nvrtc.identity()))
    }

    fn compile(&self, program: &Program) -> Result<Vec<u8>> {
        Ok(self.nvrtc.compile(program, &self.caps.architecture)?.binary)
    }

    unsafe fn load(&self, program: &Program, binary: &[u8]) -> Result<Function> {
        let entry = CString::new(program.entry).expect("a kernel's name holds no zero byte");
        // SAFETY: the caller vouches for the binary, and each other pointer is to room for the answer.
        self.context.setup(|| unsafe {
            let (mut module, mut function, mut fixed) = (ptr::null_mut(), ptr::null_mut(), 0);
            cuda!(cuModuleLoadData(&raw mut module, binary.as_ptr().cast())).map_err(|error| {
                let (driver, nvrtc) = (self.driver_version(), self.nvrtc.version());
                Error::Unavailable(format!("the driver ({driver}) refused {program} from NVRTC {nvrtc}: {error}"))
            })?;
            let mut loaded = Function {
                module: Handle(module.cast()),
                function: Handle::NULL,
                threads: program.threads,
                context: self.context.clone(),
            };
            cuda!(cuModuleGetFunction(&raw mut function, module, entry.as_ptr()))?;
            // A launch may use more than 48 KiB of shared memory only after this.
            cuda!(cuFuncGetAttribute(&raw mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))?;
            cuda!(cuFuncSetAttribute(
                function,
                CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                self.caps.shared_bytes as i32 - fixed
            ))?;
            loaded.function = Handle(function.cast());
            Ok(loaded)
        })
    }

    #[inline]
    unsafe fn launch(&self, function: &Function, stream: Handle, grid: Grid, params: &[u8]) -> Result<()> {
        let mut parameters = [params.as_ptr().cast_mut().cast()];
        self.context.enter(|| {
            // SAFETY: the caller vouches for the launch, and the driver copies the parameter before it returns.
            self.with_config(function, stream, grid, |config| unsafe {
                cuda!(cuLaunchKernelEx(config, function.function.0.cast(), parameters.as_mut_ptr(), ptr::null_mut()))
            })
        })
    }

    fn allocate_resident(&self, bytes: usize) -> Result<*mut u8> {
        polygemm_gpu::graphs::bury();
        let mut address = 0;
        // SAFETY: the pointer is to room for the answer.
        self.context.setup(|| unsafe { cuda!(cuMemAlloc_v2(&raw mut address, bytes)) })?;
        Ok(address as *mut u8)
    }

    unsafe fn free_resident(&self, memory: *mut u8) {
        // SAFETY: the memory came from `cuMemAlloc`, and freeing such memory waits for queued work.
        let freed = self.context.setup(|| unsafe { cuda!(cuMemFree_v2(memory as u64)) });
        freed.unwrap_or_else(|error| log::debug!("{error}"));
    }

    fn is_host_address(&self, address: u64) -> bool {
        let (mut kind, attribute) = (0u32, sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
        // SAFETY: the pointer is to room for the answer.
        let asked =
            self.context.enter(|| unsafe { cuda!(cuPointerGetAttribute((&raw mut kind).cast(), attribute, address)) });
        asked.is_ok() && kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
    }

    unsafe fn retain_in_capture(&self, stream: Handle, object: Arc<dyn Any + Send + Sync>) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { self.attach_to_graph(stream, object) }
    }
}
