//! Packing: turning elements of any strides into the words that a microkernel reads.
//!
//! A *line* is a row of A or a column of B. A is packed along its lines, and B across them in panels:
//!
//! ```text
//! along:   line 0: w0 w1 w2 ..        across:   w0: line 0, line 1, .. line 63
//!          line 1: w0 w1 w2 ..                  w1: line 0, line 1, .. line 63
//! ```

use std::{marker::PhantomData, mem::MaybeUninit};

use polygemm_core::Element;

use super::{
    mac::{Mac, Vector},
    matrix::{Matrix, copy_strided},
    tile::unroll,
};
use crate::simd::{Isa, LINE, prefetch};

/// Matrices to pack. Strides count bytes.
#[derive(Clone, Copy)]
pub(crate) struct Pack {
    /// The source, with a line in each row.
    pub(crate) from: Matrix,
    pub(crate) lines: usize,
    /// Elements in a line.
    pub(crate) depth: usize,
    /// Words to write for a line. Terms past the depth are zero.
    pub(crate) words: usize,
    pub(crate) to: *mut u8,
    /// From one packed row to the next. Across lines it is whole vectors, and is also the width of a panel.
    pub(crate) to_row: usize,
    /// From one panel to the next.
    pub(crate) to_panel: usize,
    /// The bits to flip in words of four i8 that are packed across.
    pub(crate) bias: i32,
    /// How many matrices there are, and the steps between their sources and between their packed forms.
    pub(crate) count: usize,
    pub(crate) from_next: isize,
    pub(crate) to_next: usize,
}

impl Pack {
    /// The same job along as few lines as can be, where `terms` elements are packed into `word` bytes.
    ///
    /// Contiguous rows of whole words are one long line, and so are such matrices when they follow each other.
    #[cfg_attr(optimised, inline(always))]
    fn joined(mut self, terms: usize, word: usize) -> Self {
        let size = self.from.dtype.size();
        let follows = |job: &Self, from: isize, to: usize| {
            job.depth == job.words * terms && from == (job.depth * size) as isize && to == job.words * word
        };
        if self.from.col == size as isize && follows(&self, self.from.row, self.to_row) {
            (self.depth, self.words, self.lines) = (self.depth * self.lines, self.words * self.lines, 1);
            // The one line has no next row, so this only says how far ahead to prefetch.
            self.from.row = 8 * LINE as isize;
            if follows(&self, self.from_next, self.to_next) {
                (self.depth, self.words, self.count) = (self.depth * self.count, self.words * self.count, 1);
            }
        }
        self
    }
}

/// Packs matrices.
///
/// # Safety
///
/// The processor has the routine's instructions, and every address that the job describes is valid.
pub(crate) type Packer = unsafe fn(&Pack);

/// Loads up to a vector's worth of contiguous elements as words.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn load_terms<M: Mac, S: Element>(from: *const u8, count: usize) -> Vector<M> {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        if size_of::<S>() * M::TERMS != size_of::<M::Sum>() {
            M::Isa::widen::<S>(from, count)
        } else if count * size_of::<S>() == M::Isa::BYTES {
            M::Isa::load(from)
        } else if M::TERMS == 1 {
            M::Isa::load_words(from, count * size_of::<S>())
        } else {
            M::Isa::load_bytes(from, count * size_of::<S>())
        }
    }
}

/// A [`Packer`] of `S` for `M`, which writes across lines or along them.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn pack<M: Mac, S: Element, const ACROSS: bool>(job: &Pack) {
    let size = size_of::<S>() as isize;
    // SAFETY: the caller keeps the contract of `Packer`.
    unsafe {
        match (ACROSS, job.from.col == size, job.from.row == size) {
            (true, true, false) => Packing::<M, S, true, true>(*job, PhantomData).run(),
            (true, ..) => Packing::<M, S, false, true>(*job, PhantomData).run(),
            (false, false, true) => Packing::<M, S, false, false>(*job, PhantomData).run(),
            (false, ..) => Packing::<M, S, true, false>(job.joined(M::TERMS, size_of::<M::Sum>()), PhantomData).run(),
        }
    }
}

/// One matrix, seen as rows of vectors that are read `ALONG` its lines or across them, and written `ACROSS` or along.
///
/// The unsafe methods touch only what the job describes, and have the contract of [`Packer`].
struct Packing<M, S, const ALONG: bool, const ACROSS: bool>(Pack, PhantomData<(M, S)>);

impl<M: Mac, S: Element, const ALONG: bool, const ACROSS: bool> Packing<M, S, ALONG, ACROSS> {
    const LANES: usize = M::Isa::BYTES / size_of::<M::Sum>();

    #[cfg_attr(optimised, inline(always))]
    unsafe fn run(mut self) {
        for _ in 0..self.0.count {
            // SAFETY: see the type.
            unsafe { if ALONG == ACROSS { self.transpose() } else { self.copy() } }
            self.0.from.at = self.0.from.at.wrapping_offset(self.0.from_next);
            self.0.to = self.0.to.wrapping_add(self.0.to_next);
        }
    }

    /// The rows that are read, and the words in each.
    #[cfg_attr(optimised, inline(always))]
    fn extents(&self) -> (usize, usize) {
        if ALONG { (self.0.lines, self.0.words) } else { (self.0.words, self.0.lines) }
    }

    /// The source, with the rows that are read as its rows, and the elements down and across that a word takes up.
    #[cfg_attr(optimised, inline(always))]
    fn source(&self) -> (Matrix, usize, usize) {
        if ALONG { (self.0.from, 1, M::TERMS) } else { (self.0.from.transposed(), M::TERMS, 1) }
    }

    /// The vector at a row and a word of the source. It also prefetches the one that is `ahead` rows below.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn read<const WHOLE: bool>(&self, row: usize, word: usize, strided: bool, ahead: usize) -> Vector<M> {
        let ((source, down, across), Pack { lines, depth, .. }) = (self.source(), self.0);
        let (height, width) = if ALONG { (lines, depth) } else { (depth, lines) };
        let most = Self::LANES * across;
        let count = if WHOLE { most } else { most.min(width.saturating_sub(word * across)) };
        let mut gathered = MaybeUninit::<[u8; LINE]>::uninit();
        // SAFETY: see the type.
        unsafe {
            let mut words = M::Isa::zero();
            for term in 0..down {
                if !WHOLE && row * down + term >= height {
                    break;
                }
                let mut from = source.from(row * down + term, word * across).at;
                prefetch::<true>(from.wrapping_offset((ahead * down) as isize * source.row));
                if strided {
                    let to = gathered.as_mut_ptr().cast();
                    copy_strided((to, size_of::<S>() as isize), (from, source.col), size_of::<S>(), count);
                    from = to;
                }
                words = if down == 1 {
                    load_terms::<M, S>(from, count)
                } else {
                    let bits = 32 / down as u32;
                    let terms = M::Isa::and(M::Isa::spread::<S>(from, count), M::Isa::splat((1i32 << bits) - 1));
                    M::Isa::xor(words, M::Isa::shift_left(terms, term as u32 * bits))
                };
            }
            if ACROSS && M::BIASED { M::Isa::xor(words, M::Isa::splat(self.0.bias)) } else { words }
        }
    }

    /// The rows, and the words of each, that lie wholly inside the source.
    #[cfg_attr(optimised, inline(always))]
    fn whole(&self) -> (usize, usize) {
        let (lines, words) = (self.0.lines, self.0.depth / M::TERMS);
        if ALONG { (lines, words) } else { (words, lines) }
    }

    /// Stores a vector that has `words` or more words left in its row. Only B may be written past them.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn write(to: *mut u8, vector: Vector<M>, words: usize) {
        // SAFETY: see the type.
        unsafe {
            if ACROSS || words >= Self::LANES {
                M::Isa::store(to, vector)
            } else {
                M::Isa::store_words(to, vector, words * size_of::<M::Sum>())
            }
        }
    }

    /// Moves the offset of a vector in a packed row, and in its panel, on to the next vector's.
    #[cfg_attr(optimised, inline(always))]
    fn advance(&self, (offset, in_panel): &mut (usize, usize)) {
        (*offset, *in_panel) = (*offset + M::Isa::BYTES, *in_panel + M::Isa::BYTES);
        if ACROSS && *in_panel == self.0.to_row {
            (*offset, *in_panel) = (*offset + self.0.to_panel - self.0.to_row, 0);
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn copy(&self) {
        let ((rows, words), (whole_rows, whole_words)) = (self.extents(), self.whole());
        let strided = self.source().0.col != size_of::<S>() as isize;
        // About 8 KB, which is what arrives from memory in the time of one request.
        let ahead = (8192 >> (words * size_of::<M::Sum>()).max(1).ilog2()).clamp(2, 32);
        // What lies past B's last column is never used, so a last vector may reach into the next rows, if they follow.
        let is_gapless = ACROSS && M::TERMS == 1 && self.source().0.row == (words * size_of::<S>()) as isize;
        let (padded, elements) = (words.next_multiple_of(Self::LANES), if is_gapless { whole_rows * words } else { 0 });
        for row in 0..rows {
            let whole_words = if row * words + padded <= elements { padded } else { whole_words };
            let (to, mut place, mut word) = (self.0.to.wrapping_add(row * self.0.to_row), (0, 0), 0);
            // SAFETY: see the type.
            unsafe {
                while !ACROSS && !strided && row < whole_rows && word + 4 * Self::LANES <= whole_words {
                    const FOUR: usize = 4;
                    unroll!(i < FOUR => {
                        let vector = self.read::<true>(row, word + i * Self::LANES, false, ahead);
                        M::Isa::store(to.add(place.0 + i * M::Isa::BYTES), vector);
                    });
                    (word, place.0) = (word + FOUR * Self::LANES, place.0 + FOUR * M::Isa::BYTES);
                }
                while !strided && row < whole_rows && word + Self::LANES <= whole_words {
                    M::Isa::store(to.add(place.0), self.read::<true>(row, word, false, ahead));
                    self.advance(&mut place);
                    word += Self::LANES;
                }
                while word < words {
                    Self::write(to.add(place.0), self.read::<false>(row, word, strided, ahead), words - word);
                    self.advance(&mut place);
                    word += Self::LANES;
                }
            }
        }
    }

    #[cfg_attr(optimised, inline(always))]
    unsafe fn transpose(&self) {
        let ((rows, words), (whole_rows, whole_words), lanes) = (self.extents(), self.whole(), Self::LANES);
        let mut place = (0, 0);
        for row in (0..rows).step_by(lanes) {
            for word in (0..words).step_by(lanes) {
                let to = self.0.to.wrapping_add(word * self.0.to_row + place.0);
                // SAFETY: see the type.
                unsafe {
                    let mut square = [M::Isa::zero(); 16];
                    if row + lanes <= whole_rows && word + lanes <= whole_words {
                        unroll!(i < Self::LANES => square[i] = self.read::<true>(row + i, word, false, lanes));
                        M::Isa::transpose::<M::Sum>(&mut square);
                        unroll!(i < Self::LANES => {
                            let to = to.add(i * self.0.to_row);
                            M::Isa::store(to, square[i]);
                            // A's rows grow a line at a time, and are too many for the processor to follow.
                            if !ACROSS {
                                prefetch::<false>(to.wrapping_add(2 * LINE));
                            }
                        });
                    } else {
                        unroll!(i < Self::LANES => square[i] = self.read::<false>(row + i, word, false, lanes));
                        M::Isa::transpose::<M::Sum>(&mut square);
                        unroll!(i < Self::LANES => if word + i < words {
                            Self::write(to.add(i * self.0.to_row), square[i], rows - row)
                        });
                    }
                }
            }
            self.advance(&mut place);
        }
    }
}
