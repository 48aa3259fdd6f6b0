//! The tuner, on a scripted GPU and on the CPU; and workload files.

mod damage;
mod files;
mod mock;
mod round_trip;
mod search;
mod workloads;

use std::{path::Path, time::Duration};

use polygemm::{
    Call, Device, Gemm, MatMut, MatRef,
    tune::{Mode, Settings},
};

const AB: [f32; 4] = [19.0, 22.0, 43.0, 50.0];

/// The device, with a budget that even a busy host does not use up.
fn with_tuning(device: Device, mode: Mode, results: Option<&Path>) -> Device {
    // Warnings now go to a logger, and there is none. The tests read them from the tuner's statistics.
    log::set_max_level(log::LevelFilter::Warn);
    let (budget, results) = (Duration::from_secs(600), results.map(Path::to_owned));
    device.set_tuning(Settings { mode, budget, results, record: None });
    device
}

/// Checks that a 2 x 2 product is right, and returns its kernel.
fn run_ab(device: &Device) -> String {
    let stream = device.stream();
    let (a, b) = (stream.upload(&[1.0f32, 2.0, 3.0, 4.0]).unwrap(), stream.upload(&[5.0f32, 6.0, 7.0, 8.0]).unwrap());
    let mut out = stream.upload(&[f32::NAN; 4]).unwrap();
    let mut call = Gemm::new(square(&a), square(&b), MatMut::new(&mut out, [2, 2]).unwrap());
    call.run(&stream).unwrap();
    let plan = call.plan(&stream).unwrap();
    assert_eq!(stream.download(&out).unwrap(), AB);
    plan.kernel().to_owned()
}

fn square(buffer: &polygemm::Buffer<f32>) -> MatRef<'_, f32> {
    MatRef::new(buffer, [buffer.len().isqrt(); 2]).unwrap()
}

/// A case of the one row of a workload.
fn case(device: &Device, workload: &str) -> polygemm::workload::Case {
    let problem = polygemm::workload::parse(workload.as_bytes()).unwrap()[0].problem;
    polygemm::workload::Case::new(&device.stream(), problem).unwrap()
}

/// A case of a packed f32 product.
fn product(device: &Device, [m, n, k]: [usize; 3]) -> polygemm::workload::Case {
    case(device, &format!("m,n,k,layout,in\n{m},{n},{k},nn,f32"))
}
