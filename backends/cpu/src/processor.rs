//! What the host's processor is, and which instruction sets it has.

use std::sync::LazyLock;

/// A set of instructions that kernels are compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "the other levels are x86's"))]
pub(crate) enum Level {
    /// Whatever the compiler's target has.
    Portable,
    /// AVX2, FMA and F16C.
    Avx2,
    /// AVX-512 F, BW, DQ and VL, and BMI2.
    Avx512,
    /// AVX-512 with sums of four i8 products.
    Avx512Vnni,
    /// AVX-512 with sums of two bf16 products.
    Avx512Bf16,
    /// Tile registers for bf16 and i8, with both of the above.
    Amx,
}

impl Level {
    /// The name in kernels' names and in reports.
    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Amx => "amx",
        }
    }
}

/// Facts about the host's processor.
pub(crate) struct Processor {
    /// The product name.
    pub(crate) name: String,
    /// The levels that it and the operating system support, lowest first.
    pub(crate) levels: Vec<Level>,
    /// Bytes of each level of data cache, innermost first, if the processor tells.
    pub(crate) caches: Vec<usize>,
    /// Cycles for each load in a microkernel. Intel's cores split an instruction that loads from an indexed address.
    pub(crate) load_cycles: f64,
}

/// The host's processor.
pub(crate) static PROCESSOR: LazyLock<Processor> = LazyLock::new(detect);

#[cfg(not(target_arch = "x86_64"))]
fn detect() -> Processor {
    Processor {
        name: format!("{} processor", std::env::consts::ARCH),
        levels: vec![Level::Portable],
        caches: vec![],
        load_cycles: 0.55,
    }
}

#[cfg(target_arch = "x86_64")]
fn detect() -> Processor {
    use raw_cpuid::{CacheType, CpuId};

    macro_rules! has {
        ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
    }
    let cpuid = CpuId::new();
    let avx2 = has!("avx2", "fma", "f16c");
    let avx512 = avx2 && has!("avx512f", "avx512bw", "avx512dq", "avx512vl", "bmi2");
    let (vnni, bf16) = (avx512 && has!("avx512vnni"), avx512 && has!("avx512bf16"));
    let tiles = cpuid.get_extended_feature_info().is_some_and(|has| has.has_amx_bf16() && has.has_amx_int8());
    let levels = [
        (Level::Portable, true),
        (Level::Avx2, avx2),
        (Level::Avx512, avx512),
        (Level::Avx512Vnni, vnni),
        (Level::Avx512Bf16, bf16),
        (Level::Amx, vnni && bf16 && tiles && may_use_tiles()),
    ];
    let caches = cpuid.get_cache_parameters().into_iter().flatten();
    let caches = caches.filter(|cache| cache.cache_type() != CacheType::Instruction).map(|cache| {
        cache.associativity() * cache.physical_line_partitions() * cache.coherency_line_size() * cache.sets()
    });
    let brand = cpuid.get_processor_brand_string();
    Processor {
        name: brand.as_ref().map_or("x86_64 processor", |brand| brand.as_str().trim()).to_owned(),
        levels: levels.into_iter().filter_map(|(level, present)| present.then_some(level)).collect(),
        caches: caches.collect(),
        load_cycles: if cpuid.get_vendor_info().is_some_and(|vendor| vendor.as_str() == "GenuineIntel") {
            0.65
        } else {
            0.55
        },
    }
}

/// Asks Linux to save the tile registers for this process, which it does only on request.
#[cfg(target_arch = "x86_64")]
fn may_use_tiles() -> bool {
    #[cfg(target_os = "linux")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        // SAFETY: the request takes no pointers.
        unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Bytes of physical memory, if the system tells.
pub(crate) fn memory_bytes() -> Option<u64> {
    #[cfg(unix)]
    {
        // SAFETY: the queries take no pointers.
        let [pages, size] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
        Some(u64::try_from(pages).ok()? * u64::try_from(size).ok()?)
    }
    #[cfg(not(unix))]
    None
}
