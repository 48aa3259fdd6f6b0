//! The native part of the Python package. It turns arrays into views, and leaves all validation to `polygemm`.
//!
//! What differs between array libraries, apart from DLPack itself, is in `polygemm/_kinds.py`.

mod array;
mod bsr;
mod buffer;
mod cache;
mod dlpack;
mod error;
mod kind;
mod lookup;
mod openmp;
mod product;
mod target;

use std::{ffi::OsString, path::PathBuf};

use error::Raise;
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyDict},
};

/// Runs the `polygemm` command, and returns its exit status. `program` is the command line that starts it again.
#[pyfunction]
fn run_command(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| polygemm_cli::run(&program, arguments))
}

/// The rows of a workload file, each with its suite and its columns in their plainest form.
#[pyfunction]
fn read_workload(py: Python<'_>, path: PathBuf) -> PyResult<Vec<Bound<'_, PyDict>>> {
    let rows = polygemm::workload::read(&path).raise()?.into_iter();
    rows.map(|row| [("suite", row.suite)].into_iter().chain(row.problem.columns()).into_py_dict(py)).collect()
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        bsr::Bsr,
        cache::EmbeddingCache,
        lookup::cache_lookup,
        product::{bsr_addmm, gemm},
        read_workload, run_command,
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals, reason = "Python's name")]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn start(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::openmp::watch_forks();
        Ok(())
    }
}
