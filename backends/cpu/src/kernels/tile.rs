//! The microkernel: a tile of sums that stays in registers while words of A are broadcast against rows of B.

use std::{hint::black_box, mem::transmute_copy};

use polygemm_core::Element;

use super::mac::{BIAS, Mac, Vector};
use crate::simd::{Isa, LINE, prefetch};

/// One block of a sparse A, which names a stretch of every sum in its block row. A dense A is one block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) block: u32,
    pub(crate) column: u32,
}

/// A place in each of the four matrices that a kernel touches, or a step in bytes from one such place to the next.
#[derive(Clone, Copy, Default)]
pub(crate) struct Places<T> {
    pub(crate) a: T,
    pub(crate) b: T,
    /// Earlier sums to add, or null with steps of zero.
    pub(crate) carry: T,
    pub(crate) out: T,
}

impl Places<isize> {
    #[inline(always)]
    pub(crate) fn times(&self, times: usize) -> Self {
        let [a, b, carry, out] = [self.a, self.b, self.carry, self.out].map(|step| step * times as isize);
        Self { a, b, carry, out }
    }
}

impl Places<*mut u8> {
    #[inline(always)]
    pub(crate) fn advanced(self, step: &Places<isize>, times: usize) -> Self {
        let go = |from: *mut u8, step: isize| from.wrapping_offset(step * times as isize);
        Self {
            a: go(self.a, step.a),
            b: go(self.b, step.b),
            carry: go(self.carry, step.carry),
            out: go(self.out, step.out),
        }
    }
}

/// What becomes of the sums before they are stored.
#[derive(Clone, Copy)]
pub(crate) struct Store {
    pub(crate) alpha: f64,
    /// Whether they are stored as [`Mac::NARROW`].
    pub(crate) narrow: bool,
}

impl Store {
    /// Nothing does.
    pub(crate) const SUMS: Self = Self { alpha: 1.0, narrow: false };
}

/// What all tiles of a sweep share. Strides count bytes.
#[derive(Clone, Copy)]
pub(crate) struct Sweep<'a> {
    /// From a row to the next. B has no such step.
    pub(crate) down: Places<isize>,
    /// From a word of A's row to the next.
    pub(crate) a_step: isize,
    /// From a row of B's words to the next; in a dot kernel, from a column to the next.
    pub(crate) b_step: isize,
    /// Words in a segment; in a dot kernel, elements.
    pub(crate) depth: usize,
    /// Bytes that the last word of A's rows lacks. They count as zeros, and are not read.
    pub(crate) lacking: usize,
    pub(crate) segments: &'a [Segment],
    /// From one block of A to the next by their numbers, and by their positions among the segments.
    pub(crate) a_block: isize,
    pub(crate) a_position: isize,
    /// From the rows of B that one block column meets to the next one's.
    pub(crate) b_block: isize,
    /// From where A and B are read to where they will be read soon. Zero says that B is in the cache.
    pub(crate) a_ahead: isize,
    pub(crate) b_ahead: isize,
    pub(crate) store: Store,
}

impl Sweep<'_> {
    /// Where each segment starts in A and in B.
    #[inline(always)]
    pub(super) fn starts(&self, at: Places<*mut u8>) -> impl Iterator<Item = (*const u8, *const u8)> {
        self.segments.iter().enumerate().map(move |(position, segment)| {
            let a = at.a.wrapping_offset(segment.block as isize * self.a_block + position as isize * self.a_position);
            (a.cast_const(), at.b.wrapping_offset(segment.column as isize * self.b_block).cast_const())
        })
    }
}

/// Tiles of one size that follow each other evenly.
pub(crate) struct Run<'a> {
    pub(crate) first: Places<*mut u8>,
    pub(crate) step: &'a Places<isize>,
    pub(crate) count: usize,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
}

/// Computes a run of tiles.
///
/// # Safety
///
/// The processor has the kernel's instructions, the tiles have a size that it is listed for, and every address that
/// they and the sweep describe is valid.
pub(crate) type TileKernel = unsafe fn(&Sweep<'_>, &Run<'_>);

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
#[inline(always)]
pub(super) fn clamped<const N: usize>(count: usize, stride: isize) -> [isize; N] {
    std::array::from_fn(|line| line.min(count - 1) as isize * stride)
}

/// A [`TileKernel`] for up to `ROWS` rows, and columns that need exactly `VECTORS` vectors.
#[inline(always)]
pub(super) unsafe fn tile<M: Mac, const ROWS: usize, const VECTORS: usize>(sweep: &Sweep<'_>, run: &Run<'_>) {
    let rows = clamped::<ROWS>(run.rows, sweep.down.a);
    let last_bytes = run.cols * size_of::<M::Sum>() - (VECTORS - 1) * M::Isa::BYTES;
    let mut at = run.first;
    // SAFETY: the caller keeps the contract of `TileKernel`.
    unsafe {
        // A tiny tile's sums take less time than asking, for each, what else there is to do.
        let bare = at.carry.is_null() && sweep.store.alpha == 1.0 && sweep.segments.len() == 1 && sweep.depth <= 16;
        if VECTORS == 1 && M::TERMS == 1 && !M::WIDENS && bare {
            // A load or store that is no wider than it must be seldom straddles two lines.
            return match last_bytes {
                ..=16 if M::Isa::BYTES > 16 => bare_tiles::<M, ROWS, 16>(sweep, run, &rows),
                ..=32 if M::Isa::BYTES > 32 => bare_tiles::<M, ROWS, 32>(sweep, run, &rows),
                _ => bare_tiles::<M, ROWS, LINE>(sweep, run, &rows),
            };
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
                prefetch_sums(sweep, run, at, VECTORS * M::Isa::BYTES);
            }
            // Only words of one term can be read where the caller has them. A packed B has whole vectors, and is
            // in the cache.
            if M::WIDENS || (M::TERMS == 1 && (last_bytes < M::Isa::BYTES || sweep.b_ahead != 0)) {
                accumulate::<M, ROWS, VECTORS, true>(&mut sums, sweep, at, &rows, last_bytes, looks_ahead);
            } else {
                accumulate::<M, ROWS, VECTORS, false>(&mut sums, sweep, at, &rows, last_bytes, looks_ahead);
            }
            store::<M, ROWS, VECTORS>(sums, sweep, at, run.rows, last_bytes);
            at = at.advanced(run.step, 1);
        }
    }
}

/// Tiles of one segment whose rows have up to `MOST` bytes, and whose sums are stored as they are.
#[inline(always)]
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

/// Asks for the lines that a tile ends with, so that they arrive while it sums.
#[inline(always)]
pub(super) fn prefetch_sums(sweep: &Sweep<'_>, run: &Run<'_>, at: Places<*mut u8>, bytes: usize) {
    // A carry that is absent, or the same for every row, is not what a tile would wait for.
    let (mut line, step) = if sweep.down.carry == 0 { (at.out, sweep.down.out) } else { (at.carry, sweep.down.carry) };
    for _ in 0..run.rows {
        for offset in (0..bytes).step_by(LINE) {
            prefetch::<false>(line.wrapping_add(offset));
        }
        line = line.wrapping_offset(step);
    }
}

/// A may come from main memory. Each of its lines is asked for once, long before it is needed.
#[inline(always)]
fn prefetch_rows<const ROWS: usize>(soon: *const u8, rows: &[isize; ROWS]) {
    unroll!(i < ROWS => prefetch::<true>(soon.wrapping_offset(rows[i])));
}

#[inline(always)]
unsafe fn broadcast<M: Mac>(word: *const u8) -> Vector<M> {
    // SAFETY: the caller passes a word of A.
    unsafe { M::Isa::splat(word.cast::<M::Sum>().read_unaligned()) }
}

/// The negative of what B's bias adds to each row's sums.
#[inline(always)]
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

#[inline(always)]
unsafe fn accumulate<M: Mac, const ROWS: usize, const VECTORS: usize, const UNPACKED: bool>(
    sums: &mut [[Vector<M>; VECTORS]; ROWS],
    sweep: &Sweep<'_>,
    at: Places<*mut u8>,
    rows: &[isize; ROWS],
    last_bytes: usize,
    looks_ahead: bool,
) {
    let (word, is_short) = (size_of::<M::Sum>() as isize, M::TERMS > 1 && sweep.lacking > 0);
    let (contiguous, is_contiguous) = (&Sweep { a_step: word, ..*sweep }, M::TERMS > 1 || sweep.a_step == word);
    // Few sums would each wait for their own last step, so a second set takes every other word.
    let is_few = ROWS * VECTORS < M::CHAINS;
    // A block of 4 x 4 has too few steps for a loop to pay, and its rows follow each other at known offsets.
    let block_depth = 4 / M::TERMS;
    let block_rows = clamped(ROWS, block_depth as isize * word);
    let is_block = is_contiguous && !is_short && sweep.depth == block_depth;
    let is_narrow = VECTORS == 2 || (VECTORS == 3 && M::Isa::BYTES < LINE);
    // SAFETY: all these are the tile's own bytes of A and B.
    unsafe {
        let mut odd = [[M::Isa::zero(); VECTORS]; ROWS];
        if ROWS == 4 && !M::WIDENS && is_block && rows.iter().eq(&block_rows) {
            for mut from in sweep.starts(at) {
                prefetch::<true>(from.0.wrapping_offset(sweep.a_ahead));
                for step in 0..block_depth {
                    let sums = if is_few && step % 2 == 1 { &mut odd } else { &mut *sums };
                    from = add_words::<M, ROWS, VECTORS, UNPACKED>(sums, contiguous, from, &block_rows, 1, last_bytes);
                }
            }
        } else if is_narrow && M::TERMS == 1 && !is_few && !UNPACKED && is_contiguous {
            for from in sweep.starts(at) {
                add_unrolled::<M, ROWS, VECTORS>(sums, contiguous, from, rows, looks_ahead);
            }
        } else {
            for mut from in sweep.starts(at) {
                let mut left = sweep.depth - usize::from(is_short);
                while left > 0 {
                    let (mut words, line) = (left, LINE / size_of::<M::Sum>());
                    if looks_ahead {
                        prefetch_rows(from.0.wrapping_offset(sweep.a_ahead), rows);
                        words = if left > line + line / 4 { line } else { left };
                    }
                    let pairs = if is_few && is_contiguous { words / 2 } else { 0 };
                    for _ in 0..pairs {
                        from = add_words::<M, ROWS, VECTORS, UNPACKED>(sums, contiguous, from, rows, 1, last_bytes);
                        from = add_words::<M, ROWS, VECTORS, UNPACKED>(&mut odd, contiguous, from, rows, 1, last_bytes);
                    }
                    from =
                        add_words::<M, ROWS, VECTORS, UNPACKED>(sums, sweep, from, rows, words - 2 * pairs, last_bytes);
                    left -= words;
                }
                if is_short {
                    let (mut last, bytes) = ([0i32; ROWS], 4 - sweep.lacking);
                    unroll!(i < ROWS => last[i] = transmute_copy(&M::Isa::load_bytes(from.0.offset(rows[i]), bytes)));
                    let from = (last.as_ptr().cast(), from.1);
                    add_words::<M, ROWS, VECTORS, false>(sums, sweep, from, &clamped(ROWS, 4), 1, 0);
                }
            }
        }
        if is_few {
            unroll!(i < ROWS => unroll!(v < VECTORS => sums[i][v] = M::Isa::add::<M::Sum>(sums[i][v], odd[i][v])));
        }
    }
}

/// Adds a segment in steps at known offsets. Sums of addresses would be a quarter of a narrow tile's loop.
#[inline(always)]
unsafe fn add_unrolled<M: Mac, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[Vector<M>; VECTORS]; ROWS],
    sweep: &Sweep<'_>,
    mut from: (*const u8, *const u8),
    rows: &[isize; ROWS],
    looks_ahead: bool,
) {
    const TURNS: usize = 4;
    let (packed, line) = (&Sweep { b_step: (VECTORS * M::Isa::BYTES) as isize, ..*sweep }, LINE / size_of::<M::Sum>());
    // Three vectors leave the compiler no register to spare, and in a longer loop it spills.
    let lines = if VECTORS == 2 && sweep.b_step == packed.b_step { sweep.depth / line } else { 0 };
    let start = |a: *const u8, starts_line: bool| {
        if looks_ahead && starts_line {
            prefetch_rows(a.wrapping_offset(sweep.a_ahead), rows);
        }
        // The compiler would otherwise keep a running address for each row, most of them in memory.
        black_box(a)
    };
    // SAFETY: the caller passes a segment of A and B.
    unsafe {
        for _ in 0..lines {
            from.0 = start(from.0, true);
            unroll!(turn < TURNS => if 4 * turn < line {
                from = add_words::<M, ROWS, VECTORS, false>(sums, packed, from, rows, 4, 0);
            });
        }
        for turn in 0..(sweep.depth - lines * line) / 4 {
            from.0 = start(from.0, turn.is_multiple_of(line / 4));
            from = add_words::<M, ROWS, VECTORS, false>(sums, sweep, from, rows, 4, 0);
        }
        add_words::<M, ROWS, VECTORS, false>(sums, sweep, from, rows, sweep.depth % 4, 0);
    }
}

/// The inner loop. It returns where the next words of A and B are.
#[inline(always)]
unsafe fn add_words<M: Mac, const ROWS: usize, const VECTORS: usize, const UNPACKED: bool>(
    sums: &mut [[Vector<M>; VECTORS]; ROWS],
    sweep: &Sweep<'_>,
    (mut a, mut b): (*const u8, *const u8),
    rows: &[isize; ROWS],
    words: usize,
    last_bytes: usize,
) -> (*const u8, *const u8) {
    for _ in 0..words {
        // SAFETY: the caller passes words of A and B.
        unsafe {
            let mut row = [M::Isa::zero(); VECTORS];
            unroll!(v < VECTORS => {
                let offset = v * M::Isa::BYTES / if M::WIDENS { 2 } else { 1 };
                let (from, partial) = (b.add(offset), UNPACKED && v == VECTORS - 1);
                row[v] = match (M::WIDENS, partial) {
                    (true, _) => M::widen(from, if partial { last_bytes } else { M::Isa::BYTES } / 4),
                    (_, true) => M::Isa::load_words(from, last_bytes),
                    _ => M::Isa::load(from),
                };
                if UNPACKED && VECTORS > 1 && offset.is_multiple_of(LINE) {
                    prefetch::<true>(from.wrapping_offset(sweep.b_ahead));
                }
            });
            unroll!(i < ROWS => {
                let word = broadcast::<M>(a.offset(rows[i]));
                unroll!(v < VECTORS => sums[i][v] = M::mac(sums[i][v], word, row[v]));
            });
        }
        (a, b) = (a.wrapping_offset(sweep.a_step), b.wrapping_offset(sweep.b_step));
    }
    (a, b)
}

/// Adds the carry to the leading `rows` of a tile, scales them and stores them.
#[inline(always)]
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
