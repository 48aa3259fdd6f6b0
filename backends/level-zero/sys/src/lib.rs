//! The parts of Level Zero that polygemm uses. [`Loader`] opens the library at run time, so building needs no SDK.
//!
//! The script `generate`, beside this crate's manifest, makes the bindings from Intel's headers.

#[allow(missing_docs, nonstandard_style, unsafe_op_in_unsafe_fn, clippy::all, clippy::restriction)]
mod bindings;

pub use bindings::*;
