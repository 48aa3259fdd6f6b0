//! The thread pool's hand-over, under every interleaving and memory order that loom explores.
//!
//! `cargo test -p polygemm-cpu --features loom --test loom`

#[path = "../src/threads/team.rs"]
#[allow(dead_code, reason = "lent threads bring their own hand-over")]
mod team;

/// Loom's versions of what the team uses. Spinning gives up at once, so that every wait can sleep.
mod sync {
    pub use loom::{
        sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicUsize, Ordering},
        thread::{Thread, park, yield_now},
    };

    pub fn spin_until(ready: impl Fn() -> bool) -> bool {
        ready()
    }
}

use std::sync::Arc;

use loom::cell::UnsafeCell;
use sync::{AtomicBool, Ordering};
use team::{Seat, Team};

/// Plain memory, on which loom reports any two accesses that the team has not put in order.
struct Counts(Vec<UnsafeCell<usize>>);

// SAFETY: that is what is being checked.
unsafe impl Sync for Counts {}

impl Counts {
    fn bump(&self, task: usize) -> usize {
        // SAFETY: as above.
        self.0[task].with_mut(|count| unsafe { count.replace(*count + 1) })
    }
}

fn model(helpers: usize, jobs: usize, preemptions: usize) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(move || {
        let (mut team, stop, mut handles) = (Team::new(1), Arc::new(AtomicBool::new(false)), Vec::new());
        for _ in 0..helpers {
            let (seat, member, stop) = (Seat::leak(), team.len(), stop.clone());
            let handle = loom::thread::spawn(move || {
                while !stop.load(Ordering::Acquire) {
                    seat.serve(member);
                }
            });
            team.add(seat, handle.thread().clone());
            handles.push(handle);
        }
        let counts = Counts((0..=helpers).map(|_| UnsafeCell::new(0)).collect());
        for job in 0..jobs {
            // SAFETY: this is the only caller.
            unsafe { team.run(helpers + 1, helpers + 1, &|claims| claims.for_each(|task| _ = counts.bump(task))) };
            (0..=helpers).for_each(|task| assert_eq!(counts.bump(task), 2 * job + 1));
        }
        stop.store(true, Ordering::Release);
        for handle in handles {
            handle.thread().unpark();
            handle.join().unwrap();
        }
    });
}

#[test]
fn one_helper_and_two_jobs() {
    model(1, 2, 4);
}

#[test]
fn two_helpers_and_one_job() {
    model(2, 1, 2);
}
