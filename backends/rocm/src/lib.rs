//! polygemm's back end for AMD GPUs, on ROCm 6 or 7 under Linux.
//!
//! It builds with no SDK. At run time it needs the HIP runtime and hiprtc, and uses rocBLAS if that is installed.
//! It is verified by compiler and emulation and not on hardware, so every kernel passes a check before its first use.

mod api;
mod driver;
mod graphs;
mod hiprtc;
mod libraries;
mod matrix;
mod rocblas;
mod runtime;
mod spares;

pub use driver::{Function, Rocm};
pub use hiprtc::Compiler;
pub use matrix::Unit;

/// The back end.
pub type Backend = polygemm_gpu::Gpu<Rocm>;
