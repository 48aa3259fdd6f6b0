//! Finding a problem's fastest kernel within a time budget.
//!
//! A wave of candidates is compiled, checked and timed briefly. The next wave is the untried neighbours of the
//! leaders. The last leader then has to beat the default in fresh rounds, which its luck so far cannot sway.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use polygemm_core::{Error, Offer, Result, ops::Op, rank};

use crate::{
    Plan, Stream,
    call::{List, Step, Visitor},
    plan::Prepared,
    workload::{Case, Contender, Effort, Timing, Trial, on_all_cores},
};

/// The most candidates of a wave. The first also has the best guess of every family.
const WAVE: usize = 16;
/// A candidate whose first call takes this many times the best's is dropped.
const HOPELESS: f64 = 1.6;
/// The microseconds that a single call's time may be off by.
const JITTER: f64 = 20.0;
/// Kernels within this factor of the best stay in the race, and have their neighbours tried.
const CLOSE: f64 = 1.1;
const LEADERS: usize = 3;
/// A winner takes at most this share of the default's time,
const MARGIN: f64 = 0.98;
/// and is faster in at least this share of the rounds. By chance, 12 of 15 happens once in 57 times.
const AGREEMENT: f64 = 0.8;
/// A search drives a card to its power limit, and a shared processor has spells of noise. Both reorder close kernels,
/// and are mostly over after this long.
const REST: Duration = Duration::from_millis(200);
/// A lead of more than this factor is not lost by resting.
const SAFE_LEAD: f64 = 1.2;
const BRIEF_ROUNDS: usize = 3;
/// The fewest and the most.
const FINAL_ROUNDS: [usize; 2] = [5, 15];
/// The turns that a timing takes beyond its rounds, to warm up and to size them.
const EXTRA_TURNS: usize = 2;
/// About how many microseconds a turn takes at the least.
const TURN: f64 = 1000.0;

/// How tuning one problem ended. Times are microseconds for one call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The winner, which is the default unless another beat it by more than the noise.
    pub kernel: String,
    /// Its time.
    pub micros: f64,
    /// The first of the back end's candidates that works.
    pub default: String,
    /// Its time.
    pub default_micros: f64,
    /// How many kernels were run.
    pub tried: usize,
    /// The kernels that gave a wrong result, with what was wrong.
    pub wrong: Vec<(String, String)>,
    /// The time that checking and timing took.
    pub spent: Duration,
    pub(super) first_candidate: String,
}

/// Prepares a kernel as it would be for use, the back end's own checks included.
struct Prepare<'a>(&'a str);

impl Visitor for Prepare<'_> {
    type Output = Plan;

    fn nothing(self) -> Result<Plan> {
        Ok(Plan(None))
    }

    fn step<O: Op>(self, stream: &Stream, step: &Step<'_, O>) -> Result<Plan> {
        Ok(Plan(Some(Arc::new(Prepared::new(stream, step, self.0, false)?))))
    }
}

fn effort(rounds: usize) -> Effort {
    Effort { rounds, ..Effort::millis(rounds as f64 * TURN / 1e3) }
}

fn family(name: &str) -> &str {
    name.split(':').next().unwrap_or(name)
}

/// How many settings two kernels of one family differ in. Kernels of different families are far apart.
fn distance(one: &str, other: &str) -> usize {
    let settings = |name| str::split(name, [':', ',']).skip(1);
    let missing = |from, to| settings(from).filter(|setting| !settings(to).any(|it| it == *setting)).count();
    if family(one) == family(other) { missing(one, other).max(missing(other, one)) } else { usize::MAX }
}

/// The best guesses, and that of every family, by their places.
fn first_wave(offers: &[Offer<String>]) -> Vec<usize> {
    let mut families = foldhash::HashSet::default();
    (0..offers.len()).filter(|&place| families.insert(family(&offers[place].config)) | (place < WAVE)).collect()
}

/// Compiles the first waves of many problems together, which keeps more cores busy than one wave can.
pub(super) fn compile_ahead(cases: &[&Case]) {
    let mut tasks = Vec::new();
    for (index, case) in cases.iter().enumerate().filter(|(_, case)| !case.device().has_host_memory()) {
        let offers = case.visit(List).unwrap_or_default();
        tasks.extend(
            first_wave(&offers).into_iter().map(|place| (index.reverse_bits(), case, offers[place].config.clone())),
        );
    }
    // Neighbouring problems mostly share kernels, and threads that ask for the same one only wait for each other.
    tasks.sort_by_key(|(order, ..)| *order);
    on_all_cores(&tasks, |(_, case, name)| case.visit(Prepare(name)).is_ok());
}

/// A kernel that gave the right result.
#[derive(Clone)]
struct Runner {
    plan: Plan,
    /// The time of a single call, and the best estimate so far.
    glance: f64,
    micros: f64,
}

struct Search<'a> {
    case: &'a Case,
    trial: Trial,
    offers: Vec<Offer<String>>,
    /// The places of the candidates that have not been looked at.
    untried: Vec<usize>,
    /// When the search began, moved on by the time spent compiling.
    start: Instant,
    budget: Duration,
    tried: usize,
    wrong: Vec<(String, String)>,
}

impl Search<'_> {
    fn micros_left(&self) -> f64 {
        self.budget.saturating_sub(self.start.elapsed()).as_secs_f64() * 1e6
    }

    fn prepare(&mut self, places: &[usize]) -> Vec<Result<Plan>> {
        let (start, case, offers) = (Instant::now(), self.case, &self.offers);
        let plans = on_all_cores(places, |&place| case.visit(Prepare(&offers[place].config)));
        self.untried.retain(|place| !places.contains(place));
        self.start += start.elapsed();
        plans
    }

    fn is_right(&mut self, plan: &Plan) -> Result<bool> {
        let fault = self.trial.check(Contender::Plan(plan))?;
        Ok(fault.map(|fault| self.wrong.push((plan.kernel().to_owned(), fault))).is_none())
    }

    /// Checks a kernel and times one call. A kernel that cannot be prepared or launched is no error of the search's.
    fn admit(&mut self, plan: Result<Plan>) -> Option<Runner> {
        let run = |plan: Plan| {
            self.tried += 1;
            let glance = self.is_right(&plan)?.then(|| self.trial.glance(Contender::Plan(&plan))).transpose()?;
            Ok(glance.map(|glance| Runner { plan, glance, micros: glance }))
        };
        plan.and_then(run).inspect_err(|error| log::debug!("a candidate is passed over: {error}")).ok()?
    }

    /// The first candidate that works, with its rank.
    fn default(&mut self) -> Result<(Runner, i32)> {
        for place in 0..self.offers.len() {
            if let Some(runner) = self.prepare(&[place]).pop().and_then(|plan| self.admit(plan)) {
                return Ok((runner, self.offers[place].rank));
            }
        }
        Err(Error::Backend(format!("no kernel gave the right result for {}: {:?}", self.case.problem(), self.wrong)))
    }

    /// Runs a wave against the leaders. Returns whether the budget allowed all of it.
    fn race(&mut self, wave: &[usize], leaders: &mut Vec<Runner>, default_rank: i32) -> Result<bool> {
        let (best, known, mut is_whole) = (leaders[0].clone(), leaders.len(), true);
        let turns = |count: usize| count as f64 * best.glance.max(TURN);
        for (&place, plan) in wave.iter().zip(self.prepare(wave)) {
            // A call cannot be stopped, so a kernel that is known to be slow runs only if there is time for that.
            let slowdown = match self.offers[place].rank {
                rank if rank >= default_rank || rank > rank::PORTABLE => 2.0,
                rank::PORTABLE => 200.0,
                _ => 20_000.0,
            };
            let owed =
                turns((BRIEF_ROUNDS + EXTRA_TURNS) * (leaders.len() + 1) + 2 * (FINAL_ROUNDS[0] + EXTRA_TURNS) + 2);
            if self.micros_left() < owed {
                is_whole = false;
                break;
            }
            if self.micros_left() > owed + 2.0 * slowdown * best.glance {
                let fastest = leaders.iter().map(|runner| runner.glance).fold(f64::MAX, f64::min);
                leaders.extend(self.admit(plan).and_then(|runner| self.unless_hopeless(runner, fastest)));
            }
        }
        if leaders.len() > known {
            let contenders: Vec<_> = leaders.iter().map(|runner| Contender::Plan(&runner.plan)).collect();
            let timings = self.trial.time(&contenders, &effort(BRIEF_ROUNDS))?;
            leaders.iter_mut().zip(timings).for_each(|(runner, timing)| runner.micros = timing.micros());
            leaders.sort_by(|one, other| one.micros.total_cmp(&other.micros));
            let limit = CLOSE * leaders[0].micros;
            leaders.retain(|runner| runner.micros <= limit);
            leaders.truncate(LEADERS);
        }
        Ok(is_whole)
    }

    /// One slow call may be the fault of another process, so a kernel gets a second if that is cheap.
    fn unless_hopeless(&mut self, mut runner: Runner, fastest: f64) -> Option<Runner> {
        let limit = HOPELESS * fastest + JITTER;
        if runner.glance > limit && 50.0 * runner.glance < self.micros_left() {
            runner.glance = self.trial.glance(Contender::Plan(&runner.plan)).ok()?;
        }
        (runner.glance <= limit).then_some(runner)
    }

    /// The untried candidates that are nearest to a leader, if they differ from it in at most two settings.
    fn neighbours(&self, leaders: &[Runner]) -> Vec<usize> {
        let nearest =
            |place: usize| leaders.iter().map(|it| distance(it.plan.kernel(), &self.offers[place].config)).min();
        let within = |steps| self.untried.iter().copied().filter(move |&place| nearest(place) <= Some(steps));
        within(if within(1).next().is_some() { 1 } else { 2 }).take(WAVE).collect()
    }

    /// Times kernels in fresh rounds: as many as the budget allows, within limits.
    fn finals(&mut self, runners: &[&Runner]) -> Result<Vec<Timing>> {
        let round: f64 = runners.iter().map(|runner| runner.micros.max(TURN)).sum();
        let rounds = ((self.micros_left() / round / 2.0) as usize).clamp(FINAL_ROUNDS[0], FINAL_ROUNDS[1]);
        let contenders: Vec<_> = runners.iter().map(|runner| Contender::Plan(&runner.plan)).collect();
        self.trial.time(&contenders, &effort(rounds))
    }

    /// Whether a winner is also ahead on a device that has rested, as one has between an application's bursts of work.
    fn leads_after_rest(&mut self, winner: &Runner, default: &Runner) -> Result<bool> {
        thread::sleep(REST.min(self.budget / 3));
        let contenders = [winner, default].map(|runner| Contender::Plan(&runner.plan));
        let timings = self.trial.time(&contenders, &effort(BRIEF_ROUNDS))?;
        Ok(timings[0].micros() < timings[1].micros())
    }
}

/// Whether a challenger beats the default by more than the noise, going by the rounds that they shared.
fn beats(challenger: &Timing, default: &Timing) -> bool {
    let wins = challenger.turns().iter().zip(default.turns()).filter(|(ours, theirs)| ours < theirs).count();
    challenger.micros() < MARGIN * default.micros() && wins as f64 >= AGREEMENT * default.turns().len() as f64
}

pub(super) fn search(case: &Case, trial: Trial, budget: Duration) -> Result<Outcome> {
    let offers = case.visit(List)?;
    let (untried, start) = ((0..offers.len()).collect(), Instant::now());
    let mut search = Search { case, trial, offers, untried, start, budget, tried: 0, wrong: Vec::new() };
    let (default, rank) = search.default()?;
    let (mut leaders, mut wave) = (vec![default.clone()], first_wave(&search.offers));
    wave.retain(|place| search.untried.contains(place));
    let mut idle_waves = 0;
    while !wave.is_empty() && idle_waves < 2 {
        let leader = leaders[0].plan.kernel().to_owned();
        if !search.race(&wave, &mut leaders, rank)? {
            break;
        }
        idle_waves = if leaders[0].plan.kernel() == leader { idle_waves + 1 } else { 0 };
        wave = search.neighbours(&leaders);
    }

    let is_default = |runner: &Runner| runner.plan.kernel() == default.plan.kernel();
    let micros = leaders.iter().find(|runner| is_default(runner)).map_or(default.micros, |runner| runner.micros);
    let (mut winner, mut times) = (&default, [micros; 2]);
    leaders.retain(|runner| !is_default(runner));
    let affordable = search.micros_left() / micros.max(TURN) / (FINAL_ROUNDS[0] + EXTRA_TURNS + 1) as f64;
    leaders.truncate((affordable as usize).max(2) - 1);
    if !leaders.is_empty() {
        let timings = search.finals(&[&default].into_iter().chain(&leaders).collect::<Vec<_>>())?;
        times = [timings[0].micros(); 2];
        for (runner, timing) in leaders.iter().zip(&timings[1..]) {
            // The second check finds a kernel that is right only on its first call.
            if beats(timing, &timings[0]) && timing.micros() < times[0] && search.is_right(&runner.plan)? {
                (winner, times[0]) = (runner, timing.micros());
            }
        }
    }
    let is_close = !is_default(winner) && times[1] < SAFE_LEAD * times[0];
    if is_close && !search.leads_after_rest(winner, &default)? {
        (winner, times[0]) = (&default, times[1]);
    }
    Ok(Outcome {
        kernel: winner.plan.kernel().to_owned(),
        micros: times[0],
        default: default.plan.kernel().to_owned(),
        default_micros: times[1],
        tried: search.tried,
        spent: search.start.elapsed(),
        wrong: search.wrong,
        first_candidate: search.offers.swap_remove(0).config,
    })
}

/// Searches on the first of some cases that share a key. If the winner loses on another, the default stays.
pub(super) fn search_for_all(cases: &[&Case]) -> Result<Vec<Outcome>> {
    let first = search(cases[0], Trial::new(cases[0])?, cases[0].device().tuning().budget)?;
    let (mut outcomes, mut holds) = (vec![first.clone()], true);
    for case in &cases[1..] {
        if case.problem() == cases[0].problem() {
            outcomes.push(Outcome { tried: 0, spent: Duration::ZERO, ..first.clone() });
            continue;
        }
        let plans = [case.visit(Prepare(&first.kernel))?, case.visit(Prepare(&first.default))?];
        let (mut trial, contenders, start) = (Trial::new(case)?, plans.each_ref().map(Contender::Plan), Instant::now());
        let mut wrong = Vec::new();
        for plan in &plans {
            wrong.extend(trial.check(Contender::Plan(plan))?.map(|fault| (plan.kernel().to_owned(), fault)));
        }
        let timings = trial.time(&contenders, &effort(FINAL_ROUNDS[1]))?;
        let (micros, default_micros) = (timings[0].micros(), timings[1].micros());
        holds &= MARGIN * micros <= default_micros && wrong.iter().all(|(kernel, _)| *kernel != first.kernel);
        outcomes.push(Outcome { micros, default_micros, tried: 2, wrong, spent: start.elapsed(), ..first.clone() });
    }
    for outcome in outcomes.iter_mut().filter(|outcome| !holds || outcome.kernel == outcome.default) {
        (outcome.kernel, outcome.micros) = (outcome.default.clone(), outcome.default_micros);
    }
    Ok(outcomes)
}
