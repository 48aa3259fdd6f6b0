//! The conformance suite that every polygemm back end and kernel must pass. `polygemm conform` is its command.
//!
//! A [`Case`] is a name and a [`Check`]. [`run`] asks the device which kernels serve each case, spreads the kernels
//! over the cases, and has worker processes force them one by one, so that a crash or a hang fails only its case. A
//! worker is any program that calls [`serve`].
//!
//! The suite uses only polygemm's public API, and its oracle shares no code with any back end.

mod cache;
mod cases;
mod check;
mod files;
mod layout;
mod lookup;
mod memory;
mod number;
mod placement;
mod product;
mod report;
mod run;
mod tensor;
mod words;

pub use check::{Case, Check, DEFAULT_KERNEL, Fault, Profile, Scenario, Session};
pub use report::{CaseReport, DeviceReport, Failure, KernelReport, Report, Status};
pub use run::{Observer, Options, run, serve};
