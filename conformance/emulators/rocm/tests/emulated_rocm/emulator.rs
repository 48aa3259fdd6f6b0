//! The emulator is as strict as it claims.

use std::{ffi::CString, os::unix::process::ExitStatusExt, ptr};

use polygemm::Device;
use polygemm_hip_sys::{hip::*, hiprtc::*};

use crate::{hip, isolated, passes};

#[test]
#[ignore = "needs the ROCm emulator"]
fn the_host_cannot_touch_device_memory() {
    let ended = isolated(tempfile::tempdir().unwrap().path(), &[], || {
        let buffer = Device::open("rocm")?.stream().upload(&[1u8])?;
        // SAFETY: none; this process is there to be ended by the read.
        unsafe { buffer.as_ptr().read_volatile() };
        Ok(())
    });
    assert_eq!(ended.status.signal(), Some(libc::SIGSEGV), "{}", ended.said);
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn work_waits_until_its_own_stream_is_synchronised() {
    // SAFETY: the memory holds the byte, and the streams live to the end.
    passes(&[], || unsafe {
        let (hip, mut memory, mut streams) = (hip(), ptr::null_mut(), [ptr::null_mut(); 2]);
        streams.iter_mut().for_each(|stream| _ = hip.hipStreamCreateWithFlags(stream, hipStreamNonBlocking));
        hip.hipHostMalloc(&raw mut memory, 1, 0);
        hip.hipMemsetAsync(memory, 7, 1, streams[1]);
        let seen = streams.map(|stream| (hip.hipStreamSynchronize(stream), *memory.cast::<u8>()));
        assert_eq!(seen, [(hipSuccess, 0xff), (hipSuccess, 7)]);
        Ok(())
    });
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn illegal_launches_are_refused() {
    let source = "#define THREADS 64\nextern \"C\" __global__ void some(unsigned lanes) { if (threadIdx.x < lanes) __syncthreads(); }";
    // SAFETY: each pointer is to room for the answer, and the kernel touches no memory.
    let said = passes(&[], || unsafe {
        let (hip, rtc, none) = (hip(), Hiprtc::new("libhiprtc.so.7").unwrap(), ptr::null_mut());
        let (mut program, mut module, mut function, mut bytes) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut(), 0);
        let source = CString::new(source).unwrap();
        rtc.hiprtcCreateProgram(&raw mut program, source.as_ptr(), c"some".as_ptr(), 0, none, none);
        assert_eq!(rtc.hiprtcCompileProgram(program, 1, &mut c"--offload-arch=gfx942".as_ptr()), HIPRTC_SUCCESS);
        rtc.hiprtcGetCodeSize(program, &raw mut bytes);
        let mut code = vec![0; bytes];
        rtc.hiprtcGetCode(program, code.as_mut_ptr());
        hip.hipModuleLoadData(&raw mut module, code.as_ptr().cast());
        assert_eq!(hip.hipModuleGetFunction(&raw mut function, module, c"some".as_ptr()), hipSuccess);
        let launch = |blocks, threads, mut lanes: u32| {
            let (stream, parameters) = (ptr::null_mut(), &mut (&raw mut lanes).cast());
            match hip.hipModuleLaunchKernel(
                function,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                parameters,
                ptr::null_mut(),
            ) {
                0 => hip.hipStreamSynchronize(stream),
                refusal => refusal,
            }
        };
        assert_eq!(launch(2, 64, 64), hipSuccess);
        assert_eq!([launch(0, 64, 64), launch(1 << 26, 64, 64)], [hipErrorInvalidConfiguration; 2]);
        assert_eq!([launch(1, 128, 128), launch(1, 64, 10)], [hipErrorLaunchFailure; 2]);
        Ok(())
    });
    assert!(said.contains("launch bound") && said.contains("only some lanes"), "{said}");
}
