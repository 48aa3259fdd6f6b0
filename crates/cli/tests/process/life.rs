//! Threads and processes that end while the library is in use.

use std::{process, thread};

use polygemm::{Buffer, Call, Device, Gemm, MatMut, MatRef, Stream};

use crate::in_own_process;

/// Queues a product that is large enough to use every thread. Each element of its result is 128.
fn queue_product(stream: &Stream) -> Buffer<f32> {
    let (ones, mut out) = (stream.upload(&[1.0f32; 128 * 128]).unwrap(), stream.zeros(128 * 128).unwrap());
    let ones = MatRef::new(&ones, [128, 128]).unwrap();
    Gemm::new(ones, ones, MatMut::new(&mut out, [128, 128]).unwrap()).run(stream).unwrap();
    out
}

#[test]
fn a_hundred_threads_each_open_compute_and_close() {
    in_own_process("life::a_hundred_threads_each_open_compute_and_close", || {
        let work = || {
            let stream = Device::from_env().unwrap().stream();
            assert_eq!(stream.download(&queue_product(&stream)).unwrap(), [128.0; 128 * 128]);
        };
        // A GPU's context takes a second to make, so there one is kept.
        let _kept = Some(Device::from_env().unwrap()).filter(|device| !device.has_host_memory());
        (0..100).for_each(|_| thread::spawn(work).join().unwrap());
    });
}

#[test]
fn a_process_exits_with_work_queued() {
    in_own_process("life::a_process_exits_with_work_queued", || {
        let stream = Device::from_env().unwrap().stream();
        let _queued: Vec<_> = (0..20).map(|_| queue_product(&stream)).collect();
        process::exit(0);
    });
}
