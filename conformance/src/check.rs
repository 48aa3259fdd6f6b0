//! What a case is, and what it is given to run with.

use std::fmt;

use polygemm::{Call, Error, OpId, Plan, Result, Stream};
use serde::{Deserialize, Serialize};

/// Stands for the kernel that the library picks when none is forced.
pub const DEFAULT_KERNEL: &str = "default";

/// A named check.
pub struct Case {
    /// The group, a slash and the rest; or the name that a case file gives. It is unique in a run.
    pub name: String,
    /// What it does.
    pub check: Box<dyn Check>,
}

/// One test of a device. Making one is cheap: its data is made when it runs.
pub trait Check: Send + Sync {
    /// What the planner needs to know.
    fn profile(&self) -> Profile;

    /// Hands `visit` a call with this check's shapes and alignment, and maybe no memory behind them, whose kernels the
    /// run can force. A check without such a call keeps this default, and runs once, on [`DEFAULT_KERNEL`].
    fn outline(&self, stream: &Stream, visit: &mut dyn FnMut(&dyn Call) -> Result<()>) -> Result<()> {
        let _ = (stream, visit);
        Ok(())
    }

    /// Sets up, and then tests each kernel through [`Session::each_kernel`].
    fn run(&self, session: &mut Session<'_>) -> Result<(), Fault>;
}

/// The facts about a check that decide where and with which kernels it runs.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// The op's name in reports.
    pub op: &'static str,
    /// The types, for the support table.
    pub types: String,
    /// Roughly how many multiply-adds one run takes.
    pub work: u64,
    /// Roughly how many bytes of the device's memory it takes.
    pub bytes: u64,
    /// What kernels are likely to be compiled for, beyond the types. Checks that agree on it share compiled kernels.
    pub variant: Vec<String>,
    /// What else it exercises that every kernel family should meet.
    pub features: Vec<String>,
}

/// Why a kernel did not pass.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Fault {
    /// It broke the contract.
    Wrong(String),
    /// It declined the problem before it ran, as it may.
    Unsupported(String),
    /// The check could not be set up, for lack of memory.
    NotRun(String),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Wrong(format!("a valid call failed: {error}"))
    }
}

impl Fault {
    /// An error of planning, where declining is allowed.
    pub fn from_planning(error: Error) -> Self {
        if let Error::Unsupported(reason) = error { Self::Unsupported(reason) } else { error.into() }
    }

    /// An error of allocating, where a refusal is allowed.
    pub fn from_allocating(error: Error) -> Self {
        if let Error::OutOfMemory(_) = error { Self::NotRun(error.to_string()) } else { error.into() }
    }

    /// Says in which step a wrong result came.
    pub fn during(self, step: impl fmt::Display) -> Self {
        if let Self::Wrong(message) = self { Self::Wrong(format!("{step}: {message}")) } else { self }
    }
}

/// Fails the check with a formatted message, unless a condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Fault::Wrong(format!($($message)*)));
        }
    };
}
pub(crate) use require;

/// What a running check tells the run.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Note {
    /// The verdict on the next of its kernels.
    Verdict(Option<Fault>),
    /// The unforced kernel that answers for any fault from now until the next verdict; none for the forced one.
    Step(Option<String>),
    /// A kernel that it ran without forcing it, and found right.
    Reached(String),
}

/// The device and the kernels that a check runs with.
pub struct Session<'a> {
    /// A stream that no other running check has.
    pub stream: &'a Stream,
    /// Whether operands end with their allocations and have no guard bands, so that a sanitizer sees stray reads.
    pub tight: bool,
    pub(crate) kernels: &'a [String],
    pub(crate) tell: &'a (dyn Fn(Note) + Sync),
}

impl Session<'_> {
    /// Runs `test` with the name of each kernel that the run gave this check, and reports each verdict.
    pub fn each_kernel(&mut self, mut test: impl FnMut(&str) -> Result<(), Fault>) {
        while let Some((kernel, rest)) = self.kernels.split_first() {
            (self.tell)(Note::Verdict(test(kernel).err()));
            self.kernels = rest;
        }
    }

    /// Counts a kernel as reached that this check ran, and found right, by other means than [`each_kernel`](Self::each_kernel).
    pub fn reached(&self, kernel: &str) {
        (self.tell)(Note::Reached(kernel.into()));
    }

    /// Lays any fault or crash from now on to a kernel that was not forced, or with `None` to the forced one again.
    pub(crate) fn step(&self, kernel: Option<&str>) {
        (self.tell)(Note::Step(kernel.map(String::from)));
    }

    /// Declines the check unless the device has graphs.
    pub(crate) fn require_graphs(&self) -> Result<(), Fault> {
        if self.stream.device().has_graphs() {
            Ok(())
        } else {
            Err(Fault::Unsupported("the back end has no graphs".into()))
        }
    }
}

/// The plan for a kernel's name, which may be [`DEFAULT_KERNEL`].
pub(crate) fn plan(call: &dyn Call, stream: &Stream, kernel: &str) -> Result<Plan, Fault> {
    if kernel == DEFAULT_KERNEL { call.plan(stream) } else { call.plan_kernel(stream, kernel) }
        .map_err(Fault::from_planning)
}

/// A check that is one function, and runs once.
pub struct Scenario<F> {
    /// The op that it is reported under. It is unsupported on a back end that lacks this op.
    pub op: OpId,
    /// See [`Profile::work`].
    pub work: u64,
    /// See [`Profile::bytes`].
    pub bytes: u64,
    /// The test.
    pub body: F,
}

impl<F: Fn(&Session<'_>) -> Result<(), Fault> + Send + Sync> Check for Scenario<F> {
    fn profile(&self) -> Profile {
        Profile { op: self.op.name(), work: self.work, bytes: self.bytes, ..Profile::default() }
    }

    fn run(&self, session: &mut Session<'_>) -> Result<(), Fault> {
        if session.stream.device().families(self.op)?.is_empty() {
            return Err(Fault::Unsupported(format!("the back end has no {}", self.op.name())));
        }
        let verdict = (self.body)(session);
        session.each_kernel(|_| verdict.clone());
        Ok(())
    }
}
