//! How a product kernel divides its shared memory.

use polygemm_core::ops::Product;
use polygemm_gpu::Caps;

use super::{
    config::{Config, Engine},
    lines::Feed,
};

/// For aligning a Hopper kernel's stages, and for its barriers.
const OVERHEAD: u64 = 1024 + 256;
const MOST_STAGES: u64 = 12;
/// The largest box that TMA stores.
const BOX: u64 = 16 * 128;

#[derive(Clone, Copy)]
pub(super) struct Room {
    pub(super) stages: u64,
    /// Bytes through which each warp stores.
    pub(super) staging: u64,
    pub(super) bytes: u64,
}

/// The staging that `store_strip` needs to take `cols` columns at once.
pub(super) fn strip_bytes(product: &Product, cols: u64) -> u64 {
    16 * (cols * product.out.dtype.size() as u64 + 32)
}

impl Room {
    /// For the warp-level kernel, which stages its results where the operands were.
    pub(super) fn for_mma(product: &Product, config: &Config, feeds: [Feed; 2]) -> Self {
        let (stages, terms) = (3, Engine::Mma.terms(product.dtype));
        let line = terms * product.dtype.size() as u64;
        let padded = |feed: Feed, extent| line * extent + line / 4 * if feed.mn_major { terms } else { extent };
        let bytes = stages * (padded(feeds[0], config.rows) + padded(feeds[1], config.cols));
        Self { stages, staging: strip_bytes(product, 64), bytes }
    }

    /// For a Hopper kernel, which takes all that there is.
    pub(super) fn for_pipeline(caps: &Caps, product: &Product, config: &Config, stores_by_tma: bool) -> Self {
        let (warps, stage) = (4 * config.groups() * config.teams, (config.rows + config.cols) * 128);
        let planes = if config.engine == Engine::Triple { 6 * 64 * config.cols } else { 0 };
        let (free, strip) = (u64::from(caps.shared_bytes) - OVERHEAD - planes, strip_bytes(product, config.cols));
        // Two boxes let a warp fill one while the other leaves; but not where that would cost a much needed stage.
        let least = if planes > 0 || warps > 8 { BOX } else { 2 * BOX };
        // With few steps to a tile, storing whole rows at once matters more than a long ring.
        let wanted =
            if !stores_by_tma && product.k <= 256 { strip.min(free * 2 / 5 / warps).max(least) } else { least };
        let stages = ((free - warps * wanted) / stage).min(MOST_STAGES);
        let spare = (free - stages * stage) / warps;
        let staging = if stores_by_tma { (spare / BOX).min(2) * BOX } else { (spare / 16 * 16).min(strip) };
        Self { stages, staging, bytes: OVERHEAD + planes + stages * stage + warps * staging }
    }
}
