//! The microkernel: a tile of sums that stays in registers while words of A are broadcast against rows of B.

use std::mem::transmute_copy;

use polygemm_core::Element;

use super::{
    mac::{BIAS, Mac, Vector},
    sum::{CACHED, COPIED, FAR, NEAR, PARTIAL, Summing, broadcast},
    sweep::{Places, Run, Store, Sweep},
};
use crate::simd::{Isa, LINE, prefetch};

/// The most words of a segment that counts as short.
const SHORT: usize = 128;

/// Repeats a statement for each index below a constant, so that arrays of vectors stay in registers.
///
/// The constant is at most 8, or 16 if it is one of `Self`'s.
macro_rules! unroll {
    ($index:ident < $limit:ident => $body:expr) => { unroll!(@each $index, $limit, $body, 0 1 2 3 4 5 6 7) };
    ($index:ident < Self::$limit:ident => $body:expr) => {
        unroll!(@each $index, Self::$limit, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@each $index:ident, $limit:expr, $body:expr, $($value:literal)*) => {{$(
        if const { $value < $limit } {
            let $index: usize = $value;
            $body;
        }
    )*}};
}
pub(super) use unroll;

/// The offsets of `N` lines of which only `count` exist. The last stands in for the rest, whose sums are dropped.
#[cfg_attr(optimised, inline(always))]
pub(super) fn clamped<const N: usize>(count: usize, stride: isize) -> [isize; N] {
    std::array::from_fn(|line| line.min(count - 1) as isize * stride)
}

/// A [`TileKernel`] for up to `ROWS` rows, and columns that need exactly `VECTORS` vectors.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn tile<M: Mac, const ROWS: usize, const VECTORS: usize>(sweep: &Sweep<'_>, run: &Run<'_>) {
    let rows = clamped::<ROWS>(run.rows, sweep.down.a);
    let last_bytes = run.cols * size_of::<M::Sum>() - (VECTORS - 1) * M::Isa::BYTES;
    let mut at = run.first;
    // SAFETY: the caller keeps the contract of `TileKernel`.
    unsafe {
        // A tiny tile's sums take less time than asking, for each, what else there is to do.
        let bare = at.carry.is_null() && sweep.store.alpha == 1.0 && sweep.segments.len() == 1 && sweep.depth <= 16;
        if VECTORS == 1 && M::TERMS == 1 && !M::WIDENS && bare && run.copy.is_null() {
            // A load or store that is no wider than it must be seldom straddles two lines.
            return match last_bytes {
                ..=16 if M::Isa::BYTES > 16 => bare_tiles::<M, ROWS, 16>(sweep, run, &rows),
                ..=32 if M::Isa::BYTES > 32 => bare_tiles::<M, ROWS, 32>(sweep, run, &rows),
                _ => bare_tiles::<M, ROWS, LINE>(sweep, run, &rows),
            };
        }
        let is_whole = run.rows == ROWS && last_bytes == M::Isa::BYTES;
        // Few sums wait for their own last steps, unless those are so few that the next tile's overlap them.
        let most = if ROWS * VECTORS >= M::CHAINS { SHORT } else { 16 };
        let is_short = sweep.segments.len() == 1 && sweep.depth <= most && sweep.b_ahead == 0 && run.copy.is_null();
        if M::TERMS == 1 && (M::WIDENS || (VECTORS > 1 && ROWS * VECTORS >= M::CHAINS)) && is_whole && is_short {
            return short_tiles::<M, ROWS, VECTORS>(sweep, run);
        }
        let mut start = [M::Isa::zero(); ROWS];
        for index in 0..run.count {
            let has_new_rows = index == 0 || run.step.a != 0;
            let looks_ahead = has_new_rows && sweep.a_ahead != 0;
            if M::BIASED && has_new_rows {
                start = cancel_bias::<M, ROWS>(sweep, at, &rows);
            }
            let mut sums = [[M::Isa::zero(); VECTORS]; ROWS];
            unroll!(i < ROWS => sums[i] = [start[i]; VECTORS]);
            if VECTORS > 1 && sweep.depth * sweep.segments.len() >= 32 {
                prefetch_sums(sweep, run.rows, at, VECTORS * M::Isa::BYTES);
            }
            let is_across = sweep.down.a == size_of::<M::Sum>() as isize && run.rows == ROWS;
            let summing = Summing { sweep, rows: &rows, last_bytes, looks_ahead, is_across };
            // Only words of one term can be read where the caller has them. A packed B is in the cache.
            if M::WIDENS || (M::TERMS == 1 && last_bytes < M::Isa::BYTES && !sweep.b_is_padded) {
                summing.add::<M, VECTORS, PARTIAL>(&mut sums, at, run.copy);
            } else if M::TERMS == 1 && ROWS * VECTORS >= 8 && !run.copy.is_null() {
                summing.add::<M, VECTORS, COPIED>(&mut sums, at, run.copy);
            } else if M::TERMS == 1 && sweep.b_ahead != 0 {
                summing.add::<M, VECTORS, FAR>(&mut sums, at, run.copy);
            } else if ROWS > 4 && VECTORS * M::Isa::BYTES == 4 * LINE {
                // Four lines at each step are more than the processor fetches early enough by itself.
                summing.add::<M, VECTORS, NEAR>(&mut sums, at, run.copy);
            } else {
                summing.add::<M, VECTORS, CACHED>(&mut sums, at, run.copy);
            }
            if VECTORS > 1 && is_whole {
                store::<M, ROWS, VECTORS>(sums, sweep, at, ROWS, M::Isa::BYTES);
            } else {
                store::<M, ROWS, VECTORS>(sums, sweep, at, run.rows, last_bytes);
            }
            at = at.advanced(run.step, 1);
        }
    }
}

/// Tiles of one segment whose rows have up to `MOST` bytes, and whose sums are stored as they are.
#[cfg_attr(optimised, inline(always))]
unsafe fn bare_tiles<M: Mac, const ROWS: usize, const MOST: usize>(
    sweep: &Sweep<'_>,
    run: &Run<'_>,
    rows: &[isize; ROWS],
) {
    let Sweep { a_step, b_step, depth, .. } = *sweep;
    let (bytes, step, outs) = (run.cols * size_of::<M::Sum>(), *run.step, clamped::<ROWS>(run.rows, sweep.down.out));
    let ((mut first_a, mut first_b), mut out) = (sweep.starts(run.first).next().expect("there is one"), run.first.out);
    for _ in 0..run.count {
        // SAFETY: the caller keeps the contract of `TileKernel`.
        unsafe {
            let (mut sums, mut a, mut b) = ([M::Isa::zero(); ROWS], first_a, first_b);
            for _ in 0..depth {
                let row = M::Isa::load_short(b, bytes, MOST);
                unroll!(i < ROWS => sums[i] = M::mac(sums[i], broadcast::<M>(a.offset(rows[i])), row));
                (a, b) = (a.wrapping_offset(a_step), b.wrapping_offset(b_step));
            }
            unroll!(i < ROWS => M::Isa::store_short(out.offset(outs[i]), sums[i], bytes, MOST));
        }
        (first_a, first_b) = (first_a.wrapping_offset(step.a), first_b.wrapping_offset(step.b));
        out = out.wrapping_offset(step.out);
    }
}

/// Whole tiles of one short segment, whose B is in the cache. Choosing a loop for each would take a fifth of their time.
#[cfg_attr(optimised, inline(always))]
unsafe fn short_tiles<M: Mac, const ROWS: usize, const VECTORS: usize>(sweep: &Sweep<'_>, run: &Run<'_>) {
    let (sweep, step, rows) = (&{ *sweep }, *run.step, &clamped::<ROWS>(ROWS, sweep.down.a));
    let summing = Summing { sweep, rows, last_bytes: M::Isa::BYTES, looks_ahead: sweep.a_ahead != 0, is_across: false };
    let (a, b) = sweep.starts(run.first).next().expect("there is one");
    let mut at = Places { a: a.cast_mut(), b: b.cast_mut(), ..run.first };
    for index in 0..run.count {
        // SAFETY: the caller keeps the contract of `TileKernel`.
        unsafe {
            let mut sums = [[M::Isa::zero(); VECTORS]; ROWS];
            if index == 0 || step.a != 0 {
                summing.start_lines(at.a);
            }
            if sweep.depth >= 32 {
                prefetch_sums(sweep, ROWS, at, VECTORS * M::Isa::BYTES);
            }
            summing.add_short::<M, VECTORS>(&mut sums, at);
            store::<M, ROWS, VECTORS>(sums, sweep, at, ROWS, M::Isa::BYTES);
        }
        at = at.advanced(&step, 1);
    }
}

/// Asks for the lines that a tile ends with, so that they arrive while it sums.
#[cfg_attr(optimised, inline(always))]
pub(super) fn prefetch_sums(sweep: &Sweep<'_>, rows: usize, at: Places<*mut u8>, bytes: usize) {
    // A carry that is absent, or the same for every row, is not what a tile would wait for.
    let (mut line, step) = if sweep.down.carry == 0 { (at.out, sweep.down.out) } else { (at.carry, sweep.down.carry) };
    for _ in 0..rows {
        // Where the row starts inside a line, the tile to its left has fetched that one.
        for offset in (0..bytes).rev().step_by(LINE) {
            prefetch::<false>(line.wrapping_add(offset));
        }
        line = line.wrapping_offset(step);
    }
}

/// The negative of what B's bias adds to each row's sums.
#[cfg_attr(optimised, inline(always))]
unsafe fn cancel_bias<M: Mac, const ROWS: usize>(
    sweep: &Sweep<'_>,
    at: Places<*mut u8>,
    rows: &[isize; ROWS],
) -> [Vector<M>; ROWS] {
    // SAFETY: these are the tile's own words of A, which are contiguous when they have several terms.
    unsafe {
        let (mut excess, bytes) = ([M::Isa::zero(); ROWS], sweep.depth * 4 - sweep.lacking);
        for (a, _) in sweep.starts(at) {
            for offset in (0..bytes).step_by(M::Isa::BYTES) {
                unroll!(i < ROWS => {
                    let words = M::Isa::load_bytes(a.offset(rows[i]).add(offset), M::Isa::BYTES.min(bytes - offset));
                    excess[i] = M::mac(excess[i], words, M::Isa::splat(BIAS));
                });
            }
        }
        unroll!(i < ROWS => {
            let total: i32 = transmute_copy(&M::Isa::totals::<i32>([excess[i]; 4]));
            excess[i] = M::Isa::splat(total.wrapping_neg());
        });
        excess
    }
}

/// Adds the carry to the leading `rows` of a tile, scales them and stores them.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn store<M: Mac, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[Vector<M>; VECTORS]; ROWS],
    sweep: &Sweep<'_>,
    at: Places<*mut u8>,
    rows: usize,
    last_bytes: usize,
) {
    let (Sweep { down, store: Store { alpha, narrow }, .. }, whole) = (*sweep, M::Isa::BYTES);
    // SAFETY: these are the tile's own sums in the carry and the output.
    unsafe {
        if !at.carry.is_null() {
            unroll!(i < ROWS => if i < rows {
                unroll!(v < VECTORS => {
                    let from = at.carry.offset(i as isize * down.carry).add(v * whole);
                    let carry = if v == VECTORS - 1 { M::Isa::load_words(from, last_bytes) } else { M::Isa::load(from) };
                    sums[i][v] = M::Isa::add::<M::Sum>(sums[i][v], carry);
                })
            });
        }
        if alpha != 1.0 {
            let alpha = M::Isa::splat(M::Sum::from_f64(alpha));
            unroll!(i < ROWS => unroll!(v < VECTORS => sums[i][v] = M::Isa::mul::<M::Sum>(sums[i][v], alpha)));
        }
        if M::NARROW.is_some() && narrow {
            unroll!(i < ROWS => if i < rows {
                unroll!(v < VECTORS => {
                    let bytes = if v == VECTORS - 1 { last_bytes } else { whole };
                    M::narrow(at.out.offset(i as isize * down.out).add(v * whole / 2), sums[i][v], bytes / 4);
                })
            });
        } else {
            unroll!(i < ROWS => if i < rows {
                unroll!(v < VECTORS => {
                    let (to, sum) = (at.out.offset(i as isize * down.out).add(v * whole), sums[i][v]);
                    if v == VECTORS - 1 { M::Isa::store_words(to, sum, last_bytes) } else { M::Isa::store(to, sum) }
                })
            });
        }
    }
}
