//! From verdicts to a report.

use std::{collections::BTreeMap, time::Duration};

use super::{CaseReport, DeviceReport, Failure, KernelReport, KnownFailures, Report, Status};
use crate::{Case, DEFAULT_KERNEL, Fault, Options, Profile, run::family};

struct Record {
    /// Its status is that of a case which no kernel passed or failed.
    report: CaseReport,
    passed: Vec<String>,
    /// How many verdicts are still to come; `None` before that is known.
    awaited: Option<usize>,
    selected: bool,
}

/// The verdicts so far.
pub(crate) struct Tally {
    records: Vec<Record>,
    kernels: BTreeMap<String, KernelReport>,
    known: KnownFailures,
    problems: Vec<String>,
    seconds: BTreeMap<String, f64>,
}

impl Tally {
    pub(crate) fn new(cases: &[Case], profiles: &[Profile], known: KnownFailures) -> Self {
        let record = |(case, profile): (&Case, &Profile)| {
            let (name, op, types) = (case.name.clone(), profile.op.into(), profile.types.clone());
            let report = CaseReport {
                name,
                op,
                types,
                status: Status::NotRun,
                kernels_passed: 0,
                reason: None,
                failures: Vec::new(),
            };
            Record { report, passed: Vec::new(), awaited: None, selected: true }
        };
        let (kernels, problems, seconds) = Default::default();
        Self { records: cases.iter().zip(profiles).map(record).collect(), kernels, known, problems, seconds }
    }

    pub(crate) fn time(&mut self, phase: &str, time: Duration) {
        self.seconds.insert(phase.into(), time.as_secs_f64());
    }

    pub(crate) fn problem(&mut self, problem: String) {
        self.problems.push(problem);
    }

    /// Takes a case out of the run, unless it has failed already.
    pub(crate) fn leave_out(&mut self, case: usize) {
        self.records[case].selected = !self.records[case].report.failures.is_empty();
    }

    /// Counts a case as not run.
    pub(crate) fn skip(&mut self, case: usize, reason: String) {
        (self.records[case].awaited, self.records[case].report.reason) = (Some(0), Some(reason));
    }

    /// Counts a case as unsupported.
    pub(crate) fn decline(&mut self, case: usize, reason: &str) {
        self.skip(case, reason.into());
        self.records[case].report.status = Status::Unsupported;
    }

    /// Notes the kernels that a case is about to get.
    pub(crate) fn expect(&mut self, case: usize, kernels: &[String]) {
        let record = &mut self.records[case];
        (record.selected, record.awaited) = (true, Some(record.awaited.unwrap_or_default() + kernels.len()));
        kernels.iter().for_each(|kernel| _ = self.kernels.entry(kernel.clone()).or_default());
    }

    /// Notes a kernel that passed a case without a verdict of its own.
    pub(crate) fn reach(&mut self, kernel: &str) {
        self.kernels.entry(kernel.into()).or_default().passed += 1;
    }

    /// Notes a verdict, and returns the failure if it is one. A fault counts against the kernel of `step`, if any.
    pub(crate) fn record(
        &mut self,
        case: usize,
        forced: &str,
        step: Option<&str>,
        fault: Option<Fault>,
        crashed: bool,
        command: impl FnOnce() -> String,
    ) -> Option<&Failure> {
        let kernel = step.filter(|_| fault.is_some()).unwrap_or(forced);
        let (Record { report, passed, awaited, .. }, counts) =
            (&mut self.records[case], self.kernels.entry(kernel.into()).or_default());
        *awaited = Some(awaited.unwrap_or_default().saturating_sub(1));
        match fault {
            None => {
                counts.passed += 1;
                passed.push(kernel.into());
            }
            Some(Fault::Unsupported(reason)) => {
                counts.declined += 1;
                if report.reason.is_none() {
                    (report.status, report.reason) =
                        (Status::Unsupported, Some(format!("{kernel} declined: {reason}")));
                }
            }
            Some(Fault::NotRun(reason)) => (report.status, report.reason) = (Status::NotRun, Some(reason)),
            Some(Fault::Wrong(message)) => {
                counts.failed += 1;
                let known = self.known.of(&report.name).iter().any(|entry| KnownFailures::names(entry, kernel));
                report.failures.push(Failure {
                    kernel: kernel.into(),
                    forced: (kernel != forced).then(|| forced.into()),
                    message,
                    command: command(),
                    crashed,
                    known,
                    shrunk: None,
                });
                return report.failures.last();
            }
        }
        None
    }

    /// The kernels that were forced, and have neither passed nor failed a case.
    pub(crate) fn declined_everything(&self) -> Vec<String> {
        let declined =
            self.kernels.iter().filter(|(_, counts)| counts.declined > 0 && counts.passed + counts.failed == 0);
        declined.map(|(kernel, _)| kernel.clone()).filter(|kernel| kernel != DEFAULT_KERNEL).collect()
    }

    /// What the device has, and no case reached.
    fn unreached(&self, device: &DeviceReport, options: &Options) -> Vec<String> {
        let ran = |name: &String| {
            self.kernels.iter().any(|(kernel, counts)| family(kernel) == name && counts.passed + counts.failed > 0)
        };
        let families = device.families.iter().filter(|name| options.wants(name) && !ran(name));
        let kernels = self
            .declined_everything()
            .into_iter()
            .map(|kernel| format!("the kernel {kernel} declined every case that it was offered for"));
        families.map(|name| format!("no case reached the kernel family {name}")).chain(kernels).collect()
    }

    /// Every failure, with its case's name.
    pub(crate) fn failures_mut(&mut self) -> impl Iterator<Item = (String, &mut Failure)> {
        self.records.iter_mut().flat_map(|Record { report: CaseReport { name, failures, .. }, .. }| {
            failures.iter_mut().map(|failure| (name.clone(), failure))
        })
    }

    fn conclude(&self, Record { report, passed, awaited, .. }: &Record) -> CaseReport {
        let mut report = CaseReport { kernels_passed: passed.len(), ..report.clone() };
        let unexpected = self.known.of(&report.name).iter().any(|entry| {
            let named = |kernel: &String| KnownFailures::names(entry, kernel);
            passed.iter().any(named) && !report.failures.iter().any(|failure| named(&failure.kernel))
        });
        if report.failures.iter().any(|failure| !failure.known) {
            report.status = Status::Failed;
        } else if unexpected {
            (report.status, report.reason) =
                (Status::Failed, Some("it passed, but is listed as a known failure".into()));
        } else if !report.failures.is_empty() {
            report.status = Status::KnownFailure;
        } else if *awaited != Some(0) {
            (report.status, report.reason) = (Status::NotRun, Some("the run ended first".into()));
        } else if !passed.is_empty() && (report.status != Status::NotRun || report.reason.is_none()) {
            (report.status, report.reason) = (Status::Passed, None);
        }
        report
    }

    /// The report.
    pub(crate) fn report(
        mut self,
        device: DeviceReport,
        options: &Options,
        more_problems: Vec<String>,
        time: Duration,
    ) -> Report {
        self.time("total", time);
        self.records.retain(|record| record.selected);
        let cases: Vec<_> = self.records.iter().map(|record| self.conclude(record)).collect();
        let count = |status| cases.iter().filter(|case| case.status == status).count();
        let (passed, failed) = (count(Status::Passed), count(Status::Failed));

        let mut problems = [self.problems.clone(), more_problems].concat();
        if self.records.iter().any(|record| record.awaited != Some(0)) {
            problems.push("the run ended before all its cases had run".into());
        }
        if passed + failed + count(Status::KnownFailure) == 0 {
            problems.push("no case ran".into());
        }
        self.kernels.remove(DEFAULT_KERNEL);
        if options.is_whole() {
            problems.extend(self.unreached(&device, options));
        }
        let tiers = [(!options.files.is_empty(), "files"), (options.small, "small"), (options.full, "full")];
        Report {
            success: failed == 0 && problems.is_empty(),
            passed,
            failed,
            unsupported: count(Status::Unsupported),
            not_run: count(Status::NotRun),
            known_failures: count(Status::KnownFailure),
            problems,
            version: env!("CARGO_PKG_VERSION").into(),
            tier: tiers.iter().find(|(chosen, _)| *chosen).map_or("quick", |(_, name)| name).into(),
            whole: options.cases.is_empty()
                && options.filters.is_empty()
                && options.kernels.is_empty()
                && options.shard.is_none()
                && options.max_work.is_none()
                && !options.cuts_variants(&device),
            seconds: self.seconds,
            device,
            kernels: self.kernels,
            cases,
        }
    }
}
