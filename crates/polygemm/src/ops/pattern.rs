//! The validated indices of a block-sparse matrix.

use std::{fmt, sync::Arc};

use polygemm_core::{
    Error, Result,
    ops::{BsrProblem, BsrStructure, Product, size_tag},
};

use crate::{Device, select::PlanCache};

/// The most blocks of a matrix, block rows or columns, and rows or columns of a block.
const LIMIT: usize = i32::MAX as usize;

/// An integer type that BSR indices can be given in.
pub trait Index: Copy + Into<i64> {}

impl Index for i32 {}
impl Index for u32 {}
impl Index for i64 {}

/// Where the blocks of a block-sparse matrix are, in PyTorch's BSR form. It is immutable, and clones are cheap.
///
/// It also holds the kernels and schedules that its device has prepared for it.
#[derive(Clone)]
pub struct BsrPattern(pub(super) Arc<Indices>);

pub(super) struct Indices {
    pub(super) plans: PlanCache,
    pub(super) id: u64,
    shape: [usize; 2],
    pub(super) block: [u32; 2],
    crow: Vec<u32>,
    col: Vec<u32>,
    longest_row: u32,
    repeats: bool,
    device: Device,
}

impl BsrPattern {
    /// Validates the indices of a matrix of `shape` with blocks of shape `block`.
    ///
    /// Block row `r` has the blocks from `crow[r]` up to `crow[r + 1]`, and block `b` is in block column `col[b]`.
    /// Columns may be unsorted, and repeated columns add. There are fewer than 2^31 blocks.
    pub fn new<I: Index>(device: &Device, shape: [usize; 2], block: [usize; 2], crow: &[I], col: &[I]) -> Result<Self> {
        let [block_rows, block_cols] = grid(shape, block)?;
        if crow.len() != block_rows + 1 {
            return Err(Error::Shape { operand: "crow", found: vec![crow.len()], expected: vec![block_rows + 1] });
        }
        if col.len() > LIMIT {
            return Err(Error::invalid("col", format!("{} blocks are more than the limit of {LIMIT}", col.len())));
        }
        let (blocks, mut previous) = (col.len() as i64, 0);
        let crow = narrowed("crow", crow, |position, start| {
            let rule = match position {
                0 if start != 0 => "the first must be 0".to_owned(),
                _ if start < previous => format!("it must not be below the one before it, {previous}"),
                _ if position == block_rows && start != blocks => {
                    format!("the last must be the number of blocks, {blocks}")
                }
                _ if !(0..=LIMIT as i64).contains(&start) => format!("there are {blocks} blocks"),
                _ => {
                    previous = start;
                    return None;
                }
            };
            Some(rule)
        })?;
        let in_range = |_, column| {
            (!(0..block_cols as i64).contains(&column)).then(|| format!("there are {block_cols} block columns"))
        };
        let col = narrowed("col", col, in_range)?;

        let mut rows = crow.windows(2).map(|ends| &col[ends[0] as usize..ends[1] as usize]);
        let longest_row = rows.clone().map(<[u32]>::len).max().unwrap_or(0) as u32;
        let repeats =
            rows.any(|row| !is_ascending(row) && row.iter().collect::<foldhash::HashSet<_>>().len() < row.len());

        let (id, block) = (super::new_id(), block.map(|side| side as u32));
        let (plans, device) = (PlanCache::default(), device.clone());
        Ok(Self(Arc::new(Indices { plans, id, shape, block, crow, col, longest_row, repeats, device })))
    }

    /// The device that it was made for.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The rows and columns of the matrix.
    pub fn shape(&self) -> [usize; 2] {
        self.0.shape
    }

    /// The rows and columns of a block.
    pub fn block(&self) -> [usize; 2] {
        self.0.block.map(|side| side as usize)
    }

    /// The number of blocks.
    pub fn blocks(&self) -> usize {
        self.0.col.len()
    }

    /// The first block of each block row, and then the number of blocks.
    pub fn crow(&self) -> &[u32] {
        &self.0.crow
    }

    /// The block column of each block.
    pub fn col(&self) -> &[u32] {
        &self.0.col
    }

    #[inline]
    pub(super) fn describe(&self, product: Product) -> (BsrProblem, BsrStructure) {
        let Indices { id, block: [block_m, block_k], ref crow, ref col, longest_row, repeats, .. } = *self.0;
        let (size, blocks, repeats) = (size_tag::<BsrProblem>(), col.len() as u32, repeats.into());
        let structure = BsrStructure { size: size_tag::<BsrStructure>(), id, crow: crow.as_ptr(), col: col.as_ptr() };
        (BsrProblem { size, block_m, block_k, blocks, longest_row, repeats, product }, structure)
    }
}

impl fmt::Debug for BsrPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} with {} blocks of {:?} on {}", self.shape(), self.blocks(), self.block(), self.device())
    }
}

/// The block rows and block columns of a matrix.
pub(super) fn grid(shape: [usize; 2], block: [usize; 2]) -> Result<[usize; 2]> {
    if (0..2).any(|axis| block[axis] == 0 || !shape[axis].is_multiple_of(block[axis])) {
        return Err(Error::invalid("shape", format!("{shape:?} is not a whole number of blocks of {block:?}")));
    }
    let grid = [shape[0] / block[0], shape[1] / block[1]];
    if grid.iter().chain(&block).any(|&len| len > LIMIT) {
        return Err(Error::invalid(
            "shape",
            format!("{shape:?} in blocks of {block:?} has a side above the limit of {LIMIT}"),
        ));
    }
    Ok(grid)
}

/// Whether each index is above the last. It does not stop early, so that it takes many at a time.
fn is_ascending(indices: &[u32]) -> bool {
    indices.iter().zip(indices.iter().skip(1)).fold(true, |all, (a, b)| all & (a < b))
}

/// The indices as u32, unless `broken` names a rule that one of them breaks.
fn narrowed<I: Index>(
    operand: &'static str,
    indices: &[I],
    mut broken: impl FnMut(usize, i64) -> Option<String>,
) -> Result<Vec<u32>> {
    let values = indices.iter().map(|&index| index.into());
    for (position, value) in values.clone().enumerate() {
        if let Some(rule) = broken(position, value) {
            return Err(Error::Index { operand, position, value, rule });
        }
    }
    Ok(values.map(|value| value as u32).collect())
}
