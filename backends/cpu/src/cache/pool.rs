//! Pooled gathers.

use polygemm_core::{DType, Result, ops::cache::Pooling};

use super::{
    directory::{Cache, at},
    with_scratch,
};
use crate::{
    kernels::{Bag, Matrix, engines},
    keys::{KEYS_A_TASK, for_ranges, integer},
};

impl Cache<'_> {
    pub(super) fn pool(&self) -> Result<()> {
        let (count, bags) = (self.args.keys.len as usize, self.args.data.len as usize);
        let pool = engines().last().expect("the portable engines run anywhere").pool;
        with_scratch(count, |rows: &mut [u64]| {
            let start = rows.as_mut_ptr() as u64;
            self.for_blocks(KEYS_A_TASK, |first, keys, slots| {
                for ((&key, &slot), index) in keys.iter().zip(slots).zip(first..) {
                    // SAFETY: the position is this block's alone.
                    unsafe { *at(start, index) = self.latest_row(key, slot) as u64 };
                }
            });
            for_ranges(bags, (self.row_grain() * bags / count.max(bags)).max(1), |bags| {
                // SAFETY: the engine is the processor's, and a bag's row of the output is this thread's alone.
                bags.for_each(|bag| unsafe { pool(&self.bag(rows, bag)) });
            });
        })
    }

    /// One of the step's bags. `rows` has the address of each key's row, or zero.
    fn bag<'r>(&self, rows: &'r [u64], bag: usize) -> Bag<'r> {
        let (dtype, out) = (self.problem.dtype, &self.args.data);
        // SAFETY: the bag has two offsets.
        let [start, end] = [bag, bag + 1].map(|index| unsafe { integer(&self.args.offsets, index) } as usize);
        let row = Matrix::rows(out.at(bag, 0), if out.bytes == 4 { DType::F32 } else { dtype }, 0);
        Bag {
            rows: &rows[start..],
            len: end - start,
            dtype,
            cols: self.problem.dim as usize,
            is_mean: self.args.pooling == Pooling::Mean as u32,
            out: Matrix { col: out.col as isize, ..row },
        }
    }
}
