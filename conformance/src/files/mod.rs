//! Case files: safetensors files whose metadata entries are cases, with tensors named `<case>/<operand>`.

mod container;

use std::{collections::HashSet, path::PathBuf};

use container::{Container, Operands};
use polygemm::{CacheConfig, DType, Error, Result};
use serde::Deserialize;

use crate::{
    Case, Check,
    cache::trace::{KEY_LIMIT, MOST_WAYS, TraceCheck},
    lookup::{LookupCheck, Table},
    product::{
        ProductCheck, Recorded,
        data::{Elements, Indices, Lines, Values},
        spec::Spec,
    },
    words::Words,
};

/// Why a case is bad. The file's and the case's names are added later.
pub(crate) type Refusal = String;

fn one() -> f64 {
    1.0
}

fn minus_one() -> i64 {
    -1
}

/// A case's metadata entry.
#[derive(Deserialize)]
#[serde(tag = "op", rename_all = "snake_case", deny_unknown_fields)]
enum Entry {
    Gemm {
        #[serde(default = "one")]
        alpha: f64,
        #[serde(default = "one")]
        beta: f64,
        #[serde(default)]
        transpose_a: bool,
        #[serde(default)]
        transpose_b: bool,
    },
    BsrAddmm {
        #[serde(default = "one")]
        alpha: f64,
        #[serde(default = "one")]
        beta: f64,
    },
    CacheLookup {
        #[serde(default = "minus_one")]
        invalid_index: i64,
    },
    CacheTrace {
        policy: String,
        sets: usize,
        ways: usize,
    },
}

/// The cases of some files. A name that an earlier file has too gets its file's number.
pub(crate) fn load(paths: &[PathBuf]) -> Result<Vec<Case>> {
    let (mut cases, mut names) = (Vec::new(), HashSet::new());
    for (number, path) in (1..).zip(paths) {
        let refuse = |reason: Refusal| Error::invalid("cases", format!("{}: {reason}", path.display()));
        let (mut container, entries) = Container::open(path).map_err(refuse)?;
        for (mut name, entry) in entries {
            let check =
                case(&entry, container.operands(&name)).map_err(|reason| refuse(format!("case {name:?}: {reason}")))?;
            while !names.insert(name.clone()) {
                name = format!("{name} ({number})");
            }
            cases.push(Case { name, check });
        }
    }
    Ok(cases)
}

fn case(entry: &str, mut operands: Operands<'_>) -> Result<Box<dyn Check>, Refusal> {
    let check = match serde_json::from_str(entry).map_err(|error| format!("its metadata is no case: {error}"))? {
        Entry::Gemm { alpha, beta, transpose_a, transpose_b } => {
            gemm(&mut operands, [alpha, beta], [transpose_a, transpose_b])?
        }
        Entry::BsrAddmm { alpha, beta } => bsr_addmm(&mut operands, [alpha, beta])?,
        Entry::CacheLookup { invalid_index } => cache_lookup(&mut operands, invalid_index)?,
        Entry::CacheTrace { policy, sets, ways } => cache_trace(&mut operands, &policy, sets, ways)?,
    };
    operands.finish().map(|()| check)
}

const FACTORS: [DType; 5] = [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I8];
const INDICES: [DType; 2] = [DType::I64, DType::I32];

/// The check of a product whose other words are `text`, and whose output has that shape.
fn product(
    operands: &mut Operands<'_>,
    mut text: String,
    (dtype, shape): (DType, &[usize]),
    [alpha, beta]: [f64; 2],
    (indices, a, b): (Indices, Lines, Lines),
) -> Result<Box<dyn Check>, Refusal> {
    let expected = operands.take("expected", dtype.outputs())?.shaped(shape)?;
    let out_type = expected.dtype;
    text += &format!(" type={dtype}:{out_type} alpha={alpha}");
    let input = operands.optional("input", &[out_type])?.map(|input| input.shaped(shape)).transpose()?;
    if input.is_some() {
        text += &format!(" input=n beta={beta}");
    }
    let mut scales = |name, word, len| {
        let Some(scales) = operands.optional(name, &[DType::F32, out_type])? else {
            return Ok(Elements::Given(Vec::new()));
        };
        text += &format!(" {word}={},shared", if scales.dtype == out_type { "out" } else { "f32" });
        // PyTorch keeps them as a column and a row, to be broadcast.
        scales.flattened().shaped(&[len]).map(|scales| Elements::Given(scales.reals()))
    };
    let (left, right) = (
        scales("left_alpha", "left", shape[shape.len() - 2])?,
        scales("right_alpha", "right", shape[shape.len() - 1])?,
    );
    let values =
        Values { a, b, input: Elements::Given(input.map(|input| input.reals()).unwrap_or_default()), left, right };
    let spec = Spec::parse(Words::new(&text)).map_err(|error| error.to_string())?;
    Ok(Box::new(ProductCheck {
        spec,
        recorded: Some(Recorded { indices, values: values.into(), expected: expected.reals() }),
    }))
}

fn gemm(
    operands: &mut Operands<'_>,
    factors: [f64; 2],
    [transpose_a, transpose_b]: [bool; 2],
) -> Result<Box<dyn Check>, Refusal> {
    let a = operands.take("a", &FACTORS)?;
    let (batch, [count, rows, cols]) = a.matrices()?;
    let (m, k) = if transpose_a { (cols, rows) } else { (rows, cols) };
    let b = operands.take("b", &[a.dtype])?;
    let n = b.matrices()?.1[if transpose_b { 1 } else { 2 }];
    let stored = if transpose_b { [n, k] } else { [k, n] };
    let b = b.shaped(&[batch, &stored].concat())?;
    let [a_tag, b_tag] = [transpose_a, transpose_b].map(|transposed| if transposed { "t" } else { "n" });
    let text = format!("gemm batch={count} m={m} n={n} k={k} a={a_tag} b={b_tag}");
    let a_lines = Lines::of_matrices(&a.reals(), [count, rows, cols], transpose_a);
    let b_lines = Lines::of_matrices(&b.reals(), [count, stored[0], stored[1]], !transpose_b);
    product(operands, text, (a.dtype, &[batch, &[m, n]].concat()), factors, (Indices::default(), a_lines, b_lines))
}

fn bsr_addmm(operands: &mut Operands<'_>, factors: [f64; 2]) -> Result<Box<dyn Check>, Refusal> {
    let values = operands.take("values", &FACTORS)?;
    let [blocks, block_m, block_k] = values.axes()?;
    let dense = operands.take("dense", &[values.dtype])?;
    let (batch, [count, k, n]) = dense.matrices()?;
    if block_m == 0 || block_k == 0 || !k.is_multiple_of(block_k) {
        return Err(values.refuse(format_args!("its blocks do not divide the {k} rows of `dense`")));
    }
    let (crow, col) = (operands.take("crow", &INDICES)?, operands.take("col", &INDICES)?.shaped(&[blocks])?);
    let (indices, [starts]) = (Indices { crow: crow.integers(), col: col.integers() }, crow.axes()?);
    if indices.crow.first() != Some(&0) || indices.crow.last() != Some(&(blocks as i64)) || !indices.crow.is_sorted() {
        return Err(crow.refuse(format_args!("it must rise from 0 to the number of blocks, {blocks}")));
    }
    if let Some(position) = indices.col.iter().position(|&col| !(0..(k / block_k) as i64).contains(&col)) {
        return Err(col.refuse(format_args!("element {position} is not below the {} block columns", k / block_k)));
    }
    // The output's size is checked before a row is made for each of its rows.
    let shape = [batch, &[(starts - 1) * block_m, n]].concat();
    operands.check_shape("expected", &shape)?;
    let m = (starts - 1) * block_m;
    let a = Lines::of_blocks(&values.reals(), &indices, [block_m, block_k]);
    let b = Lines::of_matrices(&dense.reals(), [count, k, n], true);
    let text = format!("bsr batch={count} block={block_m}x{block_k} m={m} n={n} k={k}");
    product(operands, text, (values.dtype, &shape), factors, (indices, a, b))
}

fn cache_lookup(operands: &mut Operands<'_>, invalid_index: i64) -> Result<Box<dyn Check>, Refusal> {
    let (keys, tags) = (operands.take("keys", &INDICES)?, operands.take("tags", &[DType::I64])?);
    let ([n], [sets, ways]) = (keys.axes()?, tags.axes()?);
    let expected = operands.take("expected", &[DType::I32])?.shaped(&[n])?;
    let text = format!("lookup type={} sets={sets} ways={ways} n={n} invalid={invalid_index} misses", keys.dtype);
    let mut check = LookupCheck::parse(Words::new(&text)).map_err(|error| tags.refuse(error))?;
    check.recorded = Some(Table { keys: keys.integers(), tags: tags.integers(), expected: expected.integers() }.into());
    Ok(Box::new(check))
}

fn cache_trace(operands: &mut Operands<'_>, policy: &str, sets: usize, ways: usize) -> Result<Box<dyn Check>, Refusal> {
    let config = CacheConfig::new(sets).ways(ways).policy(policy.parse().map_err(|error: Error| error.to_string())?);
    if ways > 128 || !(1..=MOST_WAYS).contains(&sets.saturating_mul(ways)) {
        return Err(format!("{sets} sets of {ways} ways are not 1 to 128 ways a set, and 1 to {MOST_WAYS} in all"));
    }
    let keys = operands.take("keys", &INDICES)?;
    let [steps, count] = keys.axes()?;
    let hits = operands.take("hits", &INDICES)?.shaped(&[steps])?.integers().into_iter().map(i128::from).sum();
    let check = TraceCheck { config, keys: keys.integers(), count, hits };
    if let Some(position) = check.keys.iter().position(|&key| key >= KEY_LIMIT) {
        return Err(keys.refuse(format_args!("element {position} is not below the limit of {KEY_LIMIT}")));
    }
    Ok(Box::new(check))
}
