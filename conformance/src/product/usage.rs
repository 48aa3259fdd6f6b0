//! The ways in which a kernel is called.

use std::{sync::Barrier, thread};

use polygemm::{Call, Plan, Stream};

use super::staged::Staged;
use crate::{
    DEFAULT_KERNEL, Fault,
    check::{plan, require},
};

/// Tests the named kernel on copies of one product, which have different values.
pub(super) type Test = fn(&mut [Staged<'_>], &Stream, &str) -> Result<(), Fault>;

const ROUNDS: usize = 3;

/// The default kernel goes the way that most users' calls do, without a plan.
fn launch(call: &mut dyn Call, stream: &Stream, plan: Option<&Plan>) -> polygemm::Result<()> {
    match plan {
        Some(plan) => call.run_plan(plan, stream),
        None => call.run(stream),
    }
}

/// One call on a fresh output.
fn once(staged: &Staged<'_>, call: &mut dyn Call, stream: &Stream, plan: Option<&Plan>) -> Result<Vec<u8>, Fault> {
    staged.out().reset(stream)?;
    launch(call, stream, plan)
        .map_err(|error| if plan.is_some() { error.into() } else { Fault::from_planning(error) })?;
    staged.out().download(stream)
}

fn forced(staged: &Staged<'_>, stream: &Stream, kernel: &str) -> Result<Option<Plan>, Fault> {
    (kernel != DEFAULT_KERNEL).then(|| staged.with_call(stream, |call| plan(call, stream, kernel))).transpose()
}

/// Two calls, which must give the same bits.
pub(super) fn twice(copies: &mut [Staged<'_>], stream: &Stream, kernel: &str) -> Result<(), Fault> {
    let staged = &mut copies[0];
    let plan = forced(staged, stream, kernel)?;
    let [first, second] = staged.with_call(stream, |call| {
        Ok([once(staged, call, stream, plan.as_ref())?, once(staged, call, stream, plan.as_ref())?])
    })?;
    let repeated = staged.out().check_repeat(&first, &second);
    staged.judge(stream, first).and(repeated)
}

/// One plan in several threads at once. Two share a stream, and with it a workspace; the others have their own.
pub(super) fn from_threads(copies: &mut [Staged<'_>], stream: &Stream, kernel: &str) -> Result<(), Fault> {
    let (plan, start) = (forced(&copies[0], stream, kernel)?, Barrier::new(copies.len()));
    let work = |index: usize, staged: &mut Staged<'_>| {
        start.wait();
        let stream = &if index < 2 { stream.clone() } else { stream.device().new_stream()? };
        let round = |call: &mut dyn Call| (0..ROUNDS).map(|_| once(staged, call, stream, plan.as_ref())).collect();
        let images: Vec<_> = staged.with_call(stream, round)?;
        images.iter().try_for_each(|image| staged.out().check_repeat(&images[0], image))?;
        images.into_iter().take(1).try_for_each(|image| staged.judge(stream, image))
    };
    let verdicts: Vec<Result<(), Fault>> = thread::scope(|scope| {
        let threads: Vec<_> =
            copies.iter_mut().enumerate().map(|(index, staged)| scope.spawn(move || work(index, staged))).collect();
        threads.into_iter().map(|thread| thread.join().expect("a panic ends the worker")).collect()
    });
    verdicts.into_iter().collect::<Result<(), _>>().map_err(|fault| fault.during("with concurrent callers"))
}

/// Two graphs that replay at once and beside a plain call, after their plan has been dropped.
pub(super) fn in_graphs(copies: &mut [Staged<'_>], stream: &Stream, kernel: &str) -> Result<(), Fault> {
    let device = stream.device();
    let mut graphs = Vec::new();
    for staged in &copies[1..] {
        staged.out().reset(stream)?;
        let (plan, before) = (forced(staged, stream, kernel)?, staged.out().download(stream)?);
        let graph = staged.with_call(stream, |call| {
            let work = |stream: &Stream| launch(call, stream, plan.as_ref());
            device.capture(work).map_err(|error| Fault::from(error).during("during capture"))
        })?;
        require!(staged.out().download(stream)? == before, "capturing the call ran it");
        graphs.push((graph, device.new_stream()?));
    }
    let plan = forced(&copies[0], stream, kernel)?;
    for round in 1..=ROUNDS {
        copies.iter().try_for_each(|staged| staged.out().reset(stream))?;
        let launched = graphs.iter().try_for_each(|(graph, stream)| graph.launch(stream));
        let beside = copies[0].with_call(stream, |call| once(&copies[0], call, stream, plan.as_ref()));
        graphs.iter().try_for_each(|(_, stream)| stream.synchronize()).and(launched)?;
        beside?;
        for staged in &mut *copies {
            let image = staged.out().download(stream)?;
            staged
                .judge(stream, image)
                .map_err(|fault| fault.during(format_args!("in replay {round} of two graphs")))?;
        }
    }
    Ok(())
}
