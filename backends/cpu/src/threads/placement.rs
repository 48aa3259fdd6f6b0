//! Keeping the pool's threads off each other's cores.
//!
//! Where no core is idle, as when another library's threads spin after a call, Linux tends to wake a thread on the core
//! of the one that woke it, and then leaves both there. A job would run at the speed of one core.

use std::{
    mem,
    sync::atomic::{AtomicI32, Ordering::Relaxed},
};

use super::{ALLOWED, count};

/// The core that each member was last seen on.
static CORES: [AtomicI32; *ALLOWED.end()] = [const { AtomicI32::new(-1) }; _];

/// Records and gives the core of this thread, which is a member.
#[inline]
pub(super) fn report(member: usize) -> i32 {
    // SAFETY: the call has no requirements.
    let core = unsafe { libc::sched_getcpu() };
    // A store would take the line from all who read it.
    if CORES[member].load(Relaxed) != core {
        CORES[member].store(core, Relaxed);
    }
    core
}

/// The core that a thread has taken out of its own affinity mask, and the mask that this left.
#[derive(Default)]
pub(super) struct Placement(Option<(usize, libc::cpu_set_t)>);

impl Placement {
    /// Moves this member's thread away if it is on the core of the caller, or of the member that wakes it.
    pub(super) fn keep_apart(&mut self, member: usize) {
        let core = report(member);
        if (0..libc::CPU_SETSIZE).contains(&core)
            && [0, (member - 1) / 2].iter().any(|&other| CORES[other].load(Relaxed) == core)
        {
            self.avoid(core as usize);
            report(member);
        }
    }

    #[cold]
    fn avoid(&mut self, core: usize) {
        // SAFETY: zeros are an empty mask, the calls get its size, and the cores are inside it.
        unsafe {
            let mut mask = mem::zeroed();
            libc::sched_getaffinity(0, size_of_val(&mask), &raw mut mask);
            // A mask that someone else has set since then is not widened.
            if let Some((avoided, _)) = self.0.filter(|(_, left)| libc::CPU_EQUAL(left, &mask)) {
                libc::CPU_SET(avoided, &mut mask);
            }
            // With fewer cores than threads, some have to share one.
            if libc::CPU_COUNT(&mask) as usize >= count() {
                libc::CPU_CLR(core, &mut mask);
                libc::sched_setaffinity(0, size_of_val(&mask), &raw const mask);
                self.0 = Some((core, mask));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_thread_leaves_each_core_that_it_is_to_avoid_and_keeps_all_others() {
        let moves = thread::spawn(|| {
            // SAFETY: the call has no requirements.
            let (mut placement, core) = (Placement::default(), || unsafe { libc::sched_getcpu() } as usize);
            [(); 3].map(|()| {
                let left = core();
                placement.avoid(left);
                // SAFETY: the mask is initialised.
                (core() != left, placement.0.map(|(_, mask)| unsafe { libc::CPU_COUNT(&mask) }))
            })
        });
        let moves = moves.join().unwrap();
        assert_eq!(moves, [(count() > 1, moves[0].1); 3]);
    }
}
