//! Roughly the cycles that the blocked driver takes.
//!
//! The constants, and those in `tiling` and `operands`, are fitted so that the least estimate is the fastest path and grid
//! on some eight hundred random shapes, on two Zen 3 cores and on sixteen of a Xeon. Only their order means much.

use super::{
    blocking::{Blocking, CACHED_BYTES, Grid, Path, cache_budget, is_compact, is_crowded},
    shape::Shape,
};
use crate::simd::LINE;

/// A task of a given size under a blocking.
#[derive(Clone, Copy)]
struct Model<'a> {
    blocking: &'a Blocking,
    shape: &'a Shape,
    rows: f64,
    cols: usize,
    k: f64,
    /// The rows of a band, its segments, and the terms of each.
    band: usize,
    segments: f64,
    depth: usize,
    col_blocks: f64,
}

/// The cycles of all the work on one thread, were it one task.
pub(super) fn work(blocking: &Blocking, shape: &Shape) -> f64 {
    let model = Model::new(blocking, shape, shape.lengths());
    shape.product.count() as f64 * (model.all_but_b() + model.b())
}

/// The cycles from the start of the first task of the blocking's grid until the output is whole.
pub(super) fn duration(blocking: &Blocking, shape: &Shape) -> f64 {
    let (Grid { rows, cols, terms, splits, threads }, [m, n, k]) = (blocking.grid, shape.lengths());
    let (size @ [rows, cols, terms], entries) =
        ([rows.min(m), cols.min(n), terms.min(k)], shape.product.count() as f64);
    let (model, down) = (Model::new(blocking, shape, size), m.div_ceil(rows) as f64);
    let share = (entries * down * (n.div_ceil(cols) * splits) as f64 / threads as f64).ceil();
    let parts = |length: usize, part: usize| length.max(1) as f64 / part.max(1) as f64;
    let even_share = entries * parts(m, rows) * parts(n, cols) * parts(k, terms) / threads as f64;
    // Cores never run quite evenly, so a part of one task goes to waiting for the slowest: the more, the more cores.
    let waiting = if threads > 1 { (0.09 + 0.025 * threads as f64).min(0.5) } else { 0.0 };
    let tasks = 0.4 * share + 0.6 * even_share + waiting;
    // A share goes down the rows. It may start in the middle of its columns, and then its thread helps with others.
    let straddles = share % down != 0.0 && down % share != 0.0;
    let blocks_of_b = ((share / down).ceil() + f64::from(straddles)).min(share) + 1.4 * waiting;
    let reduction = if splits > 1 { 500.0 * threads as f64 + 0.15 * entries * (splits * m * n) as f64 } else { 0.0 };
    tasks * model.all_but_b() + if blocking.keeps_b() { blocks_of_b } else { tasks } * model.b() + reduction
}

impl<'a> Model<'a> {
    /// A task with these rows, columns and terms.
    fn new(blocking: &'a Blocking, shape: &'a Shape, [rows, cols, k]: [usize; 3]) -> Self {
        let (segments, depth) = if shape.sparse { (shape.row_blocks, shape.block[1]) } else { (1.0, k) };
        let (band, col_blocks) = (shape.block[0].min(rows), cols.div_ceil(blocking.block_cols) as f64);
        Self { blocking, shape, rows: rows as f64, cols, k: k as f64, band, segments, depth, col_blocks }
    }

    fn all_but_b(&self) -> f64 {
        900.0 + self.sums() * (1.0 + self.slowdown()) + self.a() + self.output()
    }

    /// The terms of a sum. Starting a segment costs about as much as a part of one more step.
    fn terms(&self) -> f64 {
        let step = self.blocking.tiling.step();
        self.segments * (self.depth.next_multiple_of(step) as f64 + 0.2 * step as f64)
    }

    /// The cache lines in a row of a panel.
    fn panel_lines(&self) -> f64 {
        let tiling = &self.blocking.tiling;
        (tiling.width * tiling.engine.word()).div_ceil(LINE) as f64
    }

    /// The microkernels, on packed operands.
    fn sums(&self) -> f64 {
        let (Blocking { tiling, fringe, pass_columns, pass_terms, .. }, band) = (self.blocking, self.band);
        let passes = (self.k / (pass_columns * pass_terms) as f64).ceil().max(1.0);
        let (left_over, dots) = fringe.map_or((0, 0.0), |(cols, dots)| {
            let terms = self.depth.next_multiple_of(dots.step()) as f64;
            (cols, dots.cycles(band, cols, terms, passes) + 200.0 * passes)
        });
        let main = tiling.cycles(band, self.cols - left_over, self.terms(), passes);
        let (tiles, dots) = if tiling.is_dot() { (0.0, main) } else { (main, dots) };
        // Over long sums, the dot kernels come closer to their loads' rate than over those of small products.
        let all = tiles + 0.78 * dots + 40.0 * passes * self.col_blocks;
        // Panel by panel, the output is written down its columns, and A is read from the second-level cache.
        let descending = 3.0 * passes * (band * self.cols) as f64 / tiling.width as f64 + 0.01 * all;
        self.rows / band as f64 * (all + if self.blocking.by_panel { descending } else { 0.0 })
    }

    /// The share that reading operands in place adds to the microkernels' time.
    fn slowdown(&self) -> f64 {
        let (Blocking { tiling, pack_a, pack_b, pass_columns, pass_terms, .. }, shape) = (self.blocking, self.shape);
        let (stride, later_strips) =
            (shape.b_stride(), 1.0 - (tiling.height(tiling.width) as f64 / self.rows).min(1.0));
        // B's rows may straddle lines, and a panel of them may not stay in the cache for the later strips.
        let straddling = if stride.is_multiple_of(LINE) || shape.sparse || tiling.is_dot() { 0.004 } else { 0.03 };
        let b = match self.blocking.path {
            _ if *pack_b => 0.0,
            // With many rows there is little to win by sparing the packing, unless wide tiles meet a transposed A.
            Path::Panel if is_crowded(stride) || shape.product.m > 512 => {
                0.04 / if shape.a_contiguous()[0] { 1.0 } else { self.panel_lines().powi(2) }
            }
            Path::Prepacked | Path::Panel => 0.0,
            Path::Direct if !is_compact(stride, pass_columns * pass_terms) => match stride % 1024 {
                _ if shape.sparse => 0.3 * later_strips,
                0 => (0.05 + 0.32 / self.panel_lines()) * later_strips,
                _ => straddling + 0.07 * later_strips,
            },
            Path::Direct if !shape.sparse => straddling + 0.05 * later_strips,
            _ => straddling,
        };
        b + if *pack_a || shape.sparse || shape.a_contiguous()[0] { 0.0 } else { 0.02 }
    }

    /// Packing and fetching A.
    fn a(&self) -> f64 {
        let (Blocking { tiling, pack_a, aligns_a, by_panel, .. }, Self { shape, band, .. }) = (self.blocking, *self);
        // The rows of a block are mostly packed as one line.
        let lines = if shape.sparse && shape.a_contiguous()[0] { 1 } else { band };
        let each = tiling.packing_cycles(lines as f64, (band / lines * self.depth) as f64, shape.a_contiguous(), false);
        // A transposed A is read in short pieces.
        let each = each + if shape.a_contiguous()[0] { 0.0 } else { 3.0 * self.depth as f64 };
        let packing = if *pack_a && !aligns_a { self.segments * self.rows / band as f64 * each } else { 0.0 };
        let bytes = self.rows * self.terms() * tiling.engine.input.size() as f64;
        let [m, _, k] = shape.lengths().map(|length| length as f64);
        let is_in_memory = !shape.sparse && m * k * tiling.engine.input.size() as f64 > 2.0 * CACHED_BYTES as f64;
        packing + if *by_panel { 1.0 } else { self.col_blocks } * bytes / if is_in_memory { 16.0 } else { 48.0 }
    }

    /// Packing or fetching B.
    fn b(&self) -> f64 {
        let (Self { blocking: &Blocking { ref tiling, path, .. }, shape, k, depth, .. }, cols) =
            (*self, self.cols as f64);
        let ([_, n, all_terms], size) = (shape.lengths(), tiling.engine.input.size());
        let row_bytes = n.saturating_mul(size);
        // Memory delivers short pieces of long rows slowly.
        let is_in_memory = row_bytes.saturating_mul(all_terms) > CACHED_BYTES && row_bytes > 8 * LINE;
        if self.blocking.pack_b {
            let is_piecemeal = is_in_memory && shape.b_contiguous()[1] && path != Path::Stream;
            let padded = k * depth.next_multiple_of(tiling.step()) as f64 / depth.max(1) as f64;
            let each_row = if is_piecemeal { 33.0 } else { 3.5 * f64::from(shape.b_contiguous()[1]) };
            let packing = tiling.packing_cycles(cols, padded, shape.b_contiguous(), true);
            return if tiling.is_dot() { 0.75 * k * cols } else { packing + each_row * k * self.col_blocks };
        }
        // Going down a panel takes a line or a few of each row. From the last cache that is faster than streaming, and
        // from memory several times slower.
        let all_bytes = row_bytes.saturating_mul(all_terms).saturating_mul(shape.product.count() as usize);
        let is_far = all_bytes > CACHED_BYTES / 6 && row_bytes > 4 * LINE && all_terms > 64;
        let bytes_per_cycle = match path {
            _ if shape.sparse => 64.0,
            Path::Direct | Path::Panel if is_far && all_bytes > CACHED_BYTES => 5.0 * self.panel_lines(),
            Path::Direct | Path::Panel if is_far => 42.0 * self.panel_lines().sqrt(),
            Path::Panel => 25.0,
            Path::Stream if is_in_memory => 13.0,
            Path::Stream if is_far => 21.0,
            _ => 128.0,
        };
        // The thread's next task finds no more of it in the cache than that holds.
        let bytes = k.min(self.rows * self.terms()) * cols * size as f64;
        let is_lost = matches!(path, Path::Direct | Path::Panel | Path::Prepacked) && bytes > cache_budget() as f64;
        let copying = if is_far && path == Path::Panel { bytes / 128.0 } else { 0.0 };
        bytes / bytes_per_cycle + copying + if is_lost { bytes / 80.0 } else { 0.0 }
    }

    /// Finishing the sums.
    fn output(&self) -> f64 {
        let (Blocking { tiling, outlet, .. }, [m, n, _]) = (self.blocking, self.shape.lengths());
        // Where a task ends inside the output's contiguous lines, it may share a cache line with its neighbour.
        let out = &self.shape.product.out;
        let (edges, length, stride) = match outlet.flipped {
            true if self.rows < m as f64 => (self.cols as f64, self.rows as usize, out.layout.col),
            false if self.cols < n => (self.rows, self.cols, out.layout.row),
            _ => (0.0, 0, 0),
        };
        let is_shared = !((length | stride as usize).wrapping_mul(out.dtype.size())).is_multiple_of(LINE);
        let finishing = outlet.cycles(tiling, self.rows, self.cols as f64 / self.col_blocks);
        edges * if is_shared { 45.0 } else { 15.0 } + self.col_blocks * finishing
    }
}
