//! Dividing strips among groups, so that the groups take equally long and their strips need the same tiles of B.

use std::{cmp::Reverse, collections::BinaryHeap};

/// Exchanges that are tried for each strip. A fixed number keeps the time linear.
const TRIES: usize = 256;
/// The most in all, which take about a tenth of a second.
const MOST_TRIES: usize = 1 << 21;

/// What a group spends on a block column that any of its strips has, and on a block.
#[derive(Clone, Copy)]
pub(super) struct Costs {
    pub column: f64,
    pub block: f64,
}

/// Divides strips, given as their block columns, among `groups` groups of at most `size`. No group is empty if there
/// are enough strips.
pub(super) fn divide(strips: &[&[u32]], columns: usize, groups: usize, size: usize, costs: Costs) -> Vec<Vec<usize>> {
    let mut longest_first: Vec<_> = (0..strips.len()).collect();
    longest_first.sort_by_key(|&strip| Reverse(strips[strip].len()));
    let mut members = vec![Vec::new(); groups];
    let mut lightest: BinaryHeap<_> = (0..groups).map(|group| Reverse((0, group))).collect();
    for strip in longest_first {
        let Reverse((load, group)) = lightest.pop().expect("the groups have room for all strips");
        members[group].push(strip);
        if members[group].len() < size {
            // An empty strip is still written.
            lightest.push(Reverse((load + strips[strip].len() + 1, group)));
        }
    }
    // In a sparser matrix the sets of columns would outgrow the indices, and strips would share next to nothing.
    let (words, blocks) = (columns.div_ceil(64), strips.iter().map(|strip| strip.len()).sum());
    if size > 1 && groups > 1 && words * strips.len() <= blocks {
        Exchange::new(strips, words, costs).improve(&mut members);
    }
    members.iter_mut().for_each(|group| group.sort_unstable());
    members
}

/// A search that exchanges strips between two groups whenever that lowers the sum of their costs' powers.
struct Exchange<'a> {
    strips: &'a [&'a [u32]],
    words: usize,
    costs: Costs,
    /// The columns of each strip, as bits.
    own: Vec<u64>,
    /// For each strip, the columns and the number of blocks of the rest of its group.
    rest: Vec<u64>,
    rest_blocks: Vec<usize>,
}

impl<'a> Exchange<'a> {
    fn new(strips: &'a [&'a [u32]], words: usize, costs: Costs) -> Self {
        let mut own = vec![0; strips.len() * words];
        for (strip, bits) in strips.iter().zip(own.chunks_mut(words)) {
            strip.iter().for_each(|&column| bits[column as usize / 64] |= 1 << (column % 64));
        }
        Self { strips, words, costs, rest: own.clone(), own, rest_blocks: vec![0; strips.len()] }
    }

    fn update(&mut self, group: &[usize]) {
        for word in 0..self.words {
            let own = |strip: usize| self.own[strip * self.words + word];
            let (any, twice) =
                group.iter().fold((0, 0), |(any, twice), &strip| (any | own(strip), twice | any & own(strip)));
            group.iter().for_each(|&strip| self.rest[strip * self.words + word] = twice | any & !own(strip));
        }
        let blocks: usize = group.iter().map(|&strip| self.strips[strip].len()).sum();
        group.iter().for_each(|&strip| self.rest_blocks[strip] = blocks - self.strips[strip].len());
    }

    /// The score of `leaving`'s group with `entering` in its place. The high power makes the slowest group count most.
    fn score(&self, leaving: usize, entering: usize) -> f64 {
        let (rest, own) = (&self.rest[leaving * self.words..][..self.words], &self.own[entering * self.words..]);
        let columns: u32 = rest.iter().zip(own).map(|(rest, own)| (rest | own).count_ones()).sum();
        let blocks = self.rest_blocks[leaving] + self.strips[entering].len();
        (self.costs.column * f64::from(columns) + self.costs.block * blocks as f64).powi(4)
    }

    fn improve(mut self, members: &mut [Vec<usize>]) {
        members.iter().for_each(|group| self.update(group));
        let mut random = fastrand::Rng::with_seed(0);
        for _ in 0..(TRIES * self.strips.len()).min(MOST_TRIES) {
            let [(first, i), (second, j)] = [(); 2].map(|()| {
                let group = random.usize(..members.len());
                (group, random.usize(..members[group].len()))
            });
            let (a, b) = (members[first][i], members[second][j]);
            if first != second && self.score(a, b) + self.score(b, a) < self.score(a, a) + self.score(b, b) {
                (members[first][i], members[second][j]) = (b, a);
                self.update(&members[first]);
                self.update(&members[second]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COSTS: Costs = Costs { column: 2.0, block: 1.0 };

    #[test]
    fn strips_with_the_same_columns_come_together() {
        let strips: [&[u32]; 6] = [&[0, 1], &[0, 1], &[2, 70], &[2, 70], &[4, 5], &[4, 5]];
        let mut groups = divide(&strips, 71, 3, 2, COSTS);
        groups.sort();
        assert_eq!(groups, [[0, 1], [2, 3], [4, 5]]);
    }

    #[test]
    fn a_long_strip_gets_a_group_of_its_own() {
        let strips: [&[u32]; 4] = [&[1], &[0, 1, 2, 3, 4, 5, 6, 7], &[], &[2]];
        assert_eq!(divide(&strips, 8, 2, 3, COSTS), [vec![1], vec![0, 2, 3]]);
    }
}
