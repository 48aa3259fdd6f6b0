//! The microkernel's loops over the terms of a tile.

use std::{mem::transmute_copy, ptr};

use super::{
    mac::{Mac, Vector},
    sweep::{Places, Sweep},
    tile::{clamped, unroll},
};
use crate::simd::{Isa, LINE, opaque, prefetch};

/// How a tile reads B: whole vectors that are in the cache, or that it prefetches, or that it prefetches and copies; or
/// prefetched vectors of which the last may be partial; or vectors that it brings from the second-level cache to the first.
pub(super) const CACHED: u8 = 0;
pub(super) const FAR: u8 = 1;
pub(super) const COPIED: u8 = 2;
pub(super) const PARTIAL: u8 = 3;
pub(super) const NEAR: u8 = 4;

type Sums<M, const ROWS: usize, const VECTORS: usize> = [[Vector<M>; VECTORS]; ROWS];

/// Where the next words of A and B are, and where those of B are copied to.
#[derive(Clone, Copy)]
struct Cursor {
    a: *const u8,
    b: *const u8,
    copy: *mut u8,
}

/// What the loops of one tile need. Their callers vouch that it describes the tile's own bytes of A and B.
#[derive(Clone, Copy)]
pub(super) struct Summing<'a, const ROWS: usize> {
    pub(super) sweep: &'a Sweep<'a>,
    /// The offsets of A's rows.
    pub(super) rows: &'a [isize; ROWS],
    pub(super) last_bytes: usize,
    /// Whether the rows of A that come next are prefetched.
    pub(super) looks_ahead: bool,
    /// Whether the words of the tile's rows lie side by side, as in a transposed A.
    pub(super) is_across: bool,
}

#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn broadcast<M: Mac>(word: *const u8) -> Vector<M> {
    // SAFETY: the caller passes a word of A.
    unsafe { M::Isa::splat(word.cast::<M::Sum>().read_unaligned()) }
}

impl<const ROWS: usize> Summing<'_, ROWS> {
    /// Adds all terms of the tile at `at`.
    #[cfg_attr(optimised, inline(always))]
    pub(super) unsafe fn add<M: Mac, const VECTORS: usize, const B: u8>(
        &self,
        sums: &mut Sums<M, ROWS, VECTORS>,
        at: Places<*mut u8>,
        copy: *mut u8,
    ) {
        let Self { sweep, rows, .. } = *self;
        let (word, is_short) = (size_of::<M::Sum>() as isize, M::TERMS > 1 && sweep.lacking > 0);
        let is_contiguous = M::TERMS > 1 || sweep.a_step == word;
        let contiguous = Summing { sweep: &Sweep { a_step: word, ..*sweep }, ..*self };
        let starts = sweep.starts(at).map(|(a, b)| Cursor { a, b, copy });
        // Few sums would each wait for their own last step, so a second set takes every other word if there is room.
        let is_few = ROWS * VECTORS < M::CHAINS && (ROWS * VECTORS <= 4 || M::Isa::BYTES == LINE);
        // A block of 4 x 4 has too few steps for a loop to pay, and its rows follow each other at known offsets.
        let block_depth = 4 / M::TERMS;
        let block = Summing { rows: &clamped(ROWS, block_depth as isize * word), ..contiguous };
        let is_block = is_contiguous && !is_short && sweep.depth == block_depth;
        let is_narrow = VECTORS == 2 || (VECTORS == 3 && M::Isa::BYTES < LINE);
        let is_plain = M::TERMS == 1 && !is_few && B != PARTIAL;
        // SAFETY: see the type.
        unsafe {
            let mut odd = [[M::Isa::zero(); VECTORS]; ROWS];
            if ROWS == 4 && !M::WIDENS && B != COPIED && is_block && rows.iter().eq(block.rows) {
                for mut from in starts {
                    prefetch::<true>(from.a.wrapping_offset(sweep.a_ahead));
                    for step in 0..block_depth {
                        let sums = if is_few && step % 2 == 1 { &mut odd } else { &mut *sums };
                        from = block.add_words::<M, VECTORS, B>(sums, from, 1);
                    }
                }
            } else if is_plain && is_narrow && is_contiguous {
                for from in starts {
                    contiguous.add_unrolled::<M, VECTORS, B>(sums, from);
                }
            } else if is_plain && VECTORS > 1 && self.is_across {
                for from in starts {
                    Summing { rows: &clamped(ROWS, word), ..*self }.add_across::<M, VECTORS, B>(sums, from);
                }
            } else {
                for mut from in starts {
                    let (mut left, line) = (sweep.depth - usize::from(is_short), LINE / size_of::<M::Sum>());
                    while left > 0 {
                        let words = if self.looks_ahead && left > line + line / 4 { line } else { left };
                        self.start_line(from.a);
                        let pairs = if is_few && is_contiguous { words / 2 } else { 0 };
                        for _ in 0..pairs {
                            from = contiguous.add_words::<M, VECTORS, B>(sums, from, 1);
                            from = contiguous.add_words::<M, VECTORS, B>(&mut odd, from, 1);
                        }
                        from = self.add_words::<M, VECTORS, B>(sums, from, words - 2 * pairs);
                        left -= words;
                    }
                    if is_short {
                        let (mut last, bytes) = ([0i32; ROWS], 4 - sweep.lacking);
                        unroll!(i < ROWS => last[i] = transmute_copy(&M::Isa::load_bytes(from.a.offset(rows[i]), bytes)));
                        let from = Cursor { a: last.as_ptr().cast(), ..from };
                        Summing { rows: &clamped(ROWS, 4), ..*self }.add_words::<M, VECTORS, CACHED>(sums, from, 1);
                    }
                }
            }
            if is_few {
                unroll!(i < ROWS => unroll!(v < VECTORS => sums[i][v] = M::Isa::add::<M::Sum>(sums[i][v], odd[i][v])));
            }
        }
    }

    /// A may come from main memory. Each of its lines is asked for once, long before it is needed.
    #[cfg_attr(optimised, inline(always))]
    fn start_line(&self, a: *const u8) {
        if self.looks_ahead {
            let next = a.wrapping_offset(self.sweep.a_ahead);
            unroll!(i < ROWS => prefetch::<true>(next.wrapping_offset(self.rows[i])));
        }
    }

    /// The same for all lines of a short segment whose words are contiguous.
    #[cfg_attr(optimised, inline(always))]
    pub(super) fn start_lines(&self, a: *const u8) {
        let (step, mut offset) = (self.sweep.a_step as usize, 0);
        while self.looks_ahead && step <= 8 && offset < self.sweep.depth * step {
            self.start_line(a.wrapping_add(offset));
            offset += LINE;
        }
    }

    /// Adds the segment that starts at `at`, with a B that is in the cache.
    #[cfg_attr(optimised, inline(always))]
    pub(super) unsafe fn add_short<M: Mac, const VECTORS: usize>(
        &self,
        sums: &mut Sums<M, ROWS, VECTORS>,
        at: Places<*mut u8>,
    ) {
        let (sweep, word) = (self.sweep, size_of::<M::Sum>() as isize);
        let contiguous = Summing { sweep: &Sweep { a_step: word, ..*sweep }, ..*self };
        let (mut from, mut left) = (Cursor { a: at.a, b: at.b, copy: ptr::null_mut() }, sweep.depth);
        // SAFETY: see the type.
        unsafe {
            while sweep.a_step == word && left >= 4 {
                (from, left) = (contiguous.add_four::<M, VECTORS, CACHED>(sums, from), left - 4);
            }
            self.add_words::<M, VECTORS, CACHED>(sums, from, left);
        }
    }

    /// Adds a segment in steps at known offsets. Sums of addresses would be a quarter of a narrow tile's loop.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_unrolled<M: Mac, const VECTORS: usize, const B: u8>(
        &self,
        sums: &mut Sums<M, ROWS, VECTORS>,
        mut from: Cursor,
    ) {
        const TURNS: usize = 4;
        let (sweep, line) = (self.sweep, LINE / size_of::<M::Sum>());
        let packed = Summing { sweep: &Sweep { b_step: (VECTORS * M::Isa::BYTES) as isize, ..*sweep }, ..*self };
        let lines = if B == CACHED && sweep.b_step == packed.sweep.b_step { sweep.depth / line } else { 0 };
        // SAFETY: see the type.
        unsafe {
            for _ in 0..lines {
                self.start_line(from.a);
                // The compiler would otherwise keep a running address for each row, most of them in memory.
                from.a = opaque(from.a);
                unroll!(turn < TURNS => if 4 * turn < line {
                    from = packed.add_words::<M, VECTORS, B>(sums, from, 4);
                });
            }
            for turn in 0..(sweep.depth - lines * line) / 4 {
                if turn.is_multiple_of(line / 4) {
                    self.start_line(from.a);
                }
                from = self.add_four::<M, VECTORS, B>(sums, from);
            }
            self.add_words::<M, VECTORS, B>(sums, from, sweep.depth % 4);
        }
    }

    /// Adds four words, with one running address for A and one for B.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_four<M: Mac, const VECTORS: usize, const B: u8>(
        &self,
        sums: &mut Sums<M, ROWS, VECTORS>,
        mut from: Cursor,
    ) -> Cursor {
        const STEPS: usize = 4;
        from.a = opaque(from.a);
        // SAFETY: see the type.
        unroll!(_step < STEPS => from = unsafe {
            self.add_words::<M, VECTORS, B>(sums, Cursor { b: opaque(from.b), ..from }, 1)
        });
        from
    }

    /// Adds a segment of a transposed A. Each step has a line of its own, which the processor does not foresee.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_across<M: Mac, const VECTORS: usize, const B: u8>(
        &self,
        sums: &mut Sums<M, ROWS, VECTORS>,
        mut from: Cursor,
    ) {
        let ahead = 16 * self.sweep.a_step + self.rows[ROWS - 1];
        for _ in 0..self.sweep.depth {
            prefetch::<false>(from.a.wrapping_offset(ahead));
            // SAFETY: see the type.
            from = unsafe { self.add_words::<M, VECTORS, B>(sums, Cursor { a: opaque(from.a), ..from }, 1) };
        }
    }

    /// The inner loop.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn add_words<M: Mac, const VECTORS: usize, const B: u8>(
        &self,
        sums: &mut Sums<M, ROWS, VECTORS>,
        Cursor { mut a, mut b, mut copy }: Cursor,
        words: usize,
    ) -> Cursor {
        let Self { sweep, rows, last_bytes, .. } = *self;
        for _ in 0..words {
            // SAFETY: see the type.
            unsafe {
                let mut row = [M::Isa::zero(); VECTORS];
                unroll!(v < VECTORS => {
                    let offset = v * M::Isa::BYTES / if M::WIDENS { 2 } else { 1 };
                    let (from, partial) = (b.add(offset), B == PARTIAL && v == VECTORS - 1);
                    row[v] = match (M::WIDENS, partial) {
                        (true, _) => M::widen(from, if partial { last_bytes } else { M::Isa::BYTES } / 4),
                        (_, true) => M::Isa::load_words(from, last_bytes),
                        _ => M::Isa::load(from),
                    };
                    if B == NEAR {
                        prefetch::<false>(from.wrapping_offset(4 * sweep.b_step));
                    } else if B != CACHED && VECTORS > 1 && offset.is_multiple_of(LINE) {
                        prefetch::<true>(from.wrapping_offset(sweep.b_ahead));
                    }
                    if B == COPIED {
                        M::Isa::store(copy.add(offset), row[v]);
                    }
                });
                unroll!(i < ROWS => {
                    let word = broadcast::<M>(a.offset(rows[i]));
                    unroll!(v < VECTORS => sums[i][v] = M::mac(sums[i][v], word, row[v]));
                });
            }
            (a, b) = (a.wrapping_offset(sweep.a_step), b.wrapping_offset(sweep.b_step));
            copy = copy.wrapping_add(VECTORS * M::Isa::BYTES);
        }
        Cursor { a, b, copy }
    }
}
