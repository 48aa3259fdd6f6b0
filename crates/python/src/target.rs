//! Where a call runs, and keeping its arrays alive until it has.

use std::{collections::VecDeque, ptr, sync::Arc};

use parking_lot::Mutex;
use polygemm::{DType, Device, Event, Handle, Stream};
use pyo3::{intern, prelude::*};

use crate::{
    array::Array,
    dlpack::Place,
    error::{Raise, bad_type, bad_value},
    kind::Kind,
};

/// The most streams that are remembered, each with its workspace.
const REMEMBERED: usize = 128;
/// The most calls whose arrays wait to be released. One more waits for the oldest.
const PENDING: usize = 1024;

/// A stream that calls run on.
pub(crate) struct Target {
    pub(crate) stream: Stream,
    place: Place,
    /// The caller's stream: its handle, its library, and the object that keeps it alive. Without one, the stream is
    /// the device's own and each call waits for its work.
    current: Option<(usize, Py<PyAny>, Py<PyAny>)>,
    /// The exports of earlier calls, each with the event after which the device is done with them.
    pending: Mutex<VecDeque<(Event, Vec<Py<PyAny>>)>>,
}

static TARGETS: Mutex<Vec<Arc<Target>>> = Mutex::new(Vec::new());

impl Target {
    /// The stream that the library of `object` would queue work on.
    #[inline]
    fn of(name: &str, object: &Bound<'_, PyAny>, kind: &Kind, place: Place) -> PyResult<Arc<Self>> {
        let (py, mut handle) = (object.py(), ptr::null_mut());
        let library = kind.library.bind(py);
        let handle = match kind.exchange.filter(|_| kind.is_torch) {
            _ if place == Place::CPU => None,
            // SAFETY: the function writes one handle, or sets an exception.
            Some(exchange) => match unsafe { (exchange.current_stream)(place.kind, place.ordinal, &raw mut handle) } {
                0 => Some(handle.addr()),
                _ => return Err(PyErr::fetch(py)),
            },
            None => library.call_method1(intern!(py, "stream_handle"), (place.ordinal,))?.extract()?,
        };
        let wanted = (place, handle.map(|handle| (handle, library.as_ptr())));
        let matches = |target: &&Arc<Self>| {
            (target.place, target.current.as_ref().map(|(handle, library, _)| (*handle, library.as_ptr()))) == wanted
        };
        let known = TARGETS.lock().iter().rev().find(matches).cloned();
        known.map_or_else(|| Self::open(name, library, place, handle), Ok)
    }

    #[cold]
    fn open(name: &str, library: &Bound<'_, PyAny>, place: Place, handle: Option<usize>) -> PyResult<Arc<Self>> {
        place.backend().ok_or_else(|| bad_type(name, format_args!("is on {place}, which has no back end")))?;
        let device = Device::open(&place.to_string()).raise()?;
        let (stream, current) = match handle {
            Some(handle) => {
                let owner = library.call_method1("stream", (place.ordinal,))?.unbind();
                // SAFETY: the handle is the current stream of the array's device, and `owner` keeps it alive.
                (
                    unsafe { device.import_stream(Handle(handle as _)) }.raise()?,
                    Some((handle, library.clone().unbind(), owner)),
                )
            }
            None => (device.stream(), None),
        };
        let target = Arc::new(Self { stream, place, current, pending: Mutex::default() });
        let mut targets = TARGETS.lock();
        targets.push(target.clone());
        let forgotten = (targets.len() > REMEMBERED).then(|| targets.remove(0));
        // Dropping a target can run Python code, which must not find the lock held.
        drop(targets);
        drop(forgotten);
        Ok(target)
    }

    /// The number by which DLPack names this stream, unless arrays of this kind are in order on it already.
    #[inline]
    fn stream_for(&self, kind: &Kind) -> Option<isize> {
        let in_order =
            self.place == Place::CPU || self.current.as_ref().is_some_and(|(_, library, _)| kind.library.is(library));
        // DLPack calls CUDA's default stream 1, and ROCm's 0.
        (!in_order).then(|| (self.stream.native().0.addr() as isize).max((self.place.backend() == Some("cuda")).into()))
    }

    /// Describes an array so that this stream may use it.
    #[inline]
    fn describe<'py>(&self, name: &'static str, object: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        let kind = Kind::of(name, object)?;
        Array::describe(name, object, kind, self.stream_for(kind))
    }

    /// Holds `exports` until the device has passed this point, and releases those that it has passed.
    fn hold(&self, py: Python<'_>, exports: Vec<Py<PyAny>>) -> PyResult<()> {
        // A graph's arrays are the caller's to keep, as with the library's own kernels.
        if self.stream.is_capturing().raise()? {
            return Ok(());
        }
        let (event, mut done) = (self.stream.record().raise()?, Vec::new());
        let mut pending = self.pending.lock();
        pending.push_back((event, exports));
        while pending.front().is_some_and(|(event, _)| pending.len() > PENDING || event.is_done().unwrap_or(true)) {
            done.extend(pending.pop_front());
        }
        drop(pending);
        done.last().map_or(Ok(()), |(event, _)| py.detach(|| event.synchronize()).raise())
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        if let Some((event, _)) = self.pending.get_mut().back() {
            // A device that has failed no longer reads the arrays either.
            let _ = event.synchronize();
        }
    }
}

/// The arrays of one call. The first, the lead, decides the device, the stream and the kind of a new output.
pub(crate) struct Operands<'py> {
    pub(crate) target: Arc<Target>,
    pub(crate) lead: Array<'py>,
}

impl<'py> Operands<'py> {
    #[inline]
    pub(crate) fn led_by(name: &'static str, object: &Bound<'py, PyAny>) -> PyResult<Self> {
        let kind = Kind::of(name, object)?;
        let tells_place = kind.is_torch || kind.on_host;
        let lead = if tells_place {
            Some(Array::describe(name, object, kind, None)?)
        } else {
            Array::from_buffer(name, object, kind)
        };
        if let Some(lead) = lead {
            return Ok(Self { target: Target::of(name, object, kind, lead.place)?, lead });
        }
        let (device, ordinal) = object.call_method0(intern!(object.py(), "__dlpack_device__"))?.extract()?;
        let target = Target::of(name, object, kind, Place { kind: device, ordinal }.canonical())?;
        Ok(Self { lead: target.describe(name, object)?, target })
    }

    /// Another array of the call, which must be on the lead's device.
    #[inline]
    pub(crate) fn array(&self, name: &'static str, object: &Bound<'py, PyAny>) -> PyResult<Array<'py>> {
        self.beside_lead(self.target.describe(name, object)?)
    }

    #[inline]
    fn beside_lead(&self, array: Array<'py>) -> PyResult<Array<'py>> {
        if array.place != self.lead.place {
            return Err(bad_value(
                array.name,
                format_args!("is on {}, but `{}` is on {}", array.place, self.lead.name, self.lead.place),
            ));
        }
        Ok(array)
    }

    #[inline]
    pub(crate) fn optional(
        &self,
        name: &'static str,
        object: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Option<Box<Array<'py>>>> {
        object.map(|object| self.array(name, object).map(Box::new)).transpose()
    }

    /// The caller's output, which must have this shape, or else a new one of the lead's kind.
    #[inline]
    pub(crate) fn output(
        &self,
        given: Option<&Bound<'py, PyAny>>,
        shape: &[usize],
        dtype: DType,
    ) -> PyResult<Array<'py>> {
        let Some(given) = given else {
            return self.beside_lead(self.lead.new_like(shape, dtype, self.target.stream_for(self.lead.kind))?);
        };
        let out = self.array("out", given)?.writable()?;
        if out.axes() != shape {
            return Err(bad_value("out", format_args!("has shape {:?}, but {shape:?} is needed", out.axes())));
        }
        Ok(out)
    }

    /// Runs `work` without the GIL. It reads the lead and `read`, and writes `written`.
    #[inline]
    pub(crate) fn finish<T: Send>(
        &self,
        read: &[Option<&Array<'py>>],
        written: Option<&Array<'py>>,
        work: impl FnOnce(&Stream) -> polygemm::Result<T> + Send,
    ) -> PyResult<T> {
        let (py, stream) = (self.lead.object.py(), &self.target.stream);
        let arrays = read.iter().copied().chain([Some(&self.lead), written]).flatten();
        // Another library knows nothing of this stream, so its arrays are safe only once the work is done.
        let owner = self
            .target
            .current
            .as_ref()
            .filter(|(_, library, _)| arrays.clone().all(|array| array.kind.library.is(library)));
        let (waits, threads) = (owner.is_none(), self.lead.kind.threads(py)?);
        let run =
            || work(stream).and_then(|result| if waits { stream.synchronize().map(|()| result) } else { Ok(result) });
        let result = py
            .detach(|| match threads {
                Some(threads) => threads.lend(run),
                None => run(),
            })
            .raise()?;
        if let Some(written) = written.filter(|written| written.kind.is_torch && !written.is_new) {
            written.kind.library.bind(py).call_method1(intern!(py, "increment_version"), (&written.object,))?;
        }
        match owner {
            // PyTorch's allocator can itself put off the reuse of memory until a stream is done with it.
            Some((.., owner)) if self.lead.kind.is_torch => {
                arrays.filter(|array| !array.is_new).try_for_each(|array| {
                    array.object.call_method1(intern!(py, "record_stream"), (owner,)).map(drop)
                })?;
            }
            Some(_) => {
                let export =
                    |array: &Array<'py>| array.capsule.clone().map_or_else(|| array.object.clone(), Bound::into_any);
                self.target.hold(py, arrays.map(|array| export(array).unbind()).collect())?;
            }
            None => {}
        }
        Ok(result)
    }
}
