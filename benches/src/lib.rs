//! polygemm's workloads, and the harness that checks and times them beside other libraries.
//!
//! It uses only polygemm's public API. `polygemm bench` is its command line.

mod cache;
mod chart;
mod harness;
mod overhead;
pub mod peers;
mod report;

pub use chart::chart;
pub use harness::{Harness, Prepared};
pub use overhead::{Overhead, overhead};
use polygemm::{Device, workload::Row};
pub use report::{Candidate, Measurement, Summary, label, summarise};

/// A short selection of all four ops, sized for the device.
pub fn tour(device: &Device) -> polygemm::Result<Vec<Row>> {
    let is_emulated = device.is_emulated();
    polygemm::workload::parse(match () {
        () if is_emulated => include_bytes!("../workloads/tour-emulated.csv"),
        () if device.has_host_memory() => include_bytes!("../workloads/tour-cpu.csv"),
        () => include_bytes!("../workloads/tour-gpu.csv"),
    })
}
