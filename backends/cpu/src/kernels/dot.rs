//! The kernel for a few columns: its vectors lie along the sum, so A is read once, where it is, at memory's speed.

use polygemm_core::Element;

use super::{
    mac::{BIAS, Mac, Vector},
    pack::load_terms,
    tile::{Run, Sweep, clamped, unroll},
};
use crate::simd::{Isa, prefetch};

/// A [`TileKernel`](super::TileKernel) for up to `ROWS` x `COLS` plain sums, with no carry.
///
/// A's rows and B's columns are contiguous elements of `S`.
#[inline(always)]
pub(super) unsafe fn dot<M: Mac, S: Element, const ROWS: usize, const COLS: usize>(sweep: &Sweep<'_>, run: &Run<'_>) {
    let lines = (clamped::<ROWS>(run.rows, sweep.down.a), clamped::<COLS>(run.cols, sweep.b_step));
    let terms = M::Isa::BYTES / size_of::<M::Sum>() * M::TERMS;
    let (whole, rest) = (sweep.depth / terms, sweep.depth % terms);
    let mut at = run.first;
    for _ in 0..run.count {
        // SAFETY: the caller keeps the contract of `TileKernel`.
        unsafe {
            let mut sums = Sums::<M, ROWS, COLS>([[M::Isa::zero(); COLS]; ROWS], [M::Isa::zero(); ROWS]);
            for (mut a, mut b) in sweep.starts(at) {
                for _ in 0..whole {
                    sums.add::<S>(a, b, sweep.a_ahead, &lines, terms);
                    (a, b) = (a.add(terms * size_of::<S>()), b.add(terms * size_of::<S>()));
                }
                if rest > 0 {
                    sums.add::<S>(a, b, sweep.a_ahead, &lines, rest);
                }
            }
            let Sums(mut sums, excess) = sums;
            unroll!(i < ROWS => unroll!(j < COLS => if i < run.rows && j < run.cols {
                if M::BIASED {
                    sums[i][j] = M::Isa::mul_add::<i32>(sums[i][j], excess[i], M::Isa::splat(-1));
                }
                at.out.offset(i as isize * sweep.down.out).cast::<M::Sum>().add(j).write(M::Isa::total(sums[i][j]));
            }));
        }
        at = at.advanced(run.step, 1);
    }
}

/// Each sum, spread over the lanes of a vector, and what B's bias has added to each row's.
struct Sums<M: Mac, const ROWS: usize, const COLS: usize>([[Vector<M>; COLS]; ROWS], [Vector<M>; ROWS]);

impl<M: Mac, const ROWS: usize, const COLS: usize> Sums<M, ROWS, COLS> {
    #[inline(always)]
    unsafe fn add<S: Element>(
        &mut self,
        a: *const u8,
        b: *const u8,
        ahead: isize,
        (rows, cols): &([isize; ROWS], [isize; COLS]),
        terms: usize,
    ) {
        let Self(sums, excess) = self;
        // SAFETY: the caller passes `terms` elements of each row and column.
        unsafe {
            let bias = M::Isa::splat(if M::BIASED { BIAS } else { 0 });
            let mut columns = [M::Isa::zero(); COLS];
            unroll!(j < COLS => columns[j] = M::Isa::xor(load_terms::<M, S>(b.offset(cols[j]), terms), bias));
            unroll!(i < ROWS => {
                let row = load_terms::<M, S>(a.offset(rows[i]), terms);
                prefetch::<false>(a.offset(rows[i]).wrapping_offset(ahead));
                unroll!(j < COLS => sums[i][j] = M::mac(sums[i][j], row, columns[j]));
                if M::BIASED {
                    excess[i] = M::mac(excess[i], row, bias);
                }
            });
        }
    }
}
