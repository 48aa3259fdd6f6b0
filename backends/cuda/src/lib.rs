//! polygemm's back end for NVIDIA GPUs of compute capability 8.0 and newer, on CUDA 12 or 13.
//!
//! It builds with no toolkit. At run time it needs the driver and NVRTC, and uses cuBLASLt if that is installed.

mod api;
mod cache;
mod context;
mod cublaslt;
mod dense;
mod driver;
mod families;
mod hopper;
mod libraries;
mod nvrtc;
mod runtime;
mod sparse;
mod streaming;

pub use driver::{Cuda, Function};
pub use families::programs;
pub use libraries::open as open_library;
pub use nvrtc::{Compiled, Nvrtc};

/// The back end.
pub type Backend = polygemm_gpu::Gpu<Cuda>;
