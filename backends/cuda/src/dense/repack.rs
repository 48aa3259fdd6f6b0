//! Copying operands into aligned lines: the host side of `kernels/dense/repack.cuh`.

use bytemuck::{Pod, Zeroable};
use polygemm_core::DType;
use polygemm_gpu::{
    Grid, Program, Source,
    params::{Matrix, PRODUCT},
    source,
};

use super::{DIVISOR, divisor::Divisor, lines::Lines};

const SOURCES: &[Source] = &[PRODUCT, DIVISOR, source!("dense/repack.cuh")];
const THREADS: u32 = 256;
/// The pieces of 16 bytes that a thread has under way.
const PER_THREAD: u32 = 4;

pub(crate) fn program(dtype: DType) -> Program {
    let defines = vec![("BYTES", dtype.size() as i64), ("PER_THREAD", PER_THREAD.into())];
    Program { entry: "repack", sources: SOURCES, threads: THREADS, defines }
}

/// The copy of one operand. Zeros mean none.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Transfer {
    from: Matrix,
    to: u64,
    reach: i64,
    sectors: Divisor,
    lines: Divisor,
    inner: Divisor,
    len: u32,
    pieces: u32,
    reserved: u32,
}

impl Transfer {
    /// The copy of `lines` at `from` to their packed form at `to`.
    pub(crate) fn new(lines: &Lines, from: u64, to: u64) -> Self {
        let sectors = lines.packed_pitch() / 32;
        let last_line = ((lines.count as i64 - 1) * lines.layout.row).max(0);
        Self {
            from: Matrix::new(from as _, &lines.layout),
            to,
            reach: last_line * lines.dtype.size() as i64 + lines.line_bytes() as i64,
            sectors: Divisor::new(sectors),
            lines: Divisor::new(lines.count),
            inner: Divisor::new(lines.batch[1]),
            len: lines.len as u32,
            pieces: (lines.packed_bytes() / 16) as u32,
            reserved: 0,
        }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct RepackParams {
    transfers: [Transfer; 2],
    first_blocks: u32,
    reserved: u32,
}

/// The launch that makes these copies, unless there is nothing to copy.
pub(crate) fn launch(transfers: [Transfer; 2]) -> Option<(Grid, RepackParams)> {
    let [first_blocks, more] = transfers.map(|transfer| transfer.pieces.div_ceil(THREADS * PER_THREAD));
    let grid = Grid { early_start: true, ..Grid::over((first_blocks + more).into()) };
    (first_blocks + more > 0).then_some((grid, RepackParams { transfers, first_blocks, reserved: 0 }))
}
