//! PyTorch's OpenMP threads. They spin after each of its ops, so polygemm's own threads would get half of each core.

use std::{
    ffi::{c_int, c_uint, c_void},
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use libloading::Library;
use polygemm_cpu::Lender;
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyCFunction},
};

/// Whether this is known to be no child of a `fork`. In one, GCC's runtime waits for its parent's threads for ever.
static IS_ORIGINAL: AtomicBool = AtomicBool::new(false);

/// Finds out whether this process was forked, and notices if it is later.
pub(crate) fn watch_forks() {
    /// Linux's `PF_FORKNOEXEC`, in the ninth field of a process's `stat`.
    const FORKED: u32 = 0x40;
    extern "C" fn in_child() {
        IS_ORIGINAL.store(false, Relaxed);
    }
    let stat = fs::read_to_string("/proc/self/stat").unwrap_or_default();
    // The second field is the program's name in brackets, which may hold anything.
    let flags = stat.rsplit(')').next().and_then(|rest| rest.split_whitespace().nth(6)?.parse::<u32>().ok());
    #[cfg(unix)]
    // SAFETY: the handler only stores to an atomic.
    unsafe {
        let is_watched = libc::pthread_atfork(None, None, Some(in_child)) == 0;
        IS_ORIGINAL.store(is_watched && flags.is_some_and(|flags| flags & FORKED == 0), Relaxed);
    }
}

/// An OpenMP runtime, through GCC's interface, which LLVM's and Intel's have too.
pub(crate) struct OpenMp {
    /// `GOMP_parallel`, of a function, its argument, a number of threads or zero for the usual one, and flags.
    parallel: unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    thread_number: unsafe extern "C" fn() -> c_int,
    /// `omp_pause_resource_all`, which ends the calling thread's pool until it is needed again.
    pause: unsafe extern "C" fn(c_int) -> c_int,
    has_lent: AtomicBool,
    _user: Library,
}

impl OpenMp {
    /// The runtime that a loaded library is linked with.
    pub(crate) fn behind(library: &Path) -> Option<Self> {
        // SAFETY: the library has been initialised already, and the functions have these types.
        unsafe {
            let user = Library::new(library).ok()?;
            let (parallel, thread_number) = (*user.get("GOMP_parallel").ok()?, *user.get("omp_get_thread_num").ok()?);
            let pause = *user.get("omp_pause_resource_all").ok()?;
            Some(Self { parallel, thread_number, pause, has_lent: AtomicBool::new(false), _user: user })
        }
    }

    /// Has Python end the threads before each `fork`, once they have been lent.
    ///
    /// The child's PyTorch ops would otherwise wait for threads that only polygemm's calls may have started.
    pub(crate) fn pause_before_forks(&'static self, py: Python<'_>) -> PyResult<()> {
        /// `omp_pause_soft`, which keeps the settings.
        const SOFT: c_int = 1;
        let pause = PyCFunction::new_closure(py, None, None, |_, _| {
            if self.has_lent.load(Relaxed) && IS_ORIGINAL.load(Relaxed) {
                // SAFETY: the call has no requirements, and refuses inside a parallel region.
                unsafe { (self.pause)(SOFT) };
            }
        })?;
        py.import("os")?.call_method("register_at_fork", (), Some(&[("before", pause)].into_py_dict(py)?)).map(drop)
    }

    /// Runs `calls` with these threads in place of the CPU back end's, where that is safe.
    #[inline]
    pub(crate) fn lend<T>(&self, calls: impl FnOnce() -> T) -> T {
        // SAFETY: the threads of a parallel region do nothing else until it ends.
        if IS_ORIGINAL.load(Relaxed) { unsafe { polygemm_cpu::with_lent_threads(self, calls) } } else { calls() }
    }
}

impl Lender for OpenMp {
    fn broadcast(&self, job: &(dyn Fn(usize) + Sync)) {
        type Region<'a> = (&'a OpenMp, &'a (dyn Fn(usize) + Sync));
        unsafe extern "C" fn on_each_thread(region: *mut c_void) {
            // SAFETY: the argument is the pair below, which outlives the region.
            unsafe {
                let (runtime, job) = *region.cast::<Region<'_>>();
                job((runtime.thread_number)() as usize);
            }
        }
        self.has_lent.store(true, Relaxed);
        let mut region: Region<'_> = (self, job);
        // SAFETY: the function takes that argument. GCC's runtime would end and start threads for any other number.
        unsafe { (self.parallel)(on_each_thread, (&raw mut region).cast(), 0, 0) }
    }
}
