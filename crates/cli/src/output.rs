//! Where the commands' results go.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

/// Prints a line. A reader that has gone away, as `head` does, must not stop the run or lose its report files.
macro_rules! say {
    ($($format:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($format)*);
    }};
}
pub(crate) use say;

/// Reports why a command could not do its job, and returns the exit status for that.
pub(crate) fn fail(error: &anyhow::Error) -> u8 {
    let _ = writeln!(io::stderr(), "error: {error:#}");
    2
}

pub(crate) fn write_file(path: &Path, contents: &str) -> Result<()> {
    fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}

pub(crate) fn write_json(path: &Path, report: &impl serde::Serialize) -> Result<()> {
    write_file(path, &(serde_json::to_string_pretty(report)? + "\n"))
}

/// A progress bar on standard error, which shows only on a terminal.
pub(crate) fn progress(steps: usize) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{bar:30} {pos}/{len} {elapsed} {wide_msg}").expect("the template is valid");
    ProgressBar::new(steps as u64).with_style(style)
}
