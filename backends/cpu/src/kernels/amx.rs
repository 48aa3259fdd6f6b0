//! The microkernel on AMX's tile registers: up to 2 x 2 tiles of 16 x 16 sums, 16 words deep at each step.
//!
//! Registers 0 to 3 hold the sums, 4 and 5 hold A, and 6 and 7 hold B. Stable Rust has no intrinsics for them.

use std::{arch::asm, mem::MaybeUninit, ptr};

use polygemm_core::{DType, Element};

use super::{
    mac::{Mac, Vector},
    sweep::{Run, Sweep},
    tile::{prefetch_sums, store},
};
use crate::simd::{Avx512, Isa, LINE};

/// Rows of a tile register, and words in each.
pub(super) const SIDE: usize = 16;

/// Shapes this thread's tile registers, until it is dropped.
pub(crate) struct Registers(());

impl Registers {
    /// # Safety
    ///
    /// The processor has AMX, and the system has granted it.
    pub(crate) unsafe fn configure() -> Self {
        #[repr(C, align(64))]
        struct Config {
            palette: [u8; 16],
            row_bytes: [u16; 16],
            rows: [u8; 16],
        }
        static CONFIG: Config = {
            let (mut config, mut tile) = (Config { palette: [0; 16], row_bytes: [0; 16], rows: [0; 16] }, 0);
            config.palette[0] = 1;
            while tile < 8 {
                (config.row_bytes[tile], config.rows[tile]) = (LINE as u16, SIDE as u8);
                tile += 1;
            }
            config
        };
        // SAFETY: the caller vouches for the instruction, which reads the 64 bytes of a valid configuration.
        unsafe { asm!("ldtilecfg [{}]", in(reg) &raw const CONFIG, options(nostack, readonly)) };
        Self(())
    }
}

impl Drop for Registers {
    /// Registers in use would make every switch of threads save 8 KB, and keep the core from sleeping deeply.
    fn drop(&mut self) {
        // SAFETY: `configure` has shown that the processor has the instruction.
        unsafe { asm!("tilerelease", options(nostack, nomem)) }
    }
}

/// Loads 16 rows of A into a register, through a copy that is padded with zeros if they are short or too few.
#[cfg_attr(optimised, inline(always))]
unsafe fn load_a<const REGISTER: usize>(mut from: *const u8, mut stride: isize, rows: usize, bytes: usize) {
    let mut copy = MaybeUninit::<[<Avx512 as Isa>::V; SIDE]>::uninit();
    // SAFETY: the caller vouches for the rows and bytes, and the copy is written whole before it is read.
    unsafe {
        if rows < SIDE || bytes < LINE {
            for row in 0..SIDE {
                let line = if row < rows {
                    Avx512::load_bytes(from.offset(row as isize * stride), bytes.min(LINE))
                } else {
                    Avx512::zero()
                };
                Avx512::store(copy.as_mut_ptr().cast::<u8>().add(row * LINE), line);
            }
            (from, stride) = (copy.as_ptr().cast(), LINE as isize);
        }
        asm!("tileloadd tmm{}, [{} + {}]", const REGISTER, in(reg) from, in(reg) stride, options(nostack, readonly));
    }
}

/// Loads 16 rows of a packed B into a register. The hint keeps B, which streams by, from displacing A in the cache.
#[cfg_attr(optimised, inline(always))]
unsafe fn load_b<const REGISTER: usize>(from: *const u8, stride: isize) {
    // SAFETY: a packed B has whole vectors, and a multiple of 16 rows.
    unsafe {
        asm!("tileloaddt1 tmm{}, [{} + {}]", const REGISTER, in(reg) from, in(reg) stride, options(nostack, readonly))
    }
}

#[cfg_attr(optimised, inline(always))]
unsafe fn multiply<M: Mac, const SUMS: usize, const A: usize, const B: usize>() {
    // SAFETY: the registers are configured, and no memory is touched.
    unsafe {
        if M::Sum::DTYPE == DType::I32 {
            asm!("tdpbssd tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem));
        } else {
            asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack, nomem));
        }
    }
}

/// Runs an instruction on each register of sums and its place in a matrix of `DOWN` x `ACROSS` whole tiles.
macro_rules! each_tile {
    ($instruction:literal, $at:expr, $stride:expr) => { each_tile!($instruction, $at, $stride, 0 1 2 3) };
    ($instruction:literal, $at:expr, $stride:expr, $($register:literal)*) => {$(
        if $register / 2 < DOWN && $register % 2 < ACROSS {
            let at = $at.offset(($register / 2 * SIDE) as isize * $stride).add($register % 2 * LINE);
            asm!($instruction, sums = const $register, at = in(reg) at, stride = in(reg) $stride, options(nostack));
        }
    )*};
}

/// A [`TileKernel`](super::TileKernel) for rows that need exactly `DOWN` registers, and columns that need `ACROSS`.
///
/// It sums words as `M` does, but with B unbiased. A's words are contiguous, and the thread holds [`Registers`].
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn tile<M: Mac, const DOWN: usize, const ACROSS: usize>(sweep: &Sweep<'_>, run: &Run<'_>) {
    let (Sweep { down, b_step, depth, lacking, .. }, mut at) = (*sweep, run.first);
    let (last_bytes, stride) = (run.cols * 4 - (ACROSS - 1) * LINE, (ACROSS * LINE) as isize);
    // Whole tiles move between the registers and their matrices with no copy.
    let is_whole = run.rows == DOWN * SIDE && last_bytes == LINE;
    let is_converted = sweep.store.alpha != 1.0 || sweep.store.narrow;
    for _ in 0..run.count {
        let starts_from_carry = is_whole && !at.carry.is_null();
        let soon = if starts_from_carry { at.advanced(run.step, 1) } else { at };
        prefetch_sums(sweep, run.rows, soon, ACROSS * LINE);
        // SAFETY: the caller keeps the contract of `TileKernel`, and each row of `sums` is written before it is read.
        unsafe {
            if starts_from_carry {
                each_tile!("tileloadd tmm{sums}, [{at} + {stride}]", at.carry, down.carry);
            } else {
                asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack, nomem));
            }
            for (a, b) in sweep.starts(at) {
                for word in (0..depth).step_by(SIDE) {
                    let (a, b) = (a.add(4 * word), b.offset(word as isize * b_step));
                    let bytes = 4 * (depth - word) - lacking;
                    load_a::<4>(a, down.a, run.rows, bytes);
                    load_b::<6>(b, b_step);
                    multiply::<M, 0, 4, 6>();
                    if ACROSS == 2 {
                        load_b::<7>(b.add(LINE), b_step);
                        multiply::<M, 1, 4, 7>();
                    }
                    if DOWN == 2 {
                        load_a::<5>(a.offset(SIDE as isize * down.a), down.a, run.rows - SIDE, bytes);
                        multiply::<M, 2, 5, 6>();
                        if ACROSS == 2 {
                            multiply::<M, 3, 5, 7>();
                        }
                    }
                }
            }
            if is_whole && !is_converted {
                each_tile!("tilestored [{at} + {stride}], tmm{sums}", at.out, down.out);
            } else {
                let mut sums = MaybeUninit::<[[[Vector<M>; ACROSS]; SIDE]; DOWN]>::uninit();
                let sums = sums.as_mut_ptr().cast::<[Vector<M>; ACROSS]>();
                each_tile!("tilestored [{at} + {stride}], tmm{sums}", sums.cast::<u8>(), stride);
                for row in (0..run.rows).step_by(8) {
                    let (eight, mut to) = (sums.add(row).cast::<[_; 8]>().read(), at.advanced(&down, row));
                    if starts_from_carry {
                        to.carry = ptr::null_mut();
                    }
                    store::<M, 8, ACROSS>(eight, sweep, to, run.rows - row, last_bytes);
                }
            }
        }
        at = at.advanced(run.step, 1);
    }
}
