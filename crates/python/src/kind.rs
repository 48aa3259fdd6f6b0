//! What is known of each Python type of array. It is worked out once, by `polygemm/_kinds.py`.

use std::{cell::Cell, path::PathBuf};

use parking_lot::Mutex;
use pyo3::{
    intern,
    prelude::*,
    types::{PyCapsule, PyType},
};

use crate::{
    dlpack::{Exchange, MAJOR},
    error::bad_type,
    openmp::OpenMp,
};

/// One type of array.
pub(crate) struct Kind {
    class: Py<PyType>,
    /// The `_kinds.Library` that it belongs to.
    pub(crate) library: Py<PyAny>,
    /// DLPack's C exchange table, which is much faster than `__dlpack__`.
    pub(crate) exchange: Option<&'static Exchange>,
    /// The library's function from a shape and a type to a new array, if it needs no device.
    pub(crate) allocate: Option<Py<PyAny>>,
    /// The threads of the library's own ops on the CPU.
    threads: Option<OpenMp>,
    pub(crate) is_torch: bool,
    /// Whether its arrays are always in host memory.
    pub(crate) on_host: bool,
    /// Whether those that are there support the buffer protocol.
    pub(crate) has_buffer: bool,
    pub(crate) immutable: bool,
}

/// A program has few types of array, and each is kept for good.
static KINDS: Mutex<Vec<&'static Kind>> = Mutex::new(Vec::new());

impl Kind {
    #[inline]
    pub(crate) fn of(argument: &str, object: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        let known = KINDS.lock().iter().copied().find(|kind| kind.class.as_ptr() == object.get_type_ptr().cast());
        known.map_or_else(|| Self::learn(argument, object), Ok)
    }

    /// The threads that calls from this thread may borrow.
    #[inline]
    pub(crate) fn threads(&self, py: Python<'_>) -> PyResult<Option<&OpenMp>> {
        thread_local!(static HAS_ASKED: Cell<bool> = const { Cell::new(false) });
        // PyTorch applies its number of threads to a new thread only when that is first needed.
        if self.threads.is_some() && !HAS_ASKED.replace(true) {
            self.library.bind(py).getattr("module")?.call_method0("get_num_threads")?;
        }
        Ok(self.threads.as_ref())
    }

    #[cold]
    fn learn(argument: &str, object: &Bound<'_, PyAny>) -> PyResult<&'static Self> {
        let (py, class) = (object.py(), object.get_type());
        if !class.hasattr(intern!(py, "__dlpack__"))? {
            return Err(bad_type(
                argument,
                format_args!("must be an array that supports DLPack, not {}", class.name()?),
            ));
        }
        let library = py.import("polygemm._kinds")?.call_method1("library_of", (&class,))?;
        let capsule =
            class.getattr_opt("__dlpack_c_exchange_api__")?.and_then(|table| table.cast_into::<PyCapsule>().ok());
        let table = capsule.map(|capsule| capsule.pointer_checked(Some(c"dlpack_exchange_api"))).transpose()?;
        // SAFETY: a capsule of that name holds a table that lives as long as the process and starts with its version.
        let exchange = table
            .filter(|table| unsafe { table.cast::<u32>().read() } == MAJOR)
            .map(|table| unsafe { table.cast::<Exchange>().as_ref() });
        let flag = |name| library.getattr(name)?.is_truthy();
        let [is_torch, on_host, has_buffer, immutable] = ["is_torch", "on_host", "has_buffer", "immutable"].map(flag);
        let kind: &'static Self = Box::leak(Box::new(Self {
            class: class.unbind(),
            allocate: library.getattr("allocate")?.extract()?,
            threads: library
                .getattr("openmp_user")?
                .extract::<Option<PathBuf>>()?
                .and_then(|path| OpenMp::behind(&path)),
            library: library.unbind(),
            exchange,
            is_torch: is_torch?,
            on_host: on_host?,
            has_buffer: has_buffer?,
            immutable: immutable?,
        }));
        kind.threads.iter().try_for_each(|threads| threads.pause_before_forks(py))?;
        KINDS.lock().push(kind);
        Ok(kind)
    }
}
