//! The process's one thread pool, behind [`parallel_for`].
//!
//! Threads start at the first job that wants them, spin briefly after each job and then sleep. The child of a `fork`
//! starts its own. A caller that finds the pool busy works alone, and takes the pool as soon as it is free.

mod loan;
#[cfg(target_os = "linux")]
mod placement;
pub(crate) mod scratch;
mod team;

use std::{
    env,
    num::NonZero,
    ops::RangeInclusive,
    ptr,
    sync::{
        LazyLock,
        atomic::{AtomicBool, AtomicPtr, Ordering},
        mpsc,
    },
    thread,
};

pub use loan::{Lender, with_lent_threads};
use polygemm_core::{Error, Result};
use team::{Claims, Seat, Team};

mod sync {
    use std::time::{Duration, Instant};
    pub(super) use std::{
        sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Ordering},
        thread::{Thread, park, yield_now},
    };

    /// A few times what waking a thread costs, which bridges the gaps between the layers of a model.
    const SPIN: Duration = Duration::from_micros(200);

    /// Whether `ready` became true within a short time.
    pub(super) fn spin_until(ready: impl Fn() -> bool) -> bool {
        let mut started = None;
        loop {
            for _ in 0..64 {
                if ready() {
                    return true;
                }
                std::hint::spin_loop();
            }
            if started.get_or_insert_with(Instant::now).elapsed() > SPIN {
                return false;
            }
        }
    }
}

const ALLOWED: RangeInclusive<usize> = 1..=1024;

static SETTING: LazyLock<Result<usize>> =
    LazyLock::new(|| parse(&env::var_os("POLYGEMM_THREADS").unwrap_or_default().to_string_lossy()));

fn parse(setting: &str) -> Result<usize> {
    if setting.trim().is_empty() {
        // This is the smaller of the affinity mask and the container's quota.
        return Ok(thread::available_parallelism().map_or(1, NonZero::get).min(*ALLOWED.end()));
    }
    setting.trim().parse().ok().filter(|threads| ALLOWED.contains(threads)).ok_or_else(|| {
        Error::invalid("POLYGEMM_THREADS", format!("{setting:?} is not a whole number from 1 to {}", ALLOWED.end()))
    })
}

/// Readies the pool for a `fork`, and refuses a bad `POLYGEMM_THREADS`. The device does not open with one.
pub(crate) fn prepare() -> Result<()> {
    #[cfg(unix)]
    {
        extern "C" fn forget_team() {
            TEAM.store(ptr::null_mut(), Ordering::Relaxed);
            BUSY.store(false, Ordering::Relaxed);
        }
        static REGISTERED: std::sync::Once = std::sync::Once::new();
        // SAFETY: the handler only stores to atomics, so it is safe after a `fork`.
        REGISTERED.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(forget_team)) });
    }
    SETTING.clone().map(drop)
}

/// The most threads that a job gets, the caller included.
pub(crate) fn count() -> usize {
    *SETTING.as_ref().unwrap_or(&1)
}

/// Whether a caller holds the pool. It guards `TEAM`. A lock would stay locked in the child of a `fork`.
static BUSY: AtomicBool = AtomicBool::new(false);
static TEAM: AtomicPtr<Team> = AtomicPtr::new(ptr::null_mut());

/// The right to use the team.
struct Turn;

impl Turn {
    fn take() -> Option<Self> {
        if BUSY.load(Ordering::Relaxed) || BUSY.swap(true, Ordering::Acquire) { None } else { Some(Self) }
    }

    fn team(&self) -> &Team {
        if TEAM.load(Ordering::Relaxed).is_null() {
            TEAM.store(Box::into_raw(Box::new(start_team())), Ordering::Relaxed);
        }
        // SAFETY: a team is never freed.
        unsafe { &*TEAM.load(Ordering::Relaxed) }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        BUSY.store(false, Ordering::Release);
    }
}

/// Starts as many of the threads as the system allows. Each has made all its allocations when this returns.
#[cold]
fn start_team() -> Team {
    let mut team = Team::new(1);
    while team.len() < count() {
        let (seat, member, (report, ready)) = (Seat::leak(), team.len(), mpsc::sync_channel(1));
        let spawned = thread::Builder::new().name(format!("polygemm-{member}")).spawn(move || {
            if scratch::get().is_ok() && report.send(()).is_ok() {
                #[cfg(target_os = "linux")]
                let mut placement = placement::Placement::default();
                loop {
                    #[cfg(target_os = "linux")]
                    placement.keep_apart(member);
                    seat.serve(member);
                }
            }
        });
        match spawned {
            Ok(handle) if ready.recv().is_ok() => team.add(seat, handle.thread().clone()),
            _ => break,
        }
    }
    team
}

/// Calls `task` once with each of `0..tasks`, on up to `threads` threads, and returns when all calls have.
///
/// Each thread starts on its own contiguous share and then helps the others. Once the threads exist this allocates
/// nothing. Handing out a job costs about a microsecond, so ask for one thread for every few microseconds of work.
#[inline]
pub(crate) fn parallel_for(threads: usize, tasks: usize, task: impl Fn(usize) + Sync) {
    parallel_for_with(threads, tasks, |(), index| task(index));
}

/// [`parallel_for`] with a state that a task leaves for the next one on its thread. Nothing else runs between the two.
#[inline]
pub(crate) fn parallel_for_with<S: Default>(threads: usize, tasks: usize, task: impl Fn(&mut S, usize) + Sync) {
    #[inline]
    fn in_turn<S: Default>(indices: impl Iterator<Item = usize>, task: impl Fn(&mut S, usize)) {
        let mut state = S::default();
        indices.for_each(|index| task(&mut state, index));
    }
    if threads.min(tasks) > 1 {
        share(threads, tasks, &|indices| in_turn(indices, &task))
    } else {
        in_turn(0..tasks, &task)
    }
}

fn share(threads: usize, tasks: usize, run: &(dyn Fn(&mut dyn Iterator<Item = usize>) + Sync)) {
    let (mut turn, mut first) = (Turn::take(), 0);
    if turn.is_none() {
        run(&mut (0..tasks).take_while(|&index| {
            (turn, first) = (Turn::take(), index);
            turn.is_none()
        }));
    }
    let Some(turn) = turn else { return };
    let (left, work) = (tasks - first, |claims: Claims<'_>| run(&mut claims.map(|index| first + index)));
    // SAFETY: this caller has the turn.
    unsafe {
        if !loan::run(threads.min(left), left, &work) {
            #[cfg(target_os = "linux")]
            placement::report(0);
            turn.team().run(threads.min(left), left, &work);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{panic::catch_unwind, sync::atomic::AtomicUsize};

    use super::*;

    fn runs_each_task_once(tasks: usize) -> bool {
        let runs: Vec<_> = (0..tasks).map(|_| AtomicUsize::new(0)).collect();
        parallel_for(count(), tasks, |task| _ = runs[task].fetch_add(1, Ordering::Relaxed));
        runs.into_iter().all(|runs| runs.into_inner() == 1)
    }

    #[test]
    fn concurrent_callers_each_get_all_their_tasks() {
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| assert!((0..300).all(runs_each_task_once)));
            }
        });
    }

    #[test]
    fn a_state_passes_only_between_the_tasks_of_one_thread() {
        let (handed_on, tasks) = (AtomicUsize::new(0), 8 * count());
        parallel_for_with(count(), tasks, |owner: &mut Option<_>, _| {
            if let Some(owner) = owner.replace(thread::current().id()) {
                assert_eq!(owner, thread::current().id());
                handed_on.fetch_add(1, Ordering::Relaxed);
            }
        });
        // The caller starts afresh once, if it has waited for the pool.
        assert!(handed_on.into_inner() >= tasks - count() - 1);
    }

    #[test]
    fn lent_threads_do_each_task_once_however_many_they_are() {
        struct Scoped(usize);
        impl Lender for Scoped {
            fn broadcast(&self, job: &(dyn Fn(usize) + Sync)) {
                thread::scope(|scope| (0..self.0).for_each(|member| _ = scope.spawn(move || job(member))));
            }
        }
        for lender in [0, 1, 2, count() + 3].map(Scoped) {
            // SAFETY: the lender's threads do nothing else.
            unsafe {
                with_lent_threads(&lender, || {
                    assert!((0..40).all(runs_each_task_once));
                    parallel_for(count(), 64, |_| {
                        assert!(!thread::current().name().is_some_and(|name| name.starts_with("polygemm-")))
                    });
                });
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_the_next_job_runs() {
        assert!(catch_unwind(|| parallel_for(count(), 64, |task| assert_ne!(task, 63))).is_err());
        assert!(runs_each_task_once(64));
    }

    #[test]
    fn the_setting_is_a_small_whole_number() {
        assert_eq!(parse(" 3 "), Ok(3));
        assert_eq!(parse(""), Ok(thread::available_parallelism().unwrap().get()));
        for bad in ["0", "-1", "two", "1.5", "1025"] {
            assert!(parse(bad).unwrap_err().to_string().contains("POLYGEMM_THREADS"), "{bad}");
        }
    }
}
