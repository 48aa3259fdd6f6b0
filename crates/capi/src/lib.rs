//! `libpolygemm`. It turns C's structs into views, and leaves all validation to `polygemm`.
//!
//! # Safety
//!
//! Every function has the contract at the top of the header: each pointer is null or valid for what its parameter
//! describes, and operands stay valid until the stream has passed the call. That is why its unsafe code is sound.

#![allow(non_camel_case_types, reason = "the names are C's")]
#![allow(clippy::missing_safety_doc, reason = "the crate states the one contract that all functions share")]

mod cache;
mod lookup;
mod matrix;
mod memory;
mod product;
mod runtime;
mod status;
