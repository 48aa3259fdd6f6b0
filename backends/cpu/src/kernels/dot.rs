//! The kernel for a few columns: its vectors lie along the sum, so A is read once, where it is, at memory's speed.

use polygemm_core::Element;

use super::{
    mac::{BIAS, Mac, Vector},
    pack::load_terms,
    sweep::{Run, Sweep},
    tile::{clamped, store, unroll},
};
use crate::simd::{Isa, LINE, opaque, prefetch};

/// A [`TileKernel`](super::TileKernel) for up to `ROWS` rows of exactly `COLS` sums. `COLS` is at most 4, and fits in a vector.
///
/// A's rows and B's columns are contiguous elements of `S`.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn dot<M: Mac, S: Element, const ROWS: usize, const COLS: usize>(sweep: &Sweep<'_>, run: &Run<'_>) {
    let lines = (clamped::<ROWS>(run.rows, sweep.down.a), clamped::<COLS>(COLS, sweep.b_step));
    let terms = M::Isa::BYTES / size_of::<M::Sum>() * M::TERMS;
    let (whole, rest, bytes) = (sweep.depth / terms, sweep.depth % terms, terms * size_of::<S>());
    // A prefetch takes the place of a load, so two steps in one line share theirs.
    let turns = if bytes < LINE { 2 } else { 1 };
    let mut at = run.first;
    for _ in 0..run.count {
        // SAFETY: the caller keeps the contract of `TileKernel`.
        unsafe {
            let mut sums = Sums::<M, ROWS, COLS>([[M::Isa::zero(); COLS]; ROWS], [M::Isa::zero(); ROWS]);
            for (mut a, mut b) in sweep.starts(at) {
                for _ in 0..whole / turns {
                    // Setting up a running address for each row would take as long as a short sum does.
                    (a, b) = (opaque(a), opaque(b));
                    sums.add::<S>(a, b, Some(sweep.a_ahead), &lines, terms);
                    if turns == 2 {
                        sums.add::<S>(a.add(bytes), b.add(bytes), None, &lines, terms);
                    }
                    (a, b) = (a.add(turns * bytes), b.add(turns * bytes));
                }
                if whole % turns == 1 {
                    sums.add::<S>(a, b, Some(sweep.a_ahead), &lines, terms);
                    (a, b) = (a.add(bytes), b.add(bytes));
                }
                if rest > 0 {
                    sums.add::<S>(a, b, Some(sweep.a_ahead), &lines, rest);
                }
            }
            let totals = sums.totals();
            store::<M, ROWS, 1>(totals, sweep, at, run.rows, COLS * size_of::<M::Sum>());
        }
        at = at.advanced(run.step, 1);
    }
}

/// Each sum, spread over the lanes of a vector, and what B's bias has added to each row's.
struct Sums<M: Mac, const ROWS: usize, const COLS: usize>([[Vector<M>; COLS]; ROWS], [Vector<M>; ROWS]);

impl<M: Mac, const ROWS: usize, const COLS: usize> Sums<M, ROWS, COLS> {
    /// Each row's sums, in the leading lanes of a vector.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn totals(self) -> [[Vector<M>; 1]; ROWS] {
        let Self(mut sums, excess) = self;
        // SAFETY: the caller vouches for the instructions, and no lane is read that a vector lacks.
        unsafe {
            if M::BIASED {
                unroll!(i < ROWS => unroll!(j < COLS => {
                    sums[i][j] = M::Isa::mul_add::<i32>(sums[i][j], excess[i], M::Isa::splat(-1));
                }));
            }
            let (mut totals, mut four) = ([[M::Isa::zero()]; ROWS], [M::Isa::zero(); 4]);
            if COLS == 1 && ROWS == 4 && M::Isa::BYTES >= 4 * size_of::<M::Sum>() {
                four.copy_from_slice(sums.as_flattened());
                let column = M::Isa::totals::<M::Sum>(four);
                unroll!(i < ROWS => totals[i] = [M::Isa::splat((&raw const column).cast::<M::Sum>().add(i).read())]);
            } else {
                unroll!(i < ROWS => {
                    four[..COLS].copy_from_slice(&sums[i]);
                    totals[i] = [M::Isa::totals::<M::Sum>(four)];
                });
            }
            totals
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn add<S: Element>(
        &mut self,
        a: *const u8,
        b: *const u8,
        ahead: Option<isize>,
        (rows, cols): &([isize; ROWS], [isize; COLS]),
        terms: usize,
    ) {
        let (Self(sums, excess), next) = (self, ahead.map(|ahead| opaque(a.wrapping_offset(ahead))));
        // SAFETY: the caller passes `terms` elements of each row and column.
        unsafe {
            let bias = M::Isa::splat(if M::BIASED { BIAS } else { 0 });
            let mut columns = [M::Isa::zero(); COLS];
            unroll!(j < COLS => columns[j] = M::Isa::xor(load_terms::<M, S>(b.offset(cols[j]), terms), bias));
            unroll!(i < ROWS => {
                let row = load_terms::<M, S>(a.offset(rows[i]), terms);
                if let Some(next) = next {
                    prefetch::<false>(next.wrapping_offset(rows[i]));
                }
                unroll!(j < COLS => sums[i][j] = M::mac(sums[i][j], row, columns[j]));
                if M::BIASED {
                    excess[i] = M::mac(excess[i], row, bias);
                }
            });
        }
    }
}
