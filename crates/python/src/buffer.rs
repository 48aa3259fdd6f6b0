//! Python's buffer protocol, which describes an array in host memory in a fraction of the time that DLPack takes.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    marker::PhantomData,
    slice,
};

use polygemm::DType;
use pyo3::{
    ffi::{PyErr_Clear, PyObject},
    prelude::*,
};

/// `Py_buffer`. PyO3 declares it for the stable ABI only from Python 3.11 on, but 3.10 has the same one.
#[repr(C)]
struct Raw {
    data: *mut c_void,
    _object: *mut PyObject,
    _bytes: isize,
    item_bytes: isize,
    read_only: c_int,
    rank: c_int,
    format: *const c_char,
    shape: *const isize,
    strides: *const isize,
    _suboffsets_and_internal: [usize; 2],
}

/// `PyBUF_RECORDS_RO`: the format, the shape and the strides.
const RECORDS: c_int = 0x1c;

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut PyObject, buffer: *mut Raw, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut Raw);
}

/// An export, which keeps its memory valid. It is boxed because an exporter may point into it.
pub(crate) struct Buffer<'py>(Box<Raw>, PhantomData<Python<'py>>);

impl<'py> Buffer<'py> {
    /// An object's buffer, if it gives one.
    #[inline]
    pub(crate) fn of(object: &Bound<'py, PyAny>) -> Option<Self> {
        let mut raw = Box::new_uninit();
        // SAFETY: the thread is attached, and success fills the buffer.
        unsafe {
            if PyObject_GetBuffer(object.as_ptr(), raw.as_mut_ptr(), RECORDS) == 0 {
                return Some(Self(raw.assume_init(), PhantomData));
            }
            PyErr_Clear();
        }
        None
    }

    /// The type, if it is one of polygemm's, in the host's byte order.
    #[inline]
    pub(crate) fn dtype(&self) -> Option<DType> {
        // SAFETY: the format was asked for.
        match (unsafe { CStr::from_ptr(self.0.format) }.to_bytes(), self.0.item_bytes) {
            (b"f" | b"=f", 4) => Some(DType::F32),
            (b"d" | b"=d", 8) => Some(DType::F64),
            (b"e" | b"=e", 2) => Some(DType::F16),
            (b"b" | b"=b", 1) => Some(DType::I8),
            (b"i" | b"=i", 4) => Some(DType::I32),
            (b"l" | b"q" | b"=q", 8) => Some(DType::I64),
            _ => None,
        }
    }

    /// Each axis's length, and its stride in bytes.
    #[inline]
    pub(crate) fn axes(&self) -> [&[isize]; 2] {
        let Raw { rank, shape, strides, .. } = *self.0;
        if rank == 0 {
            return [&[]; 2];
        }
        // SAFETY: both were asked for, so they have an entry for each axis.
        [shape, strides].map(|axes| unsafe { slice::from_raw_parts(axes, rank as usize) })
    }

    pub(crate) fn data(&self) -> *const c_void {
        self.0.data
    }

    pub(crate) fn is_read_only(&self) -> bool {
        self.0.read_only != 0
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: the buffer was filled, and its lifetime shows that the thread is attached.
        unsafe { PyBuffer_Release(&raw mut *self.0) }
    }
}
