//! What a run is asked to do.

use std::{num::NonZero, path::PathBuf, time::Duration};

use polygemm::{Error, Result};

use crate::{Case, DeviceReport, cases};

/// The variants that a back end which compiles its kernels gets by default, in the quick and the full tier.
const VARIANTS: [usize; 2] = [500, 1000];
/// The most multiply-adds of a case on an emulated device, by default.
const EMULATED_WORK: u64 = 1 << 21;

/// The settings of a run. The default is the quick tier, whole.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Adds the cases that are slow or take gigabytes.
    pub full: bool,
    /// Case files, to run instead of the suite.
    pub files: Vec<PathBuf>,
    /// Names or descriptions of cases, to run instead of the suite.
    pub cases: Vec<String>,
    /// Keeps the cases whose name holds every word of one of these texts, and no word that follows a `!`.
    pub filters: Vec<String>,
    /// Keeps the kernels of which one of these texts is the name, or the start of the name.
    pub kernels: Vec<String>,
    /// Runs each kernel once, on a small case.
    pub small: bool,
    /// Leaves out the guard bands, so that a sanitizer sees stray reads.
    pub tight: bool,
    /// The most multiply-adds of a case. Larger ones count as not run.
    pub max_work: Option<u64>,
    /// How many combinations of a kernel with types, layouts and an epilogue to force.
    pub variants: Option<usize>,
    /// Runs only part `[0]` of `[1]`, counting from 1.
    pub shard: Option<[usize; 2]>,
    /// How many cases run at once; by default, one for each core.
    pub jobs: Option<NonZero<usize>>,
    /// How long one kernel may take on one case.
    pub timeout: Option<Duration>,
    /// When to stop. A run that has not finished by then fails.
    pub deadline: Option<Duration>,
    /// A file that lists the known failures.
    pub known_failures: Option<PathBuf>,
}

impl Options {
    /// The cases that the options select.
    pub(super) fn cases(&self) -> Result<Vec<Case>> {
        let mut all = cases::load(self.full || !self.cases.is_empty(), &self.files)?;
        if !self.cases.is_empty() {
            let mut named = |name: &String| match all.iter().position(|case| case.name == *name) {
                Some(position) => Ok(all.swap_remove(position)),
                None => Ok(Case { name: name.clone(), check: cases::parse(name)? }),
            };
            all = self.cases.iter().map(&mut named).collect::<Result<_>>()?;
        }
        let matches = |name: &str, filter: &str| {
            filter
                .split_whitespace()
                .all(|word| word.strip_prefix('!').map_or(name.contains(word), |word| !name.contains(word)))
        };
        all.retain(|case| self.filters.is_empty() || self.filters.iter().any(|filter| matches(&case.name, filter)));
        if let Some([part, parts]) = self.shard.filter(|&[part, parts]| part == 0 || part > parts) {
            return Err(Error::invalid("shard", format!("there is no part {part} of {parts}")));
        }
        Ok(all)
    }

    pub(crate) fn wants(&self, kernel: &str) -> bool {
        // A whole name must not also select the names that only add digits to it.
        let starts = |text: &String| {
            kernel
                .strip_prefix(&**text)
                .is_some_and(|rest| !(text.contains('=') && rest.starts_with(|c: char| c.is_ascii_digit())))
        };
        self.kernels.is_empty() || self.kernels.iter().any(starts)
    }

    pub(super) fn has_part(&self, case: usize) -> bool {
        self.shard.is_none_or(|[part, parts]| case % parts == part - 1)
    }

    /// Whether every kernel of the device has to be reached.
    pub(crate) fn is_whole(&self) -> bool {
        self.files.is_empty() && self.cases.is_empty() && self.filters.is_empty() && self.shard.is_none()
    }

    pub(super) fn variant_budget(&self, device: &DeviceReport) -> usize {
        self.variants.unwrap_or(self.default_variants(device))
    }

    fn default_variants(&self, device: &DeviceReport) -> usize {
        let unlimited = device.host_memory || !self.files.is_empty() || !self.cases.is_empty();
        if unlimited { usize::MAX } else { VARIANTS[usize::from(self.full)] }
    }

    /// Whether the run buys fewer variants than its tier does.
    pub(crate) fn cuts_variants(&self, device: &DeviceReport) -> bool {
        !self.small && self.variant_budget(device) < self.default_variants(device)
    }

    pub(super) fn work_limit(&self, device: &DeviceReport) -> u64 {
        let limited = device.emulated && !self.small && self.files.is_empty() && self.cases.is_empty();
        self.max_work.unwrap_or(if limited { EMULATED_WORK << (4 * u32::from(self.full)) } else { u64::MAX })
    }

    pub(super) fn timeout(&self, device: &DeviceReport) -> Duration {
        self.timeout.unwrap_or(Duration::from_secs(if device.emulated || self.full { 600 } else { 60 }))
    }

    /// The command that runs one kernel on one case again.
    pub(super) fn reproduce(&self, device: &DeviceReport, case: &str, kernel: &str) -> String {
        let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
        let files: String =
            self.files.iter().map(|file| format!(" --cases {}", quoted(&file.to_string_lossy()))).collect();
        let backend = quoted(&format!("{}:{}", device.backend, device.ordinal));
        format!(
            "POLYGEMM_BACKEND={backend} polygemm conform{files}{} --case {} --kernel {}",
            if self.tight { " --tight" } else { "" },
            quoted(case),
            quoted(kernel)
        )
    }
}
