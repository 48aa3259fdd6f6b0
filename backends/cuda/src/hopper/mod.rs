//! What the kernels for Hopper's copy engine (TMA) and matrix instruction (wgmma) share.

mod tensor;

use polygemm_gpu::{Caps, Source, source};
pub use tensor::{Axis, Tensor, TensorMap};

/// Barriers, clusters and TMA.
pub const HOPPER: Source = source!("hopper.cuh");
/// The matrix instruction. It follows [`PRODUCT`](polygemm_gpu::params::PRODUCT), and needs `IN_TYPE` defined.
pub const WGMMA: Source = source!("wgmma.cuh");

/// Whether the device has wgmma, which neither older nor newer ones have.
pub fn is_hopper(caps: &Caps) -> bool {
    caps.architecture == "sm_90a"
}
