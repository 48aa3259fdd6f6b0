//! What a microkernel is told: where its tiles are, and how to step through them.

use std::ptr;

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
    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn times(&self, times: usize) -> Self {
        let [a, b, carry, out] = [self.a, self.b, self.carry, self.out].map(|step| step * times as isize);
        Self { a, b, carry, out }
    }
}

impl Places<*mut u8> {
    #[cfg_attr(optimised, inline(always))]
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
    /// Whether they are stored as [`Mac::NARROW`](super::mac::Mac::NARROW).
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
    /// Whether B's rows are padded to whole vectors, as packed ones are.
    pub(crate) b_is_padded: bool,
    pub(crate) store: Store,
}

impl Sweep<'_> {
    /// Where each segment starts in A and in B.
    #[cfg_attr(optimised, inline(always))]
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
    /// Null, or where a tile of whole vectors leaves the words of B that it reads, packed. It has eight sums or more.
    pub(crate) copy: *mut u8,
}

impl<'a> Run<'a> {
    /// Tiles that copy nothing.
    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn new(first: Places<*mut u8>, step: &'a Places<isize>, count: usize, [rows, cols]: [usize; 2]) -> Self {
        Self { first, step, count, rows, cols, copy: ptr::null_mut() }
    }
}

/// Computes a run of tiles.
///
/// # Safety
///
/// The processor has the kernel's instructions, the tiles have a size that it is listed for, and every address that
/// they and the sweep describe is valid.
pub(crate) type TileKernel = unsafe fn(&Sweep<'_>, &Run<'_>);
