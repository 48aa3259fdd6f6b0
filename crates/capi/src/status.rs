//! Statuses and error texts, and the guard that keeps panics from crossing into C.

use std::{
    cell::RefCell,
    ffi::{CString, c_char},
    panic::{AssertUnwindSafe, catch_unwind},
};

use polygemm::{Error, Result, Status};

/// How a call ended.
#[repr(u32)]
pub enum polygemm_status {
    /// Success.
    POLYGEMM_OK = 0,
    /// An operand's shape does not fit.
    POLYGEMM_BAD_SHAPE = 1,
    /// An operand's type does not fit.
    POLYGEMM_BAD_TYPE = 2,
    /// An operand is on another device.
    POLYGEMM_BAD_DEVICE = 3,
    /// An output overlaps itself or an operand.
    POLYGEMM_OVERLAP = 4,
    /// An index or key is out of range or out of order.
    POLYGEMM_BAD_INDEX = 5,
    /// Any other bad argument.
    POLYGEMM_INVALID = 6,
    /// An allocation was refused.
    POLYGEMM_OUT_OF_MEMORY = 7,
    /// This device does not serve the request.
    POLYGEMM_UNSUPPORTED = 8,
    /// A driver, device or library cannot be had.
    POLYGEMM_UNAVAILABLE = 9,
    /// A plug-in cannot be loaded.
    POLYGEMM_PLUGIN = 10,
    /// The driver or the back end failed.
    POLYGEMM_BACKEND = 11,
}

impl From<Status> for polygemm_status {
    fn from(status: Status) -> Self {
        match status {
            Status::Ok => Self::POLYGEMM_OK,
            Status::Shape => Self::POLYGEMM_BAD_SHAPE,
            Status::Type => Self::POLYGEMM_BAD_TYPE,
            Status::Device => Self::POLYGEMM_BAD_DEVICE,
            Status::Overlap => Self::POLYGEMM_OVERLAP,
            Status::Index => Self::POLYGEMM_BAD_INDEX,
            Status::Invalid => Self::POLYGEMM_INVALID,
            Status::OutOfMemory => Self::POLYGEMM_OUT_OF_MEMORY,
            Status::Unsupported => Self::POLYGEMM_UNSUPPORTED,
            Status::Unavailable => Self::POLYGEMM_UNAVAILABLE,
            Status::Plugin => Self::POLYGEMM_PLUGIN,
            Status::Backend => Self::POLYGEMM_BACKEND,
        }
    }
}

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's latest failed call failed. The text is valid until its next failure.
#[unsafe(no_mangle)]
pub extern "C" fn polygemm_last_error() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn polygemm_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

pub(crate) fn terminated(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

/// Runs a function's body, and turns its error or panic into a status and a text.
#[inline]
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> polygemm_status {
    let result =
        catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|_| Err(Error::Backend("polygemm panicked".into())));
    let Err(error) = result else { return polygemm_status::POLYGEMM_OK };
    // While the thread is being torn down there is nowhere to keep the text.
    let _ = LAST_ERROR.try_with(|text| text.replace(terminated(&error.to_string())));
    error.status().into()
}

/// What a pointer argument points at.
#[inline]
pub(crate) unsafe fn given<'a, T>(name: &'static str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: see the crate's documentation.
    unsafe { pointer.as_ref() }.ok_or_else(|| Error::invalid(name, "it is null"))
}

/// An array argument, which may be null if it is empty.
pub(crate) unsafe fn given_array<'a, T>(name: &'static str, pointer: *const T, len: usize) -> Result<&'a [T]> {
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(Error::invalid(name, format!("no array has {len} such elements")));
    }
    // SAFETY: see the crate's documentation.
    unsafe { Ok(if len == 0 { &[] } else { std::slice::from_raw_parts(given(name, pointer).map(|_| pointer)?, len) }) }
}

/// Makes a handle and stores it through `place`, which holds null after a failure.
pub(crate) unsafe fn create<T>(
    name: &'static str,
    place: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        given(name, place)?;
        *place = std::ptr::null_mut();
        *place = Box::into_raw(Box::new(make()?));
        Ok(())
    })
}

/// Drops a handle from [`create`], unless it is null.
pub(crate) unsafe fn destroy<T>(handle: *mut T) {
    guard(|| {
        // SAFETY: see the crate's documentation.
        drop((!handle.is_null()).then(|| unsafe { Box::from_raw(handle) }));
        Ok(())
    });
}
