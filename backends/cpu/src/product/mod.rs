//! Gemm, BatchedGemm and BsrAddmm on an [`Engine`](crate::kernels::Engine): how a problem is cut up, and which way is
//! the fastest.

mod blocked;
mod blocking;
mod estimate;
mod families;
mod library;
mod operands;
mod pattern;
mod shape;
mod small;
mod tiling;
mod weights;

pub(crate) use families::register;
