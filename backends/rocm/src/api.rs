//! The HIP runtime: loading it, calling it, and the thread state that its calls depend on.

use std::{
    ffi::{CStr, c_void},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use polygemm_core::{Error, Result};
use polygemm_gpu::library::file_of;
use polygemm_hip_sys::hip::{self as sys, Hip};

use crate::libraries;

/// Calls a function of an [`Api`], and turns its status into a result. The expansion is an unsafe call.
macro_rules! hip {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), $api.functions.$name($($argument),*))
    };
}
pub(crate) use hip;

/// The loaded runtime. It need not have a device.
pub(crate) struct Api {
    pub(crate) functions: Hip,
    /// The major, minor and patch numbers.
    pub(crate) version: [u32; 3],
    file: Option<PathBuf>,
}

impl Api {
    /// The runtime, loaded once in a process.
    pub(crate) fn get() -> Result<&'static Self> {
        static API: OnceLock<Result<Api>> = OnceLock::new();
        API.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let library = libraries::open("amdhip64", &[7, 6], None, &libraries::installations())
            .map_err(|error| Error::Unavailable(format!("ROCm 6 or 7 is needed, but {error}")))?;
        let mut code = 0;
        // SAFETY: the library is the HIP runtime, and the pointer is to room for the answer.
        let functions = unsafe {
            let functions = Hip::from_library(library).map_err(libraries::incomplete)?;
            functions.hipRuntimeGetVersion(&raw mut code);
            functions
        };
        let (code, file) = (code as u32, file_of(functions.hipInit as *const c_void));
        Ok(Self { functions, version: [code / 10_000_000, code / 100_000 % 100, code % 100_000], file })
    }

    /// The folder that the runtime came from, where the libraries that go with it are.
    pub(crate) fn home(&self) -> Option<&Path> {
        self.file.as_deref()?.parent().filter(|folder| folder.is_absolute())
    }

    /// The name and version, as `HIP 6.3.42134`.
    pub(crate) fn name(&self) -> String {
        format!("HIP {}", self.version.map(|number| number.to_string()).join("."))
    }

    #[inline]
    pub(crate) fn check(&self, function: &str, status: sys::hipError_t) -> Result<()> {
        if status == sys::hipSuccess { Ok(()) } else { Err(self.failure(function, status)) }
    }

    #[cold]
    fn failure(&self, function: &str, status: sys::hipError_t) -> Error {
        // SAFETY: the name of any status is a static string.
        let name = unsafe {
            // ROCm 7 keeps an error until it is fetched, and the application would take ours for its own.
            self.functions.hipGetLastError();
            CStr::from_ptr(self.functions.hipGetErrorName(status)).to_string_lossy()
        };
        let message = format!("{function} failed with {name}");
        if status == sys::hipErrorOutOfMemory { Error::OutOfMemory(message) } else { Error::Backend(message) }
    }
}

/// One device of the runtime. HIP has no contexts of its own: each thread has a current device.
#[derive(Clone, Copy)]
pub(crate) struct Card {
    pub(crate) api: &'static Api,
    pub(crate) ordinal: i32,
}

impl Card {
    /// Runs `work` with this device current, and leaves the thread as it was.
    #[inline]
    pub(crate) fn enter<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut current = 0;
        // SAFETY: the pointer is to room for the answer.
        unsafe {
            hip!(self.api, hipGetDevice(&raw mut current))?;
            if current == self.ordinal {
                return work();
            }
            hip!(self.api, hipSetDevice(self.ordinal))?;
            let result = work();
            hip!(self.api, hipSetDevice(current)).and(result)
        }
    }

    /// As [`enter`](Self::enter), for calls that would otherwise invalidate a capture that some thread has under way.
    pub(crate) fn setup<T>(self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut mode = sys::hipStreamCaptureModeRelaxed;
        // SAFETY: the second exchange puts the thread's mode back.
        self.enter(|| unsafe {
            hip!(self.api, hipThreadExchangeStreamCaptureMode(&raw mut mode))?;
            let result = work();
            hip!(self.api, hipThreadExchangeStreamCaptureMode(&raw mut mode)).and(result)
        })
    }
}

/// Makes one call of the runtime through [`Card::enter`] or [`Card::setup`].
///
/// The call is sound because the driver's methods get live handles and valid ranges from their callers, and pass
/// pointers to their own variables for answers.
macro_rules! within {
    ($self:ident.$how:ident, $name:ident $arguments:tt) => {
        // SAFETY: see the macro's documentation.
        $self.card.$how(|| unsafe { $crate::api::hip!($self.card.api, $name $arguments) })
    };
}
pub(crate) use within;
