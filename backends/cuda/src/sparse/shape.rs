//! The shapes that the wgmma kernel can take, and a model of their speed that needs only the problem's counts.

use std::fmt;

use polygemm_core::ops::BsrProblem;
use polygemm_gpu::Caps;

use super::{SHARED_RATE, SOLE_RATE, grouping::Costs, is_k_major, is_true_f32, launch_cycles, overlapped};

/// The most words of a step's record: one for each loading thread.
const RECORD_WORDS: u32 = 128;
const MAX_STAGES: u32 = 12;
/// Shared memory for alignment, barriers, masks and the queue of items.
const BOOKKEEPING_BYTES: u32 = 1024 + 72 * MAX_STAGES + 24 * 16;
/// One of the buffers through which a warpgroup stores.
const STAGING_BYTES: u32 = 8 << 10;

/// The settings of `grouped.cuh`, which explains the words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub strip: u32,
    pub strips: u32,
    pub columns: u32,
    pub depth: u32,
    pub line: u32,
    pub tiles: u32,
    pub cluster: u32,
    pub warpgroups: u32,
    pub held: bool,
    pub three_terms: bool,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { strip, strips, columns, depth, line, tiles, cluster, warpgroups, held, .. } = self;
        write!(
            f,
            "strip={strip},strips={strips},columns={columns},depth={depth},line={line},tiles={tiles},cluster={cluster},warpgroups={warpgroups},held={held}"
        )
    }
}

/// How shared memory is divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Stages {
    pub count: u32,
    pub bytes: u32,
    /// Staging buffers of each warpgroup.
    pub buffers: u32,
    /// All that the kernel needs.
    pub shared_bytes: u32,
}

/// The expected number of tiles and of units that a group loads.
struct Load {
    tiles: f64,
    units: f64,
}

impl Shape {
    /// Every shape that fits the blocks.
    pub fn all(problem: &BsrProblem) -> Vec<Self> {
        let line = problem.block_k as usize * problem.dtype.size();
        let Some(deepest) = [128, 64, 32].into_iter().find(|&depth| line.is_multiple_of(depth as usize)) else {
            return Vec::new();
        };
        let heights = (1..=8).rev().map(|slices| 16 * slices).filter(|&strip| problem.block_m.is_multiple_of(strip));
        let (mut shapes, three_terms) = (Vec::new(), is_true_f32(problem));
        for (index, strip) in heights.enumerate() {
            if index > 0 && strip < 64 {
                break;
            }
            let held = [(2, 128, 128), (2, 256, 128), (2, 256, 64), (3, 192, 128), (3, 384, 64)]
                .map(|(w, c, s)| (true, w, c, s));
            let own = [(3, 128, 256), (2, 128, 256), (3, 256, 128), (3, 64, 512), (2, 64, 256), (2, 192, 128)]
                .map(|(w, c, s)| (false, w, c, s));
            for (held, warpgroups, columns, step) in held.into_iter().chain(own) {
                let depth = deepest.min(step);
                let (line, tiles, strips, cluster) = (depth, step / depth, 1, 1);
                let kind = Self { strip, strips, columns, depth, line, tiles, cluster, warpgroups, held, three_terms };
                let joined = Some(Self { line: step.min(128), ..kind }).filter(|it| is_k_major(problem) && *it != kind);
                for kind in joined.into_iter().chain([kind]) {
                    shapes.extend((1..=32).flat_map(|strips| [1, 2].map(|cluster| Self { strips, cluster, ..kind })));
                }
            }
        }
        let readable = problem.dtype.size() == 2 || is_k_major(problem);
        shapes.retain(|shape| {
            let fits = if three_terms {
                shape.held && shape.spans() == 1 && shape.depth >= 64
            } else {
                shape.held || readable && shape.strips % shape.warpgroups == 0 && shape.own_strips() * shape.tiles <= 96
            };
            // A tile that is held is read span by span, each from the start of a line.
            let stretch = if shape.held { shape.columns / shape.spans() } else { shape.columns };
            let whole_lines = is_k_major(problem) || (stretch as usize * problem.dtype.size()).is_multiple_of(128);
            fits && whole_lines
                && shape.held_registers() + 32 <= shape.registers()[0]
                && u64::from(shape.strips) <= shape.all_strips(problem)
        });
        shapes
    }

    pub fn spans(self) -> u32 {
        self.columns / 64 / if self.held { self.warpgroups } else { 1 }
    }

    /// The tiles of B that load together.
    pub fn joined(self) -> u32 {
        self.line / self.depth
    }

    /// Whether two rows of a unit load as one line.
    pub fn has_paired_rows(self, problem: &BsrProblem) -> bool {
        let is_whole = self.units_across(problem) == 1 && problem.a.row == problem.block_k.into();
        self.depth < 128 && is_whole && !self.three_terms
    }

    /// The strips of one warpgroup.
    pub fn own_strips(self) -> u32 {
        self.strips / if self.held { 1 } else { self.warpgroups }
    }

    /// The registers of a thread that multiplies, and of one that loads.
    pub fn registers(self) -> [u32; 2] {
        match self.warpgroups {
            2 if self.three_terms => [216, 24],
            _ if self.three_terms => [136, 24],
            2 if self.held_registers() <= 200 => [232, 40],
            2 => [240, 24],
            _ => [160, 32],
        }
    }

    fn held_registers(self) -> u32 {
        let (sums, fragments) =
            (self.own_strips() * self.strip / 2, u32::from(self.held) * self.tiles * self.depth / 8);
        if self.three_terms { sums + self.strip / 2 + fragments * 3 / 2 } else { self.spans() * (sums + fragments) }
    }

    /// Words of a record before its units.
    pub fn leading_words(self) -> u32 {
        self.tiles + if self.held { self.tiles } else { 4 * self.warpgroups }
    }

    pub fn tile_bytes(self) -> u32 {
        self.columns * self.depth
    }

    /// The room that a unit takes in a stage.
    pub fn unit_bytes(self) -> u32 {
        self.strip * self.depth * if self.three_terms { 3 } else { 2 } / 2
    }

    /// The most units of a step that its record can name.
    pub fn max_units(self) -> u32 {
        (self.strips * self.tiles).min(RECORD_WORDS - self.leading_words())
    }

    pub fn all_strips(self, problem: &BsrProblem) -> u64 {
        problem.m / u64::from(self.strip)
    }

    /// Units in a strip of one block.
    pub fn units_across(self, problem: &BsrProblem) -> u32 {
        (u64::from(problem.block_k) * problem.dtype.size() as u64 / u64::from(self.depth)) as u32
    }

    /// Panels of one product. A cluster takes one at a time.
    pub fn panels(self, problem: &BsrProblem) -> u64 {
        problem.n.div_ceil((self.columns * self.cluster).into())
    }

    /// Clusters that run at once.
    pub fn clusters(self, caps: &Caps) -> u64 {
        (caps.units / self.cluster).into()
    }

    fn load(self, problem: &BsrProblem, strips: f64) -> Load {
        let places = problem.block_cols() as f64 * f64::from(self.units_across(problem));
        let (density, whole) = (problem.density(), strips.floor());
        // Strips of one block row have the same columns.
        let twins = f64::from(problem.block_m / self.strip).sqrt();
        let absent =
            (1.0 - density.min(1.0)).powf((whole / twins).max(1.0)) * (1.0 - density.min(1.0) * (strips - whole));
        // Grouping makes them share a little more than chance would.
        Load {
            tiles: places * (1.0 - absent.powf(0.88 * f64::from(self.joined()))).max(density),
            units: places * density * strips,
        }
    }

    /// As many stages as can be had of a size that most steps fit into. A fuller step is split.
    pub fn stages(self, caps: &Caps, problem: &BsrProblem) -> Stages {
        let load = self.load(problem, self.strips.into());
        let mean = load.units / load.tiles * f64::from(self.tiles);
        let spread = (mean * (1.0 - mean / f64::from(self.strips * self.tiles)).max(0.0)).sqrt();
        let units = ((mean + 0.8 * spread).round() as u32).clamp(1, self.max_units());
        let wanted = (self.tiles * self.tile_bytes() + units * self.unit_bytes()).next_multiple_of(1024);
        let [single, double] = [1, 2].map(|buffers| {
            let fixed = BOOKKEEPING_BYTES + self.warpgroups * buffers * STAGING_BYTES;
            let count = ((caps.shared_bytes - fixed) / wanted).clamp(2, MAX_STAGES);
            let bytes = (caps.shared_bytes - fixed) / count / 1024 * 1024;
            Stages { count, bytes, buffers, shared_bytes: fixed + count * bytes }
        });
        if double.count < single.count.min(4) { single } else { double }
    }

    /// What a block column and a block add to a group's time.
    pub fn costs(self) -> Costs {
        Costs {
            column: f64::from(self.tile_bytes()) / SHARED_RATE,
            block: f64::from(self.unit_bytes() / self.cluster) / SHARED_RATE + self.unit_cycles() / 2.0,
        }
    }

    fn unit_cycles(self) -> f64 {
        f64::from(self.columns / 64 * self.depth / 32 * self.strip / 2) * if self.three_terms { 3.0 } else { 1.0 }
            + 16.0
    }

    /// The cycles that TMA needs. It takes a box line by line, and is slow to make zeros past the last column.
    fn copy_cycles(self, problem: &BsrProblem, tiles: f64, units: f64) -> f64 {
        let lines = if is_k_major(problem) {
            problem.n.min(self.columns.into()) as f64 / f64::from(self.joined())
        } else {
            let missing = 1.0 - (problem.n as f64 / f64::from(self.columns)).min(1.0);
            f64::from(self.tile_bytes() / 128) * (1.0 + 6.0 * missing)
        };
        1.2 * (tiles * lines + units * f64::from(self.strip >> u32::from(self.has_paired_rows(problem))))
    }

    /// The cycles that a thread block takes for a group over one panel, while L2 gives it `rate` bytes a cycle.
    pub fn item_cycles(self, problem: &BsrProblem, [strips, tiles, units]: [f64; 3], rate: f64) -> f64 {
        let out_bytes = strips * f64::from(self.strip * self.columns) * problem.out.dtype.size() as f64;
        let filled = (problem.n as f64 / f64::from(self.columns)).min(1.0);
        let (tile_bytes, unit_bytes) =
            (tiles * filled * f64::from(self.tile_bytes()), units * f64::from(self.unit_bytes()));
        let traffic = ((tile_bytes + unit_bytes / f64::from(self.cluster) + out_bytes) / rate)
            .max((tile_bytes + unit_bytes) / SOLE_RATE);
        let steps = tiles / f64::from(self.tiles) + 0.5;
        let tensor = units * f64::from(self.columns / 64 * self.depth / 32) * f64::from(self.strip / 2).max(13.0);
        let work = if self.three_terms {
            let serial = 3.0 * tensor / f64::from(self.warpgroups)
                + units * f64::from(130 + self.strip)
                + tiles * f64::from(self.strips) * 19.0
                + steps * 750.0;
            overlapped(4, &[3.0 * tensor, serial])
        } else if self.held {
            let tests = tiles * f64::from(self.strips) * 19.0;
            let serial = tensor / f64::from(self.warpgroups) + units * 10.0 + tests + steps * 250.0;
            overlapped(4, &[tensor, serial])
        } else {
            let reads = units * f64::from(self.columns / 64 * self.depth / 32 * (16 + self.strip / 4));
            let shared = (reads + units * 10.0 + (tile_bytes + unit_bytes) / 128.0).max(tensor);
            let serial =
                (reads + units * 50.0) / f64::from(self.warpgroups) + steps * f64::from(200 + 22 * self.own_strips());
            overlapped(4, &[shared, serial])
        } + out_bytes / 40.0
            + 300.0;
        overlapped(4, &[traffic.max(self.copy_cycles(problem, tiles, units)), work])
    }

    /// The fastest number of groups that needs this many strips in each, with the expected cycles.
    pub fn best_groups(self, caps: &Caps, problem: &BsrProblem) -> Option<(u64, f64)> {
        let (all, panels) = (self.all_strips(problem), self.panels(problem).saturating_mul(problem.count()));
        let fewest = all.div_ceil(self.strips.into());
        let grain = self.strips / self.own_strips();
        let most = if self.strips == grain { all } else { all.div_ceil((self.strips - grain).into()) - 1 };
        let clusters = self.clusters(caps);
        // More groups only pay if they fill the last wave.
        let filling = |groups: u64| groups.saturating_mul(panels).div_ceil(clusters).saturating_mul(clusters) / panels;
        let choices = [fewest, filling(fewest).min(most), filling(filling(fewest) + 1).min(most)];
        let cycles = |groups: u64| {
            let (strips, items) = (all as f64 / groups as f64, groups.saturating_mul(panels));
            let load = self.load(problem, strips);
            let busy = (items.min(clusters) * u64::from(self.cluster)) as f64;
            let rate = (SHARED_RATE * f64::from(caps.units) / busy).min(SOLE_RATE);
            let longest = f64::from(problem.longest_row) * f64::from(self.units_across(problem));
            let slowest =
                self.item_cycles(problem, [strips, load.tiles.max(longest), load.units.max(longest)], SOLE_RATE);
            let typical = self.item_cycles(problem, [strips, load.tiles, load.units], rate);
            let waves = items.div_ceil(clusters) as f64;
            let store = strips * f64::from(self.strip * self.columns) / 20.0;
            launch_cycles(caps, problem, (waves * typical).max(slowest) + store)
        };
        let valid = choices.into_iter().filter(|groups| (fewest..=most).contains(groups));
        valid.map(|groups| (groups, cycles(groups))).min_by(|a, b| a.1.total_cmp(&b.1))
    }
}
