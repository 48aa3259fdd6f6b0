//! Gemm, BatchedGemm and BsrAddmm.

use std::{ffi::c_void, ptr};

use polygemm::{
    Activation, BatchedGemm, BsrAddmm, BsrPattern, Call, DType, Error, ListDescription, MatList, MatListMut, Math,
    Product, Result, Stream,
};

use crate::{
    matrix::{dtype, optional, polygemm_matrix, view},
    runtime::polygemm_stream,
    status::{create, destroy, given, given_array, guard, polygemm_status},
};

/// The activations. Structs hold them as integers.
#[repr(u32)]
#[allow(dead_code, reason = "C constructs them")]
pub enum polygemm_activation {
    /// The identity.
    POLYGEMM_IDENTITY = 0,
    /// max(x, 0), and NaN for NaN.
    POLYGEMM_RELU = 1,
    /// GELU by erf.
    POLYGEMM_GELU = 2,
    /// GELU by tanh.
    POLYGEMM_GELU_TANH = 3,
    /// x / (1 + exp(-x)).
    POLYGEMM_SILU = 4,
}

/// out[i,j] = activation(alpha * left_alpha[i] * right_alpha[j] * sum + beta * input[i,j])
///
/// Start from polygemm_epilogue_default(). A null epilogue is the plain product.
#[repr(C)]
pub struct polygemm_epilogue {
    /// If zero, the product's operands are not read.
    pub alpha: f64,
    /// If zero, the input is not read.
    pub beta: f64,
    /// Null for the output's old value, as in BLAS. Axes of length 1 are broadcast, so a single row is a bias.
    pub input: *const polygemm_matrix,
    /// Null, or a vector of one scale for each row, of f32 or the output's type.
    pub left_alpha: *const polygemm_matrix,
    /// Null, or a vector of one scale for each column.
    pub right_alpha: *const polygemm_matrix,
    /// A polygemm_activation.
    pub activation: u32,
    /// Whether f32 operands may be rounded to TF32.
    pub tf32: bool,
}

/// The epilogue of the plain product: alpha is 1, and all else is zero.
#[unsafe(no_mangle)]
pub extern "C" fn polygemm_epilogue_default() -> polygemm_epilogue {
    let none = ptr::null();
    polygemm_epilogue {
        alpha: 1.0,
        beta: 0.0,
        input: none,
        left_alpha: none,
        right_alpha: none,
        activation: 0,
        tf32: false,
    }
}

#[inline]
unsafe fn run<'a, O>(mut product: Product<'a, O>, stream: &'a Stream, epilogue: *const polygemm_epilogue) -> Result<()>
where
    Product<'a, O>: Call,
{
    // SAFETY: see the crate's documentation.
    unsafe {
        if let Some(&polygemm_epilogue { alpha, beta, input, left_alpha, right_alpha, activation, tf32 }) =
            epilogue.as_ref()
        {
            let unknown = || Error::invalid("activation", format!("{activation} is no polygemm_activation"));
            let activation = *Activation::ALL.get(activation as usize).ok_or_else(unknown)?;
            product = product.alpha(alpha).accumulate(beta).activation(activation).math(if tf32 {
                Math::Tf32
            } else {
                Math::Full
            });
            if let Some(input) = optional("input", stream, input)? {
                product = product.input(beta, input);
            }
            if let Some(scales) = optional("left_alpha", stream, left_alpha)? {
                product = product.left_alpha(scales);
            }
            if let Some(scales) = optional("right_alpha", stream, right_alpha)? {
                product = product.right_alpha(scales);
            }
        }
    }
    product.run(stream)
}

/// Queues out = a * b: a Gemm or, if the output has batch axes, a strided BatchedGemm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_gemm(
    stream: *const polygemm_stream,
    a: *const polygemm_matrix,
    b: *const polygemm_matrix,
    out: *const polygemm_matrix,
    epilogue: *const polygemm_epilogue,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        let stream = &given("stream", stream)?.0;
        run(
            BatchedGemm::strided(view("a", stream, a)?, view("b", stream, b)?, view("out", stream, out)?),
            stream,
            epilogue,
        )
    })
}

/// Queues a BatchedGemm of `count` products from pointer arrays.
///
/// Each operand's `data` is an array of `count` addresses in device memory, and its batch fields are ignored. Every
/// address is a multiple of `align` bytes; 16 allows the fastest kernels. No output may overlap another or an operand,
/// which cannot be checked. The epilogue's operands are strided.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_gemm_pointers(
    stream: *const polygemm_stream,
    count: usize,
    align: usize,
    a: *const polygemm_matrix,
    b: *const polygemm_matrix,
    out: *const polygemm_matrix,
    epilogue: *const polygemm_epilogue,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        let stream = &given("stream", stream)?.0;
        let list = |name, matrix| {
            let matrix: &polygemm_matrix = given(name, matrix)?;
            let (shape, strides) = ([matrix.rows, matrix.cols], [matrix.row_stride, matrix.col_stride]);
            Ok::<_, Error>(ListDescription {
                pointers: matrix.data.cast(),
                len: count,
                dtype: dtype(name, matrix.dtype)?,
                shape,
                strides,
                align,
            })
        };
        let (a, b) =
            (MatList::from_raw(stream.device(), &list("a", a)?)?, MatList::from_raw(stream.device(), &list("b", b)?)?);
        run(
            BatchedGemm::lists(&a, &b, &mut MatListMut::from_raw(stream.device(), &list("out", out)?)?),
            stream,
            epilogue,
        )
    })
}

/// The validated indices of a block-sparse matrix, with the kernels prepared for them. It is immutable.
pub struct polygemm_bsr(BsrPattern);

/// Where the blocks of a matrix are, in PyTorch's BSR form. Columns may be unsorted, and repeated columns add.
#[repr(C)]
pub struct polygemm_bsr_indices {
    /// The rows and columns of the matrix.
    pub shape: [usize; 2],
    /// The rows and columns of a block.
    pub block: [usize; 2],
    /// The number of blocks.
    pub blocks: usize,
    /// POLYGEMM_I32 or POLYGEMM_I64.
    pub index_dtype: u32,
    /// In host memory: the first block of each block row, and then the number of blocks.
    pub crow: *const c_void,
    /// In host memory: the block column of each block.
    pub col: *const c_void,
}

/// Validates and copies the indices, for use on the stream's device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_bsr_create(
    stream: *const polygemm_stream,
    indices: *const polygemm_bsr_indices,
    bsr: *mut *mut polygemm_bsr,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    unsafe {
        create("bsr", bsr, || {
            let device = given("stream", stream)?.0.device();
            let &polygemm_bsr_indices { shape, block, blocks, index_dtype, crow, col } = given("indices", indices)?;
            let starts = shape[0].checked_div(block[0]).map_or(0, |block_rows| block_rows.saturating_add(1));
            match dtype("index_dtype", index_dtype)? {
                DType::I32 => BsrPattern::new::<i32>(
                    device,
                    shape,
                    block,
                    given_array("crow", crow.cast(), starts)?,
                    given_array("col", col.cast(), blocks)?,
                ),
                DType::I64 => BsrPattern::new::<i64>(
                    device,
                    shape,
                    block,
                    given_array("crow", crow.cast(), starts)?,
                    given_array("col", col.cast(), blocks)?,
                ),
                found => Err(Error::Type { operand: "indices", found, expected: vec![DType::I32, DType::I64] }),
            }
            .map(polygemm_bsr)
        })
    }
}

/// Frees the indices. Work that is queued or captured still completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_bsr_destroy(bsr: *mut polygemm_bsr) {
    // SAFETY: see the crate's documentation.
    unsafe { destroy(bsr) }
}

/// Queues out = bsr * dense. `values` is a batch of one matrix for each block, as polygemm_batch_of describes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn polygemm_bsr_addmm(
    stream: *const polygemm_stream,
    bsr: *const polygemm_bsr,
    values: *const polygemm_matrix,
    dense: *const polygemm_matrix,
    out: *const polygemm_matrix,
    epilogue: *const polygemm_epilogue,
) -> polygemm_status {
    // SAFETY: see the crate's documentation.
    guard(|| unsafe {
        let (stream, pattern) = (&given("stream", stream)?.0, &given("bsr", bsr)?.0);
        run(
            BsrAddmm::from_parts(
                pattern,
                view("values", stream, values)?,
                view("dense", stream, dense)?,
                view("out", stream, out)?,
            ),
            stream,
            epilogue,
        )
    })
}
