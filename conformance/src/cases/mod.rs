//! The cases. Most are one line of text, which `docs/conformance.md` explains.
//!
//! A GPU compiles a kernel for each combination of types, layouts and epilogue. So cases vary sizes and values freely,
//! and share those combinations where they can.

mod cache;
mod dense;
mod large;
mod lookup;
mod pitfalls;
mod random;
mod refusals;
mod runtime;
mod sparse;

use std::{collections::HashSet, path::PathBuf};

use polygemm::{OpId, Result};

use crate::{
    Case, Check, Fault, Scenario, Session,
    cache::CacheCheck,
    files,
    lookup::LookupCheck,
    product::{ProductCheck, spec::Spec},
    words::{Words, invalid},
};

/// Every pair of an input and an output type.
const TYPES: [&str; 10] = ["f32", "f64", "f16", "bf16", "f16:f32", "bf16:f32", "i8:i32", "i8:f16", "i8:bf16", "i8:f32"];

/// Sizes on both sides of every tile side that a kernel is likely to have.
fn edges(most: usize) -> impl Iterator<Item = usize> {
    let sides = [12, 14, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096];
    (1..=10).chain(sides.into_iter().flat_map(|side| side - 1..=side + 1)).filter(move |&size| size <= most + 1)
}

/// Epilogues for an output type: each part alone, and mixtures. Their alphas keep most arguments of an activation
/// in the range where it bends.
fn epilogues(types: &str) -> Vec<String> {
    if types.ends_with("i32") {
        let whole = [
            "alpha=-3",
            "alpha=1000003 input=out beta=-70001",
            "input=samerow act=relu",
            "alpha=2 input=samecol",
            "input=aligned beta=5",
        ];
        return whole.map(String::from).into();
    }
    let small = if types.starts_with("i8") { 1.0 / 32768.0 } else { 1.0 / 32.0 };
    vec![
        format!("alpha={small} input=out beta=-2"),
        format!("alpha={small} input=aligned beta=0.5"),
        format!("alpha={small} input=samerow"),
        format!("alpha={small} input=samerow beta=0.03125 act=gelu"),
        format!("alpha={small} input=samecol act=relu"),
        format!("alpha={small} left=f32 right=out"),
        format!("alpha={small} act=silu right=f32"),
        format!("alpha={small} input=t beta=0.03125 left=out,skip1 right=f32,flipcols act=gelu_tanh"),
    ]
}

/// The values that the epilogue of that turn meets besides small whole numbers. Each has to pass NaN on.
fn epilogue_data(types: &str, turn: usize) -> impl Iterator<Item = &'static str> {
    let kinds = ["counts", "special", "normal"];
    kinds.into_iter().take(if types.starts_with("i8") { 1 } else { 2 + turn % 2 })
}

/// The cases so far.
pub(crate) struct Suite {
    /// Whether the slow and the large cases are wanted too.
    pub(crate) full: bool,
    cases: Vec<Case>,
    names: HashSet<String>,
}

impl Suite {
    /// Adds the case that a description makes, unless the group has it already.
    pub(crate) fn describe(&mut self, group: &str, text: impl AsRef<str>) {
        let name = format!("{group}/{}", text.as_ref().split_whitespace().collect::<Vec<_>>().join(" "));
        let check = parse(&name).unwrap_or_else(|error| panic!("the suite's own case {name:?} is invalid: {error}"));
        self.add(name, check);
    }

    /// Adds a case that is one function. See [`Scenario`]; `bytes` may be 0 for one that is small.
    fn scenario(
        &mut self,
        name: String,
        op: OpId,
        work: u64,
        bytes: u64,
        body: impl Fn(&Session<'_>) -> Result<(), Fault> + Send + Sync + 'static,
    ) {
        self.add(name, Box::new(Scenario { op, work, bytes, body }));
    }

    /// Adds a case of any kind. Its name is a group, a slash, and what it checks.
    pub(crate) fn add(&mut self, name: String, check: Box<dyn Check>) {
        if self.names.insert(name.clone()) {
            self.cases.push(Case { name, check });
        }
    }
}

/// The cases of these files, or if there are none the suite's own.
pub(crate) fn load(full: bool, paths: &[PathBuf]) -> Result<Vec<Case>> {
    if !paths.is_empty() {
        return files::load(paths);
    }
    let mut suite = Suite { full, cases: Vec::new(), names: HashSet::new() };
    dense::add(&mut suite);
    sparse::add(&mut suite);
    lookup::add(&mut suite);
    cache::add(&mut suite);
    random::add(&mut suite);
    pitfalls::add(&mut suite);
    refusals::add(&mut suite);
    runtime::add(&mut suite);
    if full {
        large::add(&mut suite);
    }
    Ok(suite.cases)
}

/// A case's name without its group.
pub(crate) fn description(name: &str) -> &str {
    name.split_once('/').map_or(name, |(_, text)| text)
}

/// The check that a description makes. It may start with a group.
pub(crate) fn parse(name: &str) -> Result<Box<dyn Check>> {
    let words = Words::new(description(name));
    Ok(match words.op {
        "gemm" | "bsr" => Box::new(ProductCheck { spec: Spec::parse(words)?, recorded: None }),
        "lookup" => Box::new(LookupCheck::parse(words)?),
        "cache" => Box::new(CacheCheck::parse(words)?),
        _ => {
            return Err(invalid(format!(
                "{name:?} is no case's name, and does not start with gemm, bsr, lookup or cache"
            )));
        }
    })
}
