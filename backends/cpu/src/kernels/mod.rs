//! The inner loops, written once over [`Isa`](crate::simd::Isa), and the [`Engine`]s that they are compiled into.

mod activation;
#[cfg(target_arch = "x86_64")]
mod amx;
mod dot;
mod engine;
mod finish;
mod mac;
mod matrix;
mod pack;
mod pool;
mod sum;
mod sweep;
mod tile;

pub(crate) use activation::activate;
pub(crate) use engine::{Engine, Sizes, engines};
pub(crate) use finish::Epilogue;
pub(crate) use matrix::{Matrix, copy_strided};
pub(crate) use pack::Pack;
pub(crate) use pool::Bag;
pub(crate) use sweep::{Places, Run, Segment, Store, Sweep, TileKernel};
