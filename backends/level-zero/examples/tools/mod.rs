//! What the tools share: running compilers, on every core.

use std::{process::Command, sync::Mutex, thread};

use anyhow::{Context, Result, ensure};

/// Runs a command, and gives its standard output. A failure carries all that it printed.
pub fn run(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let [text, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    ensure!(output.status.success(), "{:?} failed:\n{text}{errors}", command.get_program());
    Ok(text)
}

/// Does `work` for each item on every core, and fails with all of the failures.
pub fn for_each<T: Sync>(items: &[T], work: impl Fn(&T) -> Result<()> + Sync) -> Result<()> {
    let (queue, failures) = (Mutex::new(items.iter()), Mutex::new(Vec::new()));
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                for error in std::iter::from_fn(next).filter_map(|item| work(item).err()) {
                    failures.lock().unwrap().push(format!("{error:#}"));
                }
            });
        }
    });
    let failures = failures.into_inner()?;
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
