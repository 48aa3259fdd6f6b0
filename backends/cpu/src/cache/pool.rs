//! Pooled gathers.

use std::{ops::Range, slice};

use half::slice::HalfFloatSliceExt;
use polygemm_core::{DType, Result, bf16, f16, ops::cache::Pooling};

use super::{
    directory::{Cache, at},
    for_ranges, integer,
    rows::AHEAD,
    with_scratch,
};
use crate::lookup::KEYS_A_TASK;

/// Columns that are summed at a time.
const COLUMNS: usize = 256;

impl Cache<'_> {
    pub(super) fn pool(&self) -> Result<()> {
        let (count, bags) = (self.args.keys.len as usize, self.args.data.len as usize);
        with_scratch(count, |rows: &mut [u64]| {
            let start = rows.as_mut_ptr() as u64;
            self.for_blocks(KEYS_A_TASK, |first, keys, slots| {
                for ((&key, &slot), index) in keys.iter().zip(slots).zip(first..) {
                    // SAFETY: the position is this block's alone.
                    unsafe { *at(start, index) = self.latest_row(key, slot) as u64 };
                }
            });
            for_ranges(bags, (self.row_grain() * bags / count.max(bags)).max(1), |bags| {
                let (dim, mut room) = (self.problem.dim as usize, [[0.0; COLUMNS]; 2]);
                for bag in bags {
                    for first in (0..dim).step_by(COLUMNS) {
                        self.pool_columns(rows, bag, first..dim.min(first + COLUMNS), &mut room);
                    }
                }
            });
        })
    }

    /// Pools some columns of a bag. `rows` has the address of each key's row, or zero.
    fn pool_columns(&self, rows: &[u64], bag: usize, cols: Range<usize>, room: &mut [[f32; COLUMNS]; 2]) {
        let (dtype, out, len) = (self.problem.dtype, &self.args.data, cols.len());
        let [sums, widened] = room.each_mut().map(|room| &mut room[..len]);
        sums.fill(0.0);
        // SAFETY: the bag has two offsets.
        let [start, end] = [bag, bag + 1].map(|index| unsafe { integer(&self.args.offsets, index) } as usize);
        let mut summed = 0;
        for position in (start..end).filter(|&position| rows[position] != 0) {
            rows.get(position + AHEAD).into_iter().for_each(|&row| self.fetch_row(row as *const u8));
            let from = at::<u8>(rows[position], cols.start * dtype.size());
            // SAFETY: the columns lie in a row of this type.
            let terms = unsafe {
                match dtype {
                    DType::F16 => slice::from_raw_parts(from.cast::<f16>(), len).convert_to_f32_slice(widened),
                    DType::Bf16 => slice::from_raw_parts(from.cast::<bf16>(), len).convert_to_f32_slice(widened),
                    _ => {}
                }
                if dtype == DType::F32 { slice::from_raw_parts(from.cast(), len) } else { &*widened }
            };
            sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
            summed += 1;
        }
        if self.args.pooling == Pooling::Mean as u32 && summed > 0 {
            sums.iter_mut().for_each(|sum| *sum /= summed as f32);
        }

        let mut narrowed = [0u16; COLUMNS];
        let narrowed = &mut narrowed[..len];
        match dtype {
            _ if out.bytes == 4 => {
                // SAFETY: the bag's row of the output is this thread's alone.
                return sums.iter().zip(cols).for_each(|(&sum, col)| unsafe { *out.at(bag, col).cast() = sum });
            }
            DType::F16 => bytemuck::cast_slice_mut::<_, f16>(narrowed).convert_from_f32_slice(sums),
            _ => bytemuck::cast_slice_mut::<_, bf16>(narrowed).convert_from_f32_slice(sums),
        }
        // SAFETY: as above.
        narrowed.iter().zip(cols).for_each(|(&bits, col)| unsafe { *out.at(bag, col).cast() = bits });
    }
}
