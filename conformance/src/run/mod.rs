//! A run: survey the kernels, spread them over the cases, compile, test, and shrink what failed.

mod options;
mod pool;
mod protocol;
mod spread;
mod worker;

use std::{
    collections::BTreeSet,
    num::NonZero,
    process::Command,
    thread,
    time::{Duration, Instant},
};

pub use options::Options;
use polygemm::Result;
use pool::{News, Pool};
use protocol::{Job, Setup, Task};
use spread::{Entry, Spread};
pub use worker::serve;

use crate::{
    Case, DEFAULT_KERNEL, DeviceReport, Failure, Fault, Profile, Report, cases,
    report::{KnownFailures, Tally},
    words,
};

/// The most multiply-adds for which a family named `reference…` runs beside others. It is there to be plain, not fast.
const REFERENCE_WORK: u64 = 1 << 19;
/// The most worker processes for a device that is the host: each has its own threads.
const MOST_HOST_WORKERS: usize = 8;
/// How many failures are shrunk, and for how long in all.
const SHRUNK: usize = 4;
const SHRINKING: Duration = Duration::from_secs(5);

/// Hears how a run is going.
pub trait Observer {
    /// The device has opened.
    fn opened(&mut self, _device: &DeviceReport) {}
    /// A phase of that many steps starts.
    fn phase(&mut self, _name: &str, _steps: usize) {}
    /// A step is done.
    fn step(&mut self) {}
    /// A kernel has failed a case.
    fn failed(&mut self, _case: &str, _failure: &Failure) {}
}

impl Observer for () {}

/// A kernel's name up to its colon.
pub(crate) fn family(kernel: &str) -> &str {
    kernel.split_once(':').map_or(kernel, |(family, _)| family)
}

/// Runs the suite. `worker` gives the command of a process that calls [`serve`].
///
/// # Errors
///
/// If a file or an option is bad, or the device does not open. A failed case is no error: see [`Report::success`].
pub fn run(options: &Options, worker: &dyn Fn() -> Command, observer: &mut dyn Observer) -> Result<Report> {
    let start = Instant::now();
    let (cases, known) = (options.cases()?, KnownFailures::read(options.known_failures.as_deref())?);
    let setup =
        Setup { full: options.full || !options.cases.is_empty(), files: options.files.clone(), tight: options.tight };
    let (mut pool, device) = Pool::start(worker, setup)?;
    observer.opened(&device);
    let jobs = options.jobs.or(thread::available_parallelism().ok()).map_or(1, NonZero::get);
    (pool.processes, pool.width) = if device.host_memory { (jobs.min(MOST_HOST_WORKERS), 1) } else { (1, jobs) };
    pool.timeout = options.timeout(&device);

    let profiles: Vec<_> = cases.iter().map(|case| case.check.profile()).collect();
    let (tally, deadline) =
        (Tally::new(&cases, &profiles, known), options.deadline.and_then(|limit| start.checked_add(limit)));
    let mut run = Run { options, cases: &cases, profiles: &profiles, device, pool, tally, observer, deadline };
    let candidates = run.survey();
    let Spread { kernels, variants } = run.spread(candidates);
    if !run.device.host_memory {
        run.phase(
            "compiling",
            Task::Compile,
            variants.into_iter().map(|(case, kernel)| (case, vec![kernel])).collect(),
        );
    }
    let mut tests: Vec<_> = kernels.into_iter().enumerate().filter(|(_, kernels)| !kernels.is_empty()).collect();
    tests.iter().for_each(|(case, kernels)| run.tally.expect(*case, kernels));
    // In random order, a run that meets its deadline has still seen a little of everything. The slowest go first.
    fastrand::Rng::with_seed(0).shuffle(&mut tests);
    tests.sort_by_key(|&(case, _)| profiles[case].work < 1 << 30);
    run.phase("testing", Task::Run, tests);
    run.shrink().unwrap_or_else(|error| run.tally.problem(error.to_string()));

    let Run { pool, tally, device, .. } = run;
    let required: Vec<_> =
        device.families.iter().filter(|family| options.is_whole() && options.wants(family)).cloned().collect();
    Ok(tally.report(device, options, &required, pool.finish(), start.elapsed()))
}

struct Run<'a> {
    options: &'a Options,
    cases: &'a [Case],
    profiles: &'a [Profile],
    device: DeviceReport,
    pool: Pool<'a>,
    tally: Tally,
    observer: &'a mut dyn Observer,
    deadline: Option<Instant>,
}

impl Run<'_> {
    /// Does one task for cases with their kernels, and returns the candidates that it heard of for each case.
    fn phase(&mut self, name: &str, task: Task, work: Vec<(usize, Vec<String>)>) -> Vec<Option<Vec<String>>> {
        let Self { options, cases, device, pool, tally, observer, deadline, .. } = self;
        observer.phase(name, work.iter().map(|(_, kernels)| kernels.len().max(1)).sum());
        let (start, mut candidates) = (Instant::now(), vec![None; cases.len()]);
        let (indices, jobs): (Vec<_>, _) = work
            .into_iter()
            .map(|(case, kernels)| (case, Job { case: cases[case].name.clone(), task, kernels }))
            .unzip();
        let ran = pool.run(jobs, *deadline, &mut |job, news| {
            let case = indices[job];
            match news {
                News::Reached(kernel) => return tally.reach(&kernel),
                News::Candidates(names) => candidates[case] = Some(names),
                // The test itself will meet the same error, and can judge it.
                News::Verdict { crashed: false, .. } if task == Task::Compile => {}
                News::Verdict { kernel, fault, crashed } => {
                    let command = || options.reproduce(device, &cases[case].name, &kernel);
                    if let Some(failure) = tally.record(case, &kernel, fault, crashed, command) {
                        observer.failed(&cases[case].name, failure);
                    }
                }
            }
            observer.step();
        });
        tally.time(name, start.elapsed());
        // What has been learnt so far is still worth a report.
        ran.unwrap_or_else(|error| {
            tally.problem(error.to_string());
            *deadline = Some(start);
        });
        candidates
    }

    /// The candidates of each case that the device can bear.
    fn survey(&mut self) -> Vec<Option<Vec<String>>> {
        let limit = self.options.work_limit(&self.device);
        let memory = self.device.facts.get("memory_bytes").and_then(|bytes| bytes.parse().ok()).unwrap_or(u64::MAX);
        let mut bearable = Vec::new();
        for (case, Profile { work, bytes, .. }) in self.profiles.iter().enumerate() {
            if *work > limit {
                self.tally.skip(case, format!("it takes more than {limit} multiply-adds"));
            } else if *bytes > memory / 2 && !self.device.host_memory {
                self.tally.skip(case, format!("it takes {bytes} bytes, more than half of the device's memory"));
            } else {
                bearable.push((case, Vec::new()));
            }
        }
        self.phase("listing kernels", Task::Survey, bearable)
    }

    fn spread(&mut self, candidates: Vec<Option<Vec<String>>>) -> Spread {
        let Self { options, cases, profiles, .. } = *self;
        let entry = |(case, names): (usize, &Option<Vec<String>>)| {
            let mut kernels = names.clone().unwrap_or_default();
            let is_reference = |kernel: &String| kernel.starts_with("reference");
            if profiles[case].work > REFERENCE_WORK
                && options.cases.is_empty()
                && options.files.is_empty()
                && !kernels.iter().all(is_reference)
            {
                kernels.retain(|kernel| !is_reference(kernel));
            }
            kernels.retain(|kernel| options.wants(kernel));
            Entry { group: cases[case].name.split('/').next().unwrap_or_default(), profile: &profiles[case], kernels }
        };
        let entries: Vec<_> = candidates.iter().enumerate().map(entry).collect();
        let mut spread = if options.small {
            spread::smallest(&entries)
        } else {
            spread::within(&entries, options.variant_budget(&self.device))
        };

        for (case, (kernels, offered)) in spread.kernels.iter_mut().zip(&candidates).enumerate() {
            let offered = offered.as_deref();
            if !options.small
                && options.wants(DEFAULT_KERNEL)
                && let Some(offered @ [best, ..]) = offered
            {
                // The last candidate is the general one, which has few variants. With it, every case runs.
                let general = entries[case].kernels.last().filter(|last| !kernels.contains(last));
                kernels.extend(general.cloned());
                // Where it costs no compilation, the library's own choice is tested too.
                if (kernels.contains(best) || !options.kernels.is_empty()) && !offered.contains(&DEFAULT_KERNEL.into())
                {
                    kernels.push(DEFAULT_KERNEL.into());
                }
            }
            let narrowed = options.small || !options.kernels.is_empty();
            if !options.has_part(case) || (narrowed && kernels.is_empty()) {
                kernels.clear();
                self.tally.leave_out(case);
            } else if offered == Some(&[]) {
                self.tally.decline(case, "no kernel serves it");
            }
        }
        if options.shard.is_some() {
            spread.variants.retain(|&(case, _)| options.has_part(case));
        }
        spread
    }

    /// Looks for a simpler case that fails in the same kernel, for the first failures of different families.
    fn shrink(&mut self) -> Result<()> {
        let soon = Instant::now() + SHRINKING;
        let (deadline, mut families) = (self.deadline.map_or(soon, |deadline| deadline.min(soon)), BTreeSet::new());
        let wrong = self.tally.failures_mut().filter(|(_, failure)| !failure.crashed && !failure.known);
        for (case, failure) in
            wrong.filter(|(_, failure)| families.insert(family(&failure.kernel).to_owned())).take(SHRUNK)
        {
            let mut text = cases::description(&case).to_owned();
            loop {
                let mut tries = words::simpler(&text);
                tries.retain(|text| cases::parse(text).is_ok());
                let job =
                    |text: &String| Job { case: text.clone(), task: Task::Run, kernels: vec![failure.kernel.clone()] };
                let mut found = None;
                for chunk in tries.chunks(self.pool.processes * self.pool.width) {
                    self.pool.run(chunk.iter().map(job).collect(), Some(deadline), &mut |index, news| {
                        if let News::Verdict { fault: Some(Fault::Wrong(message)), crashed: false, .. } = news
                            && found.as_ref().is_none_or(|(first, _, _)| index < *first)
                        {
                            found = Some((index, chunk[index].clone(), message));
                        }
                    })?;
                    if found.is_some() || Instant::now() > deadline {
                        break;
                    }
                }
                let Some((_, simpler, message)) = found else { break };
                failure.shrunk = Some([message, self.options.reproduce(&self.device, &simpler, &failure.kernel)]);
                text = simpler;
            }
        }
        Ok(())
    }
}
