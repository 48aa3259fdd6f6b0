//! `polygemm tune`.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use polygemm::{
    Device, Error,
    tune::{self, Settings},
    workload::Case,
};
use polygemm_bench::summarise;

use crate::{
    Outcome,
    bench::{Selection, title, title_width},
    output::{progress, say},
};

#[derive(clap::Args)]
pub(crate) struct Options {
    /// CSV files of problems, written by hand or recorded with POLYGEMM_TUNE_RECORD.
    #[arg(value_name = "WORKLOAD.csv", required = true)]
    workloads: Vec<PathBuf>,
    #[command(flatten)]
    selection: Selection,
    /// The most milliseconds to spend timing each problem [default: 2000].
    #[arg(long, value_name = "MILLIS")]
    budget: Option<u32>,
}

fn line(outcome: &tune::Outcome) -> String {
    let tune::Outcome { kernel, micros, default, default_micros, tried, spent, .. } = outcome;
    let (gain, note) = (default_micros / micros, if kernel == default { " (default)" } else { "" });
    let wrong: String = outcome.wrong.iter().map(|(kernel, fault)| format!("\nWRONG {kernel}: {fault}")).collect();
    format!(
        "{default_micros:10.2} {micros:10.2} {gain:5.2}x {tried:5} {:7.2}  {kernel}{note}{wrong}",
        spent.as_secs_f64()
    )
}

pub(crate) fn run(options: &Options) -> Result<Outcome> {
    let (rows, device) = (options.selection.read(&options.workloads)?, Device::from_env()?);
    let settings = device.tuning();
    let file = settings.results.clone().context("there is no cache folder for results: set POLYGEMM_CACHE_DIR")?;
    let budget = options.budget.map_or(settings.budget, |millis| Duration::from_millis(millis.into()));
    device.set_tuning(Settings { budget, ..settings });
    let cases = rows.iter().map(|row| Case::new(&device.stream(), row.problem).with_context(|| title(row)));
    let (cases, width) = (cases.collect::<Result<Vec<_>>>()?, title_width(&rows));

    say!("{device}\n{:width$} {:>10} {:>10} {:>6} tried seconds  kernel", "problem", "before us", "after us", "gain");
    let (bar, mut tuned, mut passed) = (progress(rows.len()), Vec::new(), true);
    bar.set_message("preparing kernels");
    let saved = tune::tune(&cases, |index, outcome| {
        let (row, result) = (&rows[index], outcome.as_ref().map_or_else(|error| format!("not tuned: {error}"), line));
        bar.suspend(|| say!("{:width$} {result}", title(row)));
        bar.set_message("");
        bar.inc(1);
        passed &=
            outcome.as_ref().map_or_else(|error| matches!(error, Error::OutOfMemory(_)), |it| it.wrong.is_empty());
        tuned.extend(outcome.ok().map(|outcome| (row, outcome)));
    });
    bar.finish_and_clear();
    saved?;
    ensure!(!tuned.is_empty(), "no row could be tuned on {device}");

    say!("\nThe default kernel's time over the tuned one's, as geometric means:");
    let gains =
        tuned.iter().map(|(row, it)| (row.suite.as_str(), row.problem.op().name(), it.default_micros / it.micros));
    summarise(gains).iter().for_each(|suite| say!("{suite}"));
    let mut seconds: Vec<_> = tuned.iter().map(|(_, outcome)| outcome.spent.as_secs_f64()).collect();
    seconds.sort_by(f64::total_cmp);
    say!("\n{} of {} rows tuned, in {:.2} s at the median", tuned.len(), rows.len(), seconds[seconds.len() / 2]);
    say!("The results are in {}", file.display());
    Ok(if passed { Outcome::Passed } else { Outcome::CheckFailed })
}
