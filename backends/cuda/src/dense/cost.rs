//! How long a plan takes, and whether cuBLASLt would take longer.
//!
//! Times are in microseconds. The constants are a least-squares fit to some five thousand timings of random shapes on an
//! H200, with cold operands and launches back to back. On other devices only the order of the estimates matters.

use polygemm_core::{
    DType,
    ops::{Activation, Input, Product},
};
use polygemm_gpu::Caps;

use super::{
    config::{Engine, Pair},
    lines::{Feed, Lines},
    plan::Plan,
    schedule::Division,
};

/// For a byte of device memory.
const READ: f64 = 2.32e-7;
const WRITE: f64 = 2.42e-7;
/// What a launch to repack or reduce adds, besides moving its bytes.
const EXTRA_LAUNCH: f64 = 2.1;

/// The longest of times that overlap, and somewhat more the closer they are: the more so, the lower `power` is.
pub(crate) fn overlapped(power: i32, times: &[f64]) -> f64 {
    times.iter().map(|time| time.powi(power)).sum::<f64>().powf(1.0 / f64::from(power))
}

/// How much longer TMA takes for lines that straddle cache lines or sectors.
fn misalignment(align: u64) -> f64 {
    match align {
        128 => 1.0,
        64 => 1.78,
        32 => 2.31,
        _ => 3.67,
    }
}

/// One panel under one plan.
struct Model<'a> {
    plan: &'a Plan,
    panel: Product,
    lines: [Lines; 2],
    division: Division,
    /// The items of the busiest block, and the share of the device that is busy on average.
    waves: f64,
    busy: f64,
}

impl Model<'_> {
    /// One step along k.
    fn step(&self) -> f64 {
        let (config, feeds) = (self.plan.multiply.config, self.plan.multiply.feeds);
        let (rows, cols, [along_m, along_n]) = (config.rows as f64, config.cols as f64, config.pair.cluster());
        // The lines of A and of B that one block loads.
        let loaded = [(self.panel.m.min(config.rows), along_n), (self.panel.n.min(config.cols), along_m)]
            .map(|(lines, sharers)| lines as f64 / sharers as f64);
        if self.panel.dtype == DType::F64 {
            return overlapped(4, &[(loaded[0] + loaded[1]) * 3e-3, rows * cols * 7.5e-5, 0.35 / self.waves]);
        }
        if config.engine == Engine::Mma {
            // It is bound by its copies, except that a lone block cannot hide their latency.
            let copies = [0, 1].map(|side| loaded[side] * if feeds[side].awkward { 3.2e-3 } else { 1.7e-3 });
            return overlapped(4, &[copies[0] + copies[1], rows * cols * 2e-5, 0.25 / self.waves]);
        }

        let [a, b] =
            [0, 1].map(|side| if feeds[side].repacked { 1.0 } else { misalignment(self.lines[side].stride_align()) });
        let narrow = feeds[1].mn_major && !(config.cols * self.panel.dtype.size() as u64).is_multiple_of(128);
        let requests = loaded[0] * a + loaded[1] * if narrow { b.max(2.56) } else { b };
        let terms = self.division.steps * config.engine.terms(self.panel.dtype);
        let zeros = (loaded[0] + loaded[1])
            * (1.0 - self.panel.k as f64 / terms as f64).max(0.0)
            * f64::from(config.splits == 1);
        let arithmetic = if config.engine == Engine::Triple {
            0.35 + cols * 5.8e-3
        } else {
            // Narrow tiles are bound by reading shared memory, and a busy device lowers its clock.
            (rows * cols * 1.4e-5).max(rows / 64.0 * (64.0 + cols) * 5e-4) * (1.0 + 0.305 * self.busy)
        };
        let copy_engine = (requests + 3.24 * zeros) * 4.95e-4;
        let arrival = (rows + cols) * if config.pair == Pair::None { 5e-4 } else { 8.1e-4 };
        overlapped(4, &[arithmetic, copy_engine, arrival, requests * self.busy * 8e-4, 0.116])
    }

    /// How much longer the stores take than those of whole cache lines by TMA.
    fn raggedness(&self) -> f64 {
        let Product { m, n, batch, out, .. } = self.panel;
        let align = if self.plan.panels.partial {
            128
        } else {
            Lines::new(out.layout, out.dtype, [m, n], batch).stride_align()
        };
        match (self.plan.multiply.store_line, align) {
            (0, _) => 1.42,
            (_, 16) => 2.43,
            (32, _) => 1.77,
            (128, 128) => 1.0,
            _ => 1.33,
        }
    }

    /// The product kernel.
    fn multiply(&self) -> f64 {
        let (config, out, partial) = (self.plan.multiply.config, self.panel.out, self.plan.panels.partial);
        let per_byte = if partial { 4.0 } else { out.dtype.size() as f64 };
        let smooth = !matches!(out.activation, Activation::None | Activation::Relu);
        let epilogue =
            if partial { 0.0 } else { f64::from(smooth) * 1e-4 + f64::from(self.plan.multiply.awaits_input()) * 8e-5 };
        let results = (config.rows * config.cols) as f64;
        let (store, finish) = (0.045 + results * per_byte * 6.24e-6 * self.raggedness(), results * epilogue);

        let sum = self.division.steps as f64 * self.step();
        let busy_time = if config.teams > 1 {
            sum + (self.waves - 1.0) * overlapped(4, &[sum, 2.25 * store + finish]) + store + 1.5 * finish
        } else {
            self.waves * (sum + store + finish + if config.engine == Engine::Mma { 0.4 } else { 0.0 })
        };
        let read = self.lines.iter().map(|lines| lines.total() as f64 * lines.line_bytes() as f64).sum::<f64>();
        let written = if partial { 0.0 } else { results_of(&self.panel) * per_byte * self.raggedness().sqrt() };
        // Multiprocessors that are left idle let the next launch start early.
        let start = 0.84 + 0.43 * self.busy + 2.7e-3 * (config.rows + config.cols) as f64;
        start + 0.1 * f64::from(config.pair != Pair::None) + overlapped(2, &[busy_time, read * READ + written * WRITE])
    }
}

fn results_of(product: &Product) -> f64 {
    product.count() as f64 * product.m as f64 * product.n as f64
}

/// The time of a whole plan.
pub(super) fn estimate(caps: &Caps, plan: &Plan) -> f64 {
    let (config, panel) = (plan.multiply.config, plan.panels.first());
    let (division, clusters) = (Division::new(&panel, &config), u64::from(caps.units) / config.pair.blocks());
    let waves = division.items.div_ceil(clusters) as f64;
    let busy = division.items as f64 / waves / clusters as f64;
    let model = Model { plan, panel, lines: Feed::lines(plan.multiply.feeds, &panel), division, waves, busy };

    let [a, b, sums] = plan.panels.bytes.map(|bytes| bytes as f64);
    let repack = if a + b > 0.0 { EXTRA_LAUNCH + (a + b) * 5.1e-7 } else { 0.0 };
    // Scattered results take a sector each.
    let finished = results_of(&panel) * if panel.out.layout.col == 1 { panel.out.dtype.size() as f64 } else { 32.0 };
    let reduce = if sums > 0.0 { EXTRA_LAUNCH + (sums + finished) * 3.5e-7 } else { 0.0 };
    (repack + model.multiply() + reduce) * plan.panels.counts().iter().map(|&count| count as f64).product::<f64>()
}

/// Whether a plan that takes `time` on Hopper is expected to beat cuBLASLt.
pub(super) fn beats_vendor(product: &Product, plan: &Plan, time: f64) -> bool {
    let (Product { dtype, m, n, k, batch, out, .. }, feeds) =
        (*product, Feed::of(product, plan.multiply.config.engine));
    let [a, b] = Feed::lines(feeds, product);
    let written = Lines::new(out.layout, out.dtype, [m, n], batch);
    let bytes = [a, b, written].iter().map(|lines| lines.total() as f64 * lines.line_bytes() as f64).sum::<f64>();
    let align = [a, b, written].map(|lines| lines.layout.line_align(lines.dtype)).into_iter().min().unwrap_or(16);

    // Where the library cannot use Hopper's instructions: its rate in TFLOP/s, and the time of a byte.
    let (rate, byte) = match (dtype, align) {
        _ if plan.multiply.config.engine == Engine::Triple => (50.0, READ),
        (DType::F64, _) => return false,
        (DType::I8, _) if product.a.col != 1 || product.b.row != 1 => (130.0, READ),
        (_, ..4) => (150.0, if m.min(n) > 32 { 3.5 } else { 1.5 } * READ),
        (_, ..16) => (if dtype == DType::F32 { 130.0 } else { 280.0 }, 1.3 * READ),
        // Elsewhere it is as fast as we are at multiplying, but slower to start, and stops multiplying to store.
        _ => {
            // Pointer arrays are not easy, because TMA cannot walk them.
            let is_easy = [a, b].iter().all(|lines| lines.stride_align() >= 64 && lines.layout.indirect == 0)
                && !feeds.iter().any(|feed| feed.repacked);
            let depth = k * dtype.size() as u64;
            // Where storing wide results is nearly all there is to do, it stores a little faster.
            let only_stores = depth <= 256 && out.dtype.size() > 2 && time > 100.0;
            // A bias costs it 6% of a long product's time, and us nothing.
            let has_bias = out.input == Input::Separate && (out.input_layout.row == 0 || out.input_layout.col == 0);
            return is_easy && m.min(n) > 32 && !only_stores && (depth <= 2048 || time < 10.0 || has_bias);
        }
    };
    time < 3.0 + overlapped(2, &[2e-6 * results_of(product) * k as f64 / rate, bytes * byte])
}
