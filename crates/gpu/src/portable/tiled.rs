//! The portable product, dense and block-sparse: the host side of `kernels/tiled.h`.

use std::fmt;

use polygemm_core::{DType, Offer, Registry, rank};

use crate::{
    Driver, Gpu, Program, Source,
    params::{EPILOGUE, PRODUCT},
    source,
    tiles::{self, Tiling, Work},
};

const SOURCES: &[Source] = &[PRODUCT, EPILOGUE, source!("tiled.h")];
const TILE_N: u32 = 64;
/// Each thread sums a square of the output with this side.
const SIDE: u32 = 4;

/// Rows of a block's tile.
#[derive(Clone, Copy, PartialEq)]
struct Rows(u32);

impl Rows {
    const ALL: [Self; 2] = [Self(16), Self(64)];

    fn program(self, dtype: DType, sparse: bool) -> Program {
        let defines = [("IN_TYPE", dtype as u32), ("TILE_M", self.0), ("TILE_N", TILE_N), ("SPARSE", sparse.into())];
        let defines = defines.map(|(name, value)| (name, value.into())).into();
        Program { entry: "tiled", sources: SOURCES, threads: self.0 * TILE_N / (SIDE * SIDE), defines }
    }
}

impl fmt::Display for Rows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rows={}", self.0)
    }
}

pub(super) fn programs() -> Vec<Program> {
    let types = DType::ALL.into_iter().filter(|dtype| !dtype.outputs().is_empty());
    let both =
        |dtype| Rows::ALL.into_iter().flat_map(move |rows| [false, true].map(|sparse| rows.program(dtype, sparse)));
    types.flat_map(both).collect()
}

pub(super) fn register<D: Driver>(registry: &mut Registry<Gpu<D>>) {
    tiles::register(registry, Portable);
}

#[derive(Clone)]
struct Portable;

impl<D: Driver> Tiling<D> for Portable {
    type Config = Rows;

    fn names(&self) -> [&str; 2] {
        ["portable", "portable-bsr"]
    }

    /// Both tiles, the better fit first.
    fn offers(&self, gpu: &Gpu<D>, work: &Work) -> Vec<Offer<Rows>> {
        let best = Rows::ALL[usize::from(work.block[0] > 32)];
        let served = Rows::ALL.into_iter().filter(|_| work.product.dtype != DType::F64 || gpu.caps().f64);
        served.map(|config| Offer { rank: rank::PORTABLE - i32::from(config != best), config }).collect()
    }

    fn program(&self, work: &Work, rows: &Rows) -> (Program, [u32; 2]) {
        (rows.program(work.product.dtype, work.sparse), [rows.0, TILE_N])
    }
}
