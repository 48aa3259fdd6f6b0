//! What the run and its workers say to each other: lines of JSON on the worker's standard input and output.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{DeviceReport, Fault, check::Note};

/// What precedes a worker's message, since a driver or a kernel may print too.
pub(super) const MARK: &str = "\u{1e}polygemm ";

/// The first line that a worker gets.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) full: bool,
    pub(super) files: Vec<PathBuf>,
    pub(super) tight: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Task {
    /// List the case's kernels.
    Survey,
    /// Prepare the kernels without running them, so that many compile at once.
    Compile,
    Run,
}

/// Every later line.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Job {
    /// A case's name, or a description.
    pub(super) case: String,
    pub(super) task: Task,
    pub(super) kernels: Vec<String>,
}

/// What a worker says of a job.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Answer {
    Candidates(Vec<String>),
    Note(Note),
    /// The job is over. A fault is that of all kernels that have no verdict yet.
    Done(Option<Fault>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Message {
    Ready(DeviceReport),
    /// The worker cannot start, or has lost its device.
    Fatal(String),
    /// The number of a job, counting those that this worker got, and news of it.
    Answer(usize, Answer),
}
