//! `polygemm bench`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use polygemm::{
    Device,
    workload::{self, Effort, Row},
};
use polygemm_bench::{Harness, Measurement, label, summarise};
use serde_json::json;

use crate::{
    Outcome,
    output::{progress, say, write_file, write_json},
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// CSV files of problems. Without any, a short selection of all four ops runs.
    #[arg(value_name = "WORKLOAD.csv")]
    workloads: Vec<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// Also check and time every kernel whose name holds this text. May be repeated; "" means all.
    #[arg(long, value_name = "TEXT")]
    kernels: Vec<String>,
    /// Milliseconds to time each kernel and peer on each row [default: 15 on a GPU, 100 on the CPU].
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=60_000))]
    millis: Option<u32>,
    /// Time for a fifth as long, in fewer turns, and leave the CPU's hash map out of a GPU's lookups.
    #[arg(long)]
    quick: bool,
    /// Instead, time what a warm call of a tiny problem costs the host.
    #[arg(long, conflicts_with_all = ["workloads", "suite", "kernels", "svg"])]
    overhead: bool,
    /// Also write the results to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Also draw the ratios in this file.
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

/// Which rows of the workloads to take.
#[derive(clap::Args)]
pub(crate) struct Selection {
    /// Only the rows of these suites.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    suite: Vec<String>,
}

impl Selection {
    pub(crate) fn read(&self, workloads: &[PathBuf]) -> Result<Vec<Row>> {
        let files = workloads.iter().map(|path| workload::read(path)).collect::<Result<Vec<_>, _>>()?;
        self.apply(files.concat())
    }

    fn apply(&self, mut rows: Vec<Row>) -> Result<Vec<Row>> {
        let is_in = |row: &Row, suite: &String| row.suite.to_lowercase() == suite.trim().to_lowercase();
        for suite in &self.suite {
            let known: std::collections::BTreeSet<_> = rows.iter().map(|row| &row.suite).collect();
            ensure!(rows.iter().any(|row| is_in(row, suite)), "there is no suite {suite:?}, only {known:?}");
        }
        rows.retain(|row| self.suite.is_empty() || self.suite.iter().any(|suite| is_in(row, suite)));
        Ok(rows)
    }
}

/// The first column of a row's line in a table.
pub(crate) fn title(row: &Row) -> String {
    Measurement::title(&row.suite, &label(&row.problem))
}

/// The width of a table's first column. A few very long titles do not push the others apart.
pub(crate) fn title_width(rows: &[Row]) -> usize {
    rows.iter().map(|row| title(row).chars().count()).max().unwrap_or(0).min(80)
}

fn effort(options: &Options, device: &Device) -> Effort {
    let millis = f64::from(options.millis.unwrap_or(if device.has_host_memory() { 100 } else { 15 }));
    // A busy host changes its speed within a second, so more time buys more turns and not longer ones.
    let rounds = ((millis / 20.0) as usize).max(5);
    if options.quick { Effort::millis(millis / 5.0) } else { Effort { rounds, ..Effort::millis(millis) } }
}

fn overhead(options: &Options) -> Result<Outcome> {
    let device = Device::from_env()?;
    let overhead = polygemm_bench::overhead(&device.stream())?;
    say!("{device}: the host's time for 4x4x4 f32 products on {}", overhead.kernel);
    overhead.nanos.iter().for_each(|(way, nanos)| say!("{way:20} {nanos:7.0} ns"));
    options.json.iter().try_for_each(|path| write_json(path, &overhead)).map(|()| Outcome::Passed)
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    if options.overhead {
        return overhead(options);
    }
    let files = (!options.workloads.is_empty()).then(|| options.selection.read(&options.workloads)).transpose()?;
    let device = Device::from_env()?;
    let rows = files.map_or_else(|| options.selection.apply(polygemm_bench::tour(&device)?), Ok)?;
    let harness = Harness::new(&device.stream(), effort(options, &device));
    let harness = if options.quick || !options.kernels.is_empty() { harness } else { harness.with_host_map() };
    let peers = harness.peers();
    say!("{device}; peers: {}", if peers.is_empty() { "none is installed".into() } else { peers.join(", ") });

    let bar = progress(rows.len());
    bar.set_message("preparing kernels");
    let prepared = harness.prepare(&rows, &options.kernels)?;
    let width = title_width(&rows);
    bar.suspend(|| {
        say!("{}", Measurement::heading(width));
    });
    let (mut results, mut skipped) = (Vec::new(), Vec::new());
    for prepared in prepared {
        let title = title(&prepared.row);
        bar.set_message(title.clone());
        let result = harness.measure(&prepared).with_context(|| title.clone())?;
        bar.suspend(|| match &result {
            Some(result) => say!("{result:width$}"),
            None => say!("{title:width$} skipped: it is too large for the memory"),
        });
        skipped.extend(result.is_none().then_some(title));
        results.extend(result);
        bar.inc(1);
    }
    bar.finish_and_clear();
    ensure!(!results.is_empty(), "no row fits in the memory of {device}");

    let right = results.iter().filter(|row| row.verified);
    let suites = summarise(right.filter_map(|row| Some((row.suite.as_str(), row.op, row.ratio?))));
    if !suites.is_empty() {
        say!("\nThe best peer's time over polygemm's, as geometric means:");
        suites.iter().for_each(|suite| say!("{suite}"));
    }
    if results.iter().any(|row| row.default_micros.is_some()) {
        say!("\nThe default kernel's time over the tuned one's:");
        let gain = |row: &Measurement| row.default_micros.map_or(1.0, |micros| micros / row.micros);
        summarise(results.iter().map(|row| (row.suite.as_str(), row.op, gain(row))))
            .iter()
            .for_each(|suite| say!("{suite}"));
    }
    let passed = results.iter().filter(|row| row.passed()).count();
    say!("\n{passed} of {} rows gave the right result", results.len());
    if let Some(path) = &options.json {
        let (name, facts) = (device.to_string(), device.facts());
        let report = json!({"device": name, "facts": facts, "peers": peers, "rows": results, "suites": suites, "skipped": skipped});
        write_json(path, &report)?;
    }
    if let Some(path) = &options.svg {
        write_file(path, &polygemm_bench::chart(device.name(), &results))?;
    }
    Ok(if passed == results.len() { Outcome::Passed } else { Outcome::CheckFailed })
}
