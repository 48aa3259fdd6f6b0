//! polygemm's back end for Intel GPUs.
//!
//! It builds with no SDK, and its kernels are embedded as SPIR-V, so at run time it needs only Intel's driver and the
//! Level Zero loader. It has been verified by compiler and emulation, and not on hardware.

mod api;
mod card;
mod context;
mod driver;
mod marks;
mod module;
mod runtime;
mod spirv;
mod streams;
mod xmx;

pub use driver::LevelZero;
pub use module::Function;
pub use spirv::Recipe;
pub use xmx::Units;

/// The back end.
pub type Backend = polygemm_gpu::Gpu<LevelZero>;

/// Every program that the back end can ask for.
pub fn programs() -> Vec<polygemm_gpu::Program> {
    let mut programs = polygemm_gpu::portable::programs();
    programs.extend([Units::Narrow, Units::Wide].into_iter().flat_map(Units::programs));
    programs
}
