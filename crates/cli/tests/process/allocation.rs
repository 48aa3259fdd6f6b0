//! A warm call allocates nothing, on any thread.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering},
};

use polygemm::{
    Activation, BatchedGemm, Bsr, BsrAddmm, CacheLookup, Call, Device, Gemm, MatList, MatListMut, MatMut, MatRef,
    Result, bf16,
};

use crate::in_own_process;

struct Counting;

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does the work. The trait's other methods go through `alloc`.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the contract is the caller's.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        // SAFETY: the contract is the caller's.
        unsafe { System.dealloc(memory, layout) }
    }
}

/// Requires that making the views and the op, and running it, allocates nothing after the first time.
fn check(what: &str, mut call: impl FnMut() -> Result<()>) {
    let before = ALLOCATIONS.load(Ordering::Relaxed);
    call().unwrap();
    let cold = ALLOCATIONS.load(Ordering::Relaxed);
    assert!(cold > before, "the first {what} prepares its kernel, so the counter must move");
    // A new thread of the CPU's may still be starting, and is no part of a call.
    std::thread::sleep(std::time::Duration::from_millis(50));
    let warm = ALLOCATIONS.load(Ordering::Relaxed);
    (0..10).try_for_each(|_| call()).unwrap();
    assert_eq!(ALLOCATIONS.load(Ordering::Relaxed) - warm, 0, "allocations in ten of a warm {what}");
}

fn every_op() -> Result<()> {
    let stream = &Device::from_env()?.stream();
    let (source, mut target) = (stream.upload(&vec![bf16::ONE; 1 << 16])?, stream.zeros::<bf16>(1 << 16)?);
    let read = |shape: [usize; 3]| {
        MatRef::strided(&source, 0, shape, [shape[1] * shape[2], shape[2], 1].map(|stride| stride as isize))
    };

    for [batch, m, n, k] in
        [[1, 4, 4, 4], [1, 256, 256, 256], [1, 255, 253, 251], [1, 8, 16, 4096], [1, 1, 256, 256], [64, 16, 16, 16]]
    {
        check(&format!("product of {:?}", [batch, m, n, k]), || {
            let out = MatMut::strided(&mut target, 0, [batch, m, n], [m * n, n, 1].map(|stride| stride as isize))?;
            BatchedGemm::strided(read([batch, m, k])?, read([batch, k, n])?, out).run(stream)
        });
    }
    let mut plan = None;
    check("planned linear layer", || {
        let (a, out) = (read([1, 256, 256])?, MatMut::new(&mut target, [256, 256])?);
        let mut layer = Gemm::new(a, a.transposed(), out).input(1.0, read([1, 1, 256])?).activation(Activation::Gelu);
        let plan = plan.get_or_insert_with(|| layer.plan(stream).unwrap());
        layer.run_plan(plan, stream)
    });

    let sources = MatList::new(stream, [read([1, 32, 32])?; 2])?;
    let (top, bottom) = MatMut::strided(&mut target, 0, [64, 32], [32, 1])?.split_rows(32)?;
    let mut targets = MatListMut::new(stream, [top, bottom])?;
    check("product of lists", || BatchedGemm::lists(&sources, &sources, &mut targets).run(stream));
    drop(targets);

    let bsr = Bsr::new(stream, [256, 256], [64, 64], &[0, 2, 2, 3, 4], &[0, 3, 1, 2], &vec![bf16::ONE; 4 * 64 * 64])?;
    check("sparse product", || {
        BsrAddmm::new(&bsr, read([1, 256, 256])?, MatMut::new(&mut target, [256, 256])?).run(stream)
    });

    let (keys, mut slots) = (stream.zeros::<i64>(1 << 16)?, stream.zeros::<i32>(1 << 16)?);
    check("lookup", || {
        CacheLookup::new(
            MatRef::new(&keys, [1 << 16])?,
            MatRef::new(&keys, [2048, 32])?,
            MatMut::new(&mut slots, [1 << 16])?,
        )
        .run(stream)
    });
    stream.synchronize()
}

#[test]
fn a_warm_call_allocates_nothing() {
    in_own_process("allocation::a_warm_call_allocates_nothing", || every_op().unwrap());
}
