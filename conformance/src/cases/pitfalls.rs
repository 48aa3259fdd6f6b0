//! Faults that shipped in other libraries, each with the input that was reported and its known result. The other
//! groups cover their kinds; these also hold the oracle to values that it did not compute.

use super::Suite;
use crate::{
    lookup::{LookupCheck, Table},
    product::{
        ProductCheck, Recorded,
        data::{Elements, Indices, Lines, Values},
        spec::Spec,
    },
    words::Words,
};

const A: [f64; 4] = [1.0, 2.0, 3.0, 4.0];
const B: [f64; 4] = [5.0, 6.0, 7.0, 8.0];
const AB: [f64; 4] = [19.0, 22.0, 43.0, 50.0];

pub(super) fn add(suite: &mut Suite) {
    dense(suite);
    sparse(suite);
    lookups(suite);
}

/// Adds a product with given values: those of A (or its blocks), B, the input and the result, each row-major.
fn product(suite: &mut Suite, name: &str, text: &str, indices: Indices, [a, b, input, expected]: [&[f64]; 4]) {
    let spec = Spec::parse(Words::new(text)).expect("the description is valid");
    let stored = |[outer, inner, rows, cols]: [usize; 4]| [outer * inner, rows, cols];
    let a = match spec.sparsity {
        Some(sparsity) => Lines::of_blocks(a, &indices, sparsity.block),
        None => Lines::of_matrices(a, stored(spec.a.stored()), false),
    };
    let [input, left, right] = [input, &[], &[]].map(|values| Elements::Given(values.into()));
    let values = Values { a, b: Lines::of_matrices(b, stored(spec.b.stored()), true), input, left, right }.into();
    let recorded = Some(Recorded { indices, values, expected: expected.into() });
    suite.add(format!("pitfall/{name}"), Box::new(ProductCheck { spec, recorded }));
}

fn dense(suite: &mut Suite) {
    let mut given = |name, text, values: [&[f64]; 4]| product(suite, name, text, Indices::default(), values);
    given("a zero beta ignores NaN", "gemm m=2 n=2 k=2 input=out beta=0", [&A, &B, &[], &AB]);
    given("the first call adds once", "gemm m=2 n=2 k=2 input=out", [&A, &B, &[1.0; 4], &AB.map(|sum| sum + 1.0)]);
    given("an empty sum keeps beta", "gemm m=2 n=2 k=0 input=out beta=2", [&[], &[], &A, &A.map(|old| 2.0 * old)]);
    given("an empty sum with a zero beta", "gemm m=2 n=2 k=0 input=out beta=0", [&[], &[], &[], &[0.0; 4]]);
    let (identities, multiples) = ([1.0, 0.0, 0.0, 1.0, 2.0, 0.0, 0.0, 2.0], [A, A.map(|a| 2.0 * a)].concat());
    given("a shared left operand", "gemm batch=2 m=2 n=2 k=2 a=shared", [&A, &identities, &[], &multiples]);
    given("a shared right operand", "gemm batch=2 m=2 n=2 k=2 b=shared", [&identities, &A, &[], &multiples]);
    given(
        "a negative stride",
        "gemm m=2 n=2 k=2 a=fliprows",
        [&[3.0, 4.0, 1.0, 2.0], &B, &[], &[43.0, 50.0, 19.0, 22.0]],
    );
    let fine = vec![1.000_244_140_625; 256 * 256];
    let identity: Vec<_> = (0..256 * 256).map(|index| f64::from(index % 257 == 0)).collect();
    given("f32 is not TF32", "gemm m=256 n=256 k=256", [&fine, &identity, &[], &fine]);

    suite.describe("pitfall", "gemm m=33 n=17 k=5 data=ones input=out beta=0");
    // Many of these sums are too long for bf16, so rounding one before it meets the output's old value shows.
    for form in ["", "batch=3", "lists batch=3"] {
        let layouts = "a=aligned b=t,aligned out=aligned";
        suite.describe("pitfall", format!("gemm type=bf16 m=136 n=72 k=520 {form} {layouts} input=out data=counts"));
    }
    // A vendor may split these sums through the output, starting from a copy of an input whose rows are all one.
    for types in ["f32", "f64", "bf16:f32"] {
        for shape in ["m=7 n=96 k=264", "m=40 n=72 k=4104", "m=3 n=520 k=1032 b=t"] {
            suite.describe("pitfall", format!("gemm type={types} {shape} input=samerow"));
        }
    }
    suite.describe("pitfall", "gemm type=bf16 m=1057 n=1 k=129 data=ones a=off1");
    suite.describe("pitfall", "gemm type=f64 m=126 n=1 k=126 data=ones a=end b=end out=end");
    for offset in [1, 2, 4] {
        for moved in ["input=samerow a=", "input=samerow b=", "input=samerow out=", "input=samerow,"] {
            suite.describe("pitfall", format!("gemm type=f16 m=64 n=64 k=64 data=ones {moved}off{offset}"));
        }
    }
}

fn sparse(suite: &mut Suite) {
    let mut small = |name, rest, col: &[i64], [blocks, input, expected]: [&[f64]; 3]| {
        let indices = Indices { crow: vec![0, 0, col.len() as i64], col: col.into() };
        product(suite, name, &format!("bsr block=2 m=4 k=4 n=1 {rest}"), indices, [blocks, &A, input, expected]);
    };
    let (sorted, unsorted) = ([A, B].concat(), [B, A].concat());
    small("an empty block row", "input=out beta=0", &[0, 1], [&sorted, &[], &[0.0, 0.0, 44.0, 64.0]]);
    small("unsorted columns", "", &[1, 0], [&unsorted, &[], &[0.0, 0.0, 44.0, 64.0]]);
    small("repeated columns add", "", &[0, 0], [&sorted, &[], &[0.0, 0.0, 22.0, 34.0]]);
    small("an empty block row keeps beta", "input=n beta=2", &[0, 1], [&sorted, &[10.0; 4], &[20.0, 20.0, 64.0, 84.0]]);
    small("no blocks", "input=n beta=2", &[], [&[], &[10.0; 4], &[20.0; 4]]);

    let full =
        Indices { crow: (0..=16).map(|row| 16 * row).collect(), col: (0..256).map(|block| block % 16).collect() };
    let (ones, row_numbers): (Vec<_>, Vec<_>) = (0..256 * 256).map(|index| (1.0, f64::from(index / 256))).unzip();
    let values: [&[f64]; 4] = [&ones, &row_numbers, &[], &vec![32640.0; 256 * 256]];
    product(suite, "no setting changes the answer", "bsr block=16 m=256 k=256 n=256 keep=100", full, values);
    for n in [1, 15, 17] {
        suite.describe("pitfall", format!("bsr block=16 m=32 k=48 n={n} keep=100 data=ones"));
    }
}

fn lookups(suite: &mut Suite) {
    let mut given = |name: &str, ways: usize, held: &[(usize, i64)], keys: &[i64], expected: &[i64]| {
        let text = format!("lookup sets=4 ways={ways} n={} invalid=1000 misses keys=end tags=end out=end", keys.len());
        let (mut check, mut tags) =
            (LookupCheck::parse(Words::new(&text)).expect("the description is valid"), vec![-1; 4 * ways]);
        held.iter().for_each(|&(location, key)| tags[location] = key);
        check.recorded = Some(Table { keys: keys.into(), tags, expected: expected.into() }.into());
        suite.add(format!("pitfall/{name}"), Box::new(check));
    };
    let held = [(0, 1), (31, 42), (32, 5), (98, 2)];
    given("hits, misses and a skipped key", 32, &held, &[1, 42, 5, 2, 7, 3, 1000], &[0, 31, 32, 98, -1, -1, -1]);
    given("one way", 1, &[(0, 1), (1, 5), (2, 3), (3, 2)], &[1, 5, 3, 2, 7], &[0, 1, 2, 3, -1]);
    given("more ways than a warp has lanes", 64, &[(63, 42), (232, 2)], &[42, 2], &[63, 232]);
    given("a pruned key matches no empty way", 32, &held, &[-1], &[-1]);
    for count in [0, 1, 31, 33, 1025] {
        given(&format!("{count} keys before a guard"), 32, &held, &vec![5; count], &vec![32; count]);
    }
}
