//! Choosing a kernel for a problem, and remembering the choice.

use std::{
    any::TypeId,
    hash::{BuildHasher, Hasher},
    mem, ptr,
    sync::{Arc, OnceLock},
};

use foldhash::{HashMap, fast::FixedState};
use parking_lot::RwLock;
use polygemm_core::{Error, Offer, Result, abi::Sink, environment, ops::Op, rank};

use crate::{Device, Stream, call::Step, plan::Prepared};

/// Problems in each of a cache's two generations.
const GENERATION: usize = 4096;

/// Prepared kernels of one op by the bytes of their problem, with the kernels that it held before it last filled up.
#[derive(Default)]
struct Generations {
    /// The tuner's epoch when they were chosen. They serve in no other.
    epoch: u64,
    young: HashMap<Box<[u8]>, Arc<Prepared>>,
    old: HashMap<Box<[u8]>, Arc<Prepared>>,
}

/// The kernels chosen for recent problems.
#[derive(Default)]
pub(crate) struct PlanCache {
    /// A kernel that goes unused for two generations is released.
    ops: RwLock<Vec<(TypeId, Generations)>>,
    /// A hash table of the first kernels that were launched, with their epochs. They stay for good, so a launch can
    /// borrow them with no lock or count, which would be a third of a tiny product's time.
    firsts: [OnceLock<(u64, Arc<Prepared>)>; 32],
}

impl PlanCache {
    #[inline]
    fn get<O: Op>(
        &self,
        problem: &O,
        epoch: u64,
        generation: impl Fn(&Generations) -> &HashMap<Box<[u8]>, Arc<Prepared>>,
    ) -> Option<Arc<Prepared>> {
        let ops = self.ops.read();
        let (_, generations) = ops.iter().find(|(op, kept)| *op == TypeId::of::<O>() && kept.epoch == epoch)?;
        generation(generations).get(bytemuck::bytes_of(problem)).cloned()
    }

    /// Returns the kernel that the cache holds afterwards, so that threads which race all use the same one.
    fn insert<O: Op>(&self, problem: &O, epoch: u64, prepared: Arc<Prepared>) -> Arc<Prepared> {
        // Declared before the lock, so that its kernels are released after it: that may wait for the device.
        let (_outdated, _evicted);
        let mut ops = self.ops.write();
        let index = ops.iter().position(|(op, _)| *op == TypeId::of::<O>()).unwrap_or_else(|| {
            ops.push((TypeId::of::<O>(), Generations::default()));
            ops.len() - 1
        });
        if ops[index].1.epoch != epoch {
            _outdated = mem::replace(&mut ops[index].1, Generations { epoch, ..Generations::default() });
        }
        let Generations { young, old, .. } = &mut ops[index].1;
        if young.len() >= GENERATION || old.len() >= 2 * GENERATION {
            _evicted = mem::replace(old, mem::take(young));
        }
        // A provisional kernel goes where only a miss looks, so that the warm path need not ask about it.
        let generation = if prepared.is_provisional { old } else { young };
        generation.entry(bytemuck::bytes_of(problem).into()).or_insert(prepared).clone()
    }
}

/// The kernel for a step.
#[inline]
pub(crate) fn kernel<O: Op>(stream: &Stream, step: &Step<'_, O>) -> Result<Arc<Prepared>> {
    let epoch = stream.device.0.tuner.epoch();
    step.plans.get(step.problem, epoch, |generations| &generations.young).map_or_else(|| miss(stream, step, epoch), Ok)
}

/// Calls `launch` with the kernel for a step.
#[inline]
pub(crate) fn with_kernel<O: Op>(
    stream: &Stream,
    step: &Step<'_, O>,
    launch: impl FnOnce(&Prepared) -> Result<()>,
) -> Result<()> {
    let (epoch, firsts, bytes) = (stream.device.0.tuner.epoch(), &step.plans.firsts, bytemuck::bytes_of(step.problem));
    // A problem starts with its types and sizes, which seldom leave more than two to tell apart.
    let mut hasher = FixedState::default().build_hasher();
    bytes.as_chunks().0.iter().take(6).for_each(|&word| hasher.write_u64(u64::from_ne_bytes(word)));
    let home = hasher.finish() as usize;
    let places = [home, home ^ 1].map(|place| &firsts[place % firsts.len()]);
    for (chosen_in, prepared) in places.into_iter().map_while(OnceLock::get) {
        if *chosen_in == epoch && prepared.problem::<O>().is_some_and(|it| bytemuck::bytes_of(it) == bytes) {
            return launch(prepared);
        }
    }
    let prepared = kernel(stream, step)?;
    // A kernel for a pattern or for weights may hold much memory, which has to go when tuning replaces it.
    if step.structure_id == 0
        && !prepared.is_provisional
        && let Some(free) = places.iter().find(|it| it.get().is_none())
    {
        _ = free.set((epoch, prepared.clone()));
    }
    launch(&prepared)
}

#[cold]
fn miss<O: Op>(stream: &Stream, step: &Step<'_, O>, epoch: u64) -> Result<Arc<Prepared>> {
    let prepared = match step.plans.get(step.problem, epoch, |generations| &generations.old) {
        Some(prepared) if !prepared.is_provisional || stream.is_capturing()? => prepared,
        _ => {
            let prepared = stream.device.0.tuner.choose(stream, step)?;
            log::info!("{prepared}");
            Arc::new(prepared)
        }
    };
    Ok(step.plans.insert(step.problem, epoch, prepared))
}

/// The names and ranks of the kernels that serve a problem, best guess first.
pub(crate) fn offers<O: Op>(device: &Device, problem: &O) -> Result<Vec<Offer<String>>> {
    let link = &device.0.link;
    let list = link.table.candidates.ok_or_else(|| link.lacks("candidates"))?;
    // SAFETY: the problem is this op's, and the sink and the failure are live during the call.
    let names = Sink::collect(|sink, failure| unsafe {
        list(link.handle, problem.id().0, ptr::from_ref(problem).cast(), sink, failure)
    })?;
    let rank = |detail: Option<String>| detail.and_then(|rank| rank.parse().ok()).unwrap_or(rank::ALTERNATIVE);
    Ok(names.into_iter().map(|(config, detail)| Offer { rank: rank(detail), config }).collect())
}

/// The first candidate that can be prepared. Fallback stays on the device, and ends at a fault of the device.
pub(crate) fn default_kernel<O: Op>(stream: &Stream, step: &Step<'_, O>) -> Result<Prepared> {
    let offers = offers(stream.device(), step.problem)?;
    let (mut declined, mut failure) = (Vec::new(), None);
    for Offer { config: name, .. } in &offers {
        match Prepared::new(stream, step, name, false) {
            Ok(prepared) => {
                if let Some((failed, error)) = failure {
                    warn_once(format!("{failed} cannot be used, so a slower kernel runs: {error}"));
                }
                let mut reason = format!("it is the back end's best guess of {} candidates", offers.len());
                reason.extend(declined.iter().map(|declined| format!("; {declined}")));
                return Ok(prepared.because(reason));
            }
            Err(fault @ Error::Backend(_)) => return Err(fault),
            Err(error) => {
                declined.push(format!("{name} was passed over ({error})"));
                if !matches!(error, Error::Unsupported(_)) {
                    failure.get_or_insert((name.split(':').next().unwrap_or(name), error));
                }
            }
        }
    }
    let unsupported = || Error::Unsupported(format!("{} has no kernel for {}", stream.device(), step.problem));
    Err(failure.map_or_else(unsupported, |(_, error)| error))
}

/// One missing library would otherwise warn at every new problem.
fn warn_once(message: String) {
    static SAID: parking_lot::Mutex<Vec<String>> = parking_lot::Mutex::new(Vec::new());
    let mut said = SAID.lock();
    if said.len() < 64 && !said.contains(&message) {
        environment::warn(&message);
        said.push(message);
    }
}
