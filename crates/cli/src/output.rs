//! Where the commands' results go.

use std::{
    fs,
    io::{self, Write},
    path::Path,
};

use anyhow::{Context, Result};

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
