//! Seeded random cases, which mix what the other groups vary one at a time.

use fastrand::Rng;

use super::{Suite, TYPES, dense, epilogues, sparse};

/// How many of each op the quick tier has. The full tier has ten times as many.
const COUNT: u64 = 120;

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

/// A size up to about `most`: as likely small as large, and often next to a multiple of 16.
fn size(rng: &mut Rng, most: usize) -> usize {
    let size = (most as f64).powf(rng.f64().sqrt()) as usize;
    if rng.bool() { size } else { size.next_multiple_of(16) + rng.usize(..3) - 1 }
}

fn placement(rng: &mut Rng, writable: bool) -> String {
    let mut tags = vec![pick(rng, &["n", "t"]), pick(rng, &["aligned", "aligned", "pad0", "pad3"])];
    let rare = [
        "off1",
        "off4",
        "end",
        "skip1",
        "fliprows",
        "flipcols",
        "flipbatch",
        "heads",
        "shared",
        "sameinner",
        "samerow",
        "samecol",
    ];
    tags.extend(rare[..if writable { 8 } else { 12 }].iter().filter(|_| rng.u8(..16) == 0));
    tags.join(",")
}

/// The types, the epilogue and the values.
fn arithmetic(rng: &mut Rng) -> String {
    let types = pick(rng, &TYPES);
    let epilogues = epilogues(types);
    let data = if types.starts_with("i8") { "whole" } else { pick(rng, &["whole", "whole", "normal", "special"]) };
    format!("type={types} data={data} {}", epilogues.get(rng.usize(..2 * epilogues.len())).map_or("", String::as_str))
}

fn gemm(rng: &mut Rng) -> String {
    let batch = pick(rng, &["", "", "", "batch=3", "batch=2x2", "lists batch=3"]);
    let [m, n, k] = [(); 3].map(|()| size(rng, if batch.is_empty() { 300 } else { 100 }));
    let layout = if rng.bool() {
        pick(rng, &dense::LAYOUTS).into()
    } else {
        format!("a={} b={} out={}", placement(rng, false), placement(rng, false), placement(rng, true))
    };
    format!("gemm {batch} m={m} n={n} k={k} {layout} {}", arithmetic(rng))
}

fn bsr(rng: &mut Rng) -> String {
    let block = if rng.bool() { [pick(rng, &[16, 32, 64]); 2] } else { [size(rng, 40), size(rng, 40)] };
    let matrix = sparse::matrix(block, [rng.usize(1..8), rng.usize(1..8)]);
    let layout = if rng.bool() {
        pick(rng, &sparse::LAYOUTS).into()
    } else {
        format!("b={} out={}", placement(rng, false), placement(rng, true))
    };
    let pattern = pick(rng, &["random", "unsorted", "repeats", "uneven"]);
    let (batch, n, keep) = (pick(rng, &["", "", "batch=2"]), size(rng, 200), rng.u8(..=100));
    format!("bsr {batch} {matrix} n={n} keep={keep} pattern={pattern} {layout} {}", arithmetic(rng))
}

fn lookup(rng: &mut Rng) -> String {
    let (keys, sets, ways, n) = (pick(rng, &["i64", "i32"]), size(rng, 500), size(rng, 100), size(rng, 5000));
    let (ways, tags) = (pick(rng, &[ways, 32]), placement(rng, true));
    let limit = if rng.u8(..4) == 0 { format!("limit={}", rng.usize(..n + 9)) } else { String::new() };
    format!(
        "lookup type={keys} sets={sets} ways={ways} n={n} tags={tags} invalid={} {limit} {}",
        rng.i8(-2..9),
        pick(rng, &["", "misses"])
    )
}

fn cache(rng: &mut Rng) -> String {
    let (sets, ways, dim, n) = (size(rng, 12), size(rng, 70), size(rng, 24), size(rng, 300));
    let (ways, rows, out) = (pick(rng, &[ways, 32]), size(rng, 2000), placement(rng, true));
    let (dtype, policy) = (pick(rng, &["f32", "f16", "bf16"]), pick(rng, &["lru", "lfu"]));
    format!("cache sets={sets} ways={ways} rows={rows} dim={dim} n={n} type={dtype} policy={policy} out={out}")
}

pub(super) fn add(suite: &mut Suite) {
    for seed in 0..if suite.full { 10 * COUNT } else { COUNT } {
        let mut rng = Rng::with_seed(seed);
        for make in [gemm, gemm, bsr, lookup] {
            suite.describe("random", make(&mut rng));
        }
        // One such case is a hundred calls.
        if seed % 4 == 0 {
            suite.describe("random", cache(&mut rng));
        }
    }
}
