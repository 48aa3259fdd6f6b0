//! What the conformance suite cannot see of the ROCm back end. Run these under `conformance/emulate rocm`.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod discovery;
mod emulator;
mod first_use;
mod foreign;

use std::{env, path::Path, process::Command, thread};

use polygemm::{Call, Element, Gemm, MatMut, MatRef, Result, Stream};
use polygemm_hip_sys::hip::Hip;
use tempfile::tempdir;

const DEVICE: &str = "POLYGEMM_EMULATOR_DEVICE";
const FAULT: &str = "POLYGEMM_EMULATOR_FAULT";
/// Marks the process that runs a test's body.
const INSIDE: &str = "POLYGEMM_TEST_BODY";

/// How a process ended, and what it wrote to standard error.
struct Ended {
    status: std::process::ExitStatus,
    said: String,
}

/// Runs `body` in a process of its own, since the emulator and the library read their settings once. All the files that
/// it leaves are in `cache`.
fn isolated(cache: &Path, settings: &[(&str, &str)], body: impl FnOnce() -> Result<()>) -> Ended {
    if env::var_os(INSIDE).is_some() {
        body().unwrap();
        std::process::exit(0);
    }
    let output = Command::new(env::current_exe().unwrap())
        .args([thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"])
        .env_remove(DEVICE)
        .envs([(INSIDE, "1"), ("POLYGEMM_LOG", "debug")].iter().chain(settings).copied())
        .envs([("POLYGEMM_CACHE_DIR", cache), ("TMPDIR", cache)])
        .output()
        .unwrap();
    Ended { status: output.status, said: String::from_utf8_lossy(&output.stderr).into_owned() }
}

/// What `body` wrote to standard error, in a process that started with an empty cache and succeeded.
fn passes(settings: &[(&str, &str)], body: impl FnOnce() -> Result<()>) -> String {
    let ended = isolated(tempdir().unwrap().path(), settings, body);
    assert!(ended.status.success(), "{}", ended.said);
    ended.said
}

/// The emulated runtime, as an application sees it.
fn hip() -> Hip {
    // SAFETY: the library is the emulator.
    unsafe { Hip::new("libamdhip64.so.7") }.unwrap()
}

/// A square matrix of small integers, and its square.
fn matrix_and_square<T: Element>(side: usize) -> [Vec<T>; 2] {
    let value = |at: usize| (at * at / 7 % 3) as f64 - 1.0;
    let sum = |at: usize| (0..side).map(|k| value(at / side * side + k) * value(k * side + at % side)).sum();
    [&value as &dyn Fn(usize) -> f64, &sum].map(|of| (0..side * side).map(|at| T::from_f64(of(at))).collect())
}

/// Squares a matrix on the default kernel, checks the result, and gives the kernel's name.
fn square<T: Element>(stream: &Stream, side: usize) -> Result<String> {
    let [matrix, expected] = matrix_and_square::<T>(side);
    let (matrix, mut out) = (stream.upload(&matrix)?, stream.zeros::<T>(side * side)?);
    let view = MatRef::new(&matrix, [side, side])?;
    let mut call = Gemm::new(view, view, MatMut::new(&mut out, [side, side])?);
    let plan = call.plan(stream)?;
    call.run(stream)?;
    assert!(stream.download(&out)? == expected, "{plan} gave a wrong result");
    Ok(plan.kernel().into())
}
