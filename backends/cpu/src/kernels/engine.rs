//! The table of what is compiled: for each instruction set and input type, its kernels and what they cost.

use polygemm_core::{DType, Element, bf16, f16};

#[cfg(target_arch = "x86_64")]
use super::{
    amx,
    mac::{Bf16Pairs, Quads, Widening},
};
use super::{
    finish::{Epilogue, Finisher},
    mac::{BIAS, Float, Mac, Pairs},
    matrix::Matrix,
    pack::{Pack, Packer},
    pool::{Bag, Pooler},
    sweep::{Run, Sweep, TileKernel},
};
#[cfg(target_arch = "x86_64")]
use crate::simd::{Avx2, Avx512};
use crate::{
    processor::{Level, PROCESSOR},
    simd::{Isa, Portable},
};

/// Kernels by the vectors that their columns take, from 1, and then by their most rows, ascending.
pub(crate) type Sizes = &'static [&'static [(usize, TileKernel)]];

/// Everything that multiplies one type with one instruction set.
#[derive(Clone, Copy)]
pub(crate) struct Engine {
    pub(crate) level: Level,
    pub(crate) input: DType,
    pub(crate) sum: DType,
    /// Terms in a word, and words in a vector.
    pub(crate) terms: usize,
    pub(crate) lanes: usize,
    /// The number that a packed B's rows are a multiple of.
    pub(crate) granule: usize,
    /// See [`Pack::bias`].
    pub(crate) bias: i32,
    /// The type other than the sums' that the microkernel can store.
    pub(crate) narrow: Option<DType>,

    pub(crate) tiles: Sizes,
    /// The same, and a wider and lower size that suits short bands. There may be none.
    pub(crate) low: Sizes,
    /// The kernels for a few rows, which widen a 16-bit B where it is. There may be none.
    pub(crate) widening: Sizes,
    /// The kernels for a few columns, each of which counts as a vector. There may be none.
    pub(crate) dots: Sizes,
    pub(crate) pack_along: Packer,
    pub(crate) pack_across: Packer,
    /// Packs sums along their lines, unchanged.
    pub(crate) transpose: Packer,
    /// The epilogue in the sums' type, and in f32.
    pub(crate) finish: [Finisher; 2],
    pub(crate) pool: Pooler,

    /// Cycles that a word of A and a vector of B take when nothing waits, and when a sum waits for its last step.
    pub(crate) issue: f64,
    pub(crate) latency: f64,
}

impl Engine {
    /// Bytes of a word, and of a sum.
    #[inline]
    pub(crate) fn word(&self) -> usize {
        self.sum.size()
    }

    /// Whether contiguous elements are words as they are.
    pub(crate) fn is_verbatim(&self) -> bool {
        self.input.size() * self.terms == self.word()
    }

    /// Runs `work` with the thread ready for this engine's kernels.
    #[inline]
    pub(crate) fn with_registers(&self, work: impl FnOnce()) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: `engines` gives out only those of the processor's levels.
        let _registers = (self.level == Level::Amx).then(|| unsafe { amx::Registers::configure() });
        work();
    }
}

/// The engines that this processor can run.
pub(crate) fn engines() -> impl Iterator<Item = &'static Engine> {
    ENGINES.iter().copied().flatten().filter(|engine| PROCESSOR.levels.contains(&engine.level))
}

/// Defines a module of the generic routines, compiled with the given target features.
macro_rules! compile {
    ($module:ident $(, $features:literal)?) => {
        #[allow(dead_code, reason = "an extension takes some routines from the set that it extends")]
        mod $module {
            use super::*;

            compile!(@routine $($features)?; tile::tile [M: Mac, const R: usize, const V: usize] [M, R, V]
                (sweep: &Sweep<'_>, run: &Run<'_>));
            compile!(@routine $($features)?; dot::dot [M: Mac, S: Element, const R: usize, const C: usize] [M, S, R, C]
                (sweep: &Sweep<'_>, run: &Run<'_>));
            compile!(@routine $($features)?; pack::pack [M: Mac, S: Element, const ACROSS: bool] [M, S, ACROSS]
                (job: &Pack));
            compile!(@routine $($features)?; finish::finish [I: Isa, T: Element] [I, T]
                (epilogue: &Epilogue, sums: Matrix, size: [usize; 2]));
            compile!(@routine $($features)?; pool::pool [I: Isa] [I] (bag: &Bag<'_>));
        }
    };
    (@routine $($features:literal)?; $file:ident::$name:ident [$($bounds:tt)*] [$($generics:ident),*]
        ($($argument:ident: $type:ty),*)) => {
        $(#[target_feature(enable = $features)])?
        pub(super) unsafe fn $name<$($bounds)*>($($argument: $type),*) {
            // SAFETY: the routine's contract is the caller's.
            unsafe { crate::kernels::$file::$name::<$($generics),*>($($argument),*) }
        }
    };
}

compile!(portable);
#[cfg(target_arch = "x86_64")]
compile!(avx2, "avx2,fma,f16c");
#[cfg(target_arch = "x86_64")]
compile!(avx512, "avx512f,avx512bw,avx512dq,avx512vl,bmi2");
#[cfg(target_arch = "x86_64")]
compile!(vnni, "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512vnni");
#[cfg(target_arch = "x86_64")]
compile!(avx512_bf16, "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512bf16");

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,bmi2,avx512bf16")]
unsafe fn amx_tile<M: Mac, const DOWN: usize, const ACROSS: usize>(sweep: &Sweep<'_>, run: &Run<'_>) {
    // SAFETY: the kernel's contract is the caller's.
    unsafe { amx::tile::<M, DOWN, ACROSS>(sweep, run) }
}

/// The tiles that fit in 16 or 32 vector registers.
macro_rules! tiles {
    (16, $($kernel:tt)*) => { tiles!([1: 4 8] [2: 1 2 3 4 5 6]; $($kernel)*) };
    (32, $($kernel:tt)*) => { tiles!([1: 4 8] [2: 4 8] [3: 4 8] [4: 1 2 3 4 5 6]; $($kernel)*) };
    (low, $($kernel:tt)*) => { tiles!([1: 4 8] [2: 1 2 3 4 5 6] [3: 2 4]; $($kernel)*) };
    (few 16, $($kernel:tt)*) => { tiles!([1: 4] [2: 1 4 6] [3: 2] [4: 1 2]; $($kernel)*) };
    (few 32, $($kernel:tt)*) => { tiles!([1: 8] [2: 8] [3: 4] [4: 1 4]; $($kernel)*) };
    ($([$vectors:literal: $($rows:literal)*])*; $module:ident, $mac:ty) => {
        &[$(&[$(($rows, $module::tile::<$mac, $rows, $vectors>)),*]),*]
    };
}

macro_rules! dots {
    (16, $($kernel:tt)*) => { dots!([1: 1 4] [2: 2 4]; $($kernel)*) };
    (32, $($kernel:tt)*) => { dots!([1: 1 4] [2: 2 4] [3: 4] [4: 4]; $($kernel)*) };
    ($([$cols:literal: $($rows:literal)*])*; $module:ident, $mac:ty, $input:ty) => {
        &[$(&[$(($rows, $module::dot::<$mac, $input, $rows, $cols>)),*]),*]
    };
}

/// The engine that multiplies `$input` with `$mac`, whose kernels are in `$module` and other routines in `$base`.
macro_rules! engine {
    ($level:ident, $registers:tt, $module:ident, $base:ident, $mac:ty, $input:ty, $issue:expr, $latency:expr) => {{
        type I = <$mac as Mac>::Isa;
        type Sum = <$mac as Mac>::Sum;
        Engine {
            level: Level::$level,
            input: <$input>::DTYPE,
            sum: Sum::DTYPE,
            terms: <$mac>::TERMS,
            lanes: I::BYTES / size_of::<Sum>(),
            granule: 1,
            bias: if <$mac>::BIASED { BIAS } else { 0 },
            narrow: <$mac>::NARROW,
            tiles: tiles!($registers, $module, $mac),
            low: &[],
            widening: &[],
            dots: dots!($registers, $module, $mac, $input),
            pack_along: $base::pack::<$mac, $input, false>,
            pack_across: $base::pack::<$mac, $input, true>,
            transpose: match size_of::<Sum>() {
                8 => $base::pack::<Float<I, f64>, f64, false>,
                _ => $base::pack::<Float<I, f32>, f32, false>,
            },
            finish: [$base::finish::<I, Sum>, $base::finish::<I, f32>],
            pool: $base::pool::<I>,
            issue: $issue,
            latency: $latency,
        }
    }};
}

/// The engine that multiplies `$input` as `$sum`. The low tiles need a fused instruction to fit in 16 registers.
macro_rules! float_engine {
    (Avx2, $registers:tt, $module:ident, $isa:ty, $sum:ty, $input:ty, $issue:expr) => {
        Engine {
            low: tiles!(low, $module, Float<$isa, $sum>),
            ..engine!(Avx2, $registers, $module, $module, Float<$isa, $sum>, $input, $issue, 4.0)
        }
    };
    ($level:ident, $registers:tt, $module:ident, $isa:ty, $sum:ty, $input:ty, $issue:expr) => {
        engine!($level, $registers, $module, $module, Float<$isa, $sum>, $input, $issue, 4.0)
    };
}

/// The engine that multiplies a 16-bit type as f32. The portable conversions are too slow to repeat in every tile.
macro_rules! half_engine {
    (Portable, $registers:tt, $module:ident, $isa:ty, $input:ty, $issue:expr) => {
        float_engine!(Portable, $registers, $module, $isa, f32, $input, $issue)
    };
    ($level:ident, $registers:tt, $module:ident, $isa:ty, $input:ty, $issue:expr) => {
        Engine {
            widening: tiles!(few $registers, $module, Widening<$isa, $input>),
            ..float_engine!($level, $registers, $module, $isa, f32, $input, $issue)
        }
    };
}

/// An engine for each input type. f16 and bf16 are widened to f32, and i8 to i16.
macro_rules! every_type {
    ($level:ident, $registers:tt, $module:ident, $isa:ty, $issue:expr) => {
        &[
            float_engine!($level, $registers, $module, $isa, f32, f32, $issue),
            float_engine!($level, $registers, $module, $isa, f64, f64, $issue),
            half_engine!($level, $registers, $module, $isa, f16, $issue),
            half_engine!($level, $registers, $module, $isa, bf16, $issue),
            engine!($level, $registers, $module, $module, Pairs<$isa>, i8, 1.0, 2.0),
        ]
    };
}

#[cfg(target_arch = "x86_64")]
macro_rules! amx_engine {
    ($base:expr, $mac:ty) => {
        Engine {
            level: Level::Amx,
            granule: amx::SIDE,
            bias: 0,
            tiles: &[
                &[(amx::SIDE, amx_tile::<$mac, 1, 1>), (2 * amx::SIDE, amx_tile::<$mac, 2, 1>)],
                &[(amx::SIDE, amx_tile::<$mac, 1, 2>), (2 * amx::SIDE, amx_tile::<$mac, 2, 2>)],
            ],
            dots: &[],
            issue: 0.14,
            latency: 4.5,
            ..$base
        }
    };
}

#[cfg(target_arch = "x86_64")]
const VNNI: Engine = engine!(Avx512Vnni, 32, vnni, avx512, Quads, i8, 0.5, 4.0);
#[cfg(target_arch = "x86_64")]
const BF16: Engine = engine!(Avx512Bf16, 32, avx512_bf16, avx512, Bf16Pairs, bf16, 0.5, 6.0);

static ENGINES: &[&[Engine]] = &[
    every_type!(Portable, 16, portable, Portable, 1.0),
    #[cfg(target_arch = "x86_64")]
    every_type!(Avx2, 16, avx2, Avx2, 0.5),
    #[cfg(target_arch = "x86_64")]
    every_type!(Avx512, 32, avx512, Avx512, 0.5),
    #[cfg(target_arch = "x86_64")]
    &[VNNI, BF16, amx_engine!(VNNI, Quads), amx_engine!(BF16, Bf16Pairs)],
];
