//! Back ends, devices, streams and memory.

pub(crate) mod buffer;
mod choice;
pub(crate) mod device;
pub(crate) mod discovery;
pub(crate) mod event;
pub(crate) mod graph;
pub(crate) mod link;
pub(crate) mod stream;
pub(crate) mod usage;
