//! `Bsr`. Its conversions are in the Python subclass.

use parking_lot::Mutex;
use polygemm::BsrPattern;
use pyo3::{prelude::*, types::PyType};

use crate::{
    error::{Raise, bad_type, bad_value},
    target::Operands,
};

/// A block-sparse matrix in PyTorch's BSR form.
#[pyclass(frozen, subclass, module = "polygemm._native")]
pub(crate) struct Bsr {
    pattern: BsrPattern,
    values: Mutex<Py<PyAny>>,
}

impl Bsr {
    pub(crate) fn parts<'py>(&self, py: Python<'py>) -> (&BsrPattern, Bound<'py, PyAny>) {
        (&self.pattern, self.values.lock().bind(py).clone())
    }

    fn check_values(&self, values: &Bound<'_, PyAny>) -> PyResult<()> {
        let Operands { target, lead } = Operands::led_by("values", values)?;
        let ([rows, cols], device) = (self.pattern.block(), self.pattern.device());
        let expected = [self.pattern.blocks(), rows, cols];
        if lead.dtype.outputs().is_empty() {
            return Err(bad_type("values", format_args!("has type {}, which no product takes", lead.dtype)));
        }
        if lead.axes() != expected || target.stream.device() != device {
            return Err(bad_value(
                "values",
                format_args!("has shape {:?} on {}, but {expected:?} on {device} is needed", lead.axes(), lead.place),
            ));
        }
        Ok(())
    }
}

/// Indices from an array on any device, or from a list.
fn indices(name: &'static str, object: &Bound<'_, PyAny>) -> PyResult<Vec<i64>> {
    if object.is_instance_of::<pyo3::types::PyList>() || object.is_instance_of::<pyo3::types::PyTuple>() {
        return object.extract().map_err(|_| bad_type(name, "must hold integers that fit in 64 bits"));
    }
    let Operands { target, lead } = Operands::led_by(name, object)?;
    lead.integers(&target)
}

#[pymethods]
impl Bsr {
    #[new]
    fn new(
        crow: &Bound<'_, PyAny>,
        col: &Bound<'_, PyAny>,
        values: &Bound<'_, PyAny>,
        shape: &Bound<'_, PyAny>,
    ) -> PyResult<Self> {
        let shape = shape.extract().map_err(|_| bad_value("shape", format_args!("must be two sizes, not {shape}")))?;
        let Operands { target, lead } = Operands::led_by("values", values)?;
        let &[_, rows, cols] = lead.axes() else {
            return Err(bad_value(
                "values",
                format_args!("has shape {:?}, but [blocks, rows, columns] is needed", lead.axes()),
            ));
        };
        let (crow, col) = (indices("crow", crow)?, indices("col", col)?);
        let pattern =
            values.py().detach(|| BsrPattern::new(target.stream.device(), shape, [rows, cols], &crow, &col)).raise()?;
        let bsr = Self { pattern, values: Mutex::new(values.clone().unbind()) };
        bsr.check_values(values).map(|()| bsr)
    }

    /// The rows and columns of the matrix.
    #[getter]
    fn shape(&self) -> (usize, usize) {
        self.pattern.shape().into()
    }

    /// The rows and columns of a block.
    #[getter]
    fn block(&self) -> (usize, usize) {
        self.pattern.block().into()
    }

    /// The first block of each block row, and then the number of blocks, as a new list.
    #[getter]
    fn crow(&self) -> &[u32] {
        self.pattern.crow()
    }

    /// The block column of each block, as a new list.
    #[getter]
    fn col(&self) -> &[u32] {
        self.pattern.col()
    }

    fn _set_values(&self, values: &Bound<'_, PyAny>) -> PyResult<()> {
        self.check_values(values)?;
        // The old array is released after the lock, since that can run Python code.
        let _old = std::mem::replace(&mut *self.values.lock(), values.clone().unbind());
        Ok(())
    }

    /// A matrix that shares these indices, and the kernels prepared for them, but has other values.
    fn _with_values(&self, values: Py<PyAny>) -> Self {
        Self { pattern: self.pattern.clone(), values: Mutex::new(values) }
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<(Bound<'py, PyType>, Bound<'py, PyAny>)> {
        let bsr = this.get();
        let arguments = (bsr.crow(), bsr.col(), bsr.parts(this.py()).1, bsr.shape());
        Ok((this.get_type(), arguments.into_pyobject(this.py())?.into_any()))
    }

    fn __repr__(&self) -> String {
        format!("<Bsr {:?}>", self.pattern)
    }
}
