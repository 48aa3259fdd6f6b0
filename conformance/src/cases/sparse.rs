//! BsrAddmm.

use super::{Suite, TYPES, edges, epilogue_data, epilogues};

/// The layouts of B and the output: PyTorch's, a linear layer's, and the two mixed ones.
pub(super) const LAYOUTS: [&str; 4] =
    ["b=aligned out=aligned", "b=t,aligned out=t,aligned", "b=t,aligned out=aligned", "b=aligned out=t,aligned"];
/// The blocks that matrix units serve.
const SIDES: [usize; 4] = [16, 32, 64, 128];

/// A matrix of so many blocks.
pub(super) fn matrix([block_m, block_k]: [usize; 2], [rows, cols]: [usize; 2]) -> String {
    format!("block={block_m}x{block_k} m={} k={}", block_m * rows, block_k * cols)
}

/// A matrix of square blocks with about that many rows and columns, and at least three blocks each way.
fn about(side: usize, m: usize, k: usize) -> String {
    matrix([side; 2], [m, k].map(|len| (len / side).max(2) | 1))
}

pub(super) fn add(suite: &mut Suite) {
    for group in [reach, blocks, patterns, sweeps, epilogue, strides, values] {
        group(suite);
    }
}

fn reach(suite: &mut Suite) {
    for (index, types) in TYPES.into_iter().enumerate() {
        for (turn, side) in [4].into_iter().chain(SIDES).enumerate() {
            let all = if ["f16", "bf16"].contains(&types) { 0..4 } else { (index + turn) % 2..(index + turn) % 2 + 1 };
            for layout in &LAYOUTS[all] {
                for n in [5, 72] {
                    suite.describe("reach", format!("bsr type={types} {} n={n} {layout}", about(side, 48, 80)));
                }
                suite.describe("tiles", format!("bsr type={types} {} n=328 {layout}", about(side, 400, 600)));
            }
        }
    }
    for (side, layout) in SIDES.into_iter().zip(LAYOUTS.into_iter().take(2).cycle()) {
        // More tiles than a GPU has units; and rows that are long enough to be split.
        suite.describe("tiles", format!("bsr type=bf16 {} n=2312 keep=25 {layout}", about(side, 2200, 400)));
        for n in [1, 16, 136] {
            suite.describe("tiles", format!("bsr type=bf16 {} n={n} keep=80 {layout}", about(side, 100, 8200)));
        }
    }
    for layout in &LAYOUTS[..2] {
        // Dozens of tiles for each unit, some of them empty.
        let short = matrix([16; 2], [3, 2]);
        suite.describe("tiles", format!("bsr type=bf16 {short} n=24 batch=3000 keep=30 {layout} input=out beta=2"));
    }
    for types in ["i8:i32", "f32", "f16"] {
        for layout in &LAYOUTS[..2] {
            // Enough columns for the widest tiles.
            suite.describe("tiles", format!("bsr type={types} {} n=2048 {layout}", matrix([64; 2], [48, 3])));
        }
    }
    // A B that has to be copied before a copy engine can read it, whole and in panels.
    suite.describe("reach", format!("bsr type=f16 {} n=69", about(32, 48, 80)));
    let epilogue = "alpha=0.03125 input=out beta=2 right=f32";
    suite.describe("tiles", format!("bsr type=f16 {} n=2201 keep=10 {epilogue}", about(32, 48, 4100)));
}

/// Blocks of any shape.
fn blocks(suite: &mut Suite) {
    let odd =
        [[1, 1], [2, 2], [3, 5], [1, 16], [16, 1], [4, 8], [8, 8], [7, 33], [24, 24], [48, 16], [17, 16], [130, 3]];
    let oblong =
        [[16, 32], [32, 16], [16, 64], [64, 16], [32, 128], [128, 32], [64, 128], [128, 64], [256, 256], [96, 96]];
    for (index, block) in odd.into_iter().chain(oblong).enumerate() {
        for types in ["f32", "bf16", ["f64", "f16", "i8:i32"][index % 3]] {
            for n in [1, 17, 136] {
                suite.describe(
                    "blocks",
                    format!("bsr type={types} {} n={n} {}", matrix(block, [3, 5]), LAYOUTS[index % 2]),
                );
            }
        }
    }
}

fn patterns(suite: &mut Suite) {
    let patterns = [
        "pattern=unsorted",
        "pattern=repeats",
        "pattern=repeats keep=100",
        "pattern=uneven",
        "keep=100",
        "keep=4",
        "keep=0",
    ];
    for (types, side) in
        [("f32", 2), ("f32", 16), ("f16", 16), ("bf16", 32), ("bf16", 64), ("f16", 128), ("i8:i32", 32)]
    {
        for pattern in patterns {
            for (n, layout) in [(3, LAYOUTS[1]), (136, LAYOUTS[0]), (72, LAYOUTS[1])] {
                suite.describe(
                    "pattern",
                    format!("bsr type={types} {} n={n} {layout} {pattern}", matrix([side; 2], [7, 9])),
                );
            }
        }
        let matrix = matrix([side; 2], [3, 3]);
        for rest in ["n=0", "n=9 keep=0 input=out beta=2", "n=9 alpha=0 input=samecol", "n=72 input=out beta=0"] {
            suite.describe("trivial", format!("bsr type={types} {matrix} {} {rest}", LAYOUTS[0]));
        }
        suite.describe("trivial", format!("bsr type={types} block={side} m=0 k={side} n=3"));
        suite.describe("trivial", format!("bsr type={types} block={side} m={side} k=0 n=3 input=out beta=2"));
    }
}

fn sweeps(suite: &mut Suite) {
    for (types, side, layout) in [("bf16", 64, LAYOUTS[0]), ("f16", 16, LAYOUTS[1]), ("f32", 8, "a=end b=end out=end")]
    {
        for n in edges(if suite.full { 4096 } else { 256 }) {
            suite.describe("sweep", format!("bsr type={types} {} n={n} {layout}", matrix([side; 2], [3, 3])));
        }
        for count in (1..=9).chain([15, 16, 17, 31, 32, 33]) {
            suite.describe("sweep", format!("bsr type={types} {} n=24 {layout}", matrix([side; 2], [count, 2])));
            suite.describe(
                "sweep",
                format!("bsr type={types} {} n=24 keep=100 {layout}", matrix([side; 2], [2, count])),
            );
        }
    }
}

fn epilogue(suite: &mut Suite) {
    for (index, types) in TYPES.into_iter().enumerate() {
        for (turn, epilogue) in epilogues(types).into_iter().enumerate() {
            let (matrix, layout) = (about(SIDES[(index + turn) % 4], 150, 200), LAYOUTS[(index + turn / 4) % 2]);
            let batches = epilogue_data(types, turn).map(|data| format!("batch=2 n=24 data={data}"));
            for rest in ["n=7".into(), "n=136 pattern=uneven".into()].into_iter().chain(batches) {
                suite.describe("epilogue", format!("bsr type={types} {matrix} {layout} {epilogue} {rest}"));
            }
        }
    }
}

fn strides(suite: &mut Suite) {
    let layouts = [
        "",
        "b=t out=t",
        "a=off1 b=aligned out=aligned",
        "a=t b=aligned out=aligned",
        "a=pad8 b=aligned out=aligned",
        "a=flipbatch,skip1 b=aligned out=aligned",
        "b=aligned,off1 out=aligned",
        "b=aligned out=aligned,off1",
        "b=fliprows out=flipcols",
        "b=skip1 out=t,skip2",
        "b=samecol out=aligned",
        "a=end b=t,end out=t,end",
        "batch=3 b=aligned out=aligned",
        "batch=3 b=t out=t",
        "batch=3 b=t,aligned out=t,aligned",
        "batch=2x3 b=aligned,sameouter out=aligned,heads",
    ];
    for (types, side) in [("f32", 4), ("bf16", 32), ("f16", 64)] {
        for layout in layouts {
            for n in [1, 197] {
                suite.describe("strides", format!("bsr type={types} {} n={n} {layout}", matrix([side; 2], [3, 4])));
            }
        }
    }
}

fn values(suite: &mut Suite) {
    for (types, side) in
        [("f32", 16), ("f64", 4), ("f16", 16), ("bf16", 32), ("bf16", 64), ("f16", 128), ("i8:i32", 32)]
    {
        let kinds: &[&str] = match types {
            "i8:i32" => &["extremes"],
            _ => &[
                "counts",
                "seesaw keep=100",
                "special",
                "special keep=90",
                "normal",
                "positive",
                "wide",
                "pick-a",
                "pick-b",
            ],
        };
        for (n, layout) in [(8, LAYOUTS[1]), (136, LAYOUTS[0])] {
            let product = format!("bsr type={types} {} n={n} {layout}", about(side, 144, 600));
            kinds.iter().for_each(|data| suite.describe("values", format!("{product} data={data}")));
            if side <= 64 && types != "f64" {
                suite.describe("usage", format!("{product} use=graphs"));
                suite.describe("usage", format!("{product} use=threads"));
            }
        }
    }
}
