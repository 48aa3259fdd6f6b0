//! What was measured, as data and as lines of a table.

use std::{collections::BTreeMap, fmt};

use polygemm::workload::{Problem, Row};
use serde::Serialize;

/// One row's results. Times are microseconds for one call.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Measurement {
    /// `gemm`, `batched_gemm`, `bsr_addmm` or `cache_lookup`.
    pub op: &'static str,
    /// The row's suite.
    pub suite: String,
    /// The row's other columns.
    pub problem: BTreeMap<&'static str, String>,
    /// The problem in short.
    pub label: String,
    /// The kernel that polygemm chose.
    pub kernel: String,
    /// Its time.
    pub micros: f64,
    /// The time of the back end's first candidate, if another was chosen.
    pub default_micros: Option<f64>,
    /// Whether its result was right.
    pub verified: bool,
    /// What was wrong with it.
    pub fault: Option<String>,
    /// Each peer's time.
    pub peers: BTreeMap<String, f64>,
    /// The best peer's time over ours.
    pub ratio: Option<f64>,
    /// How far two timings of one peer are apart, as a share.
    pub noise: Option<f64>,
    /// On a GPU, the host's time.
    pub host_micros: Option<f64>,
    /// On a GPU, the host's time for each peer.
    pub peer_host_micros: BTreeMap<String, f64>,
    /// Floating-point operations, or keys.
    pub work: f64,
    /// The kernels that were asked for by name, the default if it was not chosen, and a lookup's `EmbeddingCache`.
    pub candidates: Vec<Candidate>,
    /// Why a peer is missing.
    pub notes: Vec<String>,
}

/// One kernel that was asked for by name.
#[derive(Clone, Debug, Serialize)]
pub struct Candidate {
    /// Its name.
    pub kernel: String,
    /// Its time, unless it failed.
    pub micros: Option<f64>,
    /// Why it failed.
    pub fault: Option<String>,
}

/// A problem in short: `batch*` m x n x k, then the other columns.
pub fn label(problem: &Problem) -> String {
    let (mut text, mut last) = (String::new(), String::new());
    for (column, value) in problem.columns() {
        match column {
            "batch" | "outer_batch" => text += &format!("{value}*"),
            "m" | "n" => text += &format!("{value}x"),
            "k" => text += &value,
            "out" if value == last => {}
            "out" => text += &format!(">{value}"),
            "layout" | "dense_layout" | "in" | "dtype" | "form" | "distribution" => text += &format!(" {value}"),
            _ => text += &format!(" {}={value}", column.trim_end_matches("_rate")),
        }
        last = value;
    }
    text.trim().to_owned()
}

impl Measurement {
    pub(crate) fn new(Row { suite, problem }: &Row, kernel: &str) -> Self {
        let flops = |product: &polygemm::backend::ops::Product| 2.0 * product.count() as f64 * product.n as f64;
        let work = match problem {
            Problem::Dense(product) => flops(product) * product.m as f64 * product.k as f64,
            Problem::Sparse(product, blocks) => {
                flops(product) * f64::from(blocks.count) * blocks.shape.map(f64::from).iter().product::<f64>()
            }
            Problem::Lookup(lookup) => lookup.queries as f64,
            _ => 0.0,
        };
        let (op, label, problem) = (problem.op().name(), label(problem), problem.columns().into_iter().collect());
        Self { op, suite: suite.clone(), problem, label, kernel: kernel.to_owned(), work, ..Self::default() }
    }

    /// The fastest peer and its time.
    pub fn best_peer(&self) -> Option<(&str, f64)> {
        self.peers.iter().map(|(name, micros)| (name.as_str(), *micros)).min_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// Whether every kernel's result was right.
    pub fn passed(&self) -> bool {
        self.verified && self.candidates.iter().all(|candidate| candidate.fault.is_none())
    }

    /// The heading of a table whose first column is `width` wide. A measurement's `{:width$}` is a row of it.
    pub fn heading(width: usize) -> String {
        let [time, rate, peer, ratio, noise, host] = ["us", "rate", "peer us", "ratio", "noise", "host us"];
        format!("{:width$} {time:>9} {rate:>13} {peer:>9} {:9} {ratio:>6} {noise:>5} {host:>7}  kernel", "problem", "")
    }

    /// The first column of its row.
    pub fn title(suite: &str, label: &str) -> String {
        format!("{} {label}", suite.replace(char::is_control, " ")).trim().to_owned()
    }

    fn rate(&self, micros: f64) -> String {
        match (self.op, self.work / micros) {
            ("cache_lookup", keys) => format!("{keys:.0} Mkey/s"),
            (_, flops @ ..1e6) => format!("{:.1} GFLOP/s", flops / 1e3),
            (_, flops) => format!("{:.1} TFLOP/s", flops / 1e6),
        }
    }
}

fn optional(value: Option<f64>, show: impl Fn(f64) -> String) -> String {
    value.map_or("-".into(), show)
}

impl fmt::Display for Measurement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (width, best) = (f.width().unwrap_or(0), self.best_peer());
        let ratio = |micros: f64| optional(best.map(|(_, peer)| peer / micros), |ratio| format!("{ratio:.2}x"));
        write!(
            f,
            "{:width$} {:9.2} {:>13} {:>9} {:9} {:>6} {:>5} {:>7}  {}",
            Self::title(&self.suite, &self.label),
            self.micros,
            self.rate(self.micros),
            optional(best.map(|(_, micros)| micros), |micros| format!("{micros:.2}")),
            best.map_or("", |(name, _)| name),
            ratio(self.micros),
            optional(self.noise, |noise| format!("{:.1}%", 100.0 * noise)),
            optional(self.host_micros, |micros| format!("{micros:.1}")),
            self.kernel,
        )?;
        self.fault.iter().try_for_each(|fault| write!(f, "\nWRONG {}: {fault}", self.kernel))?;
        let mut candidates: Vec<_> = self.candidates.iter().collect();
        candidates.sort_by(|a, b| a.micros.unwrap_or(f64::MAX).total_cmp(&b.micros.unwrap_or(f64::MAX)));
        for Candidate { kernel, micros, fault } in candidates {
            if let &Some(micros) = micros {
                let (rate, ratio) = (self.rate(micros), ratio(micros));
                write!(f, "\n{:width$} {micros:9.2} {rate:>13} {ratio:>26} {:13}  {kernel}", "", "")?;
            }
            fault.iter().try_for_each(|fault| write!(f, "\nWRONG {kernel}: {fault}"))?;
        }
        self.notes.iter().try_for_each(|note| write!(f, "\nnote: {note}"))
    }
}

/// The ratios of the rows of one suite.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// The suite. Where ops share a suite's name, the sparse rows and the lookups get one of their own.
    pub suite: String,
    /// The rows that have a ratio.
    pub rows: usize,
    /// Their geometric mean.
    pub ratio: f64,
    /// The lowest.
    pub worst: f64,
    /// The highest.
    pub best: f64,
}

/// Summarises ratios by suite, in the order that the suites first appear. Each has its suite and its op's name.
pub fn summarise<'a>(ratios: impl IntoIterator<Item = (&'a str, &'a str, f64)>) -> Vec<Summary> {
    let mut groups: Vec<(_, Vec<f64>)> = Vec::new();
    for (suite, op, ratio) in ratios {
        let key = (suite, op.trim_start_matches("batched_"));
        match groups.iter_mut().rev().find(|(other, _)| *other == key) {
            Some((_, ratios)) => ratios.push(ratio),
            None => groups.push((key, vec![ratio])),
        }
    }
    let summary = |((suite, op), ratios): &((&str, &str), Vec<f64>)| {
        let is_shared = suite.is_empty() || groups.iter().any(|(other, _)| other.0 == *suite && other.1 != *op);
        Summary {
            suite: Measurement::title(suite, if is_shared { op } else { "" }),
            rows: ratios.len(),
            ratio: (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp(),
            worst: ratios.iter().copied().fold(f64::MAX, f64::min),
            best: ratios.iter().copied().fold(0.0, f64::max),
        }
    };
    groups.iter().map(summary).collect()
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { suite, rows, ratio, worst, best } = self;
        let noun = if *rows == 1 { "row" } else { "rows" };
        write!(f, "{suite:18} {ratio:5.2}x  ({rows} {noun}, from {worst:.2}x to {best:.2}x)")
    }
}
