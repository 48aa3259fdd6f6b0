//! Made-up operands: where their elements are, and what they hold.

use polygemm_core::{
    DType, Element, Error, Result,
    ops::{Layout, MAX_ALIGN},
    with_element,
};

use crate::{Buffer, Device, Dyn, ListDescription, Stream, View};

/// Copies of an operand start at multiples of this many bytes, as allocations of their own would.
const SPACING: usize = 256;
/// The most bytes that one copy of an operand spans.
pub(super) const MAX_SPAN: usize = 1 << 44;

/// Where an operand's elements are, counted from the start of its memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Placement {
    pub(super) dtype: DType,
    pub(super) shape: [usize; 4],
    strides: [isize; 4],
    first: usize,
    /// The elements of one copy, padding included.
    pub(super) len: usize,
    /// For a pointer array, the alignment that it claims.
    pub(super) indirect: Option<usize>,
}

impl Placement {
    pub(super) fn new(dtype: DType, shape: [u64; 4], layout: &Layout) -> Result<Self> {
        let size = dtype.size();
        let mut strides = [layout.batch[0], layout.batch[1], layout.row, layout.col];
        let extent = |axis: usize, stride: i64| shape[axis].saturating_sub(1).saturating_mul(stride.unsigned_abs());
        let too_large = || Error::invalid("workload", format!("an operand spans more than {MAX_SPAN} bytes"));
        if (0..4).any(|axis| shape[axis].max(extent(axis, strides[axis])) > (MAX_SPAN / size / 8) as u64) {
            return Err(too_large());
        }
        if layout.indirect != 0 {
            let matrix = extent(2, layout.row) + extent(3, layout.col) + 1;
            strides[1] = matrix.next_multiple_of(u64::from(MAX_ALIGN) / size as u64) as i64;
        }
        let reach = |sign: i64| {
            let axes = (0..4).filter(|&axis| strides[axis].signum() == sign);
            axes.map(|axis| extent(axis, strides[axis]) as usize).fold(0, usize::saturating_add)
        };
        let first = reach(-1).next_multiple_of(SPACING / size) + (layout.align % MAX_ALIGN) as usize / size;
        let end = Some(reach(1)).filter(|&reach| reach < MAX_SPAN / size - first).ok_or_else(too_large)? + first + 1;
        Ok(Self {
            dtype,
            shape: shape.map(|len| len as usize),
            strides: strides.map(|stride| stride as isize),
            first,
            len: end.next_multiple_of(SPACING / size),
            indirect: (layout.indirect != 0).then_some(layout.align as usize),
        })
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// The place of an element.
    #[inline]
    pub(super) fn offset(&self, index: [usize; 4]) -> usize {
        let [outer, inner, row, col] = self.strides;
        let steps = index[0] as isize * outer + index[1] as isize * inner + index[2] as isize * row;
        self.first.wrapping_add_signed(steps + index[3] as isize * col)
    }

    /// The address of the first element of an entry of the inner batch axis, in the copy that starts at `start`.
    pub(super) fn address(&self, start: *mut u8, entry: usize) -> *mut u8 {
        start.wrapping_add(self.offset([0, entry, 0, 0]) * self.dtype.size())
    }

    /// # Safety
    ///
    /// As for [`View::from_raw`], with `first` the address of the first element.
    pub(super) unsafe fn view<'a, const WRITE: bool>(
        &self,
        device: &'a Device,
        first: *mut u8,
    ) -> Result<View<'a, Dyn, WRITE>> {
        // SAFETY: the contract is the caller's.
        unsafe { View::from_raw(device, self.dtype, first.cast(), self.shape, self.strides) }
    }

    pub(super) fn list(&self, array: *mut u8) -> ListDescription {
        let ([_, len, rows, cols], [.., row, col]) = (self.shape, self.strides);
        let (dtype, align) = (self.dtype, self.indirect.unwrap_or(1));
        ListDescription { pointers: array.cast(), len, dtype, shape: [rows, cols], strides: [row, col], align }
    }
}

/// Random values that repeat across a buffer, so that neither making nor checking a huge operand moves much data.
///
/// The period is a prime, so a kernel that reads a wrong row, column or batch entry still reads other values.
pub(super) struct Tile {
    dtype: DType,
    values: Vec<f64>,
    bytes: Vec<u8>,
}

const PERIOD: usize = 65521;

impl Tile {
    /// The root of the mean square of an integer operand's values. That of the others is 1.
    pub(super) const INTEGER_SPREAD: f64 = 4.0;

    /// Values for `len` elements. They are near normal, as a model's are: a GPU's power draw depends on that.
    pub(super) fn new(dtype: DType, len: usize, seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let spread = if matches!(dtype, DType::I8 | DType::I32) { Self::INTEGER_SPREAD } else { 1.0 };
        let mut draw = || {
            let bits = random.u64(..);
            let sum = (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
            let normal = (sum as f64 / 65535.0 - 2.0) * 3f64.sqrt();
            // Hardware may flush 16-bit subnormals.
            (normal + 1e-3f64.copysign(normal)) * spread
        };
        with_element!(dtype, T => {
            let elements: Vec<_> = (0..len.min(PERIOD)).map(|_| T::from_f64(draw())).collect();
            let values = elements.iter().map(|element| element.to_f64()).collect();
            Self { dtype, values, bytes: bytemuck::cast_slice(&elements).to_vec() }
        })
    }

    /// The value at a place of a filled buffer.
    #[inline]
    pub(super) fn at(&self, offset: usize) -> f64 {
        self.values[offset % PERIOD]
    }

    /// Copies the elements from `offset` on into `target`.
    pub(super) fn copy_to(&self, offset: usize, mut target: &mut [u8]) {
        let mut from = offset % PERIOD * self.dtype.size();
        while !target.is_empty() {
            let (part, rest) = target.split_at_mut(target.len().min(self.bytes.len() - from));
            part.copy_from_slice(&self.bytes[from..from + part.len()]);
            (from, target) = (0, rest);
        }
    }

    pub(super) fn fill(&self, stream: &Stream, buffer: &mut Buffer<u8>) -> Result<()> {
        stream.write(buffer, 0, &self.bytes)?;
        repeat(stream, buffer, self.bytes.len())
    }
}

/// Repeats the first `bytes` of a buffer of this stream across the rest.
pub(super) fn repeat(stream: &Stream, buffer: &mut Buffer<u8>, mut bytes: usize) -> Result<()> {
    while bytes < buffer.len() {
        let (start, more) = (buffer.as_ptr(), bytes.min(buffer.len() - bytes));
        // SAFETY: the two ranges are disjoint parts of the buffer, which is freed in this stream's order.
        unsafe { stream.copy_raw(start, start.wrapping_add(bytes), more) }?;
        bytes += more;
    }
    Ok(())
}
