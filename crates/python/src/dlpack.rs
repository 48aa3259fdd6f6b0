//! The parts of DLPack 1.x that a consumer reads, as `dlpack.h` lays them out.

use std::ffi::{c_int, c_void};

use polygemm::DType;
use pyo3::ffi::PyObject;

pub(crate) const MAJOR: u32 = 1;
pub(crate) const READ_ONLY: u64 = 1;
pub(crate) const IS_COPIED: u64 = 2;

/// `DLDevice`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Place {
    pub(crate) kind: i32,
    pub(crate) ordinal: i32,
}

impl Place {
    pub(crate) const CPU: Self = Self { kind: 1, ordinal: 0 };

    /// The place with pinned memory counted as the CPU's, and managed memory as its GPU's.
    pub(crate) fn canonical(self) -> Self {
        match self.kind {
            1 | 3 | 11 => Self::CPU,
            13 => Self { kind: 2, ..self },
            _ => self,
        }
    }

    /// The back end of a canonical place. A oneAPI array has none, because DLPack does not say which context it is in.
    pub(crate) fn backend(self) -> Option<&'static str> {
        match self.kind {
            1 => Some("cpu"),
            2 => Some("cuda"),
            10 => Some("rocm"),
            _ => None,
        }
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.backend() {
            Some(backend) => write!(f, "{backend}:{}", self.ordinal),
            None => write!(f, "a device of DLPack type {}", self.kind),
        }
    }
}

/// `DLDataType`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    /// The type, or its name if polygemm lacks it.
    pub(crate) fn dtype(self) -> Result<DType, String> {
        Ok(match (self.code, self.bits, self.lanes) {
            (0, 8, 1) => DType::I8,
            (0, 32, 1) => DType::I32,
            (0, 64, 1) => DType::I64,
            (2, 16, 1) => DType::F16,
            (2, 32, 1) => DType::F32,
            (2, 64, 1) => DType::F64,
            (4, 16, 1) => DType::Bf16,
            (code, bits, _) => {
                let families = ["int", "uint", "float", "handle", "bfloat", "complex", "bool"];
                return Err(format!("{}{bits}", families.get(usize::from(code)).unwrap_or(&"float")));
            }
        })
    }
}

/// `DLTensor`, which is also how `DLManagedTensor` starts.
#[repr(C)]
pub(crate) struct Tensor {
    pub(crate) data: *mut c_void,
    pub(crate) place: Place,
    pub(crate) rank: i32,
    pub(crate) dtype: DataType,
    pub(crate) shape: *const i64,
    /// Null for a packed row-major tensor.
    pub(crate) strides: *const i64,
    pub(crate) byte_offset: u64,
}

/// `DLManagedTensorVersioned`.
#[repr(C)]
pub(crate) struct Versioned {
    pub(crate) version: [u32; 2],
    _manager: [*mut c_void; 2],
    pub(crate) flags: u64,
    pub(crate) tensor: Tensor,
}

/// `DLPackExchangeAPI`. Its functions return zero, or else set a Python exception.
#[repr(C)]
pub(crate) struct Exchange {
    _version: [u32; 2],
    _previous_and_owning: [usize; 4],
    pub(crate) describe: Option<unsafe extern "C" fn(*mut PyObject, *mut Tensor) -> c_int>,
    pub(crate) current_stream: unsafe extern "C" fn(i32, i32, *mut *mut c_void) -> c_int,
}
