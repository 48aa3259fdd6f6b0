//! Where an operand's elements lie.

use std::{ffi::c_void, ops::Range};

use polygemm::{DType, Device, Dyn, Result, View};

/// The alignment, in bytes, that the fastest kernels need.
pub(crate) const VECTOR_BYTES: usize = 16;

/// The positions of a batch of matrices, relative to its first element.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub(crate) dtype: DType,
    pub(crate) shape: [usize; 4],
    pub(crate) strides: [isize; 4],
    /// The lowest element's address, modulo 16.
    pub(crate) misalignment: usize,
    /// Whether the entries of the inner batch axis are out of order, so that only a pointer array can describe them.
    pub(crate) shuffled: bool,
}

impl Layout {
    /// The byte offset of an element.
    pub(crate) fn offset(&self, [outer, inner, row, col]: [usize; 4]) -> isize {
        let inner = if self.shuffled && inner > 0 { self.shape[1] - inner } else { inner };
        let [to_outer, to_inner, to_row, to_col] = self.strides;
        let batch = outer as isize * to_outer + inner as isize * to_inner;
        (batch + row as isize * to_row + col as isize * to_col) * self.dtype.size() as isize
    }

    /// The shape without its repeats.
    pub(crate) fn stored(&self) -> [usize; 4] {
        std::array::from_fn(|axis| if self.strides[axis] == 0 { self.shape[axis].min(1) } else { self.shape[axis] })
    }

    /// The same number for all indices that name one element, counting the stored elements in row-major order.
    pub(crate) fn number(&self, index: [usize; 4]) -> usize {
        let mut number = 0;
        for (axis, position) in index.into_iter().enumerate() {
            if self.strides[axis] != 0 {
                number = number * self.shape[axis] + position;
            }
        }
        number
    }

    /// As [`number`](Self::number), for whole rows.
    pub(crate) fn line_number(&self, [outer, inner, row]: [usize; 3]) -> usize {
        let [to_outer, to_inner, to_row, _] = self.strides;
        Self { strides: [to_outer, to_inner, to_row, 0], ..*self }.number([outer, inner, row, 0])
    }

    /// The same elements with rows and columns exchanged.
    pub(crate) fn transposed(mut self) -> Self {
        self.shape.swap(2, 3);
        self.strides.swap(2, 3);
        self
    }

    /// The byte offsets from the lowest byte to the highest.
    pub(crate) fn reach(&self) -> Range<isize> {
        if self.shape.contains(&0) {
            return 0..0;
        }
        let (mut low, mut high, size) = (0, 0, self.dtype.size() as isize);
        for (&len, stride) in self.shape.iter().zip(self.strides) {
            let extent = (len as isize - 1) * stride * size;
            (low, high) = (low + extent.min(0), high + extent.max(0));
        }
        low..high + size
    }

    /// The bytes from the lowest to the highest.
    pub(crate) fn bytes(&self) -> u64 {
        self.reach().len() as u64
    }

    /// Which axis is contiguous and whether vector loads can read every line, as kernels tend to be compiled for.
    pub(crate) fn kind(&self) -> String {
        let (major, leading) = match self.strides {
            [.., row, 1] => ("rows", row),
            [.., 1, col] => ("columns", col),
            _ => return "strided".into(),
        };
        let steps = (self.strides[0] | self.strides[1] | leading) as usize;
        let aligned = (steps.wrapping_mul(self.dtype.size()) | self.misalignment).is_multiple_of(VECTOR_BYTES);
        format!("{major}{}", if aligned && leading >= 0 { "" } else { ",unaligned" })
    }

    /// An address that has the right alignment, and is far from that of any other `slot`. No memory is there.
    pub(crate) fn imaginary(&self, slot: usize) -> *mut u8 {
        std::ptr::without_provenance_mut::<u8>(((slot + 1) << 48) + self.misalignment)
            .wrapping_offset(-self.reach().start)
    }

    /// The view whose first element is at `first`.
    ///
    /// # Safety
    ///
    /// As for [`View::from_raw`], unless nothing is ever run on the view.
    pub(crate) unsafe fn view<'a, const WRITE: bool>(
        &self,
        device: &'a Device,
        first: *mut u8,
    ) -> Result<View<'a, Dyn, WRITE>> {
        // SAFETY: the contract is the caller's.
        unsafe { View::from_raw(device, self.dtype, first.cast::<c_void>(), self.shape, self.strides) }
    }

    /// One view for each entry of the inner batch axis.
    ///
    /// # Safety
    ///
    /// As for [`view`](Self::view).
    pub(crate) unsafe fn entries<'a, const WRITE: bool>(
        &self,
        device: &'a Device,
        first: *mut u8,
    ) -> Result<Vec<View<'a, Dyn, WRITE>>> {
        let matrix = Self { shape: [1, 1, self.shape[2], self.shape[3]], ..*self };
        // SAFETY: the contract is the caller's.
        let entry = |inner| unsafe { matrix.view(device, first.wrapping_offset(self.offset([0, inner, 0, 0]))) };
        (0..self.shape[1]).map(entry).collect()
    }
}

/// Every row of a shape, as its first three indices.
pub(crate) fn rows([outer, inner, rows, _]: [usize; 4]) -> impl Iterator<Item = [usize; 3]> {
    (0..outer * inner * rows).map(move |row| [row / rows / inner, row / rows % inner, row % rows])
}
