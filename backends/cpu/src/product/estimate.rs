//! Roughly the cycles of one task of the blocked driver.
//!
//! The constants, and those in `tiling` and `operands`, are fitted so that the least estimate is the fastest path on some
//! nine hundred random shapes, on two Zen 3 cores and on sixteen of a Xeon. Only their order means much.

use super::{
    blocking::{Blocking, CACHED_BYTES, Path, is_compact, is_crowded},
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

/// The cycles of a task with these rows, columns and terms.
pub(super) fn task_cycles(blocking: &Blocking, shape: &Shape, [rows, cols, k]: [usize; 3]) -> f64 {
    let (segments, depth) = if shape.sparse { (shape.row_blocks, shape.block[1]) } else { (1.0, k) };
    let (band, col_blocks) = (shape.block[0].min(rows), cols.div_ceil(blocking.block_cols) as f64);
    let model = Model { blocking, shape, rows: rows as f64, cols, k: k as f64, band, segments, depth, col_blocks };
    250.0 + model.sums() * (1.0 + model.slowdown()) + model.a() + model.b() + model.output()
}

impl Model<'_> {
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
        let all =
            tiling.cycles(band, self.cols - left_over, self.terms(), passes) + dots + 40.0 * passes * self.col_blocks;
        // Dot kernels load much for what they multiply. Several panels of them are slowed by loads that straddle lines,
        // and more so once what they read again leaves the first-level cache.
        let (dot_cols, dots) = if tiling.is_dot() { (self.cols, all) } else { (left_over, dots) };
        let is_near = (dot_cols + 4) * pass_terms * tiling.engine.input.size() <= 80 << 10;
        let rereading = if dot_cols > 4 { dots * if is_near { 0.7 } else { 1.0 } } else { 0.0 };
        // Panel by panel, the output is written down its columns, and A is read from the second-level cache.
        let descending = 3.0 * passes * (band * self.cols) as f64 / tiling.width as f64 + 0.01 * all;
        self.rows / band as f64 * (all + rereading + if self.blocking.by_panel { descending } else { 0.0 })
    }

    /// The share that reading operands in place adds to the microkernels' time.
    fn slowdown(&self) -> f64 {
        let (Blocking { tiling, pack_a, pack_b, pass_columns, pass_terms, .. }, shape) = (self.blocking, self.shape);
        let (stride, later_strips) =
            (shape.b_stride(), 1.0 - (tiling.height(tiling.width) as f64 / self.rows).min(1.0));
        // B's rows may straddle lines, and a panel of them may not stay in the cache for the later strips.
        let straddling = if stride.is_multiple_of(LINE) || shape.sparse || tiling.is_dot() { 0.01 } else { 0.08 };
        let b = match self.blocking.path {
            _ if *pack_b => 0.0,
            // With many rows there is little to win by sparing the packing, unless wide tiles meet a transposed A.
            Path::Panel if is_crowded(stride) || shape.product.m > 512 => {
                0.1 / if shape.a_contiguous()[0] { 1.0 } else { self.panel_lines().powi(2) }
            }
            Path::Prepacked | Path::Panel => 0.0,
            Path::Direct if !is_compact(stride, pass_columns * pass_terms) => match stride % 1024 {
                _ if shape.sparse => 0.3 * later_strips,
                0 => 0.8 / self.panel_lines() * later_strips,
                _ => straddling + 0.05 * later_strips,
            },
            _ => straddling,
        };
        b + if *pack_a || shape.sparse || shape.a_contiguous()[0] { 0.0 } else { 0.04 }
    }

    /// Packing and fetching A.
    fn a(&self) -> f64 {
        let (Blocking { tiling, pack_a, aligns_a, by_panel, .. }, Self { shape, band, .. }) = (self.blocking, *self);
        // The rows of a block are mostly packed as one line.
        let lines = if shape.sparse && shape.a_contiguous()[0] { 1 } else { band };
        let each = tiling.packing_cycles(lines as f64, (band / lines * self.depth) as f64, shape.a_contiguous(), false);
        let packing = if *pack_a && !aligns_a { 2.0 * self.segments * self.rows / band as f64 * each } else { 0.0 };
        let bytes = self.rows * self.terms() * tiling.engine.input.size() as f64;
        packing + if *by_panel { 1.0 } else { self.col_blocks } * bytes / if shape.sparse { 40.0 } else { 28.0 }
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
            let packing = 2.0 * tiling.packing_cycles(cols, padded, shape.b_contiguous(), true);
            return if tiling.is_dot() {
                1.5 * k * cols
            } else {
                packing + if is_piecemeal { 60.0 * k * self.col_blocks } else { 0.0 }
            };
        }
        // Going down a panel takes a line or a few of each row. From the last cache that is faster than streaming, and
        // from memory several times slower.
        let all_bytes = row_bytes.saturating_mul(all_terms).saturating_mul(shape.product.count() as usize);
        let is_far = all_bytes > CACHED_BYTES / 6 && row_bytes > 4 * LINE && all_terms > 64;
        let bytes_per_cycle = match path {
            _ if shape.sparse => 32.0,
            Path::Direct | Path::Panel if is_far && all_bytes > CACHED_BYTES => 3.0 * self.panel_lines(),
            Path::Direct | Path::Panel if is_far => 24.0 * self.panel_lines().sqrt(),
            Path::Panel => 16.0,
            Path::Stream if is_in_memory => 8.0,
            Path::Stream if is_far => 13.0,
            _ => 64.0,
        };
        k.min(self.rows * self.terms()) * cols * size as f64 / bytes_per_cycle
    }

    /// Finishing the sums.
    fn output(&self) -> f64 {
        let (Blocking { tiling, outlet, .. }, [m, n, _]) = (self.blocking, self.shape.lengths());
        // Where a task ends inside the output's contiguous lines, it may share a cache line with its neighbour.
        let edges = match outlet.flipped {
            true if self.rows < m as f64 => self.cols as f64,
            false if self.cols < n => self.rows,
            _ => 0.0,
        };
        30.0 * edges + self.col_blocks * outlet.cycles(tiling, self.rows, self.cols as f64 / self.col_blocks)
    }
}
