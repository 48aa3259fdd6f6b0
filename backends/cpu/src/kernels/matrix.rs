//! Addresses of a matrix's elements.

use std::{ffi::c_void, ptr};

use polygemm_core::{DType, ops::Layout};

/// A matrix without its extents. Strides count bytes.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    /// The first element, or null for an operand that is absent.
    pub(crate) at: *mut u8,
    pub(crate) row: isize,
    pub(crate) col: isize,
    pub(crate) dtype: DType,
}

impl Matrix {
    pub(crate) const ABSENT: Self = Self { at: ptr::null_mut(), row: 0, col: 0, dtype: DType::F32 };

    /// A row-major matrix.
    #[inline]
    pub(crate) fn rows(at: *mut u8, dtype: DType, row: usize) -> Self {
        Self { at, row: row as isize, col: dtype.size() as isize, dtype }
    }

    /// One entry of a batched operand.
    ///
    /// # Safety
    ///
    /// If the layout is indirect, `base` is a pointer array that has the entry.
    #[inline]
    pub(crate) unsafe fn entry(base: *const c_void, layout: &Layout, dtype: DType, [outer, inner]: [usize; 2]) -> Self {
        // SAFETY: the caller vouches for the array.
        let first = if layout.indirect != 0 { unsafe { *base.cast::<*const c_void>().add(inner) } } else { base };
        let size = dtype.size() as isize;
        let offset = outer as isize * layout.batch[0] as isize + inner as isize * layout.batch[1] as isize;
        let at = first.cast::<u8>().cast_mut().wrapping_offset(offset * size);
        Self { at, row: layout.row as isize * size, col: layout.col as isize * size, dtype }
    }

    /// The part that starts at an element.
    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn from(self, row: usize, col: usize) -> Self {
        Self { at: self.at.wrapping_offset(row as isize * self.row + col as isize * self.col), ..self }
    }

    /// Whether each row is contiguous elements of this type.
    #[cfg_attr(optimised, inline(always))]
    pub(super) fn is_line_of(self, dtype: DType) -> bool {
        self.dtype == dtype && self.col == dtype.size() as isize
    }

    /// The same matrix, if it [is such](Self::is_line_of), but with a type and a stride that the compiler knows.
    #[cfg_attr(optimised, inline(always))]
    pub(super) fn line_of(self, dtype: DType) -> Self {
        Self { dtype, col: dtype.size() as isize, ..self }
    }

    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn transposed(self) -> Self {
        Self { row: self.col, col: self.row, ..self }
    }
}

/// Copies `count` elements of `size` bytes between two strided lines.
///
/// # Safety
///
/// Both lines are valid and disjoint.
pub(crate) unsafe fn copy_strided(to: (*mut u8, isize), from: (*const u8, isize), size: usize, count: usize) {
    unsafe fn copy<T>((to, to_step): (*mut u8, isize), (from, from_step): (*const u8, isize), count: usize) {
        for i in 0..count as isize {
            // SAFETY: the caller vouches for the lines.
            unsafe {
                to.offset(i * to_step)
                    .cast::<T>()
                    .write_unaligned(from.offset(i * from_step).cast::<T>().read_unaligned())
            }
        }
    }
    // SAFETY: the caller vouches for the lines.
    unsafe {
        match size {
            _ if [to.1, from.1] == [size as isize; 2] => to.0.copy_from_nonoverlapping(from.0, count * size),
            1 => copy::<u8>(to, from, count),
            2 => copy::<u16>(to, from, count),
            4 => copy::<u32>(to, from, count),
            _ => copy::<u64>(to, from, count),
        }
    }
}
