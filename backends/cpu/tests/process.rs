//! What the back end does to its process. The checks share one test, since each looks at all of the process.

#![cfg(target_os = "linux")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    fs,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use polygemm::{Activation, Bsr, BsrAddmm, Call, Device, Gemm, MatMut, MatRef, Stream, Weights};

const THREADS: usize = 5;
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: it hands every request on to the system.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: the contract is the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the contract is the caller's.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn random(len: usize) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| rng.f32() - 0.5).collect()
}

/// The bits of a product whose sums are not exact.
fn product(stream: &Stream, [m, n, k]: [usize; 3]) -> Vec<u32> {
    let (a, b, mut out) = (random(m * k), random(k * n), vec![0f32; m * n]);
    let (a, b) = (MatRef::new(&a, [m, k]).unwrap(), MatRef::new(&b, [k, n]).unwrap());
    Gemm::new(a, b, MatMut::new(&mut out, [m, n]).unwrap()).run(stream).unwrap();
    bytemuck::cast_vec(out)
}

/// The scheduler's state of each thread of the pool.
fn pool_states() -> Vec<char> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    let lines = tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("stat")).ok());
    lines.filter_map(|line| line.split_once("(polygemm-")?.1.split_once(") ")?.1.chars().next()).collect()
}

fn warm_calls_allocate_nothing(stream: &Stream) {
    for [m, n, k] in [[4, 4, 4], [2, 300, 700], [16, 16, 9000], [200, 200, 200]] {
        let (a, b, mut out) = (random(m * k), random(k * n), vec![0f32; m * n]);
        let sparse = Bsr::from_dense(stream, [m, k], [2, 4], &a).unwrap();
        let (a, b) = (MatRef::new(&a, [m, k]).unwrap(), MatRef::new(&b, [n, k]).unwrap().transposed());
        let weights = Weights::new(stream.device(), b).unwrap();
        let check = |call: &mut dyn Call| {
            let kernels = call.candidates(stream).unwrap().into_iter().filter(|kernel| kernel != "matrixmultiply");
            for plan in kernels.map(|kernel| call.plan_kernel(stream, &kernel).unwrap()).collect::<Vec<_>>() {
                call.run_plan(&plan, stream).unwrap();
                let before = ALLOCATIONS.load(Relaxed);
                call.run_plan(&plan, stream).unwrap();
                assert_eq!(ALLOCATIONS.load(Relaxed), before, "{plan}");
            }
        };
        let mut out = MatMut::new(&mut out, [m, n]).unwrap();
        check(&mut Gemm::new(a, b, out.reborrow()).activation(Activation::Gelu));
        check(&mut Gemm::with_weights(a, &weights, out.reborrow()));
        check(&mut BsrAddmm::new(&sparse, b, out));
    }
}

fn concurrent_callers_get_the_same_bits(stream: &Stream) {
    for shape in [[16, 16, 9000], [150, 200, 250]] {
        let alone = product(stream, shape);
        thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| (0..10).for_each(|_| assert!(product(stream, shape) == alone, "{shape:?}")));
            }
        });
    }
}

fn idle_threads_sleep() {
    let asleep = (0..1000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        pool_states() == ['S'; THREADS - 1]
    });
    assert!(asleep, "{:?}", pool_states());
}

fn the_child_of_a_fork_has_its_own_threads(stream: &Stream) {
    let (right, mut status) = (product(stream, [200; 3]), -1);
    // SAFETY: no other thread holds a lock, and the child ends without running the parent's exit handlers.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            libc::_exit(i32::from(product(stream, [200; 3]) != right || pool_states().len() != THREADS - 1));
        }
        libc::waitpid(child, &raw mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn the_process() {
    // SAFETY: the only other thread is the harness's, which is waiting.
    unsafe { std::env::set_var("POLYGEMM_THREADS", THREADS.to_string()) };
    let stream = &Device::open("cpu").unwrap().stream();
    product(stream, [4; 3]);
    assert_eq!(pool_states(), [], "a tiny product starts no threads");
    concurrent_callers_get_the_same_bits(stream);
    warm_calls_allocate_nothing(stream);
    idle_threads_sleep();
    the_child_of_a_fork_has_its_own_threads(stream);
}
