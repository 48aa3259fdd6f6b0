//! The one error type, and the status codes that stand for it across C boundaries.

use bytemuck::{CheckedBitPattern, NoUninit};

use crate::DType;

/// A result with polygemm's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. A call that is refused leaves its output untouched.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An operand's shape does not fit the others.
    #[error("`{operand}` has shape {found:?}, but {expected:?} is needed")]
    Shape {
        /// The operand's name.
        operand: &'static str,
        /// Its shape.
        found: Vec<usize>,
        /// The shape that would fit.
        expected: Vec<usize>,
    },
    /// An operand's element type does not fit the others.
    #[error("`{operand}` has type {found}, but {} is needed", either(expected))]
    Type {
        /// The operand's name.
        operand: &'static str,
        /// Its type.
        found: DType,
        /// The types that would fit.
        expected: Vec<DType>,
    },
    /// An operand lives on another device than the stream.
    #[error("`{operand}` is on {found}, but the stream is on {expected}")]
    Device {
        /// The operand's name.
        operand: &'static str,
        /// Where it is.
        found: String,
        /// The stream's device.
        expected: String,
    },
    /// An output shares memory with itself or with an operand.
    #[error("`{operand}` overlaps {other}")]
    Overlap {
        /// The output's name.
        operand: &'static str,
        /// What it overlaps.
        other: String,
    },
    /// An index or key is out of range or out of order.
    #[error("`{operand}[{position}]` is {value}, but {rule}")]
    Index {
        /// The array's name.
        operand: &'static str,
        /// Where in the array.
        position: usize,
        /// What is there.
        value: i64,
        /// The rule that it breaks.
        rule: String,
    },
    /// Any other bad argument or setting.
    #[error("`{operand}`: {reason}")]
    Invalid {
        /// The argument's name.
        operand: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// An allocation was refused.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// The request is valid, but this device or kernel does not serve it.
    #[error("unsupported: {0}")]
    Unsupported(String),
    /// A driver, device, library or compiled kernel cannot be had.
    #[error("{0}")]
    Unavailable(String),
    /// A plug-in cannot be loaded.
    #[error("{0}")]
    Plugin(String),
    /// The driver or the back end failed.
    #[error("{0}")]
    Backend(String),
}

fn either(types: &[DType]) -> String {
    types.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ")
}

/// The kind of an [`Error`], as an integer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Status {
    /// Success.
    Ok = 0,
    /// An operand's shape does not fit.
    Shape = 1,
    /// An operand's type does not fit.
    Type = 2,
    /// An operand is on another device.
    Device = 3,
    /// An output overlaps itself or an operand.
    Overlap = 4,
    /// An index or key is out of range or out of order.
    Index = 5,
    /// Any other bad argument.
    Invalid = 6,
    /// An allocation was refused.
    OutOfMemory = 7,
    /// This device or kernel does not serve the request.
    Unsupported = 8,
    /// A driver, device, library or compiled kernel cannot be had.
    Unavailable = 9,
    /// A plug-in cannot be loaded.
    Plugin = 10,
    /// The driver or the back end failed.
    Backend = 11,
}

impl Error {
    /// An [`Error::Invalid`].
    #[cold]
    pub fn invalid(operand: &'static str, reason: impl Into<String>) -> Self {
        Self::Invalid { operand, reason: reason.into() }
    }

    /// This error's kind.
    pub fn status(&self) -> Status {
        match self {
            Self::Shape { .. } => Status::Shape,
            Self::Type { .. } => Status::Type,
            Self::Device { .. } => Status::Device,
            Self::Overlap { .. } => Status::Overlap,
            Self::Index { .. } => Status::Index,
            Self::Invalid { .. } => Status::Invalid,
            Self::OutOfMemory(_) => Status::OutOfMemory,
            Self::Unsupported(_) => Status::Unsupported,
            Self::Unavailable(_) => Status::Unavailable,
            Self::Plugin(_) => Status::Plugin,
            Self::Backend(_) => Status::Backend,
        }
    }
}
