//! Loading rocBLAS, and a device's handle.

use std::{
    env,
    ffi::{CStr, c_void},
    path::{Path, PathBuf},
    ptr,
    sync::OnceLock,
};

use parking_lot::Mutex;
use polygemm_core::{Error, Handle, Result};
use polygemm_gpu::library::{entries, file_of};
use polygemm_hip_sys::{
    rocblas::{self as sys, Rocblas},
    rocblas_beta::RocblasBeta,
};

use crate::{
    Backend,
    api::{Api, Card},
    libraries,
};

/// What rocBLAS gives itself on most cards. It chooses only kernels that need no more.
pub(super) const WORKSPACE: usize = 32 << 20;

/// The loaded library.
pub(crate) struct Library {
    pub(super) functions: Rocblas,
    pub(super) beta: Option<RocblasBeta>,
    pub(crate) version: String,
    /// Where it looks for its kernels.
    kernels: Vec<PathBuf>,
}

impl Library {
    fn get(api: &Api) -> Result<&'static Self> {
        static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();
        LIBRARY.get_or_init(|| Self::load(api)).as_ref().map_err(Error::clone)
    }

    fn load(api: &Api) -> Result<Self> {
        // Another release's rocBLAS would bring its own runtime, which does not know our streams.
        let open = || libraries::open("rocblas", if api.version[0] == 6 { &[4] } else { &[5] }, api.home(), &[]);
        let mut version = [0u8; 256];
        // SAFETY: the library is rocBLAS, and the buffer has the stated length.
        let (functions, beta) = unsafe {
            let functions = Rocblas::from_library(open()?).map_err(libraries::incomplete)?;
            functions.rocblas_get_version_string(version.as_mut_ptr().cast(), version.len());
            (functions, RocblasBeta::from_library(open()?).ok())
        };
        let version = CStr::from_bytes_until_nul(&version).unwrap_or_default().to_string_lossy().into_owned();
        let file = file_of(functions.rocblas_create_handle as *const c_void).unwrap_or_default();
        let kernels = match env::var_os("ROCBLAS_TENSILE_LIBPATH") {
            Some(folder) => vec![folder.into()],
            None => kernel_folders(file.parent().unwrap_or(&file)),
        };
        Ok(Self { functions, beta, version, kernels })
    }

    /// Whether it has kernels for a target. Without them it aborts the process at the first product.
    fn supports(&self, architecture: &str) -> bool {
        let names = [format!("TensileLibrary_lazy_{architecture}."), format!("TensileLibrary_{architecture}.")];
        let folders = self.kernels.iter().flat_map(|folder| [folder.join(architecture), folder.clone()]);
        folders.flat_map(|folder| entries(&folder, "TensileLibrary_")).any(|file| {
            let name = file.file_name().unwrap_or_default().to_string_lossy();
            names.iter().any(|start| name.starts_with(start))
        })
    }

    /// The result for a status.
    pub(super) fn check(&self, status: sys::rocblas_status) -> Result<()> {
        // The second says only that more workspace would have allowed a faster kernel.
        if matches!(status, sys::rocblas_status_success | sys::rocblas_status_perf_degraded) {
            return Ok(());
        }
        // SAFETY: the name of any status is a static string.
        let name = unsafe { CStr::from_ptr(self.functions.rocblas_status_to_string(status)) }.to_string_lossy();
        let message = format!("rocBLAS failed with {name}");
        Err(match status {
            sys::rocblas_status_memory_error => Error::OutOfMemory(message),
            sys::rocblas_status_internal_error => Error::Backend(message),
            // It refused the call before it queued anything, so the first-use check can pass over it.
            _ => Error::Unavailable(message),
        })
    }
}

/// The folder that a rocBLAS in `home` takes its kernels from: the first of its usual places that exists.
fn kernel_folders(home: &Path) -> Vec<PathBuf> {
    let usual = ["../../Tensile/library", "library", "../rocblas/library", "rocblas/library"].map(|it| home.join(it));
    // Debian keeps a folder for each version.
    let versioned = || entries(&home.join("rocblas"), "").map(|version| version.join("library")).collect();
    usual.into_iter().find(|folder| folder.exists()).map_or_else(versioned, |folder| vec![folder])
}

/// rocBLAS on one device.
pub(crate) struct Blas {
    card: Card,
    pub(crate) library: &'static Library,
    /// It is made at the first use. It holds a stream and a workspace, so one thread uses it at a time.
    handle: Mutex<Handle>,
}

impl Blas {
    /// rocBLAS, if it is installed and supports the device.
    pub(crate) fn new(card: Card, architecture: &str) -> Result<Self> {
        let library = Library::get(card.api)?;
        if !library.supports(architecture) {
            return Err(Error::Unavailable(format!("{} has no kernels for {architecture}", library.version)));
        }
        Ok(Self { card, library, handle: Mutex::new(Handle::NULL) })
    }

    /// Runs `calls` with the handle set to `stream` and its workspace, whose address they get too.
    ///
    /// # Safety
    ///
    /// The stream is live.
    pub(super) unsafe fn with_handle(
        &self,
        gpu: &Backend,
        stream: Handle,
        calls: impl FnOnce(&Library, sys::rocblas_handle, *mut c_void) -> Result<()>,
    ) -> Result<()> {
        let library = self.library;
        let (f, mut slot) = (&library.functions, self.handle.lock());
        // rocBLAS loads kernels when it first needs them, which must not disturb a capture.
        // SAFETY: the stream is live, the handle is this device's, and the workspace has the stated size.
        self.card.setup(|| unsafe {
            if *slot == Handle::NULL {
                library.check(f.rocblas_create_handle((&raw mut slot.0).cast()))?;
            }
            let handle = slot.0.cast();
            gpu.with_workspace(stream, WORKSPACE, |workspace| {
                // Atomics would add partial sums in an order that changes from run to run.
                library.check(f.rocblas_set_atomics_mode(handle, sys::rocblas_atomics_not_allowed))?;
                library.check(f.rocblas_set_workspace(handle, workspace.data as *mut c_void, WORKSPACE))?;
                library.check(f.rocblas_set_stream(handle, stream.0.cast()))?;
                let result = calls(library, handle, workspace.data as *mut c_void);
                // rocBLAS looks at its old stream when it gets a new one, and an imported one may be gone by then.
                result.and(library.check(f.rocblas_set_stream(handle, ptr::null_mut())))
            })
        })
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        let (library, handle) = (self.library, *self.handle.get_mut());
        if handle != Handle::NULL {
            // SAFETY: the handle is live, and is not used again.
            let destroy = || library.check(unsafe { library.functions.rocblas_destroy_handle(handle.0.cast()) });
            let _ = self.card.setup(destroy);
        }
    }
}
