//! Products of f16 and bf16 on the matrix units: the host side of `kernels/matrix.hip`.

use std::fmt;

use polygemm_core::{
    DType, Offer,
    ops::{Activation, Input, Output, Scale},
    rank,
};
use polygemm_gpu::{
    Grid, Program, Source,
    params::{EPILOGUE, Epilogue, PRODUCT},
    source,
    tiles::{Tiling, Work},
};

use crate::{Backend, Rocm};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, source!("units.hip"), source!("staging.hip"), source!("matrix.hip")];
const THREADS: u32 = 256;
/// Rows and columns, from the smallest.
const TILES: [Tile; 4] = [Tile([16, 128]), Tile([32, 128]), Tile([64, 64]), Tile([128, 128])];

/// A kind of matrix unit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// That of MI200 and later Instinct cards, with waves of 64 lanes.
    Mfma = 0,
    /// That of RDNA 3, with waves of 32 lanes.
    Wmma11 = 1,
    /// That of RDNA 4, with waves of 32 lanes.
    Wmma12 = 2,
}

/// The rows and columns of a block's tile.
#[derive(Clone, Copy, PartialEq)]
pub struct Tile([u32; 2]);

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tile={}x{}", self.0[0], self.0[1])
    }
}

/// How a kernel walks memory.
#[derive(Clone, Copy)]
struct Form {
    sparse: bool,
    /// Whether the terms of a sum are neighbours in A and in B. Otherwise A's rows or B's columns are.
    terms_contiguous: [bool; 2],
    /// Whether the output's columns are contiguous, and not its rows.
    store_down: bool,
}

impl Form {
    fn of(work @ Work { product, sparse, .. }: &Work) -> Self {
        // The host gives a dense product a row-major output.
        let store_down = *sparse && product.out.layout.col != 1 && product.out.layout.row == 1;
        Self { sparse: *sparse, terms_contiguous: work.k_major(), store_down }
    }
}

impl Unit {
    /// The unit of a target such as `gfx942`, if it has one whose instructions are known here.
    pub fn of(architecture: &str) -> Option<Self> {
        match architecture.as_bytes() {
            b"gfx90a" | [b'g', b'f', b'x', b'9', b'4' | b'5', _] => Some(Self::Mfma),
            [b'g', b'f', b'x', b'1', b'1', b'0' | b'5', _] => Some(Self::Wmma11),
            [b'g', b'f', b'x', b'1', b'2', b'0', _] => Some(Self::Wmma12),
            _ => None,
        }
    }

    fn variant(self, dtype: DType, Tile([rows, cols]): Tile, form: Form, out: &Output) -> Program {
        let mut defines = vec![
            ("UNIT", self as i64),
            ("IN_TYPE", dtype as i64),
            ("TILE_M", rows.into()),
            ("TILE_N", cols.into()),
            ("SPARSE", form.sparse.into()),
            ("A_TERMS_CONTIGUOUS", form.terms_contiguous[0].into()),
            ("B_TERMS_CONTIGUOUS", form.terms_contiguous[1].into()),
            ("STORE_DOWN", form.store_down.into()),
        ];
        defines.extend(Epilogue::defines(out));
        Program { entry: "matrix", sources: SOURCES, threads: THREADS, defines }
    }

    /// A program for every tile, type and form, for compiling without a device. The first dozen already have each of
    /// those once. The epilogues take turns.
    pub fn programs(self) -> Vec<Program> {
        let layouts = [[true, false], [true, true], [false, false], [false, true]];
        let forms = [(false, false), (true, false), (true, true)].into_iter().flat_map(|(sparse, store_down)| {
            layouts.map(|terms_contiguous| Form { sparse, terms_contiguous, store_down })
        });
        let kinds = [DType::F16, DType::Bf16].map(|dtype| TILES.map(|tile| (dtype, tile))).concat();
        let turn = |turn: usize| forms.clone().zip(kinds.iter().cycle().skip(turn));
        let variant = |((form, &(dtype, tile)), activation)| {
            let scale = Scale { present: 1, ..Scale::default() };
            let fused =
                Output { dtype, activation, input: Input::Separate, left: scale, right: scale, ..Output::default() };
            self.variant(dtype, tile, form, &if activation == Activation::None { Output::default() } else { fused })
        };
        (0..kinds.len()).flat_map(turn).zip(Activation::ALL.into_iter().cycle()).map(variant).collect()
    }
}

/// The tiles that can serve `work` without being mostly empty, and the best guess among them on so many compute units.
fn tiles(work: &Work, units: u32) -> (Vec<Tile>, Option<Tile>) {
    let rows = work.block[0].next_power_of_two().max(16);
    // Tiles far shorter than a sparse block only read B more often.
    let least = if work.sparse { rows.min(128) / 2 } else { 0 };
    let fits =
        |tile: &Tile| (least..=rows).contains(&tile.0[0].into()) && work.tiles(tile.0) <= Grid::MAX_BLOCKS.into();
    let tiles: Vec<_> = TILES.into_iter().filter(fits).collect();
    // The largest tile reads the operands least, but only pays once it fills the device and the output's width.
    let pays = |tile: &&Tile| tile.0[0] < 128 || (work.tiles(tile.0) >= units.into() && work.product.n > 64);
    let best = tiles.iter().rfind(pays).or(tiles.last()).copied();
    (tiles, best)
}

impl Tiling<Rocm> for Unit {
    type Config = Tile;

    fn names(&self) -> [&str; 2] {
        if *self == Self::Mfma { ["mfma", "mfma-bsr"] } else { ["wmma", "wmma-bsr"] }
    }

    fn offers(&self, gpu: &Backend, work: &Work) -> Vec<Offer<Tile>> {
        let product = &work.product;
        // A thread's run of 8 terms must lie in one block, and its place in the block is a u32.
        let blocks_fit = !work.sparse || (work.block[1].is_multiple_of(8) && work.block[1] < 1 << 31);
        if !(product.dtype.is_half() && product.k > 0 && work.is_contiguous() && blocks_fit) {
            return Vec::new();
        }
        let (tiles, best) = tiles(work, gpu.caps().units);
        let rank = |tile| if Some(tile) == best { rank::NATIVE } else { rank::ALTERNATIVE };
        tiles.into_iter().rev().map(|config| Offer { rank: rank(config), config }).collect()
    }

    fn program(&self, work: &Work, tile: &Tile) -> (Program, [u32; 2]) {
        (self.variant(work.product.dtype, *tile, Form::of(work), &work.product.out), tile.0)
    }
}

#[cfg(test)]
mod tests {
    use polygemm_core::ops::Product;

    use super::*;

    #[test]
    fn only_known_units_are_used() {
        let units = ["gfx908", "gfx90a", "gfx950", "gfx1030", "gfx1151", "gfx1201", "gfx1250"].map(Unit::of);
        let (mfma, wmma11, wmma12) = (Some(Unit::Mfma), Some(Unit::Wmma11), Some(Unit::Wmma12));
        assert_eq!(units, [None, mfma, mfma, None, wmma11, wmma12, None]);
    }

    #[test]
    fn the_tile_follows_the_problem() {
        let best = |m, block_m, sparse| {
            let product = Product { m, n: 4096, k: 4096, batch: [1, 1], ..Product::default() };
            tiles(&Work { product, block: [block_m, 64], sparse, terms: 4096 }, 304).1.unwrap().0[0]
        };
        assert_eq!([1, 20, 512, 4096].map(|m| best(m, m, false)), [16, 32, 64, 128]);
        assert_eq!([8, 32, 64, 256].map(|block| best(4096, block, true)), [16, 32, 64, 128]);
    }
}
