//! What a warm call costs the host, on a problem so small that little else is left.

use std::{hint::black_box, time::Instant};

use anyhow::{Result, ensure};
use polygemm::{BatchedGemm, Buffer, Call, MatMut, MatRef, Stream};
use serde::Serialize;

/// Few enough calls that a GPU's queue never fills.
const BURST: usize = 200;
const ROUNDS: usize = 301;

/// The host's nanoseconds for one call of 4 x 4 x 4 f32 products: one on the CPU, and a batch on a GPU.
#[derive(Clone, Debug, Serialize)]
pub struct Overhead {
    /// The kernel.
    pub kernel: String,
    /// Each way to call it, with its median time. On CUDA the last is the driver's own launch of the same kernel.
    pub nanos: Vec<(&'static str, f64)>,
}

/// It is inlined as if it were written out where it is run.
#[inline(always)]
fn gemm<'a>(a: &'a Buffer<f32>, out: &'a mut Buffer<f32>) -> polygemm::Result<BatchedGemm<'a>> {
    let shape = black_box([a.len() / 16, 4, 4]);
    Ok(BatchedGemm::strided(MatRef::new(a, shape)?, MatRef::new(a, shape)?, MatMut::new(out, shape)?))
}

/// Times the ways to make a warm call, in turn. Each makes its views afresh, as an application does.
pub fn overhead(stream: &Stream) -> Result<Overhead> {
    // A vendor's library would serve a lone product, and its own cost would hide ours.
    let len = if stream.device().has_host_memory() { 16 } else { 16 * 1024 };
    let a = stream.upload(&vec![3.0; len])?;
    let [mut first, mut second, mut third] = [stream.zeros(len)?, stream.zeros(len)?, stream.zeros(len)?];
    let plan = gemm(&a, &mut third)?.plan(stream)?;
    type Way<'a> = (&'static str, Box<dyn FnMut() -> Result<()> + 'a>);
    let mut ways: Vec<Way<'_>> = vec![
        ("one-shot call", Box::new(|| Ok(gemm(&a, &mut first)?.run(stream)?))),
        ("call with a plan", Box::new(|| Ok(gemm(&a, &mut second)?.run_plan(&plan, stream)?))),
    ];
    #[cfg(feature = "cuda")]
    if stream.device().backend() == "cuda" {
        let driver = crate::peers::cuda_driver::Driver::open(stream)?;
        // SAFETY: the buffers and the plan live until the stream has been waited for below.
        let launch = unsafe { driver.bare_launch(stream, || gemm(&a, &mut third)?.run_plan(&plan, stream)) }?;
        ways.push(("bare cuLaunchKernel", Box::new(launch)));
    }

    let mut samples = vec![Vec::new(); ways.len()];
    for way in (0..ROUNDS).flat_map(|round| (0..ways.len()).map(move |way| round + way)).collect::<Vec<_>>() {
        let (way, start) = (way % ways.len(), Instant::now());
        (0..BURST).try_for_each(|_| ways[way].1())?;
        samples[way].push(start.elapsed().as_secs_f64() * 1e9 / BURST as f64);
        stream.synchronize()?;
    }
    let median = |mut samples: Vec<f64>| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    let nanos: Vec<_> = ways.into_iter().map(|(name, _)| name).zip(samples.into_iter().map(median)).collect();
    for (out, (name, _)) in [first, second, third].iter().zip(&nanos) {
        ensure!(stream.download(out)? == vec![36.0; len], "the {name} gave a wrong result");
    }
    Ok(Overhead { kernel: plan.kernel().to_owned(), nanos })
}
