//! Tests of the suite itself, on a mock back end that can be broken in many ways.

mod broken;
mod files;
mod mock;
mod runs;
mod streams;

use std::{env, process::Command};

use mock::Flaw;
use polygemm_conformance::{Options, Report};

/// Not a test: the program that the runs below start as their worker.
#[test]
#[ignore = "the other tests start it"]
fn worker() {
    if env::var_os(mock::FLAW).is_some() {
        polygemm_conformance::serve(mock::open);
    }
}

fn worker_command(flaw: Flaw) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command
        .args(["--exact", "worker", "--ignored", "--nocapture", "--format=terse"])
        .env(mock::FLAW, format!("{flaw:?}"));
    command
}

fn try_run(flaw: Flaw, options: &Options) -> polygemm::Result<Report> {
    polygemm_conformance::run(
        &Options { jobs: 3.try_into().ok(), ..options.clone() },
        &|| worker_command(flaw),
        &mut (),
    )
}

fn run(flaw: Flaw, options: &Options) -> Report {
    try_run(flaw, options).unwrap()
}

fn filtered(filters: &[&str]) -> Options {
    Options { filters: filters.iter().map(|&filter| filter.into()).collect(), ..Options::default() }
}

/// Every failure's message and every problem, one a line.
fn complaints(report: &Report) -> String {
    let failures = report.cases.iter().flat_map(|case| case.failures.iter().map(move |failure| (case, failure)));
    let failures =
        failures.map(|(case, failure)| format!("{} on {}: {}\n", failure.kernel, case.name, failure.message));
    failures.chain(report.problems.iter().map(|problem| format!("{problem}\n"))).collect()
}
