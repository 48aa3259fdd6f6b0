//! Where the blocks of A are. A dense A is a single block, so one driver serves both.

use std::ops::Range;

use crate::kernels::Segment;

/// The blocks of each block row, by ascending column.
pub(super) struct Pattern {
    starts: Vec<u32>,
    segments: Vec<Segment>,
}

/// The segments of a dense A.
pub(super) const DENSE: &[Segment] = &[Segment { block: 0, column: 0 }];

impl Pattern {
    /// The pattern of validated BSR indices.
    pub(super) fn new(crow: &[u32], col: &[u32]) -> Self {
        let mut segments: Vec<_> = (0..).zip(col).map(|(block, &column)| Segment { block, column }).collect();
        for ends in crow.windows(2) {
            segments[ends[0] as usize..ends[1] as usize].sort_by_key(|segment| segment.column);
        }
        Self { starts: crow.to_vec(), segments }
    }

    /// The blocks of a block row, or only those in a range of block columns.
    #[inline]
    pub(super) fn row(&self, row: usize, columns: Option<&Range<usize>>) -> &[Segment] {
        let all = &self.segments[self.starts[row] as usize..self.starts[row + 1] as usize];
        let before = |column| all.partition_point(|segment| (segment.column as usize) < column);
        columns.map_or(all, |columns| &all[before(columns.start)..before(columns.end)])
    }

    /// Cuts the rows into about `parts` ranges of equal work, and returns their starts and then the end.
    ///
    /// Each range is a multiple of `unit` rows, and at most `most`, which is one too.
    pub(super) fn balance(&self, block_m: usize, unit: usize, parts: usize, most: usize) -> Vec<usize> {
        let rows = (self.starts.len() - 1) * block_m;
        // Writing a row counts as much as one more block.
        let work = |row: usize| (self.starts[row / block_m + 1] - self.starts[row / block_m]) as u64 + 1;
        let total = (self.segments.len() * block_m + rows) as u64;
        let (mut cuts, mut done, mut part) = (vec![0], 0, 1);
        for range in crate::parts(0..rows, unit) {
            done += range.clone().map(work).sum::<u64>();
            let due = u128::from(done) * parts as u128 >= u128::from(total) * part;
            if due || range.end - cuts[cuts.len() - 1] >= most || range.end == rows {
                cuts.push(range.end);
                part += u128::from(due);
            }
        }
        cuts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_row_gets_a_part_of_its_own() {
        let pattern = Pattern::new(&[0, 7, 8, 9, 10, 11], &[0; 11]);
        assert_eq!(pattern.balance(4, 4, 2, 400), [0, 4, 20]);
        assert_eq!(pattern.balance(4, 4, 2, 8), [0, 4, 12, 20]);
    }
}
