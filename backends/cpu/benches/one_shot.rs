//! The time of a whole 4 x 4 x 4 call on slices: making the views, validating, finding the kernel and running it.
//!
//! `cargo bench -p polygemm-cpu`

use std::{hint::black_box, time::Instant};

use polygemm::{Call, Device, Gemm, MatMut, MatRef, Result};

fn median_nanos(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    const CALLS: u32 = 10_000;
    let mut times = Vec::new();
    for _ in 0..201 {
        let start = Instant::now();
        (0..CALLS).try_for_each(|_| call())?;
        times.push(start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS));
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2])
}

#[inline(always)]
fn product<'a>(a: &'a [f32], b: &'a [f32], out: &'a mut [f32]) -> Result<Gemm<'a>> {
    let shape = [black_box(4), black_box(4)];
    Ok(Gemm::new(MatRef::new(black_box(a), shape)?, MatRef::new(black_box(b), shape)?, MatMut::new(out, shape)?))
}

fn main() -> Result<()> {
    let stream = Device::open("cpu")?.stream();
    let (a, b, mut out) = ([1.5; 16], [2.0; 16], [0.0; 16]);
    let plan = product(&a, &b, &mut out)?.plan(&stream)?;
    println!("one-shot:    {:.0} ns", median_nanos(|| product(&a, &b, &mut out)?.run(&stream))?);
    println!("with a plan: {:.0} ns", median_nanos(|| product(&a, &b, &mut out)?.run_plan(&plan, &stream))?);
    assert_eq!(out, [12.0; 16]);
    Ok(())
}
