//! Operands of random layout that end at a page which cannot be read.

use std::{ptr, slice};

use fastrand::Rng;
use polygemm::{DType, Element, MatMut, MatRef, with_element};

/// A multiple of every page size.
const GUARD: usize = 1 << 16;

/// A batch of matrices.
pub struct Operand {
    pub dtype: DType,
    shape: [usize; 3],
    strides: [isize; 3],
    offset: usize,
    /// The mapping, the bytes before its guard, and the last of those that the matrices span.
    mapping: *mut u8,
    mapped: usize,
    span: usize,
}

impl Operand {
    /// Integers from -3 to 3, or any i8.
    pub fn random(rng: &mut Rng, dtype: DType, shape: [usize; 3]) -> Self {
        let (fast, slow) = if rng.bool() { (1, 2) } else { (2, 1) };
        let (mut strides, gap) = ([0; 3], [0, 0, 3][rng.usize(..3)]);
        strides[fast] = if rng.u8(..8) == 0 { [-1isize, 2][rng.usize(..2)] } else { 1 };
        strides[slow] = (shape[fast] as isize * strides[fast].abs() + gap) * if rng.u8(..8) == 0 { -1 } else { 1 };
        strides[0] = shape[slow] as isize * strides[slow].abs() + gap;
        let extents = [0, 1, 2].map(|axis| shape[axis].saturating_sub(1) as isize * strides[axis]);
        let offset = extents.iter().map(|&extent| extent.min(0).unsigned_abs()).sum();
        let span = (1 + extents.iter().map(|extent| extent.unsigned_abs()).sum::<usize>()) * dtype.size();
        let mapped = span.next_multiple_of(GUARD);
        // SAFETY: this makes a new mapping, and opens all of it but the guard.
        let mapping = unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let mapping = libc::mmap(ptr::null_mut(), mapped + GUARD, libc::PROT_NONE, flags, -1, 0);
            assert_eq!(libc::mprotect(mapping, mapped, libc::PROT_READ | libc::PROT_WRITE), 0);
            mapping.cast()
        };
        let mut operand = Self { dtype, shape, strides, offset, mapping, mapped, span };
        // The gaps hold NaN, so a kernel that reads one gets a wrong sum.
        operand.bytes().fill(0xff);
        for at in operand.positions() {
            let (index, value) = (operand.index(at), if dtype == DType::I8 { rng.i8(..) } else { rng.i8(-3..=3) });
            with_element!(dtype, T => bytemuck::cast_slice_mut(operand.bytes())[index] = T::from_f64(value.into()));
        }
        operand
    }

    fn data(&self) -> &[u8] {
        // SAFETY: these bytes of the mapping are open.
        unsafe { slice::from_raw_parts(self.mapping.add(self.mapped - self.span), self.span) }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: these bytes of the mapping are open.
        unsafe { slice::from_raw_parts_mut(self.mapping.add(self.mapped - self.span), self.span) }
    }

    pub fn view(&self) -> MatRef<'_> {
        MatRef::typed(self.dtype, self.data(), self.offset, self.shape, self.strides).unwrap()
    }

    pub fn view_mut(&mut self) -> MatMut<'_> {
        let Self { dtype, offset, shape, strides, .. } = *self;
        MatMut::typed(dtype, self.bytes(), offset, shape, strides).unwrap()
    }

    fn positions(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [batch, rows, cols] = self.shape;
        (0..batch).flat_map(move |entry| (0..rows).flat_map(move |i| (0..cols).map(move |j| [entry, i, j])))
    }

    fn index(&self, at: [usize; 3]) -> usize {
        let step = |axis: usize| if self.shape[axis] == 1 { 0 } else { at[axis] as isize * self.strides[axis] };
        self.offset.wrapping_add_signed(step(0) + step(1) + step(2))
    }

    /// An element, with axes of length 1 broadcast.
    pub fn get(&self, at: [usize; 3]) -> f64 {
        with_element!(self.dtype, T => bytemuck::cast_slice::<u8, T>(self.data())[self.index(at)].to_f64())
    }

    /// The elements in row-major order.
    pub fn values(&self) -> Vec<f64> {
        self.positions().map(|at| self.get(at)).collect()
    }

    /// Whether the bytes between the elements are those of `old`.
    pub fn gaps_equal(&self, old: &[u8]) -> bool {
        let (mut now, size) = (self.data().to_vec(), self.dtype.size());
        for start in self.positions().map(|at| self.index(at) * size) {
            now[start..start + size].copy_from_slice(&old[start..start + size]);
        }
        now == old
    }
}

impl Drop for Operand {
    fn drop(&mut self) {
        // SAFETY: the mapping is this operand's own.
        unsafe { libc::munmap(self.mapping.cast(), self.mapped + GUARD) };
    }
}
