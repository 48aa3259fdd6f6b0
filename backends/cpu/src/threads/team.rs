//! How a caller hands a job to waiting threads, and how they share its tasks.
//!
//! The caller never waits for a thread to wake: it offers the job, works on it itself, and withdraws the offers that
//! nobody took. All synchronisation comes from `super::sync`, so that `tests/loom.rs` can check this very file.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::sync::{
    AtomicBool, AtomicPtr, AtomicU32, AtomicUsize,
    Ordering::{Acquire, Relaxed, Release},
    Thread, park, spin_until, yield_now,
};

const IDLE: u32 = 0;
const OFFERED: u32 = 1;
const WORKING: u32 = 2;

/// Keeps a value off its neighbours' cache lines, which processors fetch in pairs.
#[repr(align(128))]
struct Apart<T>(T);

/// What one member of the team shares with the others. Seat 0 is the caller's.
pub(crate) struct Seat {
    /// The state, and the job while that is not idle.
    offer: Apart<(AtomicU32, AtomicPtr<()>)>,
    /// The next task of this member's share, and the end of the share.
    share: Apart<[AtomicUsize; 2]>,
}

struct Job<'a> {
    team: &'a Team,
    members: usize,
    work: &'a (dyn Fn(Claims<'_>) + Sync),
    panicked: AtomicBool,
}

/// The seats, and the thread behind each but the first. A team for lent threads has only the seats.
pub(crate) struct Team {
    seats: Vec<&'static Seat>,
    threads: Vec<Thread>,
}

/// The tasks that one member gets: its own share in order, then what is left of the others'.
///
/// A share is the same on every run, so its data tends to stay in one core's cache.
pub(crate) struct Claims<'a> {
    job: &'a Job<'a>,
    share: usize,
    shares_left: usize,
}

impl Iterator for Claims<'_> {
    type Item = usize;

    fn next(&mut self) -> Option<usize> {
        while self.shares_left > 0 {
            let Apart([next, end]) = &self.job.team.seats[self.share].share;
            let end = end.load(Relaxed);
            // Looking first keeps a finished share's line shared instead of passing it from core to core.
            if next.load(Relaxed) < end {
                let task = next.fetch_add(1, Relaxed);
                if task < end {
                    return Some(task);
                }
            }
            self.share = if self.share + 1 < self.job.members { self.share + 1 } else { 0 };
            self.shares_left -= 1;
        }
        None
    }
}

impl Job<'_> {
    fn take_part(&self, member: usize) {
        // Waking is a system call, so the members wake each other in a tree.
        self.team.threads.iter().take(self.members - 1).skip(2 * member).take(2).for_each(Thread::unpark);
        let claims = Claims { job: self, share: member, shares_left: self.members };
        if catch_unwind(AssertUnwindSafe(|| (self.work)(claims))).is_err() {
            self.panicked.store(true, Relaxed);
        }
    }
}

impl Seat {
    /// A seat that lives as long as the process, as its thread does.
    pub(crate) fn leak() -> &'static Self {
        let offer = Apart((AtomicU32::new(IDLE), AtomicPtr::new(std::ptr::null_mut())));
        Box::leak(Box::new(Self { offer, share: Apart([0, 0].map(AtomicUsize::new)) }))
    }

    /// Takes part in the next job if one comes soon, and otherwise sleeps until one may have come.
    pub(crate) fn serve(&self, member: usize) {
        let Apart((state, job)) = &self.offer;
        if !spin_until(|| state.load(Relaxed) == OFFERED) {
            park();
        } else if state.compare_exchange(OFFERED, WORKING, Acquire, Relaxed).is_ok() {
            // SAFETY: the job was stored before the offer, and its caller stays until this seat is idle again.
            unsafe { &*job.load(Relaxed).cast::<Job<'_>>() }.take_part(member);
            state.store(IDLE, Release);
        }
    }
}

impl Team {
    /// A team with so many seats, and no threads yet.
    pub(crate) fn new(seats: usize) -> Self {
        Self { seats: (0..seats).map(|_| Seat::leak()).collect(), threads: Vec::new() }
    }

    /// The number of members, which is also the number that the next one gets.
    pub(crate) fn len(&self) -> usize {
        self.seats.len()
    }

    /// Adds a thread that keeps calling [`Seat::serve`] on `seat`.
    pub(crate) fn add(&mut self, seat: &'static Seat, thread: Thread) {
        self.seats.push(seat);
        self.threads.push(thread);
    }

    /// Shares out `0..tasks` among up to `members` seats.
    fn deal<'a>(&'a self, members: usize, tasks: usize, work: &'a (dyn Fn(Claims<'_>) + Sync)) -> Job<'a> {
        let members = members.clamp(1, self.len());
        let start = |member: usize| tasks / members * member + (tasks % members).min(member);
        for (member, Seat { share: Apart([next, end]), .. }) in self.seats[..members].iter().enumerate() {
            next.store(start(member), Relaxed);
            end.store(start(member + 1), Relaxed);
        }
        Job { team: self, members, work, panicked: AtomicBool::new(false) }
    }

    /// As [`run`](Self::run), on threads that `broadcast` has each call a function with its number.
    ///
    /// # Safety
    ///
    /// As for `run`.
    pub(crate) unsafe fn run_lent(
        &self,
        members: usize,
        tasks: usize,
        work: &(dyn Fn(Claims<'_>) + Sync),
        broadcast: impl FnOnce(&(dyn Fn(usize) + Sync)),
    ) {
        let job = self.deal(members, tasks, work);
        broadcast(&|member| {
            if member < job.members {
                job.take_part(member);
            }
        });
        // Nothing is left, unless no thread took part.
        job.take_part(0);
        assert!(!job.panicked.load(Relaxed), "a task panicked");
    }

    /// Runs `work` on up to `members` threads, whose claims together hold each of `0..tasks` once.
    ///
    /// # Safety
    ///
    /// No other run of this team is in progress.
    pub(crate) unsafe fn run(&self, members: usize, tasks: usize, work: &(dyn Fn(Claims<'_>) + Sync)) {
        let job = self.deal(members, tasks, work);
        let seats = &self.seats[..job.members];
        // Last to first, so that whoever wakes a member has seen to it that its offer is there.
        for Seat { offer: Apart((state, offered)), .. } in seats[1..].iter().rev() {
            offered.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
            state.store(OFFERED, Release);
        }
        job.take_part(0);
        for Seat { offer: Apart((state, _)), .. } in &seats[1..] {
            // Loads from several cores overlap, and exchanges do not.
            if state.load(Relaxed) != OFFERED || state.compare_exchange(OFFERED, IDLE, Relaxed, Relaxed).is_err() {
                while !spin_until(|| state.load(Acquire) == IDLE) {
                    yield_now();
                }
            }
        }
        assert!(!job.panicked.load(Relaxed), "a task panicked");
    }
}
