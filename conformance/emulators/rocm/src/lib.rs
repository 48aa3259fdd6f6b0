//! HIP, hiprtc, comgr and rocBLAS in one library for tests. It runs unchanged kernel source on the host.
//!
//! Work is put off until something waits for it, device memory is out of the host's reach, and a call that breaks a
//! rule fails with the reason on standard error. `conformance/emulate rocm COMMAND...` puts it in place.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `POLYGEMM_EMULATOR_DEVICE` | The devices' targets, as a comma list; `gfx942` by default |
//! | `POLYGEMM_EMULATOR_FAULT` | A fault to plant: `lanes`, `barrier`, `rocblas` or `atomics` |
//! | `POLYGEMM_EMULATOR_CACHE` | A folder for compiled kernels |
//!
//! Every exported function keeps the contract of AMD's function of that name, which is why its unsafe code is sound.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]
#![allow(non_snake_case, non_upper_case_globals, reason = "the names are AMD's")]

/// Exports functions, and checks each one's type against the generated bindings.
macro_rules! exports {
    ($table:ty => $result:ty; $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe, clippy::redundant_closure_call, reason = "every body is treated alike")]
        unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            // SAFETY: see the crate's documentation.
            (|| -> Result<(), $result> { unsafe { $body; } Ok(()) })().err().unwrap_or(0)
        }
        const _: fn(&$table) = |table| _ = [table.$name, $name];
    )*};
}

mod compiler;
mod hip;
mod lanes;
mod machine;
mod memory;
mod rocblas;
mod settings;
mod units;

/// Says which rule a call broke, and gives the status for it.
fn refuse<T>(status: u32, rule: impl std::fmt::Display) -> Result<T, u32> {
    eprintln!("emulated ROCm: {rule}");
    Err(status)
}

/// Refuses a call unless it keeps a rule.
fn require(kept: bool, status: u32, rule: &str) -> Result<(), u32> {
    if kept { Ok(()) } else { refuse(status, rule) }
}
