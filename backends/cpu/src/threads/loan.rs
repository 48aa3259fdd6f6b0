//! Running jobs on another library's threads.

use std::{cell::Cell, mem::transmute, ptr::NonNull, sync::LazyLock};

use super::{
    count, scratch,
    team::{Claims, Team},
};

/// A pool of threads, such as an OpenMP runtime's.
pub trait Lender {
    /// Has each of its threads call `job` with its number, from 0, and returns when all have.
    fn broadcast(&self, job: &(dyn Fn(usize) + Sync));
}

thread_local!(static LENDER: Cell<Option<NonNull<dyn Lender>>> = const { Cell::new(None) });

/// Runs `calls`, in which the CPU back end uses the lender's threads instead of its own.
///
/// A pool's threads spin after each job, so two pools that take turns hold each other up.
///
/// # Safety
///
/// During a broadcast, neither the lender's threads nor this one run any other call of polygemm's.
#[inline]
pub unsafe fn with_lent_threads<T>(lender: &dyn Lender, calls: impl FnOnce() -> T) -> T {
    struct Restore(Option<NonNull<dyn Lender>>);
    impl Drop for Restore {
        fn drop(&mut self) {
            LENDER.set(self.0);
        }
    }
    // SAFETY: only the lifetime changes, and the pointer is taken back before that ends.
    let lender = unsafe { transmute::<&dyn Lender, NonNull<dyn Lender>>(lender) };
    let _restore = Restore(LENDER.replace(Some(lender)));
    calls()
}

/// Runs a job on this thread's lender, and tells whether there is one.
///
/// # Safety
///
/// The caller has the pool's turn.
pub(super) unsafe fn run(members: usize, tasks: usize, work: &(dyn Fn(Claims<'_>) + Sync)) -> bool {
    static SEATS: LazyLock<Team> = LazyLock::new(|| Team::new(count()));
    let Some(lender) = LENDER.get() else { return false };
    // SAFETY: the lender lives while it is set, and the turn guards the seats.
    unsafe {
        SEATS.run_lent(members, tasks, work, |take_part| {
            lender.as_ref().broadcast(&|member| {
                // Tasks count on their thread's scratch memory. A thread that is not wanted needs none.
                if member < members && scratch::get().is_ok() {
                    take_part(member);
                }
            });
        });
    }
    true
}
