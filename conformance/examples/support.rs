//! Prints `docs/support.md` from the JSON reports of `polygemm conform`, one column for each.

use std::{collections::BTreeSet, env, error::Error, fs};

use polygemm_conformance::{Report, Status};

/// One row of a Markdown table. A report's text stays text.
fn row(cells: impl IntoIterator<Item = String>) {
    let escape =
        |c: char| if c.is_control() || "|<>&[]*`\\".contains(c) { format!("&#{};", u32::from(c)) } else { c.into() };
    println!(
        "| {} |",
        cells.into_iter().map(|cell| cell.chars().map(escape).collect()).collect::<Vec<String>>().join(" | ")
    );
}

fn head(titles: Vec<String>) {
    let columns = titles.len();
    row(titles);
    println!("{}|", "|---".repeat(columns));
}

fn title(report: &Report) -> String {
    let device = &report.device;
    format!("{} {}", device.backend, device.facts.get("architecture").unwrap_or(&device.name))
}

fn run(report: &Report) -> Vec<String> {
    let Report { device, passed, failed, unsupported, not_run, known_failures, .. } = report;
    let versions: Vec<_> = ["driver", "libraries"].iter().filter_map(|&key| device.facts.get(key).cloned()).collect();
    let ran_on = if device.emulated { "emulation" } else { "hardware" };
    let tier = format!("{}{}", report.tier, if report.whole { "" } else { ", in part" });
    let counts =
        [*passed, failed + known_failures, *unsupported, *not_run, report.kernels.len()].map(|count| count.to_string());
    let mut cells = vec![title(report), device.name.clone(), ran_on.into(), versions.join(", "), tier];
    cells.extend(counts);
    cells.push(if report.success { "passed" } else { "failed" }.into());
    cells
}

fn cell(report: &Report, (op, types): (&str, &str)) -> String {
    let cases = || report.cases.iter().filter(|case| case.op == op && case.types == types);
    let count = |status| cases().filter(|case| case.status == status).count();
    match (count(Status::Passed), count(Status::Failed) + count(Status::KnownFailure), count(Status::Unsupported)) {
        (0, 0, 0) => "not run".into(),
        (0, 0, _) => "no".into(),
        (passed, 0, 0) => passed.to_string(),
        (passed, 0, unsupported) => format!("{passed} of {}", passed + unsupported),
        (passed, failed, _) => format!("{passed}, and {failed} fail"),
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let read = |path: String| -> Result<Report, Box<dyn Error>> {
        let report = fs::read(&path).map_err(|error| error.to_string());
        Ok(report
            .and_then(|bytes| serde_json::from_slice(&bytes).map_err(|error| error.to_string()))
            .map_err(|error| format!("{path}: {error}"))?)
    };
    let reports = env::args().skip(1).map(read).collect::<Result<Vec<_>, _>>()?;

    println!("# Support\n\nGenerated from reports of [the conformance suite](conformance.md):\n");
    println!("    cargo run -p polygemm-conformance --example support REPORT.json... >docs/support.md\n\n## Runs\n");
    head(
        "Run,Device,Ran on,Versions,Tier,Passed,Failed,Unsupported,Not run,Kernels,Result"
            .split(',')
            .map(Into::into)
            .collect(),
    );
    reports.iter().map(run).for_each(row);

    println!(
        "\n## Ops and types\n\nThe cases that passed. \"Of\" counts the unsupported ones too, such as graphs on the CPU.\n"
    );
    head(["Op".into(), "Types".into()].into_iter().chain(reports.iter().map(title)).collect());
    let cases = reports.iter().flat_map(|report| &report.cases).filter(|case| !case.types.is_empty());
    for kind in cases.map(|case| (&*case.op, &*case.types)).collect::<BTreeSet<_>>() {
        row([kind.0.into(), kind.1.into()].into_iter().chain(reports.iter().map(|report| cell(report, kind))));
    }
    Ok(())
}
