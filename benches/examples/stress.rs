//! Stresses the device that `POLYGEMM_BACKEND` names, checks every result, and fails if the process keeps growing.
//!
//! `cargo run --release -p polygemm-bench --example stress --features polygemm/cpu,polygemm/cuda -- SECONDS`

use std::{
    env, fs, thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use polygemm::{
    Bsr, BsrAddmm, Buffer, CacheConfig, Call, Device, EmbeddingCache, Error, Gemm, MatMut, MatRef, Stream, bf16,
};

const THREADS: usize = 8;
const STREAMS: usize = 3;
const SIDE: usize = 256;
/// How much the process may grow in the second half of a phase, once its caches are full.
const SLACK: usize = 32 << 20;

fn resident_bytes() -> Result<usize> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kilobytes = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    Ok(kilobytes.context("the kernel reports no VmRSS")?.parse::<usize>()? << 10)
}

/// Runs both halves of a phase, and compares the process's size after each.
fn stays_flat(what: &str, mut half: impl FnMut(usize) -> Result<usize>) -> Result<()> {
    let (first, middle) = (half(0)?, resident_bytes()?);
    let (second, end) = (half(1)?, resident_bytes()?);
    println!("{} {what}: {} MiB half way, {} MiB at the end", first + second, middle >> 20, end >> 20);
    ensure!(end <= middle + SLACK, "memory is not flat");
    Ok(())
}

/// One round of all ops on fresh buffers, beside `ones` and `sparse`, which all threads share.
fn round(streams: &[Stream], ones: &Buffer<bf16>, sparse: &Bsr<bf16>, random: &mut fastrand::Rng) -> Result<()> {
    // Each step takes any stream, so only the library's own ordering keeps the results right.
    let [first, second, third, last] = [(); 4].map(|()| &streams[random.usize(..streams.len())]);
    let (value, m) = (f32::from(random.u8(1..100)), [1, 8, 33, 200][random.usize(..4)]);
    let x = first.upload(&vec![bf16::from_f32(value); m * SIDE])?;
    let mut out = first.zeros::<f32>(m * SIDE)?;
    let rows = MatRef::new(&x, [m, SIDE])?;
    Gemm::new(rows, MatRef::new(ones, [SIDE, SIDE])?, MatMut::new(&mut out, [m, SIDE])?).run(second)?;
    let sums = MatMut::new(&mut out, [m, SIDE])?.transposed();
    BsrAddmm::new(sparse, rows.transposed(), sums).accumulate(1.0).run(third)?;
    drop(x);

    let mut cache = EmbeddingCache::owning(first, first.zeros::<f32>(m * SIDE)?, SIDE, CacheConfig::new(2))?;
    let keys = second.upload(&(0..m as i64).collect::<Vec<_>>())?;
    let (keys, mut gathered) = (MatRef::new(&keys, [m])?, last.zeros::<f32>(m * SIDE)?);
    cache.prefetch(keys).run(third)?;
    cache.update(keys, MatRef::new(&out, [m, SIDE])?).run(first)?;
    cache.gather(keys, MatMut::new(&mut gathered, [m, SIDE])?).run(second)?;
    let expected = value * (SIDE + SIDE / 2) as f32;
    ensure!(last.download(&gathered)?.iter().all(|&sum| sum == expected), "a result of {m} rows is not {expected}");
    Ok(())
}

fn threads_and_streams(device: &Device, duration: Duration) -> Result<()> {
    let streams = (0..STREAMS).map(|_| device.new_stream()).collect::<Result<Vec<_>, _>>()?;
    let ones = streams[0].upload(&vec![bf16::ONE; SIDE * SIDE])?;
    let checkered: Vec<_> =
        (0..SIDE * SIDE).map(|at| bf16::from_f32(((at / SIDE / 64 + at / 64) % 2) as f32)).collect();
    let sparse = Bsr::from_dense(&streams[0], [SIDE; 2], [64; 2], &checkered)?;
    // Every kernel is compiled before the clock starts.
    (0..32).try_for_each(|seed| round(&streams, &ones, &sparse, &mut fastrand::Rng::with_seed(seed)))?;
    stays_flat("rounds on eight threads", |half| {
        let end = Instant::now() + duration / 2;
        let work = |seed: usize| {
            let (mut random, mut rounds) = (fastrand::Rng::with_seed((half * THREADS + seed) as u64), 0);
            while Instant::now() < end {
                round(&streams, &ones, &sparse, &mut random)?;
                rounds += 1;
            }
            Ok(rounds)
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..THREADS).map(|seed| scope.spawn(move || work(seed))).collect();
            threads.into_iter().map(|thread| thread.join().expect("no thread panics")).sum()
        })
    })
}

fn distinct_shapes(stream: &Stream) -> Result<()> {
    const HALF: usize = 50_000;
    let (ones, mut out) = (stream.upload(&[1.0f32; 64 * 64])?, stream.zeros::<f32>(64 * 64)?);
    stays_flat("distinct shapes", |half| {
        for index in half * HALF..(half + 1) * HALF {
            let [m, n, k] = [index % 47, index / 47 % 47, index / 47 / 47].map(|len| len + 1);
            let (a, b) = (MatRef::strided(&ones, 0, [m, k], [64, 1])?, MatRef::strided(&ones, 0, [k, n], [64, 1])?);
            Gemm::new(a, b, MatMut::strided(&mut out, 0, [m, n], [64, 1])?).run(stream)?;
            let mut corner = [0.0];
            stream.read(&out, (m - 1) * 64 + n - 1, &mut corner)?;
            ensure!(corner == [k as f32], "{m} x {n} x {k} gave {corner:?}");
        }
        Ok(HALF)
    })
}

fn main() -> Result<()> {
    let seconds = env::args().nth(1).and_then(|seconds| seconds.parse().ok()).context("usage: stress SECONDS")?;
    let stream = Device::from_env()?.stream();
    println!("{}", stream.device());
    let refusal = stream.zeros::<u8>(1 << 50).err();
    ensure!(matches!(refusal, Some(Error::OutOfMemory(_))), "a petabyte was not refused as too large: {refusal:?}");
    threads_and_streams(stream.device(), Duration::from_secs(seconds))?;
    distinct_shapes(&stream)
}
