//! A vendor's list of known failures.

use std::{collections::HashMap, fs::File, io::Read, path::Path};

use polygemm::{Error, Result};

use crate::run::family;

const MOST_BYTES: u64 = 16 << 20;

/// For each listed case, the kernels or families that fail it. An empty name stands for any kernel.
#[derive(Default)]
pub(crate) struct KnownFailures(HashMap<String, Vec<String>>);

impl KnownFailures {
    /// Reads lines of `CASE` or `CASE @ KERNEL`. Empty lines, and those that start with `#`, mean nothing.
    pub(crate) fn read(path: Option<&Path>) -> Result<Self> {
        let (mut this, mut text) = (Self::default(), String::new());
        let Some(path) = path else { return Ok(this) };
        let refuse = |reason: String| Error::invalid("known failures", format!("{}: {reason}", path.display()));
        let read = File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_string(&mut text));
        if read.map_err(|error| refuse(error.to_string()))? as u64 > MOST_BYTES {
            return Err(refuse(format!("it is larger than the limit of {MOST_BYTES} bytes")));
        }
        for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
            if !line.is_empty() && !line.starts_with('#') {
                let (case, kernel) = line.rsplit_once(" @ ").unwrap_or((line, ""));
                this.0.entry(case.trim().into()).or_default().push(kernel.trim().into());
            }
        }
        Ok(this)
    }

    /// The entries for a case.
    pub(crate) fn of(&self, case: &str) -> &[String] {
        self.0.get(case).map_or(&[], Vec::as_slice)
    }

    /// Whether an entry is about a kernel.
    pub(crate) fn names(entry: &str, kernel: &str) -> bool {
        ["", kernel, family(kernel)].contains(&entry)
    }
}
