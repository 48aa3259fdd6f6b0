//! What polygemm and its back ends share: the ops as data, the errors and the plug-in table.
//!
//! A back end implements [`Backend`], lists its kernel [`Family`]s in a [`Registry`], and turns that into the C table
//! with [`abi::table`]. The host validates everything before it calls the table, so a back end reports only what the
//! host could not foresee.

pub mod abi;
mod backend;
mod dtype;
pub mod environment;
mod error;
mod family;
pub mod ops;
mod schedules;

pub use backend::{Backend, DeviceInfo, Direction, Handle, MemoryKind, Runtime};
pub use dtype::{DType, Element};
pub use error::{Error, Result, Status};
pub use family::{Family, Kernel, Offer, Registry, Request, rank};
pub use half::{bf16, f16};
pub use schedules::Schedules;
