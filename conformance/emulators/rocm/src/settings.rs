//! The emulated devices, and the planted fault.

use std::{env, sync::LazyLock};

use crate::units::Unit;

/// The target of each device.
pub(crate) static DEVICES: LazyLock<Vec<String>> = LazyLock::new(|| {
    let list = env::var("POLYGEMM_EMULATOR_DEVICE").unwrap_or("gfx942".into());
    list.split(',').map(|target| target.trim().to_lowercase()).filter(|target| !target.is_empty()).collect()
});

/// The targets that the emulated compiler knows, with their matrix units.
pub(crate) const TARGETS: [(&std::ffi::CStr, Option<Unit>); 7] = [
    (c"amdgcn-amd-amdhsa--gfx803", None),
    (c"amdgcn-amd-amdhsa--gfx906", None),
    (c"amdgcn-amd-amdhsa--gfx90a", Some(Unit::Cdna2)),
    (c"amdgcn-amd-amdhsa--gfx942", Some(Unit::Cdna3)),
    (c"amdgcn-amd-amdhsa--gfx1030", None),
    (c"amdgcn-amd-amdhsa--gfx1100", Some(Unit::Rdna3)),
    (c"amdgcn-amd-amdhsa--gfx1201", Some(Unit::Rdna4)),
];

/// A target's matrix unit. An unknown target ends the process, as it does in the real compiler.
pub(crate) fn unit_of(target: &str) -> Option<Unit> {
    let known = TARGETS.iter().find(|(name, _)| name.to_bytes().ends_with(format!("--{target}").as_bytes()));
    known.unwrap_or_else(|| panic!("the compiler was given {target}, which it does not know")).1
}

/// Lanes in a wave of a target.
pub(crate) fn wave_of(target: &str) -> usize {
    if target.starts_with("gfx1") { 32 } else { 64 }
}

/// A mistake of the back end's that the emulator acts out, to show that it would be noticed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fault {
    None,
    /// Neighbouring lanes supply each other's rows to the matrix unit.
    Lanes,
    /// The matrix kernel lacks the barrier between its steps.
    Barrier,
    /// rocBLAS is told of one term too few.
    Rocblas,
    /// Adding atomically to a 32-bit word does nothing.
    Atomics,
}

pub(crate) static FAULT: LazyLock<Fault> =
    LazyLock::new(|| match env::var("POLYGEMM_EMULATOR_FAULT").unwrap_or_default().as_str() {
        "" => Fault::None,
        "lanes" => Fault::Lanes,
        "barrier" => Fault::Barrier,
        "rocblas" => Fault::Rocblas,
        "atomics" => Fault::Atomics,
        other => panic!("POLYGEMM_EMULATOR_FAULT is {other:?}, and not lanes, barrier, rocblas or atomics"),
    });

impl Fault {
    /// Kernel source with the fault in it.
    pub(crate) fn plant(self, source: &str) -> String {
        match self {
            Self::Lanes => source.replace("supplied_row(lane())", "supplied_row(lane() ^ 1)"),
            Self::Barrier => source.replace("sync_block();  // The stages change places.", ""),
            Self::Atomics => source.replace(
                "u32 value) { return __hip_atomic_fetch_add(at, value,",
                "u32) { return __hip_atomic_fetch_add(at, 0,",
            ),
            Self::None | Self::Rocblas => source.into(),
        }
    }
}
