//! Devices and streams.

use std::{
    ffi::{CStr, CString, c_char, c_void},
    ptr,
};

use polygemm::{Device, Handle, Stream};

use crate::status::{create, destroy, given, guard, polygemm_status, terminated};

/// An open CPU or GPU.
pub struct polygemm_device(Device, CString);

/// A queue of work on one device. On the CPU every call finishes before it returns.
pub struct polygemm_stream(pub(crate) Stream);

/// Opens "auto", "cpu", "cuda:1" or any other value that POLYGEMM_BACKEND takes; with null, that variable's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_device_open(
    choice: *const c_char,
    device: *mut *mut polygemm_device,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        create("device", device, || {
            let device = if choice.is_null() {
                Device::from_env()
            } else {
                Device::open(&CStr::from_ptr(choice).to_string_lossy())
            }?;
            let name = terminated(&device.to_string());
            Ok(polygemm_device(device, name))
        })
    }
}

/// Lets go of a device. What was made from it stays usable.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_device_close(device: *mut polygemm_device) {
    // SAFETY: see the crate's documentation.
    unsafe { destroy(device) }
}

/// A text such as "cuda:0 (NVIDIA H200)", valid until the device is closed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_device_name(device: *const polygemm_device) -> *const c_char {
    // SAFETY: see the crate's documentation.
    unsafe { device.as_ref() }.map_or(c"".as_ptr(), |device| device.1.as_ptr())
}

/// Whether the device works on ordinary host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_device_has_host_memory(device: *const polygemm_device) -> bool {
    // SAFETY: see the crate's documentation.
    unsafe { device.as_ref() }.is_some_and(|device| device.0.has_host_memory())
}

/// Makes a stream whose work may overlap that of others.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_stream_create(
    device: *const polygemm_device,
    stream: *mut *mut polygemm_stream,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe { create("stream", stream, || given("device", device)?.0.new_stream().map(polygemm_stream)) }
}

/// Adopts a vendor's stream of this device, such as a cudaStream_t, which must outlive the result and its buffers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_stream_import(
    device: *const polygemm_device,
    native: *mut c_void,
    stream: *mut *mut polygemm_stream,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        create("stream", stream, || given("device", device)?.0.import_stream(Handle(native)).map(polygemm_stream))
    }
}

/// The vendor's stream, for queueing one's own kernels; null on the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_stream_native(stream: *const polygemm_stream) -> *mut c_void {
    // SAFETY: see the crate's documentation.
    unsafe { stream.as_ref() }.map_or(ptr::null_mut(), |stream| stream.0.native().0)
}

/// Waits for all that is queued on a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_stream_synchronize(stream: *const polygemm_stream) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe { given("stream", stream) }?.0.synchronize())
}

/// Makes later work on `stream` wait for all that is now queued on `other`, of the same device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_stream_wait(
    stream: *const polygemm_stream,
    other: *const polygemm_stream,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe { given("stream", stream)?.0.wait(&given("other", other)?.0.record()?) })
}

/// Lets go of a stream. Queued work still completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_stream_destroy(stream: *mut polygemm_stream) {
    // SAFETY: see the crate's documentation.
    unsafe { destroy(stream) }
}
