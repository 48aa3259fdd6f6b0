//! The driver's functions. cudarc panics on a missing library or symbol, so all that are used are probed first.

use std::{ffi::CStr, ptr, sync::OnceLock};

pub(crate) use cudarc::driver::sys;
use polygemm_core::{Error, Result};
use sys::{CUevent, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureStatus};

macro_rules! functions {
    ($($name:ident),* $(,)?) => {
        pub(crate) use sys::{$($name),*};
        const SYMBOLS: &[&str] = &[$(stringify!($name)),*];
    };
}

functions! {
    cuInit, cuDriverGetVersion, cuGetErrorName, cuGetErrorString,
    cuDeviceGetCount, cuDeviceGet, cuDeviceGetName, cuDeviceGetAttribute, cuDeviceTotalMem_v2,
    cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRelease_v2, cuCtxGetCurrent, cuCtxPushCurrent_v2, cuCtxPopCurrent_v2,
    cuMemAlloc_v2, cuMemFree_v2, cuMemHostAlloc, cuMemFreeHost, cuPointerGetAttribute,
    cuMemPoolCreate, cuMemPoolDestroy, cuMemPoolSetAttribute, cuMemAllocFromPoolAsync, cuMemFreeAsync,
    cuMemcpyAsync, cuMemsetD8Async,
    cuStreamCreate, cuStreamDestroy_v2, cuStreamSynchronize, cuStreamWaitEvent,
    cuEventCreate, cuEventDestroy_v2, cuEventRecord, cuEventQuery, cuEventSynchronize,
    cuStreamBeginCapture_v2, cuStreamEndCapture, cuThreadExchangeStreamCaptureMode,
    cuGraphInstantiateWithFlags, cuGraphDestroy, cuGraphLaunch, cuGraphExecDestroy,
    cuUserObjectCreate, cuGraphRetainUserObject, cuTensorMapEncodeTiled,
    cuModuleLoadData, cuModuleGetFunction, cuModuleUnload, cuFuncGetAttribute, cuFuncSetAttribute, cuLaunchKernelEx,
}

/// The driver's version, and the functions that every driver has but that cudarc hides from a CUDA 13 build.
pub(crate) struct Api {
    /// 1000 times the major version plus 10 times the minor.
    pub(crate) version: i32,
    pub(crate) elapsed: unsafe extern "C" fn(*mut f32, CUevent, CUevent) -> CUresult,
    pub(crate) capture_info: unsafe extern "C" fn(
        CUstream,
        *mut CUstreamCaptureStatus,
        *mut u64,
        *mut CUgraph,
        *mut *const CUgraphNode,
        *mut usize,
    ) -> CUresult,
}

impl Api {
    /// The driver, started once in a process.
    pub(crate) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(|| Self::start().map_err(|error| Error::Unavailable(error.to_string())))
            .as_ref()
            .map_err(Error::clone)
    }

    fn start() -> Result<Self> {
        // SAFETY: the library is NVIDIA's driver, each type is that of `cuda.h`, and nothing is called before it is found.
        unsafe {
            if !sys::is_culib_present() {
                return Err(Error::Unavailable("no NVIDIA driver is installed: libcuda.so.1 did not load".into()));
            }
            let missing = |name: &str| {
                Error::Unavailable(format!("the NVIDIA driver lacks {name}: one for CUDA 12 or newer is needed"))
            };
            macro_rules! symbol {
                ($name:expr) => {
                    *sys::culib().get($name.as_bytes()).map_err(|_| missing($name))?
                };
            }
            for name in SYMBOLS {
                let _: unsafe extern "C" fn() = symbol!(name);
            }
            let (elapsed, capture_info, mut version) =
                (symbol!("cuEventElapsedTime"), symbol!("cuStreamGetCaptureInfo_v2"), 0);
            cuda!(cuInit(0))?;
            cuda!(cuDriverGetVersion(&raw mut version))?;
            Ok(Self { version, elapsed, capture_info })
        }
    }
}

/// Calls one of the probed functions, and turns its status into a result. The expansion is an unsafe call.
macro_rules! cuda {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::api::check(stringify!($name), $crate::api::$name($($argument),*))
    };
}
pub(crate) use cuda;

#[inline]
pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(failure(function, status)) }
}

#[cold]
fn failure(function: &str, status: CUresult) -> Error {
    // The driver names the status, since a newer one has codes that the enum lacks.
    let [name, text] = [cuGetErrorName, cuGetErrorString].map(|describe| {
        let mut text = ptr::null();
        // SAFETY: the function leaves null or gives a static string.
        unsafe {
            describe(status, &raw mut text);
            if text.is_null() { "unknown error".into() } else { CStr::from_ptr(text).to_string_lossy() }
        }
    });
    // Every call but `cuInit` comes after that has succeeded, so only a fork leaves the driver in this state.
    let forked = status == CUresult::CUDA_ERROR_NOT_INITIALIZED;
    let advice = if forked { "; CUDA does not work in the fork of a process that has used it" } else { "" };
    let message = format!("{function} failed with {name}: {text}{advice}");
    if status == CUresult::CUDA_ERROR_OUT_OF_MEMORY { Error::OutOfMemory(message) } else { Error::Backend(message) }
}
