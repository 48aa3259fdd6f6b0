//! The Level Zero back end on the emulated driver, where the conformance suite does not reach. Run these with
//! `conformance/emulate level-zero cargo test --test level_zero -- --ignored`.

mod faults;
mod kernels;
mod product;
mod runtime;

use polygemm::{Device, Stream};

/// The emulated devices: sub-groups of 16 with block loads, sub-groups of 8, and no matrix units.
const WIDE: usize = 0;
const NARROW: usize = 1;
const PLAIN: usize = 2;

fn stream(ordinal: usize) -> Stream {
    let device = Device::open(&format!("level-zero:{ordinal}")).unwrap();
    assert_eq!(device.facts()["emulated"], "true");
    device.new_stream().unwrap()
}
