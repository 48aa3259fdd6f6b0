//! From a failed case to a simpler one that fails too.

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use polygemm::Result;

use super::{
    Run, family,
    pool::News,
    protocol::{Job, Task},
};
use crate::{Fault, cases};

/// How many failures are shrunk, and for how long in all.
const SHRUNK: usize = 4;
const SHRINKING: Duration = Duration::from_secs(5);

impl Run<'_> {
    /// Looks for a simpler case that fails in the same kernel, for the first failures of different families.
    pub(super) fn shrink(&mut self) -> Result<()> {
        let soon = Instant::now() + SHRINKING;
        let (deadline, mut families) = (self.deadline.map_or(soon, |deadline| deadline.min(soon)), BTreeSet::new());
        let wrong = self.tally.failures_mut().filter(|(_, failure)| !failure.crashed && !failure.known);
        for (case, failure) in
            wrong.filter(|(_, failure)| families.insert(family(&failure.kernel).to_owned())).take(SHRUNK)
        {
            let mut text = cases::description(&case).to_owned();
            let forced = failure.forced.as_ref().unwrap_or(&failure.kernel);
            loop {
                let mut tries = simpler(&text);
                tries.retain(|text| cases::parse(text).is_ok());
                let job = |text: &String| Job { case: text.clone(), task: Task::Run, kernels: vec![forced.clone()] };
                let mut found = None;
                for chunk in tries.chunks(self.pool.capacity()) {
                    self.pool.run(chunk.iter().map(job).collect(), Some(deadline), &mut |index, news| {
                        if let News::Verdict { kernel, step, fault: Some(Fault::Wrong(message)), crashed: false } = news
                            && *step.as_ref().unwrap_or(&kernel) == failure.kernel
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
                failure.shrunk = Some([message, self.options.reproduce(&self.device, &simpler, forced)]);
                text = simpler;
            }
        }
        Ok(())
    }
}

/// Descriptions that are one step simpler, the boldest first. Some may be invalid.
fn simpler(text: &str) -> Vec<String> {
    let words: Vec<_> = text.split_whitespace().collect();
    let with = |index: usize, word: String| {
        let all = words[..index].iter().copied().chain([&*word]).chain(words[index + 1..].iter().copied());
        all.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    };
    let mut steps: [Vec<String>; 3] = Default::default();
    for (index, word) in words.iter().enumerate().skip(1) {
        steps[0].push(with(index, String::new()));
        let Some((key, value)) = word.split_once('=') else { continue };
        if let Some(number) = value.parse::<u64>().ok().filter(|&number| number > 1 && key != "seed") {
            let mut smaller = vec![number / 2, (number - 1) / 16 * 16, number - number.div_ceil(8), number - 1];
            smaller.retain(|&number| number > 0);
            smaller.dedup();
            for (rank, number) in smaller.into_iter().enumerate() {
                steps[1 + rank.min(1)].push(with(index, format!("{key}={number}")));
            }
        } else if value.contains(',') {
            for dropped in value.split(',') {
                let kept: Vec<_> = value.split(',').filter(|&tag| tag != dropped).collect();
                steps[1].push(with(index, format!("{key}={}", kept.join(","))));
            }
        }
    }
    steps.concat()
}
