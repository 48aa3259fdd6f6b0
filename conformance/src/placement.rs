//! The layout tags of a description.

use std::str::FromStr;

use polygemm::{DType, Error, Result};

use crate::{
    layout::{Layout, VECTOR_BYTES},
    words::{Words, invalid, parse},
};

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
    /// The placement that is the value of `key`, or else the default.
    pub(crate) fn take(words: &mut Words<'_>, key: &str) -> Result<Self> {
        words.take(key).unwrap_or_default().parse()
    }

    /// This placement of a vector.
    pub(crate) fn vector(&self, dtype: DType, len: usize) -> Result<Layout> {
        Self { transposed: false, ..*self }.of(dtype, [1, 1, 1, len])
    }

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
