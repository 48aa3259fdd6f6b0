//! Choosing how the blocked driver cuts a problem into tasks, and a task into blocks that fit the caches.

use polygemm_core::ops::Product;

use super::{
    estimate,
    operands::{Outlet, pitch},
    shape::Shape,
    tiling::{Kind, Tiling},
};
use crate::{
    kernels::Engine,
    processor::PROCESSOR,
    simd::LINE,
    threads::{self, scratch},
};

/// The most rows and columns of a task, which bound its scratch memory.
const TASK_SIDE: usize = 1056;
/// An operand of more bytes than this is taken to come from memory.
pub(super) const CACHED_BYTES: usize = 8 << 20;

/// The ways through the blocked driver.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Path {
    /// A deep block of B is packed into the second-level cache, and all rows of A pass it.
    Packed,
    /// The same, but with a B that was packed beforehand.
    Prepacked,
    /// The same, but with B read where it is.
    Direct,
    /// As `Direct`, but the first tile to read a panel of B packs it for the tiles below.
    Panel,
    /// As `Packed`, but the few columns past B's last whole vector go to the dot kernels.
    Fringe,
    /// For few rows of A: B is read once, a few whole rows at a time, as the prefetchers like it.
    Stream,
    /// For few columns of B: the dot kernels. Columns that are not contiguous are gathered first.
    Dot,
}

/// The sizes of a task's blocks, and where they are in scratch memory.
#[derive(Clone, Copy)]
pub(super) struct Blocking {
    pub(super) path: Path,
    pub(super) tiling: Tiling,
    /// How many of the last columns go to the dot kernels instead, and their tiling.
    pub(super) fringe: Option<(usize, Tiling)>,
    pub(super) outlet: Outlet,
    pub(super) pack_a: bool,
    /// Whether A is packed only to start its rows at cache lines, so that it need not be if the first row does.
    pub(super) aligns_a: bool,
    pub(super) pack_b: bool,
    /// Whether the rows of A stay in the cache and pass one panel of B at a time.
    pub(super) by_panel: bool,
    /// How many rows and columns ahead a B that is not packed is prefetched.
    pub(super) b_ahead: [usize; 2],
    /// A pass takes this many block columns, and this many terms of each.
    pub(super) pass_columns: usize,
    pub(super) pass_terms: usize,
    /// Whether a sum takes more than one pass.
    pub(super) many_passes: bool,
    /// Columns of B that are in the cache together.
    pub(super) block_cols: usize,
    /// Rows that are packed and finished together.
    pub(super) group_rows: usize,
    /// The rows that a task's are a multiple of.
    pub(super) row_unit: usize,
    pub(super) grid: Grid,
    pub(super) scratch: Regions,
    pub(super) cycles: f64,
}

/// How a problem is cut into tasks.
#[derive(Clone, Copy, Default)]
pub(super) struct Grid {
    /// The most rows, columns and terms of a task.
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) terms: usize,
    /// Parts that each sum is split into.
    pub(super) splits: usize,
    pub(super) threads: usize,
}

/// Offsets in scratch memory. The packed B comes first.
#[derive(Clone, Copy, Default)]
pub(super) struct Regions {
    pub(super) a: usize,
    pub(super) fringe: usize,
    pub(super) spare: usize,
    pub(super) sums: usize,
    pub(super) sums_pitch: usize,
    end: usize,
}

/// Bytes of B that can stay in the second-level cache while A and the sums pass through it.
pub(super) fn cache_budget() -> usize {
    PROCESSOR.caches.get(1).map_or(256 << 10, |bytes| bytes / 2).clamp(128 << 10, 1 << 20)
}

/// Whether lines this many bytes apart can be read in place again and again. Beyond this they crowd into a few of the
/// cache's sets, and each takes an entry of the TLB.
pub(super) fn is_compact(stride: usize, lines: usize) -> bool {
    stride <= 8 * LINE || lines <= 64 || stride.saturating_mul(lines) <= cache_budget() / 2
}

/// Whether lines this many bytes apart all fall into the same sets of the first-level cache.
pub(super) fn is_crowded(stride: usize) -> bool {
    stride.is_multiple_of(4096)
}

/// The size of equal parts of `length` that are multiples of `unit`, and at most `most` if that is one too.
fn even(length: usize, most: usize, unit: usize) -> usize {
    length.div_ceil(length.div_ceil(most).max(1)).next_multiple_of(unit).max(unit)
}

/// The threads that `cycles` of work are worth, and the cycles that handing it to them takes.
pub(super) fn worth(cycles: f64) -> (usize, f64) {
    let threads = ((cycles / 5000.0) as usize).clamp(1, threads::count());
    (threads, if threads > 1 { 1500.0 + 200.0 * threads as f64 } else { 0.0 })
}

impl Blocking {
    /// The fastest blocking that takes this path, if the path can serve the problem.
    pub(super) fn new(engine: &'static Engine, shape: &Shape, path: Path) -> Option<Self> {
        let usual = Self::with_passes(engine, shape, path, false)?;
        let may_deepen =
            usual.many_passes && !shape.sparse && matches!(path, Path::Packed | Path::Prepacked | Path::Fringe);
        let deep = may_deepen.then(|| Self::with_passes(engine, shape, path, true)).flatten();
        // With few rows, deep passes take longer than their estimate says.
        let handicap = if shape.product.m < 192 { 1.08 } else { 1.0 };
        Some(deep.filter(|deep| handicap * deep.cycles < usual.cycles).unwrap_or(usual))
    }

    /// The same for passes of the usual length, or `deep` ones, which leave room for only a panel or two of B.
    fn with_passes(engine: &'static Engine, shape: &Shape, path: Path, deep: bool) -> Option<Self> {
        let ([m, n, k], [block_m, block_k]) = (shape.lengths(), shape.block);
        let (dot, word) = (path == Path::Dot, engine.word());
        // With more rows, the sums of a pass that short would take longer to carry than B does to pack.
        let in_place = shape.b_in_place(engine).filter(|_| path != Path::Stream || m <= 12);
        let serves = match path {
            Path::Packed => true,
            // Widened weights would be more bytes to read at every call.
            Path::Prepacked => engine.is_verbatim(),
            Path::Direct => in_place.is_some(),
            Path::Panel => !shape.sparse && in_place == Some(Kind::Tiles) && m > 6 && k >= 32,
            Path::Fringe => {
                let has_dots = engine.is_verbatim() && !engine.dots.is_empty();
                has_dots
                    && !shape.sparse
                    && n < 9 * engine.lanes
                    && (1..=engine.lanes / 2).contains(&(n % engine.lanes))
            }
            Path::Stream => !shape.sparse && m <= 64 && k > 64 && shape.b_contiguous()[1],
            Path::Dot => shape.suits_dots(engine),
        };
        if !serves {
            return None;
        }
        let left_over = if path == Path::Fringe { n % engine.lanes } else { 0 };
        let fringe = (left_over > 0).then(|| (left_over, Tiling::best(engine, Kind::Dots, m, left_over)));
        // Calls of any number of rows share one packed copy.
        let rows = if path == Path::Prepacked { TASK_SIDE } else { block_m };
        let kind = match path {
            Path::Dot => Kind::Dots,
            Path::Direct | Path::Stream => in_place.unwrap_or(Kind::Tiles),
            _ => Kind::Tiles,
        };
        let kind = if shape.sparse { kind.for_bands(engine, block_m) } else { kind };
        let kind = kind.for_columns(engine, n - left_over);
        let tiling = Tiling::best(engine, kind, rows, (n - left_over).max(1));
        let budget = cache_budget();
        let pack_b = match path {
            Path::Packed | Path::Fringe => true,
            Path::Prepacked | Path::Direct | Path::Panel => false,
            Path::Stream => in_place.is_none(),
            Path::Dot => !shape.b_contiguous()[0],
        };
        let is_far = !shape.sparse && k * n * word > budget;
        let by_panel = path == Path::Panel || (path == Path::Direct && is_far);
        let longest = 2 * budget / (tiling.width * word);
        let most_words = match path {
            _ if deep => budget / (tiling.width * word).max(2 * LINE),
            // Each pass adds to all the sums, and each row of B in it is one more stream from memory.
            Path::Stream if pack_b => 64,
            Path::Stream => {
                let is_cached = shape.product.count() as f64 * k as f64 * (n * word) as f64 <= CACHED_BYTES as f64;
                (if is_crowded(shape.b_stride()) && tiling.width * word <= LINE { 16 } else { 64 })
                    << u32::from(is_cached)
            }
            Path::Dot => k.max(1).next_multiple_of(64),
            _ if by_panel => (budget / word / m).clamp(1024 / word, 2048 / word),
            // A large A is too slow to read again for each panel, so passes keep only some 128 terms of a row.
            _ if shape.has_large_blocks() => ((128.0 / shape.density()) as usize).clamp(256, 4096).min(longest),
            Path::Direct if shape.sparse && shape.a_is_words(engine) => k.next_multiple_of(64),
            // A sparse row has few terms in a pass, so its passes are as long as one panel allows.
            _ if shape.sparse => longest.min(4096),
            // Many rows make few passes worth the most, and few rows make wide reads of B so.
            _ => (budget / word / (if m >= 512 { 128 } else { 256 }).min(2 * n.next_multiple_of(tiling.width)))
                .clamp(1024 / word, 4096),
        };
        let (most_terms, unit) = (most_words * engine.terms, 16 * engine.terms);
        let pass_terms = if block_k > most_terms { even(block_k, most_terms, unit) } else { block_k.max(1) };
        let (columns, segment_words) = ((k / block_k.max(1)).max(1), tiling.packed_depth(pass_terms));
        let pass_columns = if pass_terms < block_k { 1 } else { even(columns, (most_words / segment_words).max(1), 1) };
        let panel_bytes = pass_columns * segment_words * tiling.width * word;
        let mut panels = if by_panel { TASK_SIDE / tiling.width } else { (budget / panel_bytes).max(1) };
        // A block that ends in the middle of a cache line would read B's, and write the output's, twice.
        if tiling.kind == Kind::Low && panels % 2 == 1 && (panels + 1) * panel_bytes <= 3 * budget / 2 {
            panels += 1;
        }

        let compact = is_compact(shape.product.a.col.unsigned_abs() as usize * word, pass_terms);
        // A tile register loads rows that straddle lines at half speed, which adds up if many panels use them.
        let reloaded = engine.granule > 1 && n > 4 * tiling.width && !shape.sparse;
        // Rows that are whole pages apart share their cache sets, which a narrow tile has no time to hide.
        let row_bytes = (shape.product.a.row as usize).wrapping_mul(engine.input.size());
        let crowded = is_crowded(row_bytes) && tiling.width * word <= LINE && m.min(n) >= 512 && !shape.sparse;
        let readable = shape.a_is_words(engine) && compact && (fringe.is_none() || shape.a_contiguous()[0]);
        let outlet = Outlet::new(&tiling, &shape.product);
        // Threads that write parts of the same cache line take it from each other.
        let line_rows = if outlet.flipped && m >= 256 { (LINE / shape.product.out.dtype.size()).min(32) } else { 4 };
        let group = if dot {
            192
        } else if by_panel {
            (3 * budget / 2 / (segment_words * word)).min(TASK_SIDE)
        } else {
            96
        };
        let whole_blocks = shape.sparse && block_m <= 96;
        let mut blocking = Self {
            path,
            tiling,
            fringe,
            outlet,
            pack_a: !dot && (!readable || reloaded || crowded),
            aligns_a: readable && reloaded && row_bytes.is_multiple_of(LINE),
            pack_b,
            by_panel,
            b_ahead: match path {
                Path::Stream => [0, (2 * LINE / engine.input.size()).max(2 * tiling.width)],
                _ if is_far || by_panel => [16, 0],
                _ => [0, 0],
            },
            pass_columns,
            pass_terms,
            many_passes: pass_columns < columns || pass_terms < block_k,
            block_cols: if dot || fringe.is_some() { n.next_multiple_of(tiling.width) } else { panels * tiling.width },
            group_rows: if whole_blocks { (group / block_m).max(1) * block_m } else { group },
            row_unit: if whole_blocks { block_m } else { engine.granule.max(line_rows) },
            grid: Grid::default(),
            scratch: Regions::default(),
            cycles: f64::INFINITY,
        };
        blocking.choose_grid(shape);
        blocking.cycles.is_finite().then_some(blocking)
    }

    /// Tries ever finer cuts along each axis, and keeps the one that is over soonest.
    fn choose_grid(&mut self, shape: &Shape) {
        let ([m, n, k], entries) = (shape.lengths(), shape.product.count() as f64);
        let (threads, handover) = worth(estimate::work(self, shape));
        let widest = if shape.sparse {
            self.block_cols.min(TASK_SIDE)
        } else if self.path == Path::Stream || self.by_panel {
            4 * TASK_SIDE
        } else {
            TASK_SIDE
        };
        let sizes = |length: usize, unit: usize, most: usize| {
            let fewest = length.div_ceil((most / unit).max(1) * unit);
            let mut sizes: Vec<_> = [fewest, fewest.next_multiple_of(threads)]
                .into_iter()
                .flat_map(|base| {
                    [1, 2, 3, 4, 6, 8, 12, 16].map(|times| length.div_ceil(base * times).next_multiple_of(unit))
                })
                .collect();
            sizes.sort_unstable_by(|a, b| b.cmp(a));
            sizes.dedup();
            sizes.truncate(if threads > 1 { 16 } else { 3 });
            sizes
        };
        let tallest = if shape.sparse && !self.many_passes {
            m.next_multiple_of(self.row_unit)
        } else if self.by_panel {
            self.group_rows
        } else {
            TASK_SIDE
        };
        let heights = sizes(m, self.row_unit, tallest);
        let widths = if self.fringe.is_some() { vec![self.block_cols] } else { sizes(n, self.tiling.width, widest) };
        let splittable = !shape.sparse && threads > 1 && entries * ((m * n) as f64) <= (1 << 17) as f64;
        let stretches = [1, threads.div_ceil(4), threads.div_ceil(2), threads, 2 * threads]
            .map(|parts| k.div_ceil(parts).next_multiple_of(64));
        let stretches = stretches.into_iter().filter(|&terms| terms >= k || (splittable && terms >= 128));
        let mut best = *self;
        for terms in stretches {
            for (&rows, &cols) in heights.iter().flat_map(|rows| widths.iter().map(move |cols| (rows, cols))) {
                let grid = Grid { rows, cols, terms, splits: k.div_ceil(terms.max(1)).max(1), threads };
                let mut trial = Self { grid, block_cols: even(cols, self.block_cols, self.tiling.width), ..*self };
                trial.cycles = handover + estimate::duration(&trial, shape);
                if trial.cycles < best.cycles {
                    trial.group_rows = if self.by_panel { rows } else { self.group_rows };
                    trial.scratch = trial.regions(shape);
                    if trial.scratch.end <= scratch::BYTES {
                        best = trial;
                    }
                }
            }
        }
        *self = best;
    }

    /// Bytes from one row of a packed segment of A to the next.
    pub(super) fn a_pitch(&self, shape: &Shape) -> usize {
        let (engine, words) = (self.tiling.engine, self.tiling.depth(self.pass_terms));
        if shape.sparse { words * engine.word() } else { pitch(engine, words) }
    }

    /// Bytes from one column of B to the next, once they are gathered for the dot kernels.
    pub(super) fn column_pitch(&self) -> usize {
        let engine = self.tiling.engine;
        pitch(engine, (self.pass_columns * self.pass_terms * engine.input.size()).div_ceil(engine.word()))
    }

    /// Bytes from where the kernel reads A to where it will be a little later: the next strip, or the next block row.
    pub(super) fn a_ahead(&self, shape: &Shape) -> isize {
        let (a, size) = (&shape.product.a, self.tiling.engine.input.size() as isize);
        let height = self.tiling.height(self.tiling.width);
        if self.pack_a {
            (height * self.a_pitch(shape)) as isize
        } else if shape.sparse && (self.tiling.is_dot() || !(self.many_passes && shape.has_large_blocks())) {
            a.batch[1] as isize * size * shape.row_blocks.ceil() as isize
        } else if self.tiling.is_dot() {
            self.tiling.dot_ahead(shape, self.pass_terms, a.row as isize * size)
        } else {
            height as isize * a.row as isize * size
        }
    }

    /// Whether a pass keeps all the packed rows of A, because several blocks of B meet them.
    pub(super) fn keeps_a(&self) -> bool {
        self.grid.cols > self.block_cols
    }

    /// Whether a task has only one block of B, which the thread's next task then finds packed if it has the same columns.
    pub(super) fn keeps_b(&self) -> bool {
        let is_one_pass = !self.many_passes || (self.grid.splits > 1 && self.grid.terms <= self.pass_terms);
        self.pack_b && is_one_pass && !self.keeps_a()
    }

    fn regions(&self, shape: &Shape) -> Regions {
        let (Self { tiling, outlet, grid, .. }, Product { m, n, .. }) = (self, shape.product);
        let (m, n, word) = (m as usize, n as usize, tiling.engine.word());
        let b = if tiling.is_dot() {
            self.block_cols * self.column_pitch()
        } else {
            self.pass_columns
                * tiling.packed_depth(self.pass_terms)
                * if self.path == Path::Panel { tiling.width } else { self.block_cols }
                * word
        };
        let a = self.pass_columns * self.a_pitch(shape) * if self.keeps_a() { grid.rows } else { self.group_rows };
        let (rows, cols) = match grid.splits {
            1 if outlet.in_place => (0, 1),
            1 if self.many_passes => (grid.rows, grid.cols.min(n)),
            1 => (self.group_rows, self.block_cols.min(n)),
            splits => (shape.product.count() as usize * splits * m, n),
        };
        let spare = outlet.spare_bytes([self.group_rows, if grid.splits > 1 { n } else { self.block_cols }]);
        let (mut end, sums_pitch) = (0, outlet.sums_pitch(cols));
        let mut place = |wanted: bool, bytes: usize| {
            let start = end;
            end += if wanted { bytes.next_multiple_of(LINE) } else { 0 };
            start
        };
        place(self.pack_b || self.path == Path::Panel, b);
        let (a, spare, sums) = (place(self.pack_a, a), place(true, spare), place(true, rows * sums_pitch));
        let fringe = place(true, self.fringe.map_or(0, |(cols, _)| cols * self.a_pitch(shape)));
        Regions { a, fringe, spare, sums, sums_pitch, end }
    }
}
