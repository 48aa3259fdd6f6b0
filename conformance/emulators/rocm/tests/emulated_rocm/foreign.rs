//! An application's own memory, streams and graphs, used in the way of PyTorch.

use std::ptr;

use polygemm::{Bsr, BsrAddmm, Call, DType, Device, Dyn, Gemm, Handle, MatMut, MatRef};
use polygemm_hip_sys::hip::*;

use crate::{DEVICE, hip, matrix_and_square, passes};

const SIDE: usize = 32;
const BYTES: usize = SIDE * SIDE * 4;

#[test]
#[ignore = "needs the ROCm emulator"]
fn the_per_thread_stream_is_refused() {
    passes(&[(DEVICE, "gfx942")], || {
        // SAFETY: this is `hipStreamPerThread`, which is always live.
        let imported = unsafe { Device::open("rocm")?.import_stream(Handle(ptr::without_provenance_mut(2))) };
        assert!(matches!(imported, Err(polygemm::Error::Unsupported(_))));
        Ok(())
    });
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn first_calls_can_be_captured_in_the_applications_graph() {
    // SAFETY: each allocation holds one matrix, and every handle lives to the end.
    passes(&[(DEVICE, "gfx1100,gfx942")], || unsafe {
        let (hip, device, [matrix, square]) = (hip(), Device::open("rocm:1")?, matrix_and_square::<f32>(SIDE));
        let (mut native, mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let ok = |status| assert_eq!(status, hipSuccess);
        ok(hip.hipSetDevice(1));
        ok(hip.hipStreamCreateWithFlags(&raw mut native, hipStreamNonBlocking));
        let [input, dense_out, sparse_out] = [(); 3].map(|()| {
            let mut memory = ptr::null_mut();
            ok(hip.hipMalloc(&raw mut memory, BYTES));
            memory
        });
        ok(hip.hipMemcpyAsync(input, matrix.as_ptr().cast(), BYTES, hipMemcpyDefault, native));
        let sparse = Bsr::from_dense(&device.stream(), [SIDE; 2], [4, 4], &matrix)?;
        device.stream().synchronize()?;
        let values = MatRef::<Dyn>::from_raw(
            &device,
            DType::F32,
            sparse.values().as_ptr().cast(),
            [sparse.pattern().blocks(), 4, 4],
            [16, 4, 1],
        )?;
        let pattern =
            polygemm::BsrPattern::new(&device, [SIDE; 2], [4, 4], sparse.pattern().crow(), sparse.pattern().col())?;

        // The calls compile, allocate and check their kernels during the capture, from a thread on another device.
        ok(hip.hipSetDevice(0));
        let stream = device.import_stream(Handle(native.cast()))?;
        let view = MatRef::<Dyn>::from_raw(&device, DType::F32, input, [SIDE; 2], [SIDE as isize, 1])?;
        let out = |memory| MatMut::<Dyn>::from_raw(&device, DType::F32, memory, [SIDE; 2], [SIDE as isize, 1]);
        ok(hip.hipStreamBeginCapture(native, hipStreamCaptureModeGlobal));
        Gemm::new(view, view, out(dense_out)?).run(&stream)?;
        BsrAddmm::from_parts(&pattern, values, view, out(sparse_out)?).run(&stream)?;
        ok(hip.hipStreamEndCapture(native, &raw mut graph));
        let mut current = -1;
        ok(hip.hipGetDevice(&raw mut current));
        assert_eq!(current, 0);

        // The executable graph alone must keep the workspace and the sparse indices alive.
        ok(hip.hipSetDevice(1));
        ok(hip.hipGraphInstantiateWithFlags(&raw mut executable, graph, 0));
        ok(hip.hipGraphDestroy(graph));
        drop((pattern, stream));
        device.stream().zeros::<u8>(1)?;
        ok(hip.hipGraphLaunch(executable, native));
        for memory in [dense_out, sparse_out] {
            let mut found = vec![0f32; SIDE * SIDE];
            ok(hip.hipMemcpyAsync(found.as_mut_ptr().cast(), memory, BYTES, hipMemcpyDefault, native));
            ok(hip.hipStreamSynchronize(native));
            assert!(found == square);
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn freed_memory_is_reused_only_by_its_stream_and_makes_room() {
    passes(&[], || {
        let device = Device::open("rocm")?;
        let (first, second) = (device.new_stream()?, device.new_stream()?);
        let address = first.zeros::<u8>(1000)?.as_ptr();
        assert_ne!(second.zeros::<u8>(1000)?.as_ptr(), address);
        assert_eq!(first.zeros::<u8>(1000)?.as_ptr(), address);
        // The device has 4 GiB, so the second buffer fits only once the first is really freed.
        // SAFETY: nothing reads the buffers.
        [400 << 20, 3900 << 20].into_iter().try_for_each(|bytes| unsafe { first.uninitialized::<u8>(bytes) }.map(drop))
    });
}
