//! What a run found.

mod junit;
mod known;
mod tally;

use std::collections::BTreeMap;

pub(crate) use known::KnownFailures;
use serde::{Deserialize, Serialize};
pub(crate) use tally::Tally;

/// The result of a run. Its JSON form is the `--json` report.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// Whether some case passed, none failed, and there is no other problem.
    pub success: bool,
    /// Cases that every kernel which was forced on them passed.
    pub passed: usize,
    /// Cases that some kernel failed, or that passed although they are listed as failing.
    pub failed: usize,
    /// Cases that no kernel serves.
    pub unsupported: usize,
    /// Cases that were too large, or that the run did not get to.
    pub not_run: usize,
    /// Cases that failed as the list of known failures says.
    pub known_failures: usize,
    /// What fails the run outside any one case, such as a kernel that no case reached.
    pub problems: Vec<String>,
    /// The version of polygemm.
    pub version: String,
    /// `quick`, `full`, `small` or `files`.
    pub tier: String,
    /// Whether no option narrowed the tier.
    pub whole: bool,
    /// How long the run and each of its phases took.
    pub seconds: BTreeMap<String, f64>,
    /// What it ran on.
    pub device: DeviceReport,
    /// Each kernel that was forced.
    pub kernels: BTreeMap<String, KernelReport>,
    /// Each case.
    pub cases: Vec<CaseReport>,
}

impl Report {
    /// For each kernel family, how many of its kernels were forced, and their counts together.
    pub fn families(&self) -> BTreeMap<&str, (usize, KernelReport)> {
        let mut families = BTreeMap::<_, (usize, KernelReport)>::new();
        for (kernel, counts) in &self.kernels {
            let (kernels, total) = families.entry(crate::run::family(kernel)).or_default();
            *kernels += 1;
            total.passed += counts.passed;
            total.failed += counts.failed;
            total.declined += counts.declined;
        }
        families
    }
}

/// The device of a run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DeviceReport {
    /// The back end's name.
    pub backend: String,
    /// The device's number within the back end.
    pub ordinal: usize,
    /// The product name.
    pub name: String,
    /// Whether the back end says that it is not running on the hardware.
    pub emulated: bool,
    /// Whether it works on the host's memory.
    pub host_memory: bool,
    /// What the back end says of it: the driver's and libraries' versions, and more.
    pub facts: BTreeMap<String, String>,
    /// Its kernel families.
    pub families: Vec<String>,
}

/// How many cases a kernel passed, failed and declined.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the struct's documentation covers the three")]
pub struct KernelReport {
    pub passed: usize,
    pub failed: usize,
    pub declined: usize,
}

/// How a case ended. Each has its count in a [`Report`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "the counts of a report document them")]
pub enum Status {
    Passed,
    Failed,
    Unsupported,
    NotRun,
    KnownFailure,
}

/// One case of a run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CaseReport {
    /// Its name.
    pub name: String,
    /// The op that it calls.
    pub op: String,
    /// Its types.
    pub types: String,
    /// How it ended.
    pub status: Status,
    /// How many kernels passed it.
    pub kernels_passed: usize,
    /// Why it is unsupported or was not run, or why a kernel was left out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The kernels that failed it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<Failure>,
}

/// One kernel's failure of one case.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    /// The kernel's name.
    pub kernel: String,
    /// The kernel that was forced, if the failure showed in a step that another one took.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forced: Option<String>,
    /// What was wrong: for a wrong result, the first bad index and both values.
    pub message: String,
    /// A command line that runs just this again.
    pub command: String,
    /// Whether it crashed, hung or lost the device.
    pub crashed: bool,
    /// Whether the list of known failures has it.
    pub known: bool,
    /// The message and the command of the simplest case found that also fails.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shrunk: Option<[String; 2]>,
}
