//! Summing the rows of a bag, for an embedding cache.

use polygemm_core::{DType, Element, bf16, f16};

use super::{finish::store, mac::Float, matrix::Matrix, pack::load_terms, tile::unroll};
use crate::simd::{Isa, LINE, prefetch};

/// Vectors of sums that stay in registers.
const VECTORS: usize = 8;
/// How many rows ahead memory is asked for.
const AHEAD: usize = 16;

/// Rows of f32, f16 or bf16 to add up, in order.
pub(crate) struct Bag<'a> {
    /// The address of each row, or zero for none. Those past `len` are the next bags', and are only prefetched.
    pub(crate) rows: &'a [u64],
    pub(crate) len: usize,
    pub(crate) dtype: DType,
    pub(crate) cols: usize,
    pub(crate) is_mean: bool,
    /// Its first row takes the result.
    pub(crate) out: Matrix,
}

/// Pools a bag.
///
/// # Safety
///
/// The processor has the routine's instructions, and each row and the output have the bag's columns.
pub(crate) type Pooler = unsafe fn(&Bag<'_>);

/// A [`Pooler`].
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn pool<I: Isa>(bag: &Bag<'_>) {
    // SAFETY: the caller keeps the contract of `Pooler`.
    unsafe {
        match bag.dtype {
            DType::F16 => pool_as::<I, f16>(bag),
            DType::Bf16 => pool_as::<I, bf16>(bag),
            _ => pool_as::<I, f32>(bag),
        }
    }
}

#[cfg_attr(optimised, inline(always))]
unsafe fn pool_as<I: Isa, S: Element>(&Bag { rows, len, cols, is_mean, out, .. }: &Bag<'_>) {
    let (lanes, size) = (I::BYTES / 4, size_of::<S>());
    let divisor = if is_mean { rows[..len].iter().filter(|&&row| row != 0).count() } else { 0 };
    for first in (0..cols).step_by(VECTORS * lanes) {
        let left = cols - first;
        // SAFETY: the caller keeps the contract of `Pooler`.
        unsafe {
            let mut sums = [I::zero(); VECTORS];
            for (position, &row) in rows[..len].iter().enumerate().filter(|&(_, &row)| row != 0) {
                let [row, soon] = [row, *rows.get(position + AHEAD).unwrap_or(&row)].map(|row| row as *const u8);
                unroll!(v < VECTORS => if v * lanes < left {
                    let offset = (first + v * lanes) * size;
                    if (v * lanes * size).is_multiple_of(LINE) {
                        prefetch::<false>(soon.wrapping_add(offset));
                    }
                    let terms = load_terms::<Float<I, f32>, S>(row.add(offset), lanes.min(left - v * lanes));
                    sums[v] = I::add::<f32>(sums[v], terms);
                });
            }
            unroll!(v < VECTORS => if v * lanes < left {
                let result = if divisor > 1 { I::div(sums[v], I::splat(divisor as f32)) } else { sums[v] };
                store::<I, f32>(out.from(0, first + v * lanes), result, lanes.min(left - v * lanes));
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::engines;

    #[test]
    fn every_instruction_set_gives_the_mean_of_the_rows_that_exist() {
        for (engine, cols) in engines().flat_map(|engine| [1, 13, 64, 131].map(|cols| (engine, cols))) {
            let table =
                [1.0, 3.0].map(|times| (0..cols).map(|col| f16::from_f32(times * col as f32)).collect::<Vec<_>>());
            let (rows, mut found) = ([table[0].as_ptr() as u64, 0, table[1].as_ptr() as u64, 8], vec![-1f32; cols + 1]);
            let out = Matrix::rows(found.as_mut_ptr().cast(), DType::F32, 0);
            // SAFETY: the engine is the processor's, and the bag's two rows and the output have that many columns.
            unsafe { (engine.pool)(&Bag { rows: &rows, len: 3, dtype: DType::F16, cols, is_mean: true, out }) };
            assert_eq!(found, (0..cols).map(|col| 2.0 * col as f32).chain([-1.0]).collect::<Vec<_>>());
        }
    }
}
