//! Timing several contenders in turn, so that drifting clocks and temperatures touch them all alike.

use std::time::{Duration, Instant};

use polygemm_core::Result;

use crate::{Event, Stream};

/// A GPU's turn lasts at least this many microseconds, beside which the start of a graph is small.
const SHORTEST_TURN: f64 = 400.0;
/// The most calls of a GPU's turn, beyond one for each copy of the operands.
const MOST_CALLS: f64 = 256.0;
const MOST_ROUNDS: f64 = 1000.0;
/// The host's clock times this many microseconds of calls at once, or one call if that is longer.
const SHORTEST_SAMPLE: f64 = 10.0;

/// How long to time.
#[derive(Clone, Copy, Debug)]
pub struct Effort {
    /// The time to spend on each contender.
    pub each: Duration,
    /// The fewest turns that each contender gets.
    pub rounds: usize,
    /// On a CPU, what to call before each turn: the place to wait until another library's threads stop spinning.
    pub before_turn: fn(),
}

impl Effort {
    /// This many milliseconds for each contender, in at least three turns.
    pub fn millis(millis: f64) -> Self {
        Self { each: Duration::try_from_secs_f64(millis / 1e3).unwrap_or_default(), rounds: 3, before_turn: || () }
    }
}

/// The microseconds of one call in each of a contender's turns.
#[derive(Clone, Debug)]
pub struct Timing(Vec<f64>);

impl Timing {
    /// The median.
    pub fn micros(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_unstable_by(f64::total_cmp);
        (sorted[sorted.len() / 2] + sorted[(sorted.len() - 1) / 2]) / 2.0
    }

    /// Every turn's time. Turns of one number, of contenders that were timed together, were taken in one round.
    pub fn turns(&self) -> &[f64] {
        &self.0
    }
}

/// Queues a contender's call of a given number on a stream.
type Run<'a> = &'a dyn Fn(usize, &Stream, usize) -> Result<()>;

fn micros(duration: Duration) -> f64 {
    (duration.as_secs_f64() * 1e6).max(1e-3)
}

/// The host's time for each of some calls.
pub(super) fn on_host(calls: usize, mut call: impl FnMut(usize) -> Result<()>) -> Result<Timing> {
    let timed = |number| {
        let start = Instant::now();
        call(number).map(|()| micros(start.elapsed()))
    };
    (0..calls.max(1)).map(timed).collect::<Result<_>>().map(Timing)
}

/// The order of a round. Every other one runs backwards, so that nobody always follows the same contender.
fn order(contenders: usize, round: usize) -> impl Iterator<Item = usize> {
    (0..contenders).map(move |place| if round.is_multiple_of(2) { place } else { contenders - 1 - place })
}

pub(super) fn in_turn(
    stream: &Stream,
    contenders: usize,
    copies: usize,
    effort: &Effort,
    run: Run<'_>,
) -> Result<Vec<Timing>> {
    if stream.queue.link.is_asynchronous() {
        return queued(stream, contenders, copies, effort, run);
    }
    let (mut timings, rounds) = (vec![Timing(Vec::new()); contenders], effort.rounds.max(1));
    for round in 0..rounds {
        for contender in order(contenders, round) {
            (effort.before_turn)();
            let turn = host_turn(micros(effort.each) / rounds as f64, |call| run(contender, stream, call))?;
            timings[contender].0.push(turn);
        }
    }
    Ok(timings)
}

/// The median time of the calls that fit in `length` microseconds, on a device that finishes a call before it returns.
fn host_turn(length: f64, call: impl Fn(usize) -> Result<()>) -> Result<f64> {
    let (start, mut samples, mut calls, mut next) = (Instant::now(), Vec::new(), 1, 0);
    while samples.is_empty() || micros(start.elapsed()) < length {
        let sample = Instant::now();
        (next..next + calls).try_for_each(&call)?;
        let each = micros(sample.elapsed()) / calls as f64;
        samples.push(each);
        (next, calls) = (next + calls, (SHORTEST_SAMPLE / each).ceil() as usize);
    }
    // The first call wakes threads and fills caches.
    Ok(Timing(samples.split_off(usize::from(samples.len() > 1))).micros())
}

fn queued(stream: &Stream, contenders: usize, copies: usize, effort: &Effort, run: Run<'_>) -> Result<Vec<Timing>> {
    let device = stream.device();
    let calls_of = |contender, calls, stream: &Stream| (0..calls).try_for_each(|call| run(contender, stream, call));
    let mut marks = vec![stream.record()?];
    for contender in 0..contenders {
        run(contender, stream, 0)?;
        marks.push(stream.record()?);
    }
    // A lone short call is mostly launch latency, so it overstates the time: the count errs on the high side instead.
    let count = |once: f64| (SHORTEST_TURN / (once - 10.0).max(3.0)).ceil().min(MOST_CALLS) as usize;
    let calls: Vec<_> = gaps(&marks)?.into_iter().map(|once| count(once).next_multiple_of(copies)).collect();
    let capture = |contender: usize| device.capture(|stream| calls_of(contender, calls[contender], stream));
    let graphs = (0..contenders).filter(|_| device.has_graphs()).map(capture).collect::<Result<Vec<_>>>()?;

    // All rounds are queued before the first is waited for, so that the device never idles between turns.
    let rounds = |count: usize| {
        let (mut marks, mut timings) = (vec![stream.record()?], vec![Timing(Vec::new()); contenders]);
        let turns = || (0..count).flat_map(|round| order(contenders, round));
        for contender in turns() {
            match graphs.get(contender) {
                Some(graph) => graph.launch(stream)?,
                None => calls_of(contender, calls[contender], stream)?,
            }
            marks.push(stream.record()?);
        }
        turns()
            .zip(gaps(&marks)?)
            .for_each(|(contender, gap)| timings[contender].0.push(gap / calls[contender] as f64));
        Ok(timings)
    };
    // The first replay uploads a graph, so it only tells how long a round is.
    let first: Vec<Timing> = rounds(1)?;
    let round: f64 = first.iter().zip(&calls).map(|(timing, &calls)| timing.micros() * calls as f64).sum();
    let fitting = (micros(effort.each) * contenders as f64 / round).min(MOST_ROUNDS) as usize;
    rounds(fitting.max(effort.rounds).max(1))
}

/// The microseconds from each event to the next.
fn gaps(marks: &[Event]) -> Result<Vec<f64>> {
    marks.windows(2).map(|pair| pair[1].since(&pair[0]).map(micros)).collect()
}
