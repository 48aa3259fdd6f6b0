//! Gemm and BatchedGemm.

use super::{Suite, TYPES, edges, epilogue_data, epilogues};

/// The four layouts of A and B, with lines that the fastest kernels can load.
pub(super) const LAYOUTS: [&str; 4] = [
    "a=aligned b=t,aligned out=aligned",
    "a=aligned b=aligned out=aligned",
    "a=t,aligned b=aligned out=aligned",
    "a=t,aligned b=t,aligned out=aligned",
];
/// The same without any padding.
pub(super) const PACKED: [&str; 4] = ["b=t", "", "a=t", "a=t b=t"];

/// One shape for each kind of kernel: few rows, several tiles with ragged edges, a long sum, and many tiny matrices.
const SHAPES: [&str; 4] = ["m=9 n=136 k=264", "m=200 n=296 k=136", "m=40 n=72 k=2120", "batch=37 m=8 n=8 k=8"];

pub(super) fn add(suite: &mut Suite) {
    for group in [reach, tiles, sweeps, epilogue, trivial, strides, batches, values, usage, weights] {
        group(suite);
    }
}

/// Small cases with whole and partial tiles, among which each kernel finds one.
fn reach(suite: &mut Suite) {
    for types in TYPES {
        for (aligned, packed) in LAYOUTS.into_iter().zip(PACKED) {
            for shape in ["m=7 n=136 k=200", "m=70 n=72 k=80", "m=24 n=40 k=1160"] {
                suite.describe("reach", format!("gemm type={types} {shape} {aligned}"));
            }
            if !types.contains(':') || types == "i8:i32" {
                for shape in ["m=67 n=69 k=75", "batch=300 m=8 n=8 k=8", "batch=70 m=16 n=16 k=16"] {
                    suite.describe("reach", format!("gemm type={types} {shape} {packed}"));
                }
            }
        }
    }
}

/// Several tiles in each direction, more stages than a pipeline has, and more tiles than a GPU has units.
fn tiles(suite: &mut Suite) {
    for (index, types) in TYPES.into_iter().enumerate() {
        for (aligned, packed) in LAYOUTS.into_iter().zip(PACKED) {
            suite.describe("tiles", format!("gemm type={types} m=300 n=520 k=456 {aligned}"));
            suite.describe("tiles", format!("gemm type={types} m=136 n=264 k=4168 {aligned}"));
            if !types.contains(':') || types == "i8:i32" {
                suite.describe("tiles", format!("gemm type={types} m=515 n=261 k=333 {packed}"));
                suite.describe("tiles", format!("gemm type={types} m=256 n=256 k=256 {packed}"));
            }
        }
        let layout = LAYOUTS[index % 4];
        suite.describe("tiles", format!("gemm type={types} m=3 n=2600 k=1032 {}", LAYOUTS[0]));
        suite.describe("tiles", format!("gemm type={types} m=17 n=24 k=20000 {layout}"));
        suite.describe("tiles", format!("gemm type={types} batch=5 m=197 n=197 k=64 {}", PACKED[0]));
        suite.describe("tiles", format!("gemm type={types} batch=5 m=197 n=64 k=197 {}", PACKED[1]));
    }
    for (types, layout) in [("bf16", LAYOUTS[0]), ("f16", LAYOUTS[1]), ("f32", LAYOUTS[1]), ("i8:i32", LAYOUTS[0])] {
        suite.describe("tiles", format!("gemm type={types} m=2200 n=2312 k=72 {layout}"));
    }
    // A residual layer, whose tiles may hold their part of the input while they sum.
    for (types, input) in [("bf16", "input=out"), ("f16", "input=aligned beta=-2"), ("i8:bf16", "input=aligned")] {
        for shape in ["m=2200 n=2312 k=72", "m=4000 n=1016 k=264", "batch=9 m=197 n=72 k=136"] {
            suite.describe("tiles", format!("gemm type={types} {shape} {} {input}", LAYOUTS[0]));
        }
    }
    suite.describe("tiles", "gemm type=bf16 m=1031 n=1033 k=1035");
    suite.describe("tiles", "gemm type=f32 m=1031 n=1033 k=517");
}

/// Each size in turn across every tile boundary.
fn sweeps(suite: &mut Suite) {
    let profiles = [
        ("bf16", LAYOUTS[0]),
        ("f16", "out=pad1"),
        ("f32", LAYOUTS[1]),
        ("f32", "a=t,end b=t,end out=end input=out"),
        ("f64", "a=end b=end out=end"),
        ("i8:i32", LAYOUTS[0]),
    ];
    for (types, layout) in profiles {
        for size in edges(if suite.full { 4096 } else { 512 }) {
            for [m, n, k] in [[size, 40, 72], [24, size, 72], [24, 40, size]] {
                suite.describe("sweep", format!("gemm type={types} m={m} n={n} k={k} {layout}"));
            }
        }
    }
    for (index, side) in (1..=33).chain([48, 63, 64, 65]).enumerate() {
        for types in ["f32", ["f16", "bf16", "f64", "i8:i32"][index % 4]] {
            let layout = PACKED[index / 4 % 2];
            suite.describe("sweep", format!("gemm type={types} batch=67 m={side} n={side} k={side} {layout}"));
        }
    }
}

fn epilogue(suite: &mut Suite) {
    for (index, types) in TYPES.into_iter().enumerate() {
        for (turn, epilogue) in epilogues(types).into_iter().enumerate() {
            // A linear layer's layout is the one that fused epilogues are mostly used with.
            let layout = LAYOUTS[if (index + turn) % 2 == 0 { 0 } else { (index / 2 + turn / 2) % 4 }];
            for shape in SHAPES {
                suite.describe("epilogue", format!("gemm type={types} {shape} {layout} {epilogue}"));
            }
            if turn % 4 == index % 4 {
                suite.describe("epilogue", format!("gemm type={types} m=131 n=141 k=151 out=t {epilogue}"));
                suite.describe("epilogue", format!("gemm type={types} batch=41 m=16 n=16 k=16 {epilogue}"));
            }
            for data in epilogue_data(types, turn) {
                suite.describe(
                    "epilogue",
                    format!("gemm type={types} batch=2 m=40 n=72 k=88 {layout} {epilogue} data={data}"),
                );
            }
        }
    }
}

/// Factors of zero, and sizes of zero.
fn trivial(suite: &mut Suite) {
    for types in TYPES {
        let scales = if types == "i8:i32" { "act=relu" } else { "left=f32 right=f32 act=silu" };
        for shape in ["m=33 n=17", "batch=2x3 m=5 n=6", "lists batch=3 m=5 n=6"] {
            for rest in ["k=0", "k=0 input=out beta=2", "k=5 alpha=0 input=samerow beta=-1", "k=0 input=out beta=0"] {
                suite.describe("trivial", format!("gemm type={types} {shape} {rest}"));
            }
            suite.describe("trivial", format!("gemm type={types} {shape} k=5 alpha=0 input=t {scales}"));
        }
        for (shape, input) in SHAPES.into_iter().zip(["out", "aligned"].into_iter().cycle()) {
            suite.describe("trivial", format!("gemm type={types} {shape} {} input={input} beta=0", LAYOUTS[0]));
        }
    }
    for shape in ["m=0 n=3 k=2", "m=3 n=0 k=2", "m=0 n=0 k=0", "batch=0 m=2 n=2 k=2", "lists batch=0 m=2 n=2 k=2"] {
        suite.describe("trivial", format!("gemm {shape} input=out"));
    }
}

/// Each operand in turn off its alignment, or with strides that no BLAS takes.
fn strides(suite: &mut Suite) {
    let writable = [
        "aligned,off1",
        "aligned,off2",
        "t,aligned,off4",
        "pad1",
        "t,pad3",
        "skip1",
        "t,skip2",
        "fliprows,aligned",
        "flipcols",
        "t,fliprows,flipcols",
        "end",
        "t,end",
    ];
    let readable = ["samerow,aligned", "samecol", "samerow,samecol"];
    for (types, shape) in [
        ("f16", "m=136 n=72 k=88"),
        ("f32", "m=72 n=136 k=88"),
        ("i8:i32", "m=19 n=72 k=88"),
        ("bf16", "batch=3 m=5 n=136 k=88"),
    ] {
        for operand in ["a", "b", "out", "input"] {
            for tags in writable.iter().chain(readable.iter().filter(|_| operand != "out")) {
                let others = ["a", "b", "out"]
                    .map(|other| if other == operand { String::new() } else { format!("{other}=aligned") });
                suite.describe("strides", format!("gemm type={types} {shape} {} {operand}={tags}", others.join(" ")));
            }
        }
        for shape in ["m=1 n=70 k=50", "m=70 n=1 k=50", "m=70 n=50 k=1", "m=1 n=1 k=500", "m=1 n=1 k=1"] {
            for layout in ["a=end b=end out=end", "a=t,pad2 b=t,pad1 out=t,pad3", "a=skip1 b=skip2 out=skip1"] {
                suite.describe("strides", format!("gemm type={types} {shape} {layout}"));
            }
        }
    }
}

fn batches(suite: &mut Suite) {
    let forms = [
        "batch=3 a=aligned b=t,aligned out=aligned",
        "batch=3 a=aligned,shared b=t,aligned out=aligned",
        "batch=3 a=aligned b=t,aligned,shared out=aligned",
        "batch=3 b=shared",
        "batch=2x3 a=aligned b=t,aligned,sameinner out=aligned",
        "batch=3x2 a=aligned,sameouter b=t,aligned out=aligned",
        "batch=2x3 a=aligned,heads b=t,aligned,heads out=aligned,heads",
        "batch=3 a=aligned,flipbatch b=t,aligned out=aligned,flipbatch",
        "batch=3 a=pad1 b=pad1 out=t,pad1",
        "lists batch=5 a=aligned b=t,aligned out=aligned",
        "lists batch=5 a=aligned,shared b=t,aligned out=aligned input=out",
        "lists batch=4 a=t,pad1 b=pad1,off1 out=t,pad1",
        "lists batch=1",
        "lists batch=33",
    ];
    for types in ["f32", "f64", "f16", "bf16", "bf16:f32", "i8:i32"] {
        for form in forms {
            for shape in ["m=8 n=8 k=8", "m=1 n=72 k=136", "m=136 n=72 k=88"] {
                suite.describe("batch", format!("gemm type={types} {shape} {form}"));
            }
        }
    }
    for types in ["f32", "bf16", "i8:f16"] {
        for batch in ["batch=2x3", "lists batch=3"] {
            for (own, other) in [("shared", "n"), ("n", "sameinner")] {
                let epilogue = format!("alpha=0.0078125 input=samerow,{own} left=f32,{own} right=out,{other}");
                suite.describe("batch", format!("gemm type={types} {batch} m=24 n=40 k=56 b=shared {epilogue}"));
            }
        }
    }
}

/// Values that show a shortcut in the arithmetic.
fn values(suite: &mut Suite) {
    for types in TYPES {
        let kinds: &[&str] = if types.starts_with("i8") {
            &["counts", "seesaw", "extremes"]
        } else {
            &[
                "counts",
                "seesaw",
                "special",
                "normal",
                "positive",
                "cancelling",
                "wide",
                "pick-a",
                "pick-b",
                "largest",
                "tiniest",
            ]
        };
        for data in kinds {
            for (index, shape) in ["m=136 n=264 k=328", SHAPES[0], SHAPES[2], SHAPES[3]].into_iter().enumerate() {
                suite.describe("values", format!("gemm type={types} {shape} {} data={data}", LAYOUTS[0]));
                if types == "f32" || (index == 0 && *data == "special") {
                    suite.describe("values", format!("gemm type={types} {shape} {} data={data}", LAYOUTS[1]));
                }
            }
            if ["f32", "bf16", "f16", "i8:i32"].contains(&types) {
                suite.describe("values", format!("gemm type={types} m=131 n=141 k=151 data={data}"));
            }
        }
    }
    for data in ["normal", "positive", "cancelling", "wide", "pick-a", "pick-b", "special", "largest", "tiniest"] {
        suite.describe("values", format!("gemm type=f32 m=520 n=520 k=1032 {} data={data}", LAYOUTS[1]));
    }
    for shape in SHAPES {
        // Results in f16's subnormal range, and past its largest value.
        for alpha in [1.0 / f64::from(1 << 27), 1024.0] {
            suite.describe("values", format!("gemm type=f16 {shape} {} alpha={alpha}", LAYOUTS[0]));
        }
        // Factors that 16 bits, and for f64 32 bits, cannot hold.
        for types in ["f64", "f32", "f16", "bf16:f32"] {
            suite.describe("values", format!("gemm type={types} {shape} {} alpha=0.1 input=out beta=-0.7", LAYOUTS[0]));
        }
        for (layout, data) in LAYOUTS.into_iter().zip(["whole", "normal", "special", "whole"]) {
            suite.describe("values", format!("gemm type=f32 {shape} {layout} tf32 data={data}"));
        }
    }
}

/// A right operand that a back end may pack once.
fn weights(suite: &mut Suite) {
    for (index, types) in TYPES.into_iter().enumerate() {
        for shape in ["m=1 n=136 k=264", "m=9 n=137 k=1031", "m=200 n=296 k=136", "m=70 n=1 k=75"] {
            for layout in [LAYOUTS[0], LAYOUTS[1], "b=t,end out=t"] {
                suite.describe("weights", format!("gemm type={types} {shape} {layout} weights"));
            }
        }
        suite.describe(
            "weights",
            format!("gemm type={types} {} {} {} weights", SHAPES[0], LAYOUTS[0], epilogues(types)[index % 5]),
        );
    }
}

/// Kernels in graphs, and under concurrent callers.
fn usage(suite: &mut Suite) {
    for usage in ["graphs", "threads"] {
        for (types, layout) in [("bf16", LAYOUTS[0]), ("f32", LAYOUTS[1])] {
            for shape in SHAPES {
                suite.describe("usage", format!("gemm type={types} {shape} {layout} use={usage}"));
            }
            suite.describe("usage", format!("gemm type={types} m=131 n=141 k=151 use={usage}"));
        }
    }
    suite.describe("usage", format!("gemm type=bf16 lists batch=5 m=8 n=8 k=8 {} use=threads", LAYOUTS[0]));
}
