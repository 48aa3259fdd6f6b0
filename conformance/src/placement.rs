//! Where an operand's elements lie.

use std::{ffi::c_void, ops::Range, str::FromStr};

use polygemm::{DType, Device, Dyn, Error, Result, View};

use crate::words::{invalid, parse};

/// The alignment, in bytes, that the fastest kernels need.
pub(crate) const VECTOR_BYTES: usize = 16;

/// A way to lay out a matrix of any shape, parsed from tags with commas between them. A line is a row, or a column if
/// the matrix is transposed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Placement {
    /// `t`: column-major. `n` is the default.
    pub(crate) transposed: bool,
    /// `aligned`: every line starts at a multiple of 16 bytes, and a gap follows it.
    aligned: bool,
    /// `padN`: more elements after each line and each matrix.
    pad: usize,
    /// `ldN`: the elements from one line to the next.
    leading: Option<usize>,
    /// `strideN`: the elements from one matrix to the next.
    batch_stride: Option<usize>,
    /// `skipN`: unused elements after each element.
    skip: usize,
    /// `heads`: the inner batch axis lies inside the lines, as attention's heads do.
    heads: bool,
    /// `flipbatch`, `fliprows` and `flipcols`: a negative stride.
    flipped: [bool; 4],
    /// `sameouter`, `sameinner`, `samerow` and `samecol`: a zero stride. `shared` is the first two.
    pub(crate) repeated: [bool; 4],
    /// `offN`: the lowest element is this many past an aligned address.
    offset: usize,
    /// `end`: the highest element ends exactly where the memory does, whatever alignment that gives.
    flush: bool,
}

impl FromStr for Placement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut this = Self::default();
        for tag in text.split(',').filter(|tag| !tag.is_empty()) {
            let (name, digits) = tag.split_at(tag.find(|c: char| c.is_ascii_digit()).unwrap_or(tag.len()));
            let number = || parse::<u32>(name, digits).map(|number| number as usize);
            match (name, digits) {
                ("n", "") => {}
                ("t", "") => this.transposed = true,
                ("aligned", "") => this.aligned = true,
                ("heads", "") => this.heads = true,
                ("end", "") => this.flush = true,
                ("flipbatch", "") => this.flipped[1] = true,
                ("fliprows", "") => this.flipped[2] = true,
                ("flipcols", "") => this.flipped[3] = true,
                ("shared", "") => this.repeated[..2].fill(true),
                ("sameouter", "") => this.repeated[0] = true,
                ("sameinner", "") => this.repeated[1] = true,
                ("samerow", "") => this.repeated[2] = true,
                ("samecol", "") => this.repeated[3] = true,
                ("pad", _) => this.pad = number()?,
                ("ld", _) => this.leading = Some(number()?),
                ("stride", _) => this.batch_stride = Some(number()?),
                ("skip", _) => this.skip = number()?,
                ("off", _) => this.offset = number()?,
                _ => return Err(invalid(format!("{tag:?} is no layout tag"))),
            }
        }
        Ok(this)
    }
}

impl Placement {
    /// This placement of a batch of matrices.
    pub(crate) fn of(&self, dtype: DType, shape: [usize; 4]) -> Result<Layout> {
        let stored: [u128; 4] = std::array::from_fn(|axis| if self.repeated[axis] { 1 } else { shape[axis] as u128 });
        let (line_axis, element_axis) = if self.transposed { (3, 2) } else { (2, 3) };
        let unit = (VECTOR_BYTES / dtype.size()) as u128;
        let padded = |len: u128| self.pad as u128 + if self.aligned { (len + 1).next_multiple_of(unit) } else { len };
        let given = |stride: Option<usize>, natural: u128| stride.map_or(natural, |stride| stride as u128);

        let step = self.skip as u128 + 1;
        let line = padded(stored[element_axis] * step);
        let leading = given(self.leading, if self.heads { line.saturating_mul(stored[1]) } else { line });
        let matrix = leading.saturating_mul(stored[line_axis]).min(1 << 64);
        let inner = given(self.batch_stride, if self.heads { line } else { padded(matrix) });
        let mut sizes = [padded(if self.heads { matrix } else { inner.min(1 << 63) * stored[1] }), inner, step, step];
        sizes[line_axis] = leading;
        if (0..4).any(|axis| sizes[axis].saturating_mul(stored[axis]).max(shape[axis] as u128) >> 40 != 0) {
            return Err(invalid(format!("an operand of shape {shape:?} is too large")));
        }
        let stride = |axis: usize| match (stored[axis], self.flipped[axis]) {
            (1, _) => 0,
            (_, flipped) => sizes[axis] as isize * if flipped { -1 } else { 1 },
        };
        let mut layout =
            Layout { dtype, shape, strides: std::array::from_fn(stride), misalignment: 0, shuffled: false };
        let lowest = if self.flush { layout.reach().len().wrapping_neg() } else { self.offset * dtype.size() };
        layout.misalignment = lowest % VECTOR_BYTES;
        Ok(layout)
    }
}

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
    /// A vector with a stride.
    pub(crate) fn vector(dtype: DType, len: usize, placement: &Placement) -> Result<Self> {
        Placement { transposed: false, ..*placement }.of(dtype, [1, 1, 1, len])
    }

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
