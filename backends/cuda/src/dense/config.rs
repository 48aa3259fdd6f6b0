//! The three product kernels, and their settings.

use std::{fmt, iter};

use polygemm_core::{
    DType,
    ops::{Activation, Math, Product},
};
use polygemm_gpu::Caps;

use super::{lines::Feed, schedule::Division};
use crate::hopper::is_hopper;

/// A product kernel. Each is a family.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Engine {
    /// Hopper's matrix instruction, for 16-bit types, i8 and TF32.
    Wgmma,
    /// The same for true f32, as three bf16 terms.
    Triple,
    /// The warp-level matrix instruction of every device since Ampere.
    Mma,
}

impl Engine {
    /// Those that a device has.
    pub(super) fn on(caps: &Caps) -> impl Iterator<Item = Self> + use<> {
        [Self::Mma, Self::Wgmma, Self::Triple].into_iter().take(if is_hopper(caps) { 3 } else { 1 })
    }

    pub(super) fn serves(self, product: &Product) -> bool {
        match (product.dtype, product.math) {
            // A plain sum of fewer terms of very different sizes is more accurate.
            (DType::F32, Math::Full) => self == Self::Triple && product.k >= 64,
            (DType::F64, _) => self == Self::Mma && product.k > 0,
            _ => self != Self::Triple && product.k > 0,
        }
    }

    pub(super) fn most_offers(self) -> usize {
        if self == Self::Wgmma { 12 } else { 4 }
    }

    /// The terms of one step along k.
    pub(super) fn terms(self, dtype: DType) -> u64 {
        (if self == Self::Mma && dtype != DType::F64 { 64 } else { 128 }) / dtype.size() as u64
    }

    /// Each tile's rows and columns, and its number of teams.
    fn tiles(self, dtype: DType) -> Vec<[u64; 3]> {
        let widths = |rows, teams, most: u64| (32..=most).step_by(16).map(move |cols| [rows, cols, teams]);
        match self {
            // A thread has registers for 192 sums, or for 96 in a block of three warpgroups.
            Self::Wgmma => [(128, 1, 256), (256, 1, 192), (192, 1, 192), (128, 2, 192), (64, 2, 256)]
                .into_iter()
                .flat_map(|(rows, teams, most)| widths(rows, teams, most))
                .collect(),
            Self::Triple => vec![[128, 128, 1], [128, 64, 1]],
            Self::Mma if dtype == DType::F64 => vec![[128, 64, 1], [64, 128, 1], [64, 64, 1], [32, 64, 1], [64, 32, 1]],
            Self::Mma => vec![[128, 128, 1], [128, 64, 1], [64, 128, 1], [64, 64, 1]],
        }
    }
}

/// Whether two blocks with neighbouring tiles form a cluster, and load their common operand once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Pair {
    None,
    AlongM,
    AlongN,
}

impl Pair {
    /// The blocks of a cluster along m and along n.
    pub(super) fn cluster(self) -> [u64; 2] {
        [Self::AlongM, Self::AlongN].map(|axis| 1 + u64::from(self == axis))
    }

    pub(super) fn blocks(self) -> u64 {
        1 + u64::from(self != Self::None)
    }
}

/// What tells one candidate from another.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Config {
    pub(super) engine: Engine,
    /// The tile of a block.
    pub(super) rows: u64,
    pub(super) cols: u64,
    /// Two teams take a block's tiles in turn, so that one stores while the other multiplies.
    pub(super) teams: u64,
    pub(super) pair: Pair,
    /// Parts of k that different blocks sum.
    pub(super) splits: u64,
    /// Whether operands that the kernel could read, but only slowly, are repacked too.
    pub(super) repack: bool,
    /// Whether the transposed product is computed, which fills the tiles better.
    pub(super) turned: bool,
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "m={},n={},splits={}", self.rows, self.cols, self.splits)?;
        if self.engine != Engine::Mma {
            write!(f, ",pair={}", ["none", "m", "n"][self.pair as usize])?;
        }
        if self.engine == Engine::Wgmma {
            write!(f, ",teams={}", self.teams)?;
        }
        if self.engine == Engine::Triple {
            write!(f, ",turned={}", u8::from(self.turned))?;
        }
        write!(f, ",repack={}", u8::from(self.repack))
    }
}

impl Config {
    /// Every setting that is not plainly wasteful.
    pub(super) fn all(
        engine: Engine,
        caps: &Caps,
        product: &Product,
        feeds: [Feed; 2],
    ) -> impl Iterator<Item = Self> + use<> {
        let (units, steps) = (u64::from(caps.units), product.k.div_ceil(128 / product.dtype.size() as u64));
        let is_heavy =
            product.out.is_scaled() || !matches!(product.out.activation, Activation::None | Activation::Relu);
        let mut configs = Vec::new();
        for [rows, cols, teams] in engine.tiles(product.dtype) {
            let tile = Self { engine, rows, cols, teams, pair: Pair::None, splits: 1, repack: false, turned: false };
            // Panels of B below 64 bytes take too many copies, and a heavy epilogue needs registers too.
            let spills = engine == Engine::Wgmma && is_heavy && rows * cols / tile.groups() > 160 * 128;
            if spills || (feeds[1].mn_major && cols % 32 != 0) {
                continue;
            }
            let pairs = [(Pair::AlongM, product.m > rows), (Pair::AlongN, product.n > cols)];
            let pairs = pairs.into_iter().filter(|&(_, useful)| useful && engine != Engine::Mma).map(|(pair, _)| pair);
            for whole in iter::once(Pair::None).chain(pairs).map(|pair| Self { pair, ..tile }) {
                let blocks = Division::new(product, &whole).items.saturating_mul(whole.pair.blocks());
                // No split, and those that fill the device by half or a whole number of times.
                let fills = [0, 1, 2, 4, 6].map(|halves| (halves * units / 2 / blocks).clamp(1, steps.div_ceil(4)));
                let mut splits = fills.map(|splits| steps.div_ceil(steps.div_ceil(splits))).to_vec();
                splits.dedup();
                configs.extend(splits.into_iter().map(|splits| Self { splits, ..whole }));
            }
        }
        let eased = feeds.iter().any(|feed| feed.awkward);
        configs
            .into_iter()
            .flat_map(move |config| iter::once(config).chain(eased.then_some(Self { repack: true, ..config })))
    }

    pub(super) fn tile(&self) -> [u64; 3] {
        [self.rows, self.cols, self.teams]
    }

    /// The warpgroups that share a tile of a Hopper kernel.
    pub(super) fn groups(&self) -> u64 {
        if self.teams > 1 {
            1
        } else if self.rows == 256 {
            2
        } else {
            self.rows / 64
        }
    }
}
