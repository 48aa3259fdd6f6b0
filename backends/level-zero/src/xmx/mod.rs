//! Products of f16 and bf16 on the XMX matrix units: the host side of `kernels/xmx*.cl`.

mod block;

use std::fmt;

use polygemm_core::{
    DType, Offer, Registry,
    ops::{BsrProblem, GemmProblem, Product},
    rank,
};
use polygemm_gpu::{
    Grid, Program, Source,
    params::{EPILOGUE, PRODUCT},
    source,
    tiles::{self, Tiling, Work},
};

use crate::{
    Backend, LevelZero,
    spirv::{CONSTANTS, LARGE_REGISTERS},
};

const BLOCK: &[Source] = &[PRODUCT, EPILOGUE, source!("xmx.cl"), source!("xmx_block.cl")];
const STAGED: &[Source] = &[PRODUCT, EPILOGUE, source!("xmx.cl"), source!("xmx_staged.cl")];

/// The kernels count rows, columns and terms in 32 bits, and a tile reaches past the last.
const SIDE_LIMIT: u64 = 1 << 30;

/// A kind of matrix unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Units {
    /// Sub-groups of 8: Arc A-series and Arrow Lake H.
    Narrow,
    /// Sub-groups of 16, with 2D block loads: Max, Battlemage, Lunar Lake and later.
    Wide,
}

impl Units {
    pub(crate) fn register(self, registry: &mut Registry<Backend>) {
        if self == Self::Wide {
            registry.add::<GemmProblem>(block::WhereAligned::new());
            registry.add::<BsrProblem>(block::WhereAligned::new());
        }
        tiles::register(registry, Xmx::Staged(self));
    }

    /// Every program for these units.
    pub fn programs(self) -> Vec<Program> {
        let kernels = [(self == Self::Wide).then_some(Xmx::Block), Some(Xmx::Staged(self))].into_iter().flatten();
        let forms = [DType::F16, DType::Bf16].into_iter().flat_map(|dtype| {
            (0..8).map(move |bits| Form { dtype, sparse: bits & 4 != 0, k_major: [bits & 2 != 0, bits & 1 != 0] })
        });
        let tiled = kernels.flat_map(|kernel| kernel.tiles().map(|tile| (kernel, tile)));
        tiled.flat_map(|(kernel, tile)| forms.clone().map(move |form| kernel.program_for(tile, form))).collect()
    }
}

/// How a work-group divides its tile among sub-groups.
#[derive(Clone, Copy, PartialEq)]
struct Tile {
    /// The rows and columns that one sub-group sums.
    part: [u32; 2],
    /// The sub-groups along m, n and k.
    groups: [u32; 3],
}

impl Tile {
    const fn new(part: [u32; 2], groups: [u32; 3]) -> Self {
        Self { part, groups }
    }

    fn sides(self) -> [u32; 2] {
        [0, 1].map(|axis| self.part[axis] * self.groups[axis])
    }

    /// A guess of the time, in no unit: the busiest core's tiles, each with its sums and its loads.
    fn cost(self, work: &Work, cores: u32) -> u64 {
        // Loading an element takes about as long as this many multiplications.
        const LOAD: u32 = 64;
        let sides @ [rows, cols] = self.sides();
        work.tiles(sides).div_ceil(cores.max(1).into()) * u64::from(rows * cols + LOAD * (rows + cols))
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [rows, cols] = self.sides();
        write!(f, "tile={rows}x{cols}")
    }
}

/// What a module is specialised for.
#[derive(Clone, Copy)]
struct Form {
    dtype: DType,
    sparse: bool,
    /// For A and B, whether k is the contiguous axis. If not, the other one is.
    k_major: [bool; 2],
}

impl Form {
    fn of(work: &Work) -> Self {
        Self { dtype: work.product.dtype, sparse: work.sparse, k_major: work.k_major() }
    }
}

/// One of the two kernels.
#[derive(Clone, Copy, PartialEq)]
enum Xmx {
    /// Loads fragments with 2D block loads.
    Block,
    /// Copies operands through local memory.
    Staged(Units),
}

impl Xmx {
    fn lanes(self) -> u32 {
        if self == Self::Staged(Units::Narrow) { 8 } else { 16 }
    }

    /// The last tile is for up to 8 rows. It is narrow and divides k, to give a long, thin product enough threads.
    fn tiles(self) -> [Tile; 5] {
        let (large, thin) = match self {
            Self::Block => (Tile::new([32, 64], [8, 4, 1]), Tile::new([8, 32], [1, 1, 8])),
            Self::Staged(Units::Wide) => (Tile::new([32, 32], [8, 4, 1]), Tile::new([8, 16], [1, 2, 4])),
            Self::Staged(Units::Narrow) => (Tile::new([32, 32], [8, 4, 1]), Tile::new([8, 8], [1, 4, 4])),
        };
        // Narrow sub-groups need more of them to share the copying.
        let cols = 2 * self.lanes();
        let middle = |rows, down| Tile::new([rows, cols], [down, 128 / cols, 1]);
        [large, middle(32, 2), middle(32, 1), middle(16, 1), thin]
    }

    fn program_for(self, Tile { part, groups }: Tile, form: Form) -> Program {
        let (entry, sources) = if self == Self::Block { ("xmx_block", BLOCK) } else { ("xmx_staged", STAGED) };
        let lanes = self.lanes();
        let fixed = [
            // The epilogue needs to know only that the sums are f32.
            ("IN_TYPE", DType::F16 as u32),
            ("SUB_GROUP", lanes),
            ("PART_M", part[0]),
            ("PART_N", part[1]),
            ("GROUPS_M", groups[0]),
            ("GROUPS_N", groups[1]),
            ("GROUPS_K", groups[2]),
            // Sums, fragments and what is being copied would not fit in the usual 128 registers.
            (LARGE_REGISTERS, (part[0] >= if lanes == 8 { 16 } else { 32 }).into()),
        ];
        let constants = [form.dtype as u32, form.sparse.into(), form.k_major[0].into(), form.k_major[1].into()];
        let defines = fixed.into_iter().chain(CONSTANTS.into_iter().zip(constants));
        let defines = defines.map(|(name, value)| (name, value.into())).collect();
        Program { entry, sources, threads: lanes * groups.iter().product::<u32>(), defines }
    }

    fn serves(self, work: &Work) -> bool {
        let Product { dtype, m, n, k, .. } = work.product;
        dtype.is_half()
            && [m, n, k, work.terms].iter().all(|side| (1..SIDE_LIMIT).contains(side))
            && work.is_contiguous()
            // Each block is padded to 16 terms, which the portable kernel does not do.
            && (!work.sparse || work.block[1] >= 8)
            // Past this, the kernels' division by a block's length is not exact.
            && (!work.sparse || work.terms * work.block[1] < 1 << 36)
            && (self != Self::Block || block::can_load(work))
    }
}

impl Tiling<LevelZero> for Xmx {
    type Config = Tile;

    fn names(&self) -> [&str; 2] {
        match self {
            Self::Block => ["xmx-block", "xmx-block-bsr"],
            Self::Staged(_) => ["xmx-staged", "xmx-staged-bsr"],
        }
    }

    /// The tiles whose rows are more than half used, the best guess first.
    fn offers(&self, gpu: &Backend, work: &Work) -> Vec<Offer<Tile>> {
        if !self.serves(work) {
            return Vec::new();
        }
        let mut tiles = Vec::from(self.tiles());
        tiles.retain(|tile| {
            let sides @ [rows, _] = tile.sides();
            (rows == 8 || u64::from(rows / 2) < work.block[0]) && work.tiles(sides) <= Grid::MAX_BLOCKS.into()
        });
        tiles.sort_by_key(|tile| tile.cost(work, gpu.caps().units));
        let rank = |place| if place == 0 { rank::NATIVE } else { rank::ALTERNATIVE } + i32::from(*self == Self::Block);
        tiles.into_iter().enumerate().map(|(place, config)| Offer { rank: rank(place), config }).collect()
    }

    fn program(&self, work: &Work, tile: &Tile) -> (Program, [u32; 2]) {
        (self.program_for(*tile, Form::of(work)), tile.sides())
    }
}
