//! From polygemm's errors to Python's exceptions.

use polygemm::{Error, Status};
use pyo3::{
    exceptions::{PyMemoryError, PyRuntimeError, PyTypeError, PyValueError},
    prelude::*,
};

/// Turns a result's error into an exception.
pub(crate) trait Raise<T> {
    fn raise(self) -> PyResult<T>;

    /// For an error that cannot know which argument it is about.
    fn raise_for(self, argument: &str) -> PyResult<T>;
}

impl<T> Raise<T> for polygemm::Result<T> {
    #[inline]
    fn raise(self) -> PyResult<T> {
        self.map_err(|error| exception(&error, error.to_string()))
    }

    #[inline]
    fn raise_for(self, argument: &str) -> PyResult<T> {
        self.map_err(|error| exception(&error, format!("argument `{argument}`: {error}")))
    }
}

#[cold]
fn exception(error: &Error, message: String) -> PyErr {
    match error.status() {
        Status::Type => PyTypeError::new_err(message),
        Status::Shape | Status::Device | Status::Overlap | Status::Index | Status::Invalid => {
            PyValueError::new_err(message)
        }
        Status::OutOfMemory => PyMemoryError::new_err(message),
        _ => PyRuntimeError::new_err(message),
    }
}

/// A `ValueError` about an argument.
#[cold]
pub(crate) fn bad_value(argument: &str, reason: impl std::fmt::Display) -> PyErr {
    PyValueError::new_err(format!("`{argument}` {reason}"))
}

/// A `TypeError` about an argument.
#[cold]
pub(crate) fn bad_type(argument: &str, reason: impl std::fmt::Display) -> PyErr {
    PyTypeError::new_err(format!("`{argument}` {reason}"))
}
