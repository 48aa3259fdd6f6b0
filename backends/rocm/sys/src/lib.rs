//! The parts of ROCm 6 and 7 that polygemm uses. They are loaded at run time, so building needs no SDK.
//!
//! The script `generate`, beside this crate's manifest, makes the modules from AMD's headers.

#![allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::restriction)]

pub mod comgr;
pub mod hip;
pub mod hiprtc;
pub mod rocblas;
pub mod rocblas_beta;
