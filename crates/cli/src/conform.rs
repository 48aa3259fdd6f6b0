//! `polygemm conform`.

use std::{collections::HashMap, ffi::OsString, num::NonZero, path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use polygemm::Device;
use polygemm_conformance::{DeviceReport, Failure, Observer, Report, Status};

use crate::{
    Outcome,
    output::{progress, say, write_file, write_json},
};

/// How many failures of one kernel family are printed. The reports have them all.
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Add the slow cases, and those that take gigabytes.
    #[arg(long)]
    full: bool,
    /// Keep the cases whose name holds all these words, and none that starts with "!". If repeated, any may match.
    #[arg(long, value_name = "TEXT")]
    filter: Vec<String>,
    /// Run the cases of this file instead of the suite.
    #[arg(long, value_name = "FILE")]
    cases: Vec<PathBuf>,
    /// Run only the case of this name or description, such as "gemm type=bf16 m=70 n=72 k=80 b=t".
    #[arg(long, value_name = "TEXT")]
    case: Vec<String>,
    /// Force only the kernels whose name starts with this.
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// Run each kernel once, on a small case: for sanitizers and emulators.
    #[arg(long)]
    small: bool,
    /// End each operand with its allocation, without a guard band, so that a sanitizer sees stray reads.
    #[arg(long)]
    tight: bool,
    /// Skip cases of more multiply-adds than this [default: 2^21 under emulation, else no limit].
    #[arg(long, value_name = "N")]
    max_work: Option<u64>,
    /// How many combinations of a kernel with types, layouts and an epilogue to compile and force.
    #[arg(long, value_name = "N")]
    variants: Option<usize>,
    /// Run only one part of the cases, such as 2/8.
    #[arg(long, value_name = "PART/PARTS", value_parser = shard)]
    shard: Option<[usize; 2]>,
    /// How many cases run at once [default: one for each core].
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
    /// After how long a kernel counts as hung [default: 60; 600 with --full or under emulation].
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Stop after this long, and report what has run.
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    deadline: Option<Duration>,
    /// Start the processes that use the device under this command, such as "qemu-x86_64 -cpu Haswell".
    #[arg(long, value_name = "COMMAND")]
    under: Option<String>,
    /// Expect the failures that this file lists, as lines of "CASE" or "CASE @ KERNEL".
    #[arg(long, value_name = "FILE")]
    known_failures: Option<PathBuf>,
    /// Write the report to this file, as JSON.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write the report to this file, as JUnit XML.
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Be a worker of the run that started this process.
    #[arg(long, hide = true)]
    worker: bool,
}

fn shard(text: &str) -> Result<[usize; 2]> {
    let (part, parts) = text.split_once('/').context("it has no slash")?;
    Ok([part.trim().parse()?, parts.trim().parse()?])
}

fn seconds(text: &str) -> Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// Shows progress, and failures as they come: a run may be cut short from outside.
struct Terminal {
    bar: ProgressBar,
    failures: HashMap<String, usize>,
}

impl Observer for Terminal {
    fn opened(&mut self, device: &DeviceReport) {
        let DeviceReport { backend, ordinal, name, emulated, .. } = device;
        self.bar.suspend(|| say!("{backend}:{ordinal} ({name}), {}", if *emulated { "emulated" } else { "hardware" }));
    }

    fn phase(&mut self, name: &str, steps: usize) {
        self.bar.set_position(0);
        self.bar.set_length(steps as u64);
        self.bar.set_message(name.to_owned());
    }

    fn step(&mut self) {
        self.bar.inc(1);
    }

    fn failed(&mut self, case: &str, Failure { kernel, message, command, known, .. }: &Failure) {
        let count = self.failures.entry(kernel.split(':').next().unwrap_or_default().into()).or_default();
        *count += usize::from(!known);
        if !known && *count <= SHOWN {
            self.bar.suspend(|| say!("FAILED {kernel} on {case}\n  {message}\n  {command}"));
        }
    }
}

fn summarise(report: &Report) {
    for case in &report.cases {
        for failure in &case.failures {
            if let Some([message, command]) = &failure.shrunk {
                say!("a simpler case that {} fails:\n  {message}\n  {command}", failure.kernel);
            }
        }
        if let (Status::Failed, Some(reason)) = (case.status, &case.reason) {
            say!("FAILED {}: {reason}", case.name);
        }
    }
    say!("\n{:<28} {:>8} {:>8} {:>8} {:>8}", "kernel family", "kernels", "passed", "failed", "declined");
    for (family, (kernels, counts)) in report.families() {
        say!("{family:<28} {kernels:>8} {:>8} {:>8} {:>8}", counts.passed, counts.failed, counts.declined);
    }
    report.problems.iter().for_each(|problem| say!("FAILED: {problem}"));
    let Report { passed, failed, unsupported, not_run, known_failures, seconds, .. } = report;
    let known = if *known_failures > 0 { format!(", {known_failures} known failures") } else { String::new() };
    let times: Vec<_> = seconds.iter().map(|(phase, seconds)| format!("{phase} {seconds:.1} s")).collect();
    say!(
        "\n{passed} passed, {failed} failed, {unsupported} unsupported, {not_run} not run{known} ({})",
        times.join(", ")
    );
}

pub(crate) fn run(options: Options, program: &[OsString]) -> Result<Outcome> {
    if options.worker {
        polygemm_conformance::serve(Device::from_env);
        return Ok(Outcome::Passed);
    }
    let Options { full, small, tight, max_work, variants, shard, jobs, timeout, deadline, known_failures, .. } =
        options;
    let (files, cases, filters, kernels) = (options.cases, options.case, options.filter, options.kernel);
    let settings = polygemm_conformance::Options {
        full,
        files,
        cases,
        filters,
        kernels,
        small,
        tight,
        max_work,
        variants,
        shard,
        jobs,
        timeout,
        deadline,
        known_failures,
    };
    let under = options.under.iter().flat_map(|command| command.split_whitespace()).map(OsString::from);
    let program: Vec<_> = under.chain(program.iter().cloned()).collect();
    let worker = || {
        let mut command = Command::new(&program[0]);
        command.args(&program[1..]).args(["conform", "--worker"]);
        command
    };
    let mut terminal = Terminal { bar: progress(0), failures: HashMap::new() };
    let report = polygemm_conformance::run(&settings, &worker, &mut terminal);
    terminal.bar.finish_and_clear();
    let report = report?;
    summarise(&report);
    options.json.map(|path| write_json(&path, &report)).transpose()?;
    options.junit.map(|path| write_file(&path, &report.junit())).transpose()?;
    Ok(if report.success { Outcome::Passed } else { Outcome::CheckFailed })
}
