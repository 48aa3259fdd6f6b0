//! A run: survey the kernels, spread them over the cases, compile, test, and shrink what failed.

mod options;
mod pool;
mod protocol;
mod shrink;
mod spread;
mod worker;

use std::{num::NonZero, process::Command, thread, time::Instant};

pub use options::Options;
use polygemm::Result;
use pool::{News, Pool};
use protocol::{Job, Setup, Task};
use spread::{Entry, Spread};
pub use worker::serve;

use crate::{
    Case, DEFAULT_KERNEL, DeviceReport, Failure, Profile, Report,
    report::{KnownFailures, Tally},
};

/// The most multiply-adds for which a family named `reference…` runs beside others. It is there to be plain, not fast.
const REFERENCE_WORK: u64 = 1 << 19;
/// The most worker processes for a device that is the host: each has its own threads.
const MOST_HOST_WORKERS: usize = 8;
/// The most processes that compile for a GPU, the device memory that each is allowed, and the least work that pays for
/// opening the device again.
const MOST_COMPILERS: u64 = 16;
const COMPILER_BYTES: u64 = 2 << 30;
const VARIANTS_OF_A_COMPILER: usize = 16;
/// How many more cases a kernel gets that has declined all of its own.
const RETRIES: usize = 16;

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
    let (processes, width) = if device.host_memory { (jobs.min(MOST_HOST_WORKERS), 1) } else { (1, jobs) };
    pool.resize(processes, width);
    pool.timeout = options.timeout(&device);

    let profiles: Vec<_> = cases.iter().map(|case| case.check.profile()).collect();
    let (tally, deadline) =
        (Tally::new(&cases, &profiles, known), options.deadline.and_then(|limit| start.checked_add(limit)));
    let mut run = Run { options, cases: &cases, profiles: &profiles, device, pool, tally, observer, deadline };
    let candidates = run.survey();
    let Spread { kernels, variants } = run.spread(&candidates);
    if !run.device.host_memory {
        run.compile(variants, jobs);
        run.pool.resize(processes, width);
    }
    run.test("testing", kernels.into_iter().enumerate().collect());
    if options.is_whole() {
        run.retry_declined(&candidates);
    }
    run.shrink().unwrap_or_else(|error| run.tally.problem(error.to_string()));

    let Run { pool, tally, device, .. } = run;
    Ok(tally.report(device, options, pool.finish(), start.elapsed()))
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
                News::Verdict { kernel, step, fault, crashed } => {
                    let command = || options.reproduce(device, &cases[case].name, &kernel);
                    if let Some(failure) = tally.record(case, &kernel, step.as_deref(), fault, crashed, command) {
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
        let memory = self.memory();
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

    /// The kernels that may be forced on a case.
    fn eligible(&self, case: usize, offered: &[String]) -> Vec<String> {
        let is_reference = |kernel: &String| kernel.starts_with("reference");
        let chosen_by_hand = !self.options.cases.is_empty() || !self.options.files.is_empty();
        let too_slow =
            self.profiles[case].work > REFERENCE_WORK && !chosen_by_hand && !offered.iter().all(is_reference);
        offered
            .iter()
            .filter(|kernel| self.options.wants(kernel) && !(too_slow && is_reference(kernel)))
            .cloned()
            .collect()
    }

    fn spread(&mut self, candidates: &[Option<Vec<String>>]) -> Spread {
        let Self { options, cases, profiles, .. } = *self;
        let entry = |(case, offered): (usize, &Option<Vec<String>>)| Entry {
            group: cases[case].name.split('/').next().unwrap_or_default(),
            profile: &profiles[case],
            kernels: self.eligible(case, offered.as_deref().unwrap_or_default()),
        };
        let entries: Vec<_> = candidates.iter().enumerate().map(entry).collect();
        let prebuilt = self.device.facts.get("prebuilt").cloned().unwrap_or_default();
        let is_free = |kernel: &str| prebuilt.split(',').any(|name| name == family(kernel));
        let mut spread = if options.small {
            spread::smallest(&entries)
        } else {
            spread::within(&entries, options.variant_budget(&self.device), &is_free)
        };
        if !options.small && options.kernels.is_empty() {
            // What users get matters most, so the full tier pays for every default kernel.
            spread.complete(&entries, &|best| is_free(best) || (options.full && options.variants.is_none()));
        }

        for (case, (kernels, offered)) in spread.kernels.iter_mut().zip(candidates).enumerate() {
            let served = offered.as_ref().is_some_and(|offered| !offered.is_empty());
            if served && options.kernels.iter().any(|name| name == DEFAULT_KERNEL) {
                kernels.push(DEFAULT_KERNEL.into());
            }
            let narrowed = options.small || !options.kernels.is_empty();
            if !options.has_part(case) || (narrowed && kernels.is_empty()) {
                kernels.clear();
                self.tally.leave_out(case);
            } else if offered.is_some() && !served {
                self.tally.decline(case, "no kernel serves it");
            }
        }
        spread.variants.retain(|&(case, _)| options.has_part(case));
        spread
    }

    /// Fills the kernel cache. The vendors' compilers hold locks, so the threads of one process would mostly wait.
    fn compile(&mut self, variants: Vec<(usize, String)>, jobs: usize) {
        // Each worker's context must fit, also on a small card.
        let fitting = (self.memory() / COMPILER_BYTES).min(MOST_COMPILERS) as usize;
        let processes = (variants.len() / VARIANTS_OF_A_COMPILER).min(jobs).min(fitting).max(1);
        self.pool.resize(processes, jobs.div_ceil(processes));
        self.phase(
            "compiling",
            Task::Compile,
            variants.into_iter().map(|(case, kernel)| (case, vec![kernel])).collect(),
        );
    }

    fn memory(&self) -> u64 {
        self.device.facts.get("memory_bytes").and_then(|bytes| bytes.parse().ok()).unwrap_or(u64::MAX)
    }

    /// Forces these kernels on these cases.
    fn test(&mut self, name: &str, mut tests: Vec<(usize, Vec<String>)>) {
        tests.retain(|(_, kernels)| !kernels.is_empty());
        tests.iter().for_each(|(case, kernels)| self.tally.expect(*case, kernels));
        // In random order, a run that meets its deadline has still seen a little of everything. The slowest go first.
        fastrand::Rng::with_seed(0).shuffle(&mut tests);
        tests.sort_by_key(|&(case, _)| self.profiles[case].work < 1 << 30);
        self.phase(name, Task::Run, tests);
    }

    /// Gives each kernel that has declined all its cases some more, from all over the suite.
    fn retry_declined(&mut self, candidates: &[Option<Vec<String>>]) {
        let mut tests = Vec::new();
        for kernel in self.tally.declined_everything() {
            let offers = |case: &usize| candidates[*case].as_ref().is_some_and(|offered| offered.contains(&kernel));
            let cases: Vec<_> = (0..candidates.len()).filter(offers).collect();
            tests.extend(cases.iter().step_by(cases.len() / RETRIES + 1).map(|&case| (case, vec![kernel.clone()])));
        }
        if !tests.is_empty() {
            self.test("retrying", tests);
        }
    }
}
