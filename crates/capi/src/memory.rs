//! Buffers and copies.

use std::{ffi::c_void, ptr, slice};

use polygemm::Buffer;

use crate::{
    runtime::polygemm_stream,
    status::{create, destroy, given, given_array, guard, polygemm_status},
};

/// Memory that polygemm allocated. Ops take any memory of their device, so using this is optional.
pub struct polygemm_buffer(Buffer<u8>);

/// Allocates zeroed device memory, aligned to 64 bytes or more, for use in the order of `stream`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_buffer_create(
    stream: *const polygemm_stream,
    bytes: usize,
    buffer: *mut *mut polygemm_buffer,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { create("buffer", buffer, || given("stream", stream)?.0.zeros(bytes).map(polygemm_buffer)) }
}

/// Allocates zeroed host memory that the device can reach too, through the same pointer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_buffer_create_pinned(
    stream: *const polygemm_stream,
    bytes: usize,
    buffer: *mut *mut polygemm_buffer,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { create("buffer", buffer, || given("stream", stream)?.0.pinned(bytes).map(polygemm_buffer)) }
}

/// The buffer's address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_buffer_data(buffer: *const polygemm_buffer) -> *mut c_void {
    // SAFETY: see the crate's documentation.
    unsafe { buffer.as_ref() }.map_or(ptr::null_mut(), |buffer| buffer.0.as_ptr().cast())
}

/// Frees a buffer after the work queued on the stream that made it. If other streams have used it, call
/// polygemm_stream_wait first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_buffer_destroy(buffer: *mut polygemm_buffer) {
    // SAFETY: see the crate's documentation.
    unsafe { destroy(buffer) }
}

/// Copies from the host to the device, after the stream's queued work, and waits for the copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_upload(
    stream: *const polygemm_stream,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        given("stream", stream)?.0.write_raw(checked("to", to, bytes)?, given_array("from", from.cast(), bytes)?)
    })
}

/// Copies from the device to the host, after the stream's queued work, and waits for the copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_download(
    stream: *const polygemm_stream,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        let data = slice::from_raw_parts_mut(checked("to", to, bytes)?, bytes);
        given("stream", stream)?.0.read_raw(checked("from", from, bytes)?, data)
    })
}

/// Queues a copy between two disjoint ranges of device or pinned memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_copy(
    stream: *const polygemm_stream,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        given("stream", stream)?.0.copy_raw(checked("from", from, bytes)?, checked("to", to, bytes)?, bytes)
    })
}

/// An address that is not null. It is only looked at, since it may be the device's.
fn checked(name: &'static str, address: *const c_void, bytes: usize) -> polygemm::Result<*mut u8> {
    match bytes {
        0 => Ok(ptr::dangling_mut()),
        _ if address.is_null() || bytes > isize::MAX as usize => {
            Err(polygemm::Error::invalid(name, format!("{address:?} is no address of {bytes} bytes")))
        }
        _ => Ok(address.cast_mut().cast()),
    }
}
