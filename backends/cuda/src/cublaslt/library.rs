//! cuBLASLt's functions and descriptors. cudarc looks only for the library of the version that it was built for, so
//! this module loads it itself.

use std::{ffi::c_void, ptr, sync::OnceLock};

pub(super) use cudarc::cublaslt::sys;
use polygemm_core::{Error, Handle, Result};
use sys::{cublasComputeType_t, cublasLtMatmulAlgo_t, cublasLtMatmulHeuristicResult_t, cublasStatus_t, cudaDataType};

use crate::libraries::{self, imports};

type Setter = unsafe extern "C" fn(Handle, u32, *const c_void, usize) -> u32;
type Destroyer = unsafe extern "C" fn(Handle) -> u32;

imports! {
    struct Library {
        cublasLtGetVersion() -> usize;
        cublasLtCreate(*mut Handle) -> u32;
        cublasLtDestroy(Handle) -> u32;
        cublasLtMatmulDescCreate(*mut Handle, cublasComputeType_t, cudaDataType) -> u32;
        cublasLtMatmulDescSetAttribute(Handle, u32, *const c_void, usize) -> u32;
        cublasLtMatmulDescDestroy(Handle) -> u32;
        cublasLtMatrixLayoutCreate(*mut Handle, cudaDataType, u64, u64, i64) -> u32;
        cublasLtMatrixLayoutSetAttribute(Handle, u32, *const c_void, usize) -> u32;
        cublasLtMatrixLayoutDestroy(Handle) -> u32;
        cublasLtMatmulPreferenceCreate(*mut Handle) -> u32;
        cublasLtMatmulPreferenceSetAttribute(Handle, u32, *const c_void, usize) -> u32;
        cublasLtMatmulPreferenceDestroy(Handle) -> u32;
        cublasLtMatmulAlgoGetHeuristic(
            Handle, Handle, Handle, Handle, Handle, Handle, Handle, i32, *mut cublasLtMatmulHeuristicResult_t, *mut i32
        ) -> u32;
        cublasLtMatmul(
            Handle, Handle, *const c_void, *const c_void, Handle, *const c_void, Handle, *const c_void, *const c_void, Handle,
            *mut c_void, Handle, *const cublasLtMatmulAlgo_t, *mut c_void, usize, Handle
        ) -> u32;
    }
}

impl Library {
    /// The first installed cuBLASLt of these major versions.
    pub(super) fn get(majors: &[u32]) -> Option<&'static Self> {
        static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
        let find =
            |library| Self::find(library).inspect_err(|name| log::warn!("cuBLASLt lacks {name}, and is not used")).ok();
        LIBRARY.get_or_init(|| libraries::open("cublasLt", "cublas", majors).and_then(find)).as_ref()
    }

    pub(super) fn version(&self) -> String {
        // SAFETY: the function takes nothing.
        let number = unsafe { (self.cublasLtGetVersion)() };
        format!("{}.{}.{}", number / 10000, number / 100 % 100, number % 100)
    }
}

pub(super) fn check(function: &str, status: u32) -> Result<()> {
    match status {
        0 => Ok(()),
        _ if status == cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as u32 => {
            Err(Error::OutOfMemory(format!("in {function}")))
        }
        _ => Err(Error::Backend(format!("{function} failed with cuBLAS status {status}"))),
    }
}

/// One of the library's objects, which it destroys when dropped.
pub(super) struct Object {
    pub(super) handle: Handle,
    destroy: Destroyer,
}

impl Object {
    /// # Safety
    ///
    /// `create` makes an object of the kind that `destroy` takes.
    pub(super) unsafe fn new(destroy: Destroyer, create: impl FnOnce(*mut Handle) -> u32) -> Result<Self> {
        let mut handle = Handle::NULL;
        check("creating a cuBLASLt object", create(&raw mut handle)).map(|()| Self { handle, destroy })
    }

    /// # Safety
    ///
    /// `setter` is that of this kind of object. It checks the attribute and the value's size.
    pub(super) unsafe fn set<T>(&self, setter: Setter, attribute: u32, value: T) -> Result<()> {
        // SAFETY: the object is live, and the value has the stated size.
        check("setting a cuBLASLt attribute", unsafe {
            setter(self.handle, attribute, ptr::from_ref(&value).cast(), size_of::<T>())
        })
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the object is live, and is not used again.
        unsafe { (self.destroy)(self.handle) };
    }
}
