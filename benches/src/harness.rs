//! Checking and timing the rows of a workload.

use std::cell::Cell;

use anyhow::{Context, Result, ensure};
use polygemm::{
    Device, Error, Plan, Stream,
    workload::{Case, Contender, Effort, Problem, Row, Trial, on_all_cores},
};

use crate::{
    Candidate, Measurement, cache,
    peers::{self, Library},
};

/// A candidate that is this many times slower than the chosen kernel gets only a brief timing.
const HOPELESS: f64 = 3.0;
/// The first row first runs for this many times a contender's time.
const WARM_UP: u32 = 8;

/// Times rows on one stream, beside the peers that are installed.
pub struct Harness {
    stream: Stream,
    peers: Vec<Box<dyn Library>>,
    effort: Effort,
    /// Where the hash map runs if lookups run on a GPU.
    host: Option<Stream>,
    /// Whether the device has been brought up from its idle clocks.
    is_warm: Cell<bool>,
}

/// A row whose kernels are compiled.
pub struct Prepared {
    /// The row.
    pub row: Row,
    case: Case,
    chosen: Plan,
    /// The back end's first candidate.
    default: String,
    candidates: Vec<(String, polygemm::Result<Plan>)>,
}

impl Harness {
    /// Opens the device's peers. Each contender of each row is timed for `effort`.
    pub fn new(stream: &Stream, effort: Effort) -> Self {
        let effort = Effort { before_turn: peers::host::wait_for_quiet, ..effort };
        Self { stream: stream.clone(), peers: peers::installed(stream), effort, host: None, is_warm: Cell::new(false) }
    }

    /// Also compares a GPU's lookups with a hash map on the CPU, which takes seconds to fill.
    pub fn with_host_map(self) -> Self {
        let host = Device::open("cpu").ok().filter(|_| !self.stream.device().has_host_memory());
        Self { host: host.inspect(peers::set_threads).map(|host| host.stream()), ..self }
    }

    /// The peers' names and versions.
    pub fn peers(&self) -> Vec<String> {
        self.peers.iter().map(|peer| format!("{} {}", peer.name(), peer.version()).trim().to_owned()).collect()
    }

    /// Prepares, on all cores, each row's chosen kernel and its candidates whose names hold one of `kernels`.
    pub fn prepare(&self, rows: &[Row], kernels: &[String]) -> Result<Vec<Prepared>> {
        let stream = &self.stream;
        let cases = on_all_cores(rows, |row| Case::new(stream, row.problem).with_context(|| row.problem.to_string()));
        let cases = cases.into_iter().collect::<Result<Vec<_>>>()?;
        let mut tasks = Vec::new();
        for (index, case) in cases.iter().enumerate() {
            let mut names = case.candidates()?;
            names.retain(|name| kernels.iter().any(|text| name.contains(text)));
            tasks.extend([None].into_iter().chain(names.into_iter().map(Some)).map(|name| (index, name)));
        }
        ensure!(
            kernels.is_empty() || tasks.len() > rows.len(),
            "no row has a kernel whose name holds any of {kernels:?}"
        );
        // Neighbouring rows mostly share kernels, and threads that ask for the same one only wait for each other.
        tasks.sort_by_key(|(index, _)| index.reverse_bits());
        let plans = on_all_cores(&tasks, |(index, name)| match name {
            Some(name) => cases[*index].plan_kernel(name),
            None => cases[*index].plan(),
        });
        let mut candidates = vec![Vec::new(); rows.len()];
        for ((index, name), plan) in tasks.into_iter().zip(plans) {
            candidates[index].extend(name.map(|name| (name, plan)));
        }
        let prepared = rows.iter().zip(cases).zip(candidates).map(|((row, case), mut candidates)| {
            let chosen = case.plan().with_context(|| row.problem.to_string())?;
            let default = case.candidates()?.swap_remove(0);
            if chosen.kernel() != default && candidates.iter().all(|(name, _)| *name != default) {
                candidates.extend(case.plan_kernel(&default).ok().map(|plan| (default.clone(), Ok(plan))));
            }
            Ok(Prepared { row: row.clone(), case, chosen, default, candidates })
        });
        prepared.collect()
    }

    /// Checks and times a row. The result is `None` if its operands do not fit on the device.
    pub fn measure(&self, prepared: &Prepared) -> Result<Option<Measurement>> {
        let Prepared { row, case, chosen, default, .. } = prepared;
        let trial = &mut match Trial::new(case) {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            trial => trial?,
        };
        let mut result = Measurement::new(row, chosen.kernel());
        let fault = trial.check(Contender::OneShot).with_context(|| chosen.kernel().to_owned())?;
        let peers = self.checked_peers(&row.problem, trial, &mut result.notes);
        let hopeful = screen(prepared, trial, &mut result.candidates)?;
        let cached = through_cache(&row.problem, trial)?;

        if !self.is_warm.replace(true) {
            trial.time(&[Contender::OneShot], &Effort { each: WARM_UP * self.effort.each, ..self.effort })?;
        }

        // The first peer runs twice in each round: the gap between its two times is the noise.
        let mut contenders = vec![Contender::OneShot];
        contenders.extend(peers.iter().chain(peers.first()).map(|(_, peer)| Contender::Peer(peer)));
        contenders.extend(hopeful.iter().map(|(_, plan)| Contender::Plan(plan)));
        contenders.extend(cached.as_ref().map(|(call, _)| Contender::Peer(call)));
        let timings = trial.time(&contenders, &self.effort)?;
        let mut times = timings.iter().map(|timing| timing.micros());
        result.micros = times.next().unwrap_or_default();
        result.peers = peers.iter().zip(&mut times).map(|((name, _), micros)| ((*name).to_owned(), micros)).collect();
        result.noise = peers.first().and_then(|(name, _)| Some((times.next()? / result.peers[*name] - 1.0).abs()));
        for ((index, plan), micros) in hopeful.into_iter().zip(&mut times) {
            result.candidates[index].micros = Some(micros);
            // A second check finds the kernels that leave their workspace dirty.
            result.candidates[index].fault = trial.check(Contender::Plan(plan))?;
        }
        let untuned = result.candidates.iter().find(|it| it.kernel == *default && chosen.kernel() != default);
        result.default_micros = untuned.and_then(|candidate| candidate.micros);
        result.candidates.extend(cached.map(|(_, fault)| Candidate {
            kernel: cache::NAME.into(),
            micros: times.next(),
            fault,
        }));
        result.fault = fault.or(trial.check(Contender::OneShot)?);
        result.verified = result.fault.is_none();
        result.peers.extend(self.time_host_map(&row.problem)?.map(|micros| ("cpu-map".to_owned(), micros)));
        result.ratio = result.best_peer().map(|(_, micros)| micros / result.micros);
        if !self.stream.device().has_host_memory() {
            let calls = (1000.0 / result.micros).clamp(3.0, 32.0) as usize;
            result.host_micros = Some(trial.time_host(Contender::OneShot, calls)?.micros());
            for (name, peer) in &peers {
                let micros = trial.time_host(Contender::Peer(peer), calls)?.micros();
                result.peer_host_micros.insert((*name).to_owned(), micros);
            }
        }
        Ok(Some(result))
    }

    fn time_host_map(&self, problem: &Problem) -> Result<Option<f64>> {
        let Some((host, map)) = self.host.as_ref().zip(peers::HashMap.prepare(problem)) else { return Ok(None) };
        let mut trial = match Trial::new(&Case::new(host, *problem)?) {
            Err(Error::OutOfMemory(_)) => return Ok(None),
            trial => trial?,
        };
        let is_right = trial.check(Contender::Peer(&map)).is_ok_and(|fault| fault.is_none());
        Ok(is_right
            .then(|| trial.time(&[Contender::Peer(&map)], &self.effort))
            .transpose()?
            .map(|times| times[0].micros()))
    }

    /// The peers that serve a problem and get it right.
    fn checked_peers(
        &self,
        problem: &Problem,
        trial: &mut Trial,
        notes: &mut Vec<String>,
    ) -> Vec<(&str, peers::Call<'_>)> {
        let offered = self.peers.iter().filter_map(|library| Some((library.name(), library.prepare(problem)?)));
        let right = |(name, call): &(&str, peers::Call<'_>)| {
            let fault = trial.check(Contender::Peer(call)).unwrap_or_else(|error| Some(error.to_string()));
            fault.map(|fault| notes.push(format!("{name} is left out: {fault}"))).is_none()
        };
        offered.filter(right).collect()
    }
}

/// A lookup through an embedding cache, and the result of its check, if the device has the room and the kernels for one.
fn through_cache(problem: &Problem, trial: &mut Trial) -> Result<Option<(peers::Call<'static>, Option<String>)>> {
    let &Problem::Lookup(lookup) = problem else { return Ok(None) };
    let call = cache::lookups(lookup);
    match trial.check(Contender::Peer(&call)) {
        Err(Error::OutOfMemory(_) | Error::Unsupported(_)) => Ok(None),
        checked => Ok(Some((call, checked.context(cache::NAME)?))),
    }
}

/// Checks a row's candidates and times each briefly. Returns those that are worth timing well, with their places.
fn screen<'a>(
    prepared: &'a Prepared,
    trial: &mut Trial,
    results: &mut Vec<Candidate>,
) -> Result<Vec<(usize, &'a Plan)>> {
    let mut right = Vec::new();
    for (kernel, plan) in &prepared.candidates {
        let mut result = Candidate { kernel: kernel.clone(), micros: None, fault: None };
        match plan {
            // A back end may offer more than it can prepare, such as a vendor's heuristic's tenth choice.
            Err(Error::Unsupported(_)) => continue,
            Err(error) => result.fault = Some(error.to_string()),
            Ok(plan) => {
                result.fault = trial.check(Contender::Plan(plan)).with_context(|| kernel.clone())?;
                right.extend(result.fault.is_none().then_some((results.len(), plan)));
            }
        }
        results.push(result);
    }
    if !right.is_empty() {
        let chosen = trial.glance(Contender::OneShot)?;
        for &(index, plan) in &right {
            results[index].micros = Some(trial.glance(Contender::Plan(plan))?);
        }
        // A glance at a short kernel is mostly launch latency.
        right.retain(|&(index, _)| results[index].micros.is_some_and(|micros| micros < HOPELESS * chosen + 100.0));
    }
    Ok(right)
}
