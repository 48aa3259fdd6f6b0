//! A or B as the kernels see it: lines that run along k, or along m or n.

use polygemm_core::{
    DType,
    ops::{Layout, Product},
};

use super::config::Engine;
use crate::hopper::{Axis, Tensor};

/// A batch of matrices whose rows are the lines.
#[derive(Clone, Copy)]
pub(crate) struct Lines {
    pub(crate) layout: Layout,
    pub(super) dtype: DType,
    pub(super) count: u64,
    pub(super) len: u64,
    /// The lengths of the batch axes; 1 for one that is broadcast.
    pub(super) batch: [u64; 2],
}

impl Lines {
    pub(crate) fn new(layout: Layout, dtype: DType, [count, len]: [u64; 2], batch: [u64; 2]) -> Self {
        let batch = [0, 1].map(|axis| if layout.batch[axis] == 0 && layout.indirect == 0 { 1 } else { batch[axis] });
        Self { layout, dtype, count, len, batch }
    }

    /// A and B, with lines along k.
    fn along_k(product: &Product) -> [Self; 2] {
        [(product.a, product.m), (product.b.transposed(), product.n)]
            .map(|(layout, count)| Self::new(layout, product.dtype, [count, product.k], product.batch))
    }

    fn transposed(self) -> Self {
        Self { layout: self.layout.transposed(), count: self.len, len: self.count, ..self }
    }

    /// Bytes of one line.
    pub(super) fn line_bytes(&self) -> u64 {
        self.len * self.dtype.size() as u64
    }

    /// Lines in all.
    pub(super) fn total(&self) -> u64 {
        self.batch[0] * self.batch[1] * self.count
    }

    /// Whether every line is contiguous and starts at a multiple of 16 bytes.
    pub(super) fn is_aligned(&self) -> bool {
        self.layout.col == 1 && self.layout.line_align(self.dtype) == 16
    }

    /// The largest power of two up to a cache line that divides the bytes from one line to the next.
    pub(super) fn stride_align(&self) -> u64 {
        let stride = if self.count > 1 { self.layout.row * self.dtype.size() as i64 } else { 0 };
        1 << (stride | 128).trailing_zeros()
    }

    /// These lines, lengthened to whole boxes of `bytes` if the gaps between them are too short to hold a page. Then all
    /// but the last eight of a matrix can be read to their new end.
    pub(super) fn lengthened(self, bytes: u64) -> Self {
        let size = self.dtype.size() as u64;
        let is_dense = self.layout.row as u64 * size <= self.line_bytes() + 256;
        if is_dense { Self { len: self.len.next_multiple_of(bytes / size), ..self } } else { self }
    }

    /// Whether TMA can walk any panel of these lines.
    pub(crate) fn suits_tma(&self) -> bool {
        let (count, len) = (self.count.min(2), self.len.min(2));
        Self { count, len, batch: self.batch.map(|len| len.min(2)), ..*self }.tensor(128, 1).is_some()
    }

    /// The tensor whose box is `bytes` of each of `lines` lines. A pointer array has none: it would have to span the
    /// address space, unmapped memory included, and a kernel with such a tensor faults on an H200.
    pub(super) fn tensor(&self, bytes: u64, lines: u64) -> Option<Tensor> {
        let [outer, inner] = [0, 1].map(|axis| Axis::batch(self.batch[axis], self.layout.batch[axis]));
        let (rows, size) = (Axis { len: self.count, stride: self.layout.row, boxed: lines as u32 }, self.dtype.size());
        let tensor = Tensor::new(size, self.len, bytes as u32 / size as u32, [rows, inner, outer])
            .filter(|_| self.is_aligned() && self.layout.indirect == 0)?;
        // Fetching two cache lines at a time pays only along lines that are long and aligned.
        Some(if self.line_bytes() >= 2048 && self.stride_align() == 128 { tensor } else { tensor.with_short_fetches() })
    }

    /// Bytes from one packed line to the next: whole cache lines, which are whole steps too.
    pub(super) fn packed_pitch(&self) -> u64 {
        self.line_bytes().next_multiple_of(128)
    }

    /// Bytes of a packed copy.
    pub(crate) fn packed_bytes(&self) -> u64 {
        self.total().saturating_mul(self.packed_pitch())
    }

    /// The packed copy.
    pub(crate) fn packed(&self) -> Self {
        let row = (self.packed_pitch() / self.dtype.size() as u64) as i64;
        let [outer, inner] = self.batch.map(|len| len as i64);
        let matrix = self.count as i64 * row;
        let batch = [if outer > 1 { inner * matrix } else { 0 }, if inner > 1 { matrix } else { 0 }];
        Self { layout: Layout { row, col: 1, batch, align: 16, indirect: 0 }, ..*self }
    }
}

/// How A or B reaches a kernel.
#[derive(Clone, Copy)]
pub(super) struct Feed {
    /// Whether its lines run along m or n.
    pub(super) mn_major: bool,
    /// Whether it is first copied into the workspace.
    pub(super) repacked: bool,
    /// Whether it is not, although its alignment slows the kernel down.
    pub(super) awkward: bool,
}

impl Feed {
    /// For A and B.
    pub(super) fn of(product: &Product, engine: Engine) -> [Self; 2] {
        // The matrix instructions transpose only 16-bit elements; the triple kernel makes its own, and f64 needs no help.
        let picked = product.dtype.is_half() || product.dtype == DType::F64;
        let transposes = picked || engine == Engine::Triple;
        Lines::along_k(product).map(|lines| {
            let mn_major = transposes && lines.layout.col != 1 && lines.layout.row == 1;
            let lines = if mn_major { lines.transposed() } else { lines };
            let shifted = engine == Engine::Mma && picked && lines.layout.col == 1 && !lines.is_aligned();
            let direct = if engine == Engine::Mma { lines.is_aligned() || shifted } else { lines.suits_tma() };
            let awkward = if engine == Engine::Mma { shifted } else { direct && lines.stride_align() < 64 };
            Self { mn_major, repacked: !direct, awkward }
        })
    }

    /// This feed, repacked if it is awkward.
    pub(super) fn eased(self) -> Self {
        Self { repacked: self.repacked || self.awkward, awkward: false, ..self }
    }

    /// The lines of A and B where the caller has them.
    pub(super) fn lines(feeds: [Self; 2], product: &Product) -> [Lines; 2] {
        let both = Lines::along_k(product);
        [0, 1].map(|side| if feeds[side].mn_major { both[side].transposed() } else { both[side] })
    }

    /// The layouts of A and B that have these lines.
    pub(super) fn layouts(feeds: [Self; 2], [a, b]: &[Lines; 2]) -> (Layout, Layout) {
        let turned = |lines: &Lines, turn| if turn { lines.layout.transposed() } else { lines.layout };
        (turned(a, feeds[0].mn_major), turned(b, !feeds[1].mn_major))
    }
}
