//! Auto-tuning: timing a problem's kernels on made-up operands, and remembering the winner in a file.
//!
//! ```
//! use polygemm::{Device, tune::{self, Mode, Settings}, workload::{self, Case}};
//!
//! let device = Device::open("cpu")?;
//! device.set_tuning(Settings { mode: Mode::Use, results: None, ..device.tuning() });
//! let case = Case::new(&device.stream(), workload::parse(b"m,n,k,layout,in\n8,8,8,nt,f32")?[0].problem)?;
//! tune::tune(&[case.clone()], |_, outcome| println!("{outcome:?}"))?;
//! assert!(case.plan()?.explain().contains("tuned"));
//! # Ok::<(), polygemm::Error>(())
//! ```

mod key;
mod record;
mod results;
mod search;
mod settings;

use std::{
    collections::HashMap,
    sync::atomic::{AtomicU64, Ordering},
};

use key::Key;
use parking_lot::Mutex;
use polygemm_core::{Error, Result, environment, ops::Op};
use record::Recorder;
use results::{Entry, Machine};
pub use search::Outcome;
pub use settings::{Mode, Settings};

use crate::{
    Device, Stream,
    call::Step,
    plan::Prepared,
    select,
    workload::{Case, Problem, Trial},
};

/// The share of a device's memory that tuning may take in the middle of an application's work.
const ONLINE_MEMORY: f64 = 0.25;

/// Held while a problem is tuned, since timings that overlap would spoil each other.
static TURN: Mutex<()> = Mutex::new(());

/// What a device's tuner has done since its settings were last set.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// New problems that a stored result served.
    pub hits: u64,
    /// New problems that none served.
    pub misses: u64,
    /// Problems that were tuned.
    pub tuned: u64,
    /// The first thing that went wrong. Only that is a warning; the rest are logged as information.
    pub warning: Option<String>,
}

/// A device's tuner.
pub(crate) struct Tuner {
    /// Counts the changes after which kernels have to be chosen afresh.
    epoch: AtomicU64,
    state: Mutex<State>,
}

struct State {
    settings: Settings,
    /// This device's results by their buckets, once the file has been read.
    entries: Option<HashMap<String, Vec<Entry>>>,
    recorder: Recorder,
    stats: Stats,
}

impl State {
    fn new(settings: Settings) -> Self {
        Self { settings, entries: None, recorder: Recorder::default(), stats: Stats::default() }
    }

    fn warn(&mut self, message: String) {
        if self.stats.warning.is_some() {
            return log::info!("{message}");
        }
        environment::warn(self.stats.warning.insert(message));
    }

    fn entries(&mut self, device: &Device) -> &mut HashMap<String, Vec<Entry>> {
        if let Some(path) = self.settings.results.as_ref().filter(|_| self.entries.is_none()) {
            let (entries, trouble) = results::load(path, &Machine::name_of(device));
            trouble.into_iter().for_each(|trouble| self.warn(trouble));
            let buckets = self.entries.insert(HashMap::new());
            entries.into_iter().for_each(|entry| buckets.entry(entry.key.bucket.clone()).or_default().push(entry));
        }
        self.entries.get_or_insert_default()
    }
}

impl Tuner {
    pub(crate) fn from_env() -> Result<Self> {
        Ok(Self { epoch: AtomicU64::new(0), state: Mutex::new(State::new(Settings::from_env()?)) })
    }

    #[inline]
    pub(crate) fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Acquire)
    }

    fn warn(&self, message: String) {
        self.state.lock().warn(message);
    }

    /// The stored kernel for a step, if there is one that still serves it.
    fn stored<O: Op>(&self, stream: &Stream, step: &Step<'_, O>, key: &Key) -> Result<Option<Prepared>> {
        let device = stream.device();
        let mut entries = self.state.lock().entries(device).get(&key.bucket).cloned().unwrap_or_default();
        // Only now is it worth learning the versions, which may load the vendor's libraries.
        if entries.is_empty() {
            return Ok(None);
        }
        let (machine, offers) = (Machine::of(device), select::offers(device, step.problem)?);
        entries.retain(|entry| entry.machine.hardware == machine.hardware);
        let is_exact = |entry: &Entry| entry.key == *key;
        // A result says that its kernel beats one default, so it says nothing where the default is another.
        let is_current =
            |entry: &&Entry| entry.machine == machine && offers.first().is_some_and(|it| it.config == entry.default);
        let Some(entry) = entries.iter().filter(is_current).max_by_key(|entry| is_exact(entry)) else {
            if let Some(stale) = entries.iter().find(|entry| is_exact(entry)) {
                let (then, now) = (&stale.machine.software, &machine.software);
                let change = if then == now { "another default kernel".into() } else { format!("{then}, not {now}") };
                self.warn(format!("the tuning result for {} is for {change}; tune it again", key.exact));
            }
            return Ok(None);
        };
        match Prepared::new(stream, step, &entry.kernel, false) {
            Ok(prepared) => Ok(Some(prepared.because(entry.reason(is_exact(entry))))),
            Err(fault @ Error::Backend(_)) => Err(fault),
            Err(error) => {
                if is_exact(entry) {
                    self.warn(format!("the tuned kernel for {} cannot be used: {error}", key.exact));
                }
                Ok(None)
            }
        }
    }

    /// Remembers a result, and saves it.
    fn keep(&self, device: &Device, key: &Key, outcome: &Outcome) -> Result<()> {
        let (entry, mut state) = (Entry::new(Machine::of(device), key.clone(), outcome), self.state.lock());
        let bucket = state.entries(device).entry(key.bucket.clone()).or_default();
        bucket.retain(|old| !entry.replaces(old));
        bucket.push(entry.clone());
        state.stats.tuned += 1;
        let path = state.settings.results.clone();
        drop(state);
        path.map_or(Ok(()), |path| results::save(&path, &entry))
    }

    /// Tunes a problem that an application has just met, on a stream and operands of the tuner's own.
    fn tune_online(&self, stream: &Stream, problem: Problem, key: &Key, settings: &Settings) -> Result<()> {
        stream.queue.synchronize()?;
        let case = Case::new(&stream.device().new_stream()?, problem)?;
        let outcome = search::search(&case, Trial::within(&case, ONLINE_MEMORY)?, settings.budget)?;
        for (kernel, fault) in &outcome.wrong {
            self.warn(format!("{kernel} gave a wrong result for {problem}, and was passed over: {fault}"));
        }
        self.keep(stream.device(), key, &outcome).unwrap_or_else(|error| self.warn(error.to_string()));
        Ok(())
    }

    /// The kernel for a problem that has none yet: a stored result, a fresh one, or the default.
    pub(crate) fn choose<O: Op>(&self, stream: &Stream, step: &Step<'_, O>) -> Result<Prepared> {
        let Some(problem) = key::describe(step.problem) else { return select::default_kernel(stream, step) };
        let settings = self.record(&problem);
        if settings.mode == Mode::Off {
            return select::default_kernel(stream, step);
        }
        let key = Key::of(&problem);
        if let Some(prepared) = self.stored(stream, step, &key)? {
            self.state.lock().stats.hits += 1;
            return Ok(prepared);
        }
        self.state.lock().stats.misses += 1;
        if settings.mode == Mode::Use {
            return select::default_kernel(stream, step);
        }
        if stream.is_capturing()? {
            return select::default_kernel(stream, step).map(Prepared::until_tuned);
        }
        let _turn = TURN.lock();
        // Another thread may have tuned it meanwhile.
        let mut tuned = self.stored(stream, step, &key)?;
        if tuned.is_none() {
            match self.tune_online(stream, problem, &key, &settings) {
                Ok(()) => tuned = self.stored(stream, step, &key)?,
                Err(error) => log::info!("{problem} is not tuned: {error}"),
            }
        }
        tuned.map_or_else(|| select::default_kernel(stream, step), Ok)
    }

    /// Records a problem if the settings say so, and returns them.
    fn record(&self, problem: &Problem) -> Settings {
        let mut state = self.state.lock();
        let settings = state.settings.clone();
        if let Some(path) = &settings.record
            && let Err(error) = state.recorder.add(path, problem)
        {
            state.warn(format!("cannot record problems in {}: {error}", path.display()));
        }
        settings
    }
}

impl Device {
    /// The tuner's settings. They start as the environment gives them.
    pub fn tuning(&self) -> Settings {
        self.0.tuner.state.lock().settings.clone()
    }

    /// Replaces the tuner's settings. The results file is read again, and one-shot calls choose their kernels afresh.
    pub fn set_tuning(&self, settings: Settings) {
        *self.0.tuner.state.lock() = State::new(settings);
        self.0.tuner.epoch.fetch_add(1, Ordering::Release);
    }

    /// What the tuner has done since its settings were last set.
    pub fn tuning_stats(&self) -> Stats {
        self.0.tuner.state.lock().stats.clone()
    }
}

/// Tunes problems, whatever results there are already, and saves each winner as its device's [`Settings`] say.
///
/// `report` gets each case's position with its outcome, or with why it could not be tuned. Cases that differ only in
/// their data, such as a lookup's hit rate, share one result, which has to be no slower on any of them. The error is
/// that results cannot be saved.
pub fn tune(cases: &[Case], mut report: impl FnMut(usize, Result<Outcome>)) -> Result<()> {
    let (mut groups, mut places) = (Vec::<(Key, Vec<usize>)>::new(), HashMap::new());
    for (index, case) in cases.iter().enumerate() {
        match key::of_case(case) {
            Ok(key) => {
                let place = *places.entry((case.device().to_string(), key.exact.clone())).or_insert(groups.len());
                groups.extend((place == groups.len()).then(|| (key, Vec::new())));
                groups[place].1.push(index);
            }
            Err(error) => report(index, Err(error)),
        }
    }
    search::compile_ahead(&groups.iter().map(|(_, members)| &cases[members[0]]).collect::<Vec<_>>());
    for (key, members) in groups {
        let (device, turn) = (cases[members[0]].device(), TURN.lock());
        let outcomes = search::search_for_all(&members.iter().map(|&index| &cases[index]).collect::<Vec<_>>());
        drop(turn);
        if let Ok(outcomes) = &outcomes {
            let kept = device.0.tuner.keep(device, &key, &outcomes[0]);
            device.0.tuner.epoch.fetch_add(1, Ordering::Release);
            kept?;
        }
        for (place, index) in members.into_iter().enumerate() {
            report(index, outcomes.as_ref().map(|outcomes| outcomes[place].clone()).map_err(Error::clone));
        }
    }
    Ok(())
}
