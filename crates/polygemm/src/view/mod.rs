//! Strided views of matrices.

pub(crate) mod overlap;
#[cfg(test)]
mod properties;
pub(crate) mod raw;
mod storage;

use std::{fmt, marker::PhantomData, ops::Range};

use polygemm_core::{DType, Element, Error, Result};
use raw::{COLS, Origin, ROWS, Raw};
pub use storage::{Storage, StorageMut};

use crate::Device;

/// The element type of a view whose type is known only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Dyn {}

/// A view of up to four axes: two batch axes, then rows and columns. Use it as [`MatRef`] or [`MatMut`].
///
/// Shapes and strides are given from the outermost axis, and missing leading axes have length 1. Strides and offsets
/// count elements. Element `(i, j)` is at `offset + i * strides[0] + j * strides[1]`:
///
/// ```text
/// shape [2, 3], strides [4, 1]:   0 1 2 . 4 5 6        strides [1, 2]:   0 2 4
///                                 row 0   row 1                          1 3 5
/// ```
pub struct View<'a, T, const WRITE: bool> {
    pub(crate) raw: Raw<'a>,
    element: PhantomData<T>,
}

/// A view for reading. Its strides may be zero or negative.
pub type MatRef<'a, T = Dyn> = View<'a, T, false>;

/// A view for writing. No two of its elements share an address, and it cannot be copied:
///
/// ```compile_fail
/// let mut data = [0.0f32; 4];
/// let out = polygemm::MatMut::new(&mut data, [2, 2]).unwrap();
/// let (first, second) = (out, out);
/// ```
pub type MatMut<'a, T = Dyn> = View<'a, T, true>;

impl<T> Clone for MatRef<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for MatRef<'_, T> {}

impl<'a, T: Element> MatRef<'a, T> {
    /// A packed row-major view of all of a buffer or slice.
    #[inline(always)]
    pub fn new(data: &'a (impl Storage<Element = T> + ?Sized), shape: impl AsRef<[usize]>) -> Result<Self> {
        Raw::packed(data.region(), T::DTYPE, shape.as_ref()).map(Self::wrap)
    }

    /// A view with any strides, whose first element is at `offset`.
    #[inline(always)]
    pub fn strided(
        data: &'a (impl Storage<Element = T> + ?Sized),
        offset: usize,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        Raw::inside(data.region(), T::DTYPE, offset, shape.as_ref(), strides.as_ref()).map(Self::wrap)
    }
}

impl<'a, T: Element> MatMut<'a, T> {
    /// A packed row-major view of all of a buffer or slice.
    #[inline(always)]
    pub fn new(data: &'a mut (impl StorageMut<Element = T> + ?Sized), shape: impl AsRef<[usize]>) -> Result<Self> {
        Raw::packed(data.region_mut(), T::DTYPE, shape.as_ref()).map(Self::wrap)
    }

    /// A view with any strides that keep its elements apart, whose first element is at `offset`.
    #[inline(always)]
    pub fn strided(
        data: &'a mut (impl StorageMut<Element = T> + ?Sized),
        offset: usize,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        Self::checked(Raw::inside(data.region_mut(), T::DTYPE, offset, shape.as_ref(), strides.as_ref())?)
    }
}

impl<'a> MatRef<'a> {
    /// A view of the bytes of a buffer or slice as elements of `dtype`, which `offset` and the strides count.
    pub fn typed(
        dtype: DType,
        data: &'a (impl Storage + ?Sized),
        offset: usize,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        Raw::inside(data.region(), dtype, offset, shape.as_ref(), strides.as_ref()).map(Self::wrap)
    }
}

impl<'a> MatMut<'a> {
    /// A view of the bytes of a buffer or slice as elements of `dtype`, which `offset` and the strides count.
    pub fn typed(
        dtype: DType,
        data: &'a mut (impl StorageMut + ?Sized),
        offset: usize,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        Self::checked(Raw::inside(data.region_mut(), dtype, offset, shape.as_ref(), strides.as_ref())?)
    }
}

impl<'a, const WRITE: bool> View<'a, Dyn, WRITE> {
    /// A view of memory that something else owns, whose first element is at `pointer`.
    ///
    /// Such views may overlap each other: a call refuses an output that overlaps another operand, except for an input
    /// that is exactly the output.
    ///
    /// # Safety
    ///
    /// Every element is valid on `device` until the streams and graphs that use the view are done with it, and nothing
    /// else writes it meanwhile, nor reads it if this view is for writing.
    #[inline(always)]
    pub unsafe fn from_raw(
        device: &'a Device,
        dtype: DType,
        pointer: *const std::ffi::c_void,
        shape: impl AsRef<[usize]>,
        strides: impl AsRef<[isize]>,
    ) -> Result<Self> {
        let raw =
            Raw::new(Origin::Foreign(device), dtype, pointer.cast_mut().cast(), shape.as_ref(), strides.as_ref())?;
        raw.check_address()?;
        Self::checked(raw)
    }
}

impl<'a, T, const WRITE: bool> View<'a, T, WRITE> {
    #[inline]
    fn wrap(raw: Raw<'a>) -> Self {
        Self { raw, element: PhantomData }
    }

    #[inline(always)]
    fn checked(raw: Raw<'a>) -> Result<Self> {
        if WRITE && overlap::with_itself(&raw) {
            let other = format!(
                "itself, with shape {:?} and strides {:?}",
                raw.trimmed_shape(),
                &raw.strides[4 - raw.trimmed_shape().len()..]
            );
            return Err(Error::Overlap { operand: "out", other });
        }
        Ok(Self::wrap(raw))
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.raw.dtype
    }

    /// The lengths of the outer and inner batch axes, the rows and the columns.
    #[inline]
    pub fn shape(&self) -> [usize; 4] {
        self.raw.shape
    }

    /// The strides of the four axes; zero for an axis of length 1.
    #[inline]
    pub fn strides(&self) -> [isize; 4] {
        self.raw.strides
    }

    /// The address of the first element.
    #[inline]
    pub fn as_ptr(&self) -> *const std::ffi::c_void {
        self.raw.pointer.cast()
    }

    /// The same view with its element type known only at run time.
    #[inline]
    pub fn erase(self) -> View<'a, Dyn, WRITE> {
        View::wrap(self.raw)
    }

    /// The same elements with rows and columns exchanged.
    #[inline]
    pub fn transposed(self) -> Self {
        Self::wrap(self.raw.transposed())
    }

    /// A range of the rows and a range of the columns.
    pub fn slice(self, rows: Range<usize>, cols: Range<usize>) -> Result<Self> {
        self.raw.narrow(ROWS, rows)?.narrow(COLS, cols).map(Self::wrap)
    }

    /// The rows before `row`, and the rest.
    pub fn split_rows(self, row: usize) -> Result<(Self, Self)> {
        let part = |range| self.raw.narrow(ROWS, range).map(Self::wrap);
        Ok((part(0..row)?, part(row..self.raw.shape[ROWS])?))
    }

    /// The columns before `col`, and the rest.
    pub fn split_cols(self, col: usize) -> Result<(Self, Self)> {
        let (before, rest) = self.transposed().split_rows(col)?;
        Ok((before.transposed(), rest.transposed()))
    }
}

impl<'a, T> MatMut<'a, T> {
    /// This view for a shorter time, so that it can be used again afterwards.
    #[inline]
    pub fn reborrow(&mut self) -> MatMut<'_, T> {
        View::wrap(self.raw)
    }

    /// This view for reading only.
    #[inline]
    pub fn into_ref(self) -> MatRef<'a, T> {
        View::wrap(self.raw)
    }
}

impl<T, const WRITE: bool> fmt::Debug for View<'_, T, WRITE> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Raw { dtype, pointer, shape, strides, .. } = self.raw;
        write!(f, "{dtype} {shape:?} with strides {strides:?} at {pointer:?}")
    }
}
