//! Covering a block of sums with an engine's tiles, and what that costs.

use super::shape::Shape;
use crate::{
    kernels::{Engine, Places, Run, Sizes, Sweep, TileKernel},
    processor::{Level, PROCESSOR},
};

/// One of an engine's tables of kernels.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Tiles,
    Low,
    Widening,
    Dots,
}

impl Kind {
    /// The kind for short bands, of `rows` each, whose B is in the cache.
    pub(super) fn for_bands(self, engine: &Engine, rows: usize) -> Self {
        self.lowered(engine, rows <= 32)
    }

    /// The kind for so many columns. A few vectors of them, if odd, would leave much work to a slow tile of one.
    pub(super) fn for_columns(self, engine: &Engine, cols: usize) -> Self {
        self.lowered(engine, matches!(cols.div_ceil(engine.lanes), 3 | 5 | 9))
    }

    fn lowered(self, engine: &Engine, wanted: bool) -> Self {
        if wanted && self == Self::Tiles && !engine.low.is_empty() { Self::Low } else { self }
    }
}

/// An engine's kernels, and the width of B's panels.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    pub(super) engine: &'static Engine,
    pub(super) kind: Kind,
    sizes: Sizes,
    /// Columns in a vector.
    lanes: usize,
    /// Columns of the widest tile.
    pub(super) width: usize,
}

impl Tiling {
    /// The tiling that covers `rows` x `cols` sums the fastest. The engine has kernels of the kind.
    pub(super) fn best(engine: &'static Engine, kind: Kind, rows: usize, cols: usize) -> Self {
        let (sizes, lanes) = match kind {
            Kind::Tiles => (engine.tiles, engine.lanes),
            Kind::Low => (engine.low, engine.lanes),
            Kind::Widening => (engine.widening, engine.lanes),
            Kind::Dots => (engine.dots, 1),
        };
        let widths = (1..=sizes.len().min(cols.div_ceil(lanes))).rev();
        let tilings = widths.map(|vectors| Self { engine, kind, sizes, lanes, width: vectors * lanes });
        // The widest has the fewest edges and calls, so another has to be clearly better.
        let cycles = |tiling: &Self| tiling.cycles(rows, cols, 256.0, 1.0);
        tilings.reduce(|best, next| if cycles(&next) < 0.98 * cycles(&best) { next } else { best }).expect("cols > 0")
    }

    #[inline]
    pub(super) fn is_dot(&self) -> bool {
        self.kind == Kind::Dots
    }

    #[inline]
    fn kernels(&self, cols: usize) -> &'static [(usize, TileKernel)] {
        self.sizes[(cols - 1) >> self.lanes.trailing_zeros()]
    }

    /// Rows of the tallest tile that has `cols` columns.
    #[inline]
    pub(super) fn height(&self, cols: usize) -> usize {
        self.kernels(cols).last().map_or(1, |&(rows, _)| rows)
    }

    /// The smallest kernel that has room for a tile, and its rows.
    #[inline]
    pub(super) fn kernel(&self, rows: usize, cols: usize) -> (usize, TileKernel) {
        *self.kernels(cols).iter().find(|&&(most, _)| most >= rows).expect("no tile is taller than `height`")
    }

    /// The heights of the strips that cover `rows`, each with how many have it.
    #[inline]
    pub(super) fn strips(&self, rows: usize, cols: usize) -> impl Iterator<Item = (usize, usize)> + use<> {
        let height = self.height(cols);
        let (whole, rest) = if rows < height { (0, rows) } else { (rows / height, rows % height) };
        // A low tile loads much for what it multiplies. Where every height has a kernel, the last two share their rows.
        let shared =
            usize::from(whole > 0 && (1..4).contains(&rest) && self.kernels(cols).len() == height && !self.is_dot());
        let last = rest + shared * height;
        let strips = [(height, whole - shared), (last.div_ceil(2), shared), (last >> shared, usize::from(last > 0))];
        strips.into_iter().filter(|&(_, count)| count > 0)
    }

    /// The terms that a kernel takes at a time.
    pub(super) fn step(&self) -> usize {
        self.engine.terms * if self.is_dot() { self.engine.lanes } else { self.engine.granule }
    }

    /// [`Sweep::a_ahead`] for dot kernels that go down rows of `terms`, which are `pitch` bytes apart.
    pub(super) fn dot_ahead(&self, shape: &Shape, terms: usize, pitch: isize) -> isize {
        let bytes = terms.max(1) * self.engine.input.size();
        // The next strip of long rows pushes this one out of the first-level cache, which only memory's delay is worth.
        let longest = if shape.is_a_in_memory() { 8192 } else { 2048 };
        if bytes <= longest { ((2048 / bytes).max(1) * self.height(self.width)) as isize * pitch } else { 256 }
    }

    /// The depth that a kernel is given for a stretch of `terms`.
    #[inline]
    pub(super) fn depth(&self, terms: usize) -> usize {
        if self.is_dot() { terms } else { (terms + self.engine.terms - 1) >> self.engine.terms.trailing_zeros() }
    }

    /// See [`Sweep::lacking`], for a stretch of `terms` of an A that is not packed.
    #[inline]
    pub(super) fn lacking(&self, terms: usize) -> usize {
        (terms.wrapping_neg() & (self.engine.terms - 1)) * self.engine.input.size()
    }

    /// The rows of a packed B for a stretch of `terms`.
    #[inline]
    pub(super) fn packed_depth(&self, terms: usize) -> usize {
        (self.depth(terms) + self.engine.granule - 1) & !(self.engine.granule - 1)
    }

    /// Computes `rows` x `cols` sums. `right` is the step from one panel to the next.
    ///
    /// # Safety
    ///
    /// Every address that these describe is valid, and the thread is ready for the engine.
    #[inline]
    pub(super) unsafe fn cover(&self, sweep: &Sweep<'_>, at: Places<*mut u8>, right: &Places<isize>, size: [usize; 2]) {
        let [rows, cols] = size;
        let (panels, rest) = if cols <= self.width { (0, cols) } else { (cols / self.width, cols % self.width) };
        // SAFETY: every tile lies inside the caller's block.
        unsafe {
            if panels > 0 {
                // A strip of A stays in the first-level cache while all of B passes by.
                let mut first = at;
                for (rows, count) in self.strips(rows, self.width) {
                    let kernel = self.kernel(rows, self.width).1;
                    for _ in 0..count {
                        kernel(sweep, &Run::new(first, right, panels, [rows, self.width]));
                        if self.is_dot() && rest > 0 {
                            self.kernel(rows, rest).1(
                                sweep,
                                &Run::new(first.advanced(right, panels), right, 1, [rows, rest]),
                            );
                        }
                        first = first.advanced(&sweep.down, rows);
                    }
                }
            }
            if rest > 0 && !(self.is_dot() && panels > 0) {
                let mut first = at.advanced(right, panels);
                for (rows, count) in self.strips(rows, rest) {
                    let step = &sweep.down.times(rows);
                    self.kernel(rows, rest).1(sweep, &Run::new(first, step, count, [rows, rest]));
                    first = first.advanced(step, count);
                }
            }
        }
    }

    /// [`cover`](Self::cover) for a B that is read in place, a panel at a time. Only the first tile of each waits for it.
    /// The others find it in the cache, or at `copy` if that is not null.
    ///
    /// # Safety
    ///
    /// As for `cover`, and any `copy` has room for a packed panel.
    pub(super) unsafe fn cover_by_panel(
        &self,
        sweep: &Sweep<'_>,
        mut at: Places<*mut u8>,
        right: &Places<isize>,
        [rows, cols]: [usize; 2],
        copy: *mut u8,
    ) {
        let (width, (height, _)) = (self.width, self.strips(rows, self.width).next().expect("there are rows"));
        let panels = if rows > height { cols / width } else { 0 };
        let b_step = if copy.is_null() { sweep.b_step } else { (width * self.engine.word()) as isize };
        let (others, lead) = (Sweep { b_ahead: 0, b_step, ..*sweep }, self.kernel(height, width).1);
        let mut strips = self
            .strips(rows - height, width)
            .map(|(rows, count)| (self.kernel(rows, width).1, sweep.down.times(rows), count, rows));
        let strips = [(); 3].map(|()| strips.next());
        // SAFETY: every tile lies inside the caller's block. One that has others below it has eight sums or more.
        unsafe {
            for _ in 0..panels {
                lead(sweep, &Run { copy, ..Run::new(at, right, 1, [height, width]) });
                let mut first =
                    Places { b: if copy.is_null() { at.b } else { copy }, ..at.advanced(&sweep.down, height) };
                for &(kernel, ref step, count, rows) in strips.iter().flatten() {
                    kernel(&others, &Run::new(first, step, count, [rows, width]));
                    first = first.advanced(step, count);
                }
                at = at.advanced(right, 1);
            }
            self.cover(sweep, at, right, [rows, cols - panels * width]);
        }
    }

    /// Roughly the cycles of [`cover`](Self::cover), in `passes` over sums that have `terms` in all.
    pub(super) fn cycles(&self, rows: usize, cols: usize, terms: f64, passes: f64) -> f64 {
        let Engine { issue, latency, lanes, granule, .. } = *self.engine;
        let tile = |rows: usize, cols: usize| {
            let (height, vectors) = (self.kernel(rows, cols).0 as f64, cols.div_ceil(self.lanes) as f64);
            let words = terms / self.engine.terms as f64;
            let conversions = if self.kind == Kind::Widening { 1.5 } else { 0.0 };
            let step = ((height + conversions) * vectors * issue).max(latency);
            if self.is_dot() {
                let step = if self.engine.is_verbatim() { step } else { step + 0.75 * (height + vectors) };
                words / lanes as f64 * 1.15 * step.max(height + vectors)
                    + passes * (10.0 + if cols > 1 { 8.0 } else { 4.0 } * height)
            } else if granule > 1 {
                // With all eight registers in use, storing one tile's sums does not overlap the next one's steps.
                words * step + passes * (60.0 + height * height * vectors / 6.0)
            } else {
                // The loads themselves, and half a line a cycle from the second-level cache.
                let loads = (PROCESSOR.load_cycles * (height + vectors))
                    .max(vectors * (lanes * self.engine.word()) as f64 / 32.0);
                // The portable kernels have no fused instruction, and put a partial vector together lane by lane.
                let slowdown = match (self.engine.level, cols.is_multiple_of(lanes)) {
                    (Level::Portable, true) => 1.1,
                    (Level::Portable, false) => 2.0,
                    (Level::Avx2, false) if self.kind == Kind::Widening => 2.0,
                    _ => 1.0,
                };
                slowdown * (words * step.max(loads) + passes * (36.0 + 3.5 * height * vectors))
            }
        };
        let panel =
            |cols: usize| self.strips(rows, cols).map(|(rows, count)| count as f64 * tile(rows, cols)).sum::<f64>();
        let rest = cols % self.width;
        (cols / self.width) as f64 * panel(self.width) + if rest > 0 { panel(rest) } else { 0.0 }
    }

    /// Roughly the cycles of packing `lines` x `terms` elements, which are contiguous `along` the lines, `across` them,
    /// both or neither, into the form that is across them or not.
    pub(super) fn packing_cycles(&self, lines: f64, terms: f64, [along, across]: [bool; 2], to_across: bool) -> f64 {
        let (lanes, words) = (self.engine.lanes as f64, (terms / self.engine.terms as f64).ceil());
        let whole = |count: f64| (count / lanes).ceil();
        // Part of this is the wait for memory, which is the same for a byte at any width.
        let per_vector = 1.0 + lanes * self.engine.word() as f64 / 16.0;
        match (if to_across { across } else { along }, along || across) {
            (true, _) if to_across => words * (2.0 + whole(lines) * per_vector),
            (true, _) => lines * (2.0 + whole(words) * per_vector),
            (false, true) => whole(lines) * whole(words) * lanes * (per_vector + 0.75 * lanes.log2()),
            (false, false) => lines * terms * 2.0,
        }
    }
}

#[cfg(test)]
mod tests {
    use polygemm_core::DType;

    use super::{super::pattern::DENSE, *};
    use crate::kernels::{Store, engines};

    /// The last part of a split sum can be this short, on more threads than a test can count on.
    #[test]
    fn a_panel_of_few_terms_is_copied_for_the_tiles_below() {
        for engine in engines().filter(|engine| engine.input == DType::F32) {
            let (m, n, k) = (19, engine.lanes, 3);
            let [mut a, mut b] = [m * k, k * n].map(|len| (0..len).map(|index| (index % 7) as f32).collect::<Vec<_>>());
            let (mut out, mut copy) = (vec![0.0f32; m * n], vec![f32::NAN; k * n]);
            let [a_row, row] = [k, n].map(|len| 4 * len as isize);
            let sweep = Sweep {
                down: Places { a: a_row, b: 0, carry: 0, out: row },
                a_step: 4,
                b_step: row,
                depth: k,
                lacking: 0,
                segments: DENSE,
                a_block: 0,
                a_position: 0,
                b_block: 0,
                a_ahead: 0,
                b_ahead: 0,
                b_is_padded: false,
                store: Store::SUMS,
            };
            let [a_at, b_at, out_at, copy] = [&mut a, &mut b, &mut out, &mut copy].map(|it| it.as_mut_ptr().cast());
            let at = Places { a: a_at, b: b_at, carry: std::ptr::null_mut(), out: out_at };
            // SAFETY: the sweep describes these matrices.
            unsafe {
                Tiling::best(engine, Kind::Tiles, m, n).cover_by_panel(&sweep, at, &Places::default(), [m, n], copy)
            };
            let sum = |index: usize| (0..k).map(|term| a[index / n * k + term] * b[term * n + index % n]).sum::<f32>();
            assert_eq!(out, (0..m * n).map(sum).collect::<Vec<_>>(), "{:?}", engine.level);
        }
    }
}
