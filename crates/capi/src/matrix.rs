//! How C describes an operand.

use std::ffi::c_void;

use polygemm::{DType, Dyn, Error, Result, Stream, View};

use crate::status::given;

/// The element types. Structs hold them as integers.
#[repr(u32)]
#[allow(dead_code, reason = "C constructs them")]
pub enum polygemm_dtype {
    /// IEEE binary32.
    POLYGEMM_F32 = 0,
    /// IEEE binary64.
    POLYGEMM_F64 = 1,
    /// IEEE binary16.
    POLYGEMM_F16 = 2,
    /// The upper half of a binary32.
    POLYGEMM_BF16 = 3,
    /// int8_t.
    POLYGEMM_I8 = 4,
    /// int32_t.
    POLYGEMM_I32 = 5,
    /// int64_t.
    POLYGEMM_I64 = 6,
}

/// A strided matrix or a batch of them. A vector is a matrix of one row or one column.
///
/// Strides count elements, and those of an operand that is only read may be zero or negative.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct polygemm_matrix {
    /// The first element, in memory that the stream's device can reach.
    pub data: *mut c_void,
    /// A polygemm_dtype.
    pub dtype: u32,
    /// The number of rows.
    pub rows: usize,
    /// The number of columns.
    pub cols: usize,
    /// From one row to the next.
    pub row_stride: isize,
    /// From one column to the next.
    pub col_stride: isize,
    /// The lengths of the outer and the inner batch axis. An axis of length 1 is broadcast.
    pub batch: [usize; 2],
    /// Along the outer and the inner batch axis.
    pub batch_stride: [isize; 2],
}

/// Describes one packed row-major matrix.
#[unsafe(no_mangle)]
pub extern "C" fn polygemm_matrix_of(data: *const c_void, dtype: u32, rows: usize, cols: usize) -> polygemm_matrix {
    polygemm_batch_of(data, dtype, 1, rows, cols)
}

/// Describes `count` packed row-major matrices that follow each other.
#[unsafe(no_mangle)]
pub extern "C" fn polygemm_batch_of(
    data: *const c_void,
    dtype: u32,
    count: usize,
    rows: usize,
    cols: usize,
) -> polygemm_matrix {
    let (batch, batch_stride) = ([1, count], [0, rows.saturating_mul(cols) as isize]);
    polygemm_matrix {
        data: data.cast_mut(),
        dtype,
        rows,
        cols,
        row_stride: cols as isize,
        col_stride: 1,
        batch,
        batch_stride,
    }
}

/// Describes the same elements with rows and columns exchanged.
#[unsafe(no_mangle)]
pub extern "C" fn polygemm_transposed(matrix: polygemm_matrix) -> polygemm_matrix {
    let polygemm_matrix { rows, cols, row_stride, col_stride, .. } = matrix;
    polygemm_matrix { rows: cols, cols: rows, row_stride: col_stride, col_stride: row_stride, ..matrix }
}

#[inline]
pub(crate) fn dtype(name: &'static str, code: u32) -> Result<DType> {
    DType::ALL.get(code as usize).copied().ok_or_else(|| Error::invalid(name, format!("{code} is no polygemm_dtype")))
}

/// The view of a required operand.
#[inline]
pub(crate) unsafe fn view<'a, const WRITE: bool>(
    name: &'static str,
    stream: &'a Stream,
    matrix: *const polygemm_matrix,
) -> Result<View<'a, Dyn, WRITE>> {
    // SAFETY: see the crate's documentation.
    unsafe {
        let &polygemm_matrix { data, dtype: code, rows, cols, row_stride, col_stride, batch, batch_stride } =
            given(name, matrix)?;
        let (shape, strides) =
            ([batch[0], batch[1], rows, cols], [batch_stride[0], batch_stride[1], row_stride, col_stride]);
        View::from_raw(stream.device(), dtype(name, code)?, data, shape, strides).map_err(|error| match error {
            Error::Invalid { reason, .. } => Error::invalid(name, reason),
            other => other,
        })
    }
}

/// The view of an operand that may be null.
#[inline]
pub(crate) unsafe fn optional<'a, const WRITE: bool>(
    name: &'static str,
    stream: &'a Stream,
    matrix: *const polygemm_matrix,
) -> Result<Option<View<'a, Dyn, WRITE>>> {
    // SAFETY: see the crate's documentation.
    (!matrix.is_null()).then(|| unsafe { view(name, stream, matrix) }).transpose()
}
