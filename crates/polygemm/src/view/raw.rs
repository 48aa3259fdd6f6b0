//! The one record behind every view, and the checks that make it valid.
//!
//! Its constructors are always inlined. A record that is built field by field and then returned through memory stalls
//! the loads that follow, which cost a quarter of a warm call.

use std::{ops::Range, sync::Arc};

use polygemm_core::{
    DType, Error, Result,
    ops::{Layout, MAX_ALIGN},
};

use super::storage::Region;
use crate::{Device, runtime::usage::Allocation};

pub(crate) const ROWS: usize = 2;
pub(crate) const COLS: usize = 3;

/// The most elements of a view, and the most bytes that it spans. Sums of a few such numbers still fit in 64 bits.
const LIMIT: usize = isize::MAX as usize >> 3;

/// Whose memory a view shows.
#[derive(Clone, Copy)]
pub(crate) enum Origin<'a> {
    /// A borrowed slice.
    Host,
    /// A borrowed buffer.
    Buffer(&'a Arc<Allocation>),
    /// Memory that the caller vouches for. Only such views can overlap an output without the compiler's objection.
    Foreign(&'a Device),
}

/// A view whose size and span are at most [`LIMIT`], and whose axes of length 1 have stride zero.
#[derive(Clone, Copy)]
pub(crate) struct Raw<'a> {
    pub(crate) origin: Origin<'a>,
    pub(crate) dtype: DType,
    pub(crate) pointer: *mut u8,
    pub(crate) shape: [usize; 4],
    pub(crate) strides: [isize; 4],
}

// SAFETY: a view stands for a shared or exclusive borrow of plain numbers, and its public wrapper is copied only if shared.
unsafe impl Send for Raw<'_> {}
// SAFETY: nothing is written through a shared reference to a view.
unsafe impl Sync for Raw<'_> {}

#[inline(always)]
fn padded<T: Copy>(axes: &[T], fill: T) -> Result<[T; 4]> {
    let Some(missing) = 4usize.checked_sub(axes.len()) else {
        return Err(Error::invalid("shape", format!("a view has at most 4 axes, not {}", axes.len())));
    };
    Ok(std::array::from_fn(|axis| if axis < missing { fill } else { axes[axis - missing] }))
}

#[cold]
fn too_large(shape: &[usize]) -> Error {
    Error::invalid("shape", format!("{shape:?} with its strides overflows the address space"))
}

/// It takes a copy of the shape, so that the caller's can stay in registers.
#[cold]
fn mismatch(shape: [usize; 4], axes: usize, held: usize) -> Error {
    Error::invalid("shape", format!("{:?} does not match data of {held} elements", &shape[4 - axes..]))
}

impl<'a> Raw<'a> {
    #[inline(always)]
    pub(super) fn new(
        origin: Origin<'a>,
        dtype: DType,
        pointer: *mut u8,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(Error::invalid("strides", format!("there are {} for {} axes", strides.len(), shape.len())));
        }
        let mut raw = Self { origin, dtype, pointer, shape: padded(shape, 1)?, strides: padded(strides, 0)? };
        let (empty, mut size, mut span) = (raw.is_empty(), 1usize, 1usize);
        for (&len, stride) in raw.shape.iter().zip(&mut raw.strides) {
            if len == 1 || empty {
                *stride = 0;
            }
            size = size.saturating_mul(len.max(1));
            span = span.saturating_add(len.saturating_sub(1).saturating_mul(stride.unsigned_abs()));
        }
        if size > LIMIT || span.saturating_mul(dtype.size()) > LIMIT { Err(too_large(shape)) } else { Ok(raw) }
    }

    #[inline(always)]
    pub(super) fn packed(region: impl Into<Region<'a>>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let (region, full) = (region.into(), padded(shape, 1)?);
        let (mut strides, mut size) = ([0; 4], 1usize);
        for axis in (0..4).rev() {
            strides[axis] = if full[axis] == 1 { 0 } else { size as isize };
            size = size.saturating_mul(full[axis]);
        }
        if size == 0 {
            Self::new(region.origin, dtype, region.start, &{ full }, &{ strides })?;
        }
        if size.checked_mul(dtype.size()) != Some(region.bytes) {
            return Err(mismatch(full, shape.len(), region.bytes / dtype.size()));
        }
        let raw = Self { origin: region.origin, dtype, pointer: region.start, shape: full, strides };
        raw.check_address().map(|()| raw)
    }

    #[inline(always)]
    pub(super) fn inside(
        region: impl Into<Region<'a>>,
        dtype: DType,
        offset: usize,
        shape: &[usize],
        strides: &[isize],
    ) -> Result<Self> {
        let region = region.into();
        let start = offset.saturating_mul(dtype.size());
        let raw = Self::new(region.origin, dtype, region.start.wrapping_add(start), shape, strides)?;
        if raw.is_empty() {
            return Ok(raw);
        }
        let reach = raw.reach();
        if start.checked_add_signed(reach.start).is_none() || start.saturating_add_signed(reach.end) > region.bytes {
            let held = region.bytes / dtype.size();
            let reason =
                format!("{shape:?} with strides {strides:?} from offset {offset} leaves data of {held} elements");
            return Err(Error::invalid("shape", reason));
        }
        raw.check_address()?;
        Ok(raw)
    }

    #[inline]
    pub(super) fn check_address(&self) -> Result<()> {
        if !self.is_empty() && (self.pointer.is_null() || self.pointer.addr() & (self.dtype.size() - 1) != 0) {
            return Err(Error::invalid(
                "pointer",
                format!("{:?} is not the address of an aligned {}", self.pointer, self.dtype),
            ));
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.shape.iter().fold(false, |empty, &len| empty | (len == 0))
    }

    /// The byte offsets, from the first element, of the lowest byte and of the one past the highest.
    #[inline]
    pub(crate) fn reach(&self) -> Range<isize> {
        let (mut low, mut high) = (0, 0);
        for (&len, &stride) in self.shape.iter().zip(&self.strides) {
            let extent = (len as isize - 1) * stride;
            (low, high) = (low + extent.min(0), high + extent.max(0));
        }
        let size = self.dtype.size() as isize;
        low * size..(high + 1) * size
    }

    /// The shape as a user would write it: without leading batch axes of length 1.
    pub(crate) fn trimmed_shape(&self) -> Vec<usize> {
        trimmed(self.shape)
    }

    #[inline]
    pub(crate) fn transposed(mut self) -> Self {
        self.shape.swap(ROWS, COLS);
        self.strides.swap(ROWS, COLS);
        self
    }

    pub(super) fn narrow(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        if range.start > range.end || range.end > self.shape[axis] {
            return Err(Error::invalid("range", format!("{range:?} is not inside 0..{}", self.shape[axis])));
        }
        self.pointer =
            self.pointer.wrapping_offset(range.start as isize * self.strides[axis] * self.dtype.size() as isize);
        self.shape[axis] = range.len();
        if range.len() <= 1 {
            self.strides[axis] = 0;
        }
        Ok(self)
    }

    /// The buffer behind the view, whose uses have to be put in order.
    #[inline]
    pub(crate) fn allocation(&self) -> Option<&'a Arc<Allocation>> {
        if let Origin::Buffer(allocation) = self.origin { Some(allocation) } else { None }
    }

    /// Refuses a view that `device` cannot reach.
    #[inline]
    pub(crate) fn check_device(&self, operand: &'static str, device: &Device) -> Result<()> {
        let owner = match self.origin {
            Origin::Host => None,
            Origin::Buffer(allocation) => Some(&allocation.device),
            Origin::Foreign(owner) => Some(owner),
        };
        // A slice is borrowed only for the call, so it can go only to a device that finishes in that time.
        let takes_host = |device: &Device| device.has_host_memory() && !device.0.link.is_asynchronous();
        if owner == Some(device) || (takes_host(device) && owner.is_none_or(takes_host)) {
            return Ok(());
        }
        Err(wrong_device(operand, owner, device))
    }

    /// Refuses a view of any type but the listed ones.
    #[inline]
    pub(crate) fn check_type(&self, operand: &'static str, allowed: &[DType]) -> Result<()> {
        if allowed.contains(&self.dtype) {
            return Ok(());
        }
        let mut expected = allowed.to_vec();
        expected.dedup();
        Err(Error::Type { operand, found: self.dtype, expected })
    }

    /// The error for a view that should have had another shape.
    #[cold]
    pub(crate) fn wrong_shape(&self, operand: &'static str, expected: [usize; 4]) -> Error {
        Error::Shape { operand, found: self.trimmed_shape(), expected: trimmed(expected) }
    }

    /// The stride of a view that is one row or one column of `len` elements, in any batch.
    #[inline]
    pub(crate) fn vector_stride(&self, operand: &'static str, len: usize) -> Result<i64> {
        match self.shape {
            [.., 1, cols] if cols == len => Ok(self.strides[COLS] as i64),
            [.., rows, 1] if rows == len => Ok(self.strides[ROWS] as i64),
            [outer, inner, ..] => Err(self.wrong_shape(operand, [outer, inner, 1, len])),
        }
    }

    /// The layout as it is, with stride zero on axes of length 1.
    #[inline]
    pub(crate) fn layout(&self) -> Layout {
        let [outer, inner, row, col] = self.strides.map(|stride| stride as i64);
        Layout { row, col, batch: [outer, inner], align: alignment(self.pointer.addr()), indirect: 0 }
    }
}

/// The largest power of two, up to the most that a problem records, that divides an address.
#[inline]
pub(crate) fn alignment(address: usize) -> u32 {
    1 << (address | MAX_ALIGN as usize).trailing_zeros()
}

fn trimmed(shape: [usize; 4]) -> Vec<usize> {
    shape[shape[..ROWS].iter().take_while(|&&len| len == 1).count()..].to_vec()
}

#[cold]
fn wrong_device(operand: &'static str, owner: Option<&Device>, device: &Device) -> Error {
    Error::Device { operand, found: owner.map_or("the host".into(), Device::to_string), expected: device.to_string() }
}
