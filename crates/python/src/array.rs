//! One array argument: described through DLPack or the buffer protocol, and then seen as a view.

use std::{ffi::c_void, mem::MaybeUninit};

use polygemm::{DType, Dyn, View};
use pyo3::{
    intern,
    prelude::*,
    types::{PyCapsule, PyTuple},
};

use crate::{
    buffer::Buffer,
    dlpack::{IS_COPIED, MAJOR, Place, READ_ONLY, Tensor, Versioned},
    error::{Raise, bad_type, bad_value},
    kind::Kind,
    target::Target,
};

/// An array that stays valid while this holds its object and its export.
pub(crate) struct Array<'py> {
    pub(crate) name: &'static str,
    pub(crate) object: Bound<'py, PyAny>,
    pub(crate) kind: &'static Kind,
    /// An unconsumed capsule, which releases the export when it is dropped.
    pub(crate) capsule: Option<Bound<'py, PyCapsule>>,
    _buffer: Option<Buffer<'py>>,
    pub(crate) place: Place,
    pub(crate) dtype: DType,
    pub(crate) rank: usize,
    /// With leading axes of length 1 to make four.
    pub(crate) shape: [usize; 4],
    strides: [isize; 4],
    data: *const c_void,
    read_only: bool,
    /// Whether the call made it, on its own stream, so that nothing else has seen it.
    pub(crate) is_new: bool,
}

impl<'py> Array<'py> {
    /// Describes an array. If it is on a GPU and `stream` is given, its library makes that stream wait for it.
    #[inline]
    pub(crate) fn describe(
        name: &'static str,
        object: &Bound<'py, PyAny>,
        kind: &'static Kind,
        stream: Option<isize>,
    ) -> PyResult<Self> {
        if kind.is_torch {
            check_tensor(name, object, kind)?;
        }
        Self::export(name, object, kind, stream)
    }

    /// A new output of this array's kind and on its device.
    #[inline]
    pub(crate) fn new_like(&self, shape: &[usize], dtype: DType, stream: Option<isize>) -> PyResult<Self> {
        let (py, lengths) = (self.object.py(), PyTuple::new(self.object.py(), shape)?);
        // The common cases take a third less time without a Python frame and a type's name.
        let object = match &self.kind.allocate {
            Some(empty) if dtype == self.dtype => {
                empty.bind(py).call1((lengths, self.object.getattr(intern!(py, "dtype"))?))?
            }
            _ if self.kind.is_torch && dtype == self.dtype && !shape.is_empty() => {
                self.object.call_method1(intern!(py, "new_empty"), lengths)?
            }
            _ => {
                self.kind.library.bind(py).call_method1(intern!(py, "empty"), (&self.object, lengths, dtype.name()))?
            }
        };
        Ok(Self { is_new: true, ..Self::export("out", &object, Kind::of("out", &object)?, stream)? })
    }

    #[inline]
    fn export(
        name: &'static str,
        object: &Bound<'py, PyAny>,
        kind: &'static Kind,
        stream: Option<isize>,
    ) -> PyResult<Self> {
        // An array that gives no buffer, or an unusual one, gets DLPack's verdict.
        if stream.is_none()
            && let Some(array) = Self::from_buffer(name, object, kind)
        {
            return Ok(array);
        }
        let described = match kind.exchange.and_then(|exchange| exchange.describe).filter(|_| stream.is_none()) {
            Some(describe) => {
                let mut tensor = MaybeUninit::uninit();
                // SAFETY: the table is that of the object's type, and success fills the tensor, which is read at once.
                match unsafe { describe(object.as_ptr(), tensor.as_mut_ptr()) } {
                    // SAFETY: as above.
                    0 => return unsafe { Self::read(name, object, kind, tensor.assume_init_ref()) },
                    _ => Err(PyErr::fetch(object.py())),
                }
            }
            None => kind.library.bind(object.py()).call_method1(intern!(object.py(), "export"), (object, stream)),
        };
        let refused = |error: PyErr| {
            // PyTorch appends a C++ stack trace.
            let text = error.value(object.py()).to_string();
            bad_type(name, format_args!("cannot be shared through DLPack: {}", text.lines().next().unwrap_or_default()))
        };
        Self::from_capsule(name, object, kind, described.map_err(refused)?)
    }

    /// Describes an array in host memory, if its library gives a buffer of a type and strides that an op takes.
    #[inline]
    pub(crate) fn from_buffer(name: &'static str, object: &Bound<'py, PyAny>, kind: &'static Kind) -> Option<Self> {
        let buffer = kind.has_buffer.then(|| Buffer::of(object))??;
        let (dtype, [lengths, steps]) = (buffer.dtype()?, buffer.axes());
        let (rank, mut shape, mut strides) = (lengths.len(), [1; 4], [0; 4]);
        for ((axis, &len), &bytes) in (4usize.checked_sub(rank)?..).zip(lengths).zip(steps) {
            (shape[axis], strides[axis]) = (len as usize, bytes >> dtype.size().trailing_zeros());
            if strides[axis] * dtype.size() as isize != bytes {
                return None;
            }
        }
        Some(Self {
            name,
            object: object.clone(),
            kind,
            capsule: None,
            place: Place::CPU,
            dtype,
            rank,
            shape,
            strides,
            data: buffer.data(),
            read_only: buffer.is_read_only(),
            is_new: false,
            _buffer: Some(buffer),
        })
    }

    fn from_capsule(
        name: &'static str,
        object: &Bound<'py, PyAny>,
        kind: &'static Kind,
        mut export: Bound<'py, PyAny>,
    ) -> PyResult<Self> {
        // NumPy cannot export bf16, so such an array comes as f16, inside a tuple.
        let disguised = !export.is_exact_instance_of::<PyCapsule>();
        if disguised {
            export = export.get_item(0)?;
        }
        let capsule = export.cast_into::<PyCapsule>()?;
        // SAFETY: a capsule of either name holds that struct, which lives as long as the capsule.
        let mut array = unsafe {
            if capsule.is_valid_checked(Some(c"dltensor")) {
                Self::read(name, object, kind, capsule.pointer_checked(Some(c"dltensor"))?.cast().as_ref())?
            } else {
                let versioned = capsule.pointer_checked(Some(c"dltensor_versioned"))?.cast::<Versioned>().as_ref();
                if versioned.version[0] != MAJOR {
                    return Err(bad_type(name, format_args!("uses DLPack version {}", versioned.version[0])));
                }
                Self {
                    read_only: versioned.flags & (READ_ONLY | IS_COPIED) != 0,
                    ..Self::read(name, object, kind, &versioned.tensor)?
                }
            }
        };
        (array.capsule, array.dtype) = (Some(capsule), if disguised { DType::Bf16 } else { array.dtype });
        Ok(array)
    }

    /// # Safety
    ///
    /// The tensor's shape and strides are valid.
    #[inline]
    unsafe fn read(
        name: &'static str,
        object: &Bound<'py, PyAny>,
        kind: &'static Kind,
        tensor: &Tensor,
    ) -> PyResult<Self> {
        let dtype = tensor
            .dtype
            .dtype()
            .map_err(|found| bad_type(name, format_args!("has type {found}, which no op takes")))?;
        let rank = tensor.rank as usize;
        if rank > 4 {
            return Err(bad_value(name, format_args!("has {rank} axes, and the most is 4")));
        }
        let (mut shape, mut strides, mut packed) = ([1; 4], [0; 4], 1i64);
        for axis in (0..rank).rev() {
            // SAFETY: the shape, and the strides unless they are null, have one entry for each axis.
            let (len, stride) = unsafe {
                (*tensor.shape.add(axis), if tensor.strides.is_null() { packed } else { *tensor.strides.add(axis) })
            };
            // CuPy divides a negative stride in bytes as if it were unsigned. Going through bytes again undoes that.
            let stride = stride.wrapping_mul(dtype.size() as i64) >> dtype.size().trailing_zeros();
            (shape[4 - rank + axis], strides[4 - rank + axis], packed) =
                (len as usize, stride as isize, packed.wrapping_mul(len));
        }
        let (data, place) = (tensor.data.wrapping_byte_add(tensor.byte_offset as usize), tensor.place.canonical());
        Ok(Self {
            name,
            object: object.clone(),
            kind,
            capsule: None,
            _buffer: None,
            place,
            dtype,
            rank,
            shape,
            strides,
            data,
            read_only: false,
            is_new: false,
        })
    }

    /// The shape as Python has it.
    pub(crate) fn axes(&self) -> &[usize] {
        &self.shape[4 - self.rank..]
    }

    /// Refuses an array with fewer axes than `least`.
    #[inline]
    pub(crate) fn check_axes(&self, least: usize) -> PyResult<()> {
        if self.rank < least {
            return Err(bad_value(
                self.name,
                format_args!("has shape {:?}, but needs at least {least} axes", self.axes()),
            ));
        }
        Ok(())
    }

    /// Refuses an array that must not be written.
    #[inline]
    pub(crate) fn writable(self) -> PyResult<Self> {
        if self.read_only || self.kind.immutable { Err(bad_value(self.name, "is read-only")) } else { Ok(self) }
    }

    /// Gives an array of at most three axes one more, of length 1, as axis `at` of the four.
    pub(crate) fn insert_unit_axis(&mut self, at: usize) {
        self.shape[..=at].rotate_left(1);
        self.strides[..=at].rotate_left(1);
    }

    /// The view, for reading or for writing.
    #[inline]
    pub(crate) fn view<'a, const WRITE: bool>(&'a self, target: &'a Target) -> PyResult<View<'a, Dyn, WRITE>> {
        // SAFETY: the array's library vouches for the memory, which `Operands::finish` keeps for queued work. As with
        // any array library, the program must not use it on another thread meanwhile.
        unsafe { View::from_raw(target.stream.device(), self.dtype, self.data, self.shape, self.strides) }
            .raise_for(self.name)
    }

    /// The elements of a vector of integers, copied to the host.
    pub(crate) fn integers(&self, target: &Target) -> PyResult<Vec<i64>> {
        if !matches!(self.dtype, DType::I32 | DType::I64) {
            return Err(bad_type(self.name, format_args!("has type {}, but i32 or i64 is needed", self.dtype)));
        }
        let (&[len @ 0..0x8000_0000], size) = (self.axes(), self.dtype.size()) else {
            return Err(bad_value(
                self.name,
                format_args!("has shape {:?}, but must be a vector shorter than 2^31", self.axes()),
            ));
        };
        let stride = self.view::<false>(target)?.strides()[3];
        let (last, step) = (len.saturating_sub(1) as isize * stride, stride.unsigned_abs());
        let mut span = vec![0i64; ((last.unsigned_abs() + len.min(1)) * size).div_ceil(8)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut span)[..(last.unsigned_abs() + len.min(1)) * size];
        // SAFETY: the bytes from a vector's lowest element to its highest are inside its allocation.
        unsafe { target.stream.read_raw(self.data.cast::<u8>().wrapping_offset(last.min(0) * size as isize), bytes) }
            .raise_for(self.name)?;
        if size == 8 && stride == 1 {
            return Ok(span);
        }
        let places = (0..len).map(|index| if stride < 0 { len - 1 - index } else { index } * step);
        Ok(if size == 8 {
            places.map(|at| span[at]).collect()
        } else {
            places.map(|at| bytemuck::cast_slice::<_, i32>(&span)[at].into()).collect()
        })
    }
}

/// Refuses what PyTorch's exchange table would let through: a tensor that needs a gradient, or that is lazily negated.
#[inline]
fn check_tensor(name: &str, tensor: &Bound<'_, PyAny>, kind: &Kind) -> PyResult<()> {
    let py = tensor.py();
    if tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        && kind.library.bind(py).call_method0(intern!(py, "is_grad_enabled"))?.is_truthy()?
    {
        let advice = "use polygemm.torch.gemm for a dense product with gradients, or torch.no_grad()";
        return Err(bad_value(name, format_args!("requires a gradient, which this call does not compute: {advice}")));
    }
    if tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        return Err(bad_value(name, "is a lazily negated view: call resolve_neg() on it"));
    }
    Ok(())
}
