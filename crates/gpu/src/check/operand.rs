//! The operands of a miniature: their sizes and strides, and their memory on the host and the device.

use std::ffi::c_void;

use polygemm_core::{
    DType, Direction, Element, Result,
    ops::{Layout, MAX_ALIGN, cache::CacheOperand},
    with_element,
};

use super::Mistake;
use crate::{Driver, Gpu, Resident};

/// Bytes on either side of an operand, which show a write that strays.
const GUARD: usize = 256;
/// Lengths and strides keep their remainders by this, since kernels may depend on those.
const MODULUS: u64 = 32;

/// A length just above `floor` with the remainder of `length`. A shorter one stays, unless it is to be `stretched`.
pub(super) fn resize(length: u64, floor: u64, stretched: bool) -> u64 {
    let resized = floor + (length + MODULUS - 1) % MODULUS + 1;
    if stretched && length > 0 { resized } else { resized.min(length) }
}

/// Gives axes of new lengths the closest strides that keep their order, signs and remainders, and do not overlap.
pub(super) fn restride<const AXES: usize>(mut axes: [(&mut i64, u64); AXES]) {
    axes.sort_by_key(|(stride, _)| stride.unsigned_abs());
    let mut extent = 1;
    for (stride, length) in axes.into_iter().filter(|(stride, _)| **stride != 0) {
        let old = stride.unsigned_abs();
        let new = if extent == 1 { old.min(2) } else { extent + old.wrapping_sub(extent) % MODULUS };
        (*stride, extent) = (new as i64 * stride.signum(), new * length);
    }
}

/// [`restride`] for a batch of matrices with this [`Operand`] shape.
pub(super) fn restride_matrix(layout: &mut Layout, shape: [u64; 4]) {
    let Layout { row, col, batch: [outer, inner], .. } = layout;
    restride([(col, shape[3]), (row, shape[2]), (inner, shape[1]), (outer, shape[0])]);
}

/// Seeded small integers.
pub(super) struct Numbers(fastrand::Rng);

impl Numbers {
    pub(super) fn new() -> Self {
        Self(fastrand::Rng::with_seed(1))
    }

    /// One from `-limit` to `limit`.
    pub(super) fn within(&mut self, limit: i32) -> f64 {
        self.0.i32(-limit..=limit).into()
    }
}

/// An array on the host, whose axes are the outer and inner batch axes, the rows and the columns.
#[derive(Clone)]
pub(super) struct Operand {
    dtype: DType,
    shape: [u64; 4],
    strides: [i64; 4],
    indirect: bool,
    /// Where the first element is in `bytes`.
    origin: usize,
    /// Ones wherever there is no element, which every floating-point type reads as NaN.
    bytes: Vec<u8>,
}

impl Operand {
    /// An operand that is aligned no better than its layout promises.
    pub(super) fn new(dtype: DType, shape: [u64; 4], layout: &Layout) -> Self {
        let mut strides = [layout.batch[0], layout.batch[1], layout.row, layout.col];
        let reach = |strides: &[i64; 4], sign: i64| {
            let steps = strides.iter().zip(shape).map(|(stride, length)| stride * length.saturating_sub(1) as i64);
            steps.map(|step| (step * sign).max(0) as usize).sum::<usize>()
        };
        if layout.indirect != 0 {
            strides[1] = (reach(&strides, 1) + reach(&strides, -1) + 1).next_multiple_of(GUARD) as i64;
        }
        let origin = GUARD + (reach(&strides, -1) * dtype.size()).next_multiple_of(GUARD);
        let origin = origin + (layout.align % MAX_ALIGN) as usize;
        let bytes = vec![0xff; origin + (reach(&strides, 1) + 1) * dtype.size() + GUARD];
        Self { dtype, shape, strides, indirect: layout.indirect != 0, origin, bytes }
    }

    /// A vector along the columns.
    pub(super) fn vector(dtype: DType, length: u64, stride: i64) -> Self {
        Self::new(dtype, [1, 1, 1, length], &Layout { col: stride, ..Layout::default() })
    }

    /// Every position, with the columns varying fastest.
    pub(super) fn positions(&self) -> impl Iterator<Item = [u64; 4]> + use<> {
        let [outer, inner, rows, cols] = self.shape;
        let lines = (0..outer * inner * rows).map(move |line| [line / rows / inner, line / rows % inner, line % rows]);
        lines.flat_map(move |[outer, inner, row]| (0..cols).map(move |col| [outer, inner, row, col]))
    }

    fn offset(&self, at: [u64; 4]) -> usize {
        let elements: i64 = at.iter().zip(self.strides).map(|(&index, stride)| index as i64 * stride).sum();
        self.origin.wrapping_add_signed(elements as isize * self.dtype.size() as isize)
    }

    pub(super) fn get(&self, at: [u64; 4]) -> f64 {
        let bytes = &self.bytes[self.offset(at)..][..self.dtype.size()];
        with_element!(self.dtype, T => Element::to_f64(bytemuck::pod_read_unaligned::<T>(bytes)))
    }

    pub(super) fn set(&mut self, at: [u64; 4], value: f64) {
        let offset = self.offset(at);
        let bytes = &mut self.bytes[offset..][..self.dtype.size()];
        with_element!(self.dtype, T => bytes.copy_from_slice(bytemuck::bytes_of(&<T as Element>::from_f64(value))));
    }

    /// Sets every element.
    pub(super) fn filled(mut self, mut value: impl FnMut([u64; 4]) -> f64) -> Self {
        self.positions().for_each(|at| self.set(at, value(at)));
        self
    }

    /// Every element, in the order of [`positions`](Self::positions).
    pub(super) fn values(&self) -> Vec<f32> {
        self.positions().map(|at| self.get(at) as f32).collect()
    }

    pub(super) fn upload<D: Driver>(&self, gpu: &Gpu<D>) -> Result<Uploaded<D>> {
        let data = gpu.upload(&self.bytes)?;
        let address = |inner| data.address() + self.offset([0, inner, 0, 0]) as u64;
        let pointers = self.indirect.then(|| gpu.upload(&Vec::from_iter((0..self.shape[1]).map(address))));
        let pointers = pointers.transpose()?;
        let argument = pointers.as_ref().map_or_else(|| address(0), Resident::address) as *mut c_void;
        let ([.., row, col], bytes) = (self.strides.map(|stride| stride * self.dtype.size() as i64), self.dtype.size());
        let as_rows = CacheOperand { address: address(0), len: self.shape[2], row, col, bytes: bytes as u64 };
        Ok(Uploaded { argument, as_rows, data, _pointers: pointers })
    }

    /// How the device's copy of an operand of this shape differs from this one.
    pub(super) fn compare<D: Driver>(&self, gpu: &Gpu<D>, uploaded: &Uploaded<D>) -> Result<Mistake> {
        let mut found = self.clone();
        let (to, from) = (found.bytes.as_mut_ptr(), uploaded.data.address() as *const u8);
        assert_eq!(uploaded.data.bytes(), found.bytes.len());
        // SAFETY: both ranges have this length, and the copy is over before the bytes are read.
        gpu.on_private_stream(|stream| unsafe {
            gpu.driver().copy(stream, Direction::Download, to, from, self.bytes.len())
        })?;
        for at in self.positions() {
            let (value, right) = (found.get(at), self.get(at));
            // The slack is for the division in an activation. It is far below the step from one answer to the next.
            if value != right && !((value - right).abs() / (1.0 + right.abs())).le(&1e-6) {
                return Ok(Some(format!("result {at:?} is {value} and should be {right}")));
            }
            found.set(at, right);
        }
        Ok((found.bytes != self.bytes).then(|| "it wrote outside its output".into()))
    }
}

/// An operand on the device.
pub(super) struct Uploaded<D: Driver> {
    /// The address of the first element, or of the pointer array.
    pub(super) argument: *mut c_void,
    /// The first matrix, as an embedding cache takes it.
    pub(super) as_rows: CacheOperand,
    data: Resident<D>,
    _pointers: Option<Resident<D>>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn resizing_keeps_remainders() {
        assert_eq!([4096, 4097, 1, 0].map(|length| resize(length, 64, true)), [96, 65, 65, 0]);
        assert_eq!([4096, 4097, 1, 70].map(|length| resize(length, 64, false)), [96, 65, 1, 70]);
    }

    #[test]
    fn restriding_keeps_order_signs_and_remainders() {
        let mut layout = Layout { row: -4099, col: 1, batch: [0, 1 << 40], ..Layout::default() };
        restride_matrix(&mut layout, [2, 2, 10, 70]);
        assert_eq!((layout.row, layout.col, layout.batch), (-99, 1, [0, 992]));
    }
}
