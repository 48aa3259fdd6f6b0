//! Which block computes which tile: the host side of `kernels/dense/work.cuh`.

use bytemuck::{Pod, Zeroable};
use polygemm_core::ops::Product;

use super::{config::Config, divisor::Divisor};

/// Rows of the output in a band. A device's worth of large tiles is then about square.
const BAND: u64 = 2048;
/// Bytes of the operands that are fetched into L2 ahead.
const AHEAD: u64 = 3 << 20;

/// How a configuration divides a product.
#[derive(Clone, Copy)]
pub(super) struct Division {
    /// Clusters along m and n.
    pub(super) rows: u64,
    pub(super) cols: u64,
    /// Steps along k in each split.
    pub(super) steps: u64,
    /// The work of one cluster at one time is an item.
    pub(super) items: u64,
}

impl Division {
    pub(super) fn new(product: &Product, config: &Config) -> Self {
        let [along_m, along_n] = config.pair.cluster();
        let (rows, cols) = (product.m.div_ceil(config.rows * along_m), product.n.div_ceil(config.cols * along_n));
        let steps = product.k.div_ceil(config.engine.terms(product.dtype) * config.splits);
        Self { rows, cols, steps, items: (product.count() * rows * cols).saturating_mul(config.splits) }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Schedule {
    tiles: Divisor,
    splits: Divisor,
    inner: Divisor,
    band_tiles: Divisor,
    band_rows: Divisor,
    last_band_rows: Divisor,
    rows: u32,
    cols: u32,
    pub(super) items: u32,
    steps: u32,
    all_steps: u32,
    ahead: u32,
    reserved: u32,
    partial: u32,
}

impl Schedule {
    /// For `clusters` that run at once. With `partial`, the output is that of [`reduce::output`](super::reduce::output).
    pub(super) fn new(product: &Product, config: &Config, clusters: u64, partial: bool) -> Self {
        let Division { rows, cols, steps, items } = Division::new(product, config);
        let [height, width] = [0, 1].map(|axis| [config.rows, config.cols][axis] * config.pair.cluster()[axis]);
        let band = (BAND / height).clamp(1, rows);
        // What the first items load in one step, counting what they share once.
        let first = items.min(clusters);
        let lines = (first.min(band) * height + first.div_ceil(band).min(cols) * width) * first.div_ceil(band * cols);
        Self {
            tiles: Divisor::new(rows * cols),
            splits: Divisor::new(config.splits),
            inner: Divisor::new(product.batch[1]),
            band_tiles: Divisor::new(band * cols),
            band_rows: Divisor::new(band),
            last_band_rows: Divisor::new((rows % band).max(1)),
            rows: rows as u32,
            cols: cols as u32,
            items: items as u32,
            steps: steps as u32,
            all_steps: product.k.div_ceil(config.engine.terms(product.dtype)) as u32,
            ahead: if config.splits > 1 { 0 } else { AHEAD.div_ceil(lines * 128).min(steps) as u32 },
            reserved: 0,
            partial: partial.into(),
        }
    }
}
