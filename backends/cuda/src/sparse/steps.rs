//! The schedule of the wgmma kernel: the steps of each group, and the order of the items.

use std::cmp::Reverse;

use bytemuck::{Pod, Zeroable};
use polygemm_core::ops::BsrProblem;

use super::{grouping, shape::Shape};

/// The mark of an unused word.
const NONE: u32 = u32::MAX;

/// The kernel's `Item`.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Item {
    first: u32,
    steps: u32,
    panel: u32,
    padding: u32,
}

/// One unit of a step.
#[derive(Clone, Copy)]
struct Unit {
    number: u32,
    /// Its strip's place in the group, and its tile's in the step.
    slot: u32,
    tile: u32,
}

/// What one stage holds.
#[derive(Default)]
struct Step {
    /// The first term of each tile. Of those that load together, only the first is named.
    tiles: Vec<u32>,
    units: Vec<Unit>,
}

impl Step {
    /// The record, as `grouped_multiply.cuh` describes it.
    fn record(mut self, shape: Shape) -> Vec<u32> {
        let mut words = vec![0; (shape.leading_words() - shape.tiles) as usize];
        for &Unit { slot, tile, .. } in &self.units {
            if shape.held {
                words[tile as usize] |= 1 << slot;
            } else {
                let (warpgroup, bit) =
                    ((slot / shape.own_strips()) as usize, slot % shape.own_strips() * shape.tiles + tile);
                words[4 * warpgroup + bit as usize / 32] |= 1 << (bit % 32);
                words.chunks_mut(4).skip(warpgroup + 1).for_each(|later| later[3] += shape.unit_bytes());
            }
        }
        if !shape.held {
            self.units.sort_by_key(|unit| (unit.slot, Reverse(unit.tile)));
        }
        self.tiles.resize(shape.tiles as usize, NONE);
        words.into_iter().chain(self.tiles).chain(self.units.iter().map(|unit| unit.number)).collect()
    }
}

/// Gives each strip of a group a slot. Warpgroups that have strips of their own get equal shares of the blocks.
fn seat(group: &[usize], strips: &[&[u32]], shape: Shape) -> Vec<Option<usize>> {
    let (own, mut longest_first) = (shape.own_strips() as usize, group.to_vec());
    longest_first.sort_by_key(|&strip| Reverse(strips[strip].len()));
    let mut shares = vec![(0, Vec::new()); shape.strips as usize / own];
    for strip in longest_first {
        let open = shares.iter_mut().filter(|share| share.1.len() < own);
        let (load, seated) = open.min_by_key(|share| share.0).expect("a group has no more strips than slots");
        *load += strips[strip].len() + 1;
        seated.push(strip);
    }
    shares.iter().flat_map(|(_, seated)| (0..own).map(|slot| seated.get(slot).copied())).collect()
}

/// The records of all groups, which serve any number of columns.
pub(super) struct Records {
    pub words: Vec<u32>,
    pub record_words: u32,
    /// Each group's first item and expected cycles, the slowest first.
    groups: Vec<(Item, u64)>,
}

/// The steps of a group of strips, in the order of their terms.
fn steps_of(
    problem: &BsrProblem,
    (crow, col): (&[u32], &[u32]),
    shape: Shape,
    stage_bytes: u32,
    slots: &[Option<usize>],
) -> Vec<Step> {
    let (down, across) = (problem.block_m / shape.strip, shape.units_across(problem));
    let terms = problem.block_k / across;
    let mut units = Vec::new();
    for (slot, &strip) in (0..).zip(slots) {
        let Some(strip) = strip else { continue };
        let (row, inside) = (strip / down as usize, strip as u32 % down);
        for block in crow[row]..crow[row + 1] {
            let (term, unit) = (col[block as usize] * problem.block_k, (block * down + inside) * across);
            units.extend((0..across).map(|part| (term + part * terms, slot, unit + part)));
        }
    }
    units.sort();

    let fits = |tiles: usize, units: usize| {
        let (tiles, units) = (tiles as u32, units as u32);
        let bytes = tiles * shape.tile_bytes() + units * shape.unit_bytes();
        tiles <= shape.tiles && units <= shape.max_units() && bytes <= stage_bytes
    };
    // The kernel needs a step even where there is nothing to add.
    let (mut steps, joined) = (vec![Step::default()], shape.joined() as usize);
    let line_start = |term: u32| term - term % (terms * shape.joined());
    // A repeated column needs its tile again, and so does one that has more units than a stage holds.
    let most = (1..).take_while(|&units| fits(joined, units)).count();
    let sharers = units.chunk_by(|a, b| line_start(a.0) == line_start(b.0) && (a.0, a.1) != (b.0, b.1));
    for sharing in sharers.flat_map(|sharing| sharing.chunks(most)) {
        if !steps.last().is_some_and(|step| fits(step.tiles.len() + joined, step.units.len() + sharing.len())) {
            steps.push(Step::default());
        }
        let step = steps.last_mut().expect("there is a step with room");
        let (first, start) = (step.tiles.len(), line_start(sharing[0].0));
        step.tiles.push(start);
        step.tiles.resize(first + joined, NONE);
        let tile = |term| first as u32 + (term - start) / terms;
        step.units.extend(sharing.iter().map(|&(term, slot, number)| Unit { number, slot, tile: tile(term) }));
    }
    steps
}

impl Records {
    /// Divides the strips among `groups` groups, and lists their steps.
    pub fn new(
        problem: &BsrProblem,
        (crow, col): (&[u32], &[u32]),
        shape: Shape,
        stage_bytes: u32,
        groups: usize,
    ) -> Self {
        let rows = crow.windows(2).map(|ends| &col[ends[0] as usize..ends[1] as usize]);
        let strips: Vec<_> = rows.flat_map(|row| vec![row; (problem.block_m / shape.strip) as usize]).collect();
        let members =
            grouping::divide(&strips, problem.block_cols() as usize, groups, shape.strips as usize, shape.costs());
        let members: Vec<_> = members.iter().map(|group| seat(group, &strips, shape)).collect();
        let steps: Vec<_> =
            members.iter().map(|group| steps_of(problem, (crow, col), shape, stage_bytes, group)).collect();

        let most_units = steps.iter().flatten().map(|step| step.units.len() as u32).max().unwrap_or(0);
        let record_words = (shape.leading_words() + most_units).max(shape.strips);
        let mut records = Self { words: Vec::new(), record_words, groups: Vec::new() };
        for (group, steps) in members.iter().zip(steps) {
            let first = (records.words.len() / record_words as usize) as u32;
            records.push(group.iter().map(|strip| strip.map_or(NONE, |strip| strip as u32 * shape.strip)));
            let (tiles, units) =
                steps.iter().fold((0, 0), |sum, step| (sum.0 + step.tiles.len(), sum.1 + step.units.len()));
            let cycles = shape.item_cycles(
                problem,
                [group.iter().flatten().count(), tiles, units].map(|count| count as f64),
                33.0,
            );
            records.groups.push((Item { first, steps: steps.len() as u32, ..Item::default() }, cycles as u64));
            steps.into_iter().for_each(|step| records.push(step.record(shape)));
        }
        records.groups.sort_by_key(|&(_, cycles)| Reverse(cycles));
        records
    }

    fn push(&mut self, record: impl IntoIterator<Item = u32>) {
        let end = self.words.len() + self.record_words as usize;
        self.words.extend(record);
        self.words.resize(end, NONE);
    }

    /// The items of `panels` panels in the order in which `clusters` clusters take them, and then one without steps.
    ///
    /// Going panel by panel keeps B in L2 while it is needed, but the last two waves go slowest first, so that all
    /// clusters end together.
    pub fn items(&self, panels: u32, clusters: usize) -> Vec<Item> {
        let in_panel = |panel| self.groups.iter().map(move |&(item, cycles)| (Item { panel, ..item }, cycles));
        let mut items: Vec<_> = (0..panels).flat_map(in_panel).collect();
        let tail =
            panels.saturating_sub((2 * clusters).div_ceil(self.groups.len()) as u32) as usize * self.groups.len();
        items[tail..].sort_by_key(|&(_, cycles)| Reverse(cycles));
        items.into_iter().map(|(item, _)| item).chain([Item::default()]).collect()
    }
}

#[cfg(test)]
mod tests {
    use polygemm_core::DType;

    use super::{super::tests::*, *};

    /// Reads a group's records as the kernel does. Each product is its first row, its first term and its unit.
    fn products(records: &Records, item: Item, shape: Shape, stage_bytes: u32) -> Vec<[u32; 3]> {
        let mut all = records.words.chunks(records.record_words as usize).skip(item.first as usize);
        let (tops, mut found) = (all.next().unwrap(), Vec::new());
        assert!(item.steps > 0);
        for record in all.take(item.steps as usize) {
            let (header, rest) = record.split_at((shape.leading_words() - shape.tiles) as usize);
            let (tiles, units) = rest.split_at(shape.tiles as usize);
            let count = |words: &[u32]| words.iter().filter(|&&word| word != NONE).count() as u32;
            assert!(
                count(tiles) * shape.joined() * shape.tile_bytes() + count(units) * shape.unit_bytes() <= stage_bytes
            );
            let (mut next, own) = (0, shape.own_strips());
            for turn in 0..shape.tiles * shape.strips {
                let (tile, slot, bits) = if shape.held {
                    (
                        turn / shape.strips,
                        turn % shape.strips,
                        header[(turn / shape.strips) as usize] >> (turn % shape.strips),
                    )
                } else {
                    let (tile, slot) = (shape.tiles - 1 - turn % shape.tiles, turn / shape.tiles);
                    let (words, bit) = (&header[(slot / own * 4) as usize..], slot % own * shape.tiles + tile);
                    if turn % (own * shape.tiles) == 0 {
                        assert_eq!(words[3], next * shape.unit_bytes());
                    }
                    (tile, slot, words[bit as usize / 32] >> (bit % 32))
                };
                if bits & 1 == 1 {
                    let term = tiles[(tile - tile % shape.joined()) as usize] + tile % shape.joined() * shape.depth / 2;
                    found.push([tops[slot as usize], term, units[next as usize]]);
                    next += 1;
                }
            }
            assert_eq!(next, count(units), "a unit is loaded and not used");
        }
        found
    }

    #[test]
    fn every_unit_meets_its_terms_in_its_rows_once() {
        for (seed, (block, share)) in (0..).zip([(16, 0.1), (16, 0.9), (32, 0.5), (96, 0.3), (128, 0.05), (256, 1.0)]) {
            let (crow, mut col) = pattern(seed, [37, 21], share);
            col[1] = col[0];
            let mut problem = BsrProblem { blocks: col.len() as u32, ..sample(DType::F16, block, 512, true) };
            (problem.product.m, problem.product.k) = (37 * u64::from(block), 21 * u64::from(block));
            for shape in Shape::all(&problem).into_iter().step_by(7) {
                let (strips, bytes) = (shape.all_strips(&problem) as u32, shape.stages(&hopper(), &problem).bytes);
                let records =
                    Records::new(&problem, (&crow, &col), shape, bytes, strips.div_ceil(shape.strips) as usize);
                let mut found: Vec<_> =
                    records.groups.iter().flat_map(|&(item, _)| products(&records, item, shape, bytes)).collect();

                let (down, across, mut expected) = (block / shape.strip, shape.units_across(&problem), Vec::new());
                for (strip, part) in (0..strips).flat_map(|strip| (0..across).map(move |part| (strip, part))) {
                    expected.extend((crow[(strip / down) as usize]..crow[(strip / down) as usize + 1]).map(|index| {
                        let term = col[index as usize] * block + part * block / across;
                        [strip * shape.strip, term, (index * down + strip % down) * across + part]
                    }));
                }
                found.sort_unstable();
                expected.sort_unstable();
                assert!(found == expected, "{shape} for blocks of {block}");
            }
        }
    }

    #[test]
    fn items_go_panel_by_panel_and_end_with_the_fastest() {
        let group = |first| (Item { first, steps: 1, ..Item::default() }, 900 - u64::from(first));
        let items = Records { words: Vec::new(), record_words: 0, groups: (0..2).map(group).collect() }.items(4, 2);
        let order: Vec<_> =
            items.iter().take_while(|item| item.steps > 0).map(|item| 10 * item.panel + item.first).collect();
        assert_eq!((order, items.len()), (vec![0, 1, 10, 11, 20, 30, 21, 31], 9));
    }
}
