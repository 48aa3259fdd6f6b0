//! What all GPU back ends share.
//!
//! A vendor implements [`Driver`]. [`Gpu`] makes a back end of it, with a kernel cache, a workspace for each stream and
//! the [`portable`] kernels, which serve every problem.

pub mod check;
mod device;
mod disk_cache;
mod driver;
pub mod graphs;
pub mod library;
pub mod params;
pub mod portable;
mod program;
mod resident;
pub mod tiles;
mod workspace;

pub use check::Checked;
pub use device::Gpu;
pub use disk_cache::DiskCache;
pub use driver::{Caps, Driver, Grid};
pub use program::{Program, Source};
pub use resident::Resident;
pub use workspace::{COUNTER_BYTES, WORKSPACE_LIMIT, Workspace, refuse_per_thread_stream};
