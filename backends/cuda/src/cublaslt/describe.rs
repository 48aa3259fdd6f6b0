//! A product in cuBLASLt's terms. That library is column-major, so it is given `out^T = B^T * A^T`.

use polygemm_core::{
    DType, Error, Result,
    ops::{Activation, Input, Layout, Math, Product},
};

use super::library::sys::cublasLtReductionScheme_t::*;
use super::library::{
    Library, Object, check,
    sys::{
        self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
        cublasLtMatrixLayoutAttribute_t::*, cudaDataType,
    },
};

/// What NVIDIA recommends for Hopper.
const WORKSPACE: usize = 32 << 20;
/// How many of the library's suggestions become candidates.
const SUGGESTIONS: usize = 8;
/// The batch may become an axis of a launch grid, which ends here.
const LONGEST_BATCH: u64 = 65535;

// These are macros in `cublasLt.h`, are in `cublas_api.h`, or are newer than cudarc's oldest bindings.
const CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32: u64 = 0x04 << 16;
const CUBLASLT_MATRIX_LAYOUT_BATCH_MODE: u32 = 8;
const CUBLASLT_BATCH_MODE_POINTER_ARRAY: u32 = 1;
const CUBLAS_OP_T: i32 = 1;

/// An operand as it is stored: `lines` runs of `width` contiguous elements.
#[derive(Clone, Copy)]
struct Stored {
    dtype: DType,
    layout: Layout,
    width: u64,
    lines: u64,
    leading: i64,
    transposed: bool,
}

impl Stored {
    fn of(dtype: DType, layout: Layout, rows: u64, cols: u64) -> Option<Self> {
        let stored = |width: u64, lines, leading: i64, transposed| {
            (width as i64..=i32::MAX.into()).contains(&leading).then_some(Self {
                dtype,
                layout,
                width,
                lines,
                leading,
                transposed,
            })
        };
        match layout {
            _ if layout.batch[1] < 0 => None,
            Layout { col: 1, row, .. } => stored(cols, rows, row, false),
            Layout { row: 1, col, .. } => stored(rows, cols, col, true),
            _ => None,
        }
    }
}

/// The library's four operands in its order (B, A, the input, the output), if it computes the product by the contract.
fn operands(product: &Product) -> Option<[Stored; 4]> {
    let &Product { dtype, m, n, k, a, b, out, batch, .. } = product;
    // Its activations differ from the contract's on NaN and in accuracy, and it sums i8 into a float only in f32.
    let fused =
        !out.is_scaled() && out.activation == Activation::None && (dtype != DType::I8 || out.dtype == DType::I32);
    if !fused || k == 0 || m.max(n).max(k) > i32::MAX as u64 || batch[0] > 1 || batch[1] > LONGEST_BATCH {
        return None;
    }
    // It needs i8 at multiples of four bytes, but suggests algorithms for less, and then refuses to run them.
    if dtype == DType::I8 && a.line_align(dtype).min(b.line_align(dtype)) < 4 {
        return None;
    }
    // Adding to a 16-bit output in place, with a beta of 1, it can round the sum first and the total again.
    if out.input == Input::Out && out.dtype.is_half() {
        return None;
    }
    let result = Stored::of(out.dtype, out.layout, m, n).filter(|stored| !stored.transposed)?;
    let input = match (out.input, out.input_layout) {
        (Input::None | Input::Out, _) => result,
        _ if product.is_indirect() => return None,
        // A leading dimension of zero broadcasts a row.
        (_, layout @ Layout { row: 0, col: 1, .. }) if layout.batch[1] >= 0 => Stored { layout, leading: 0, ..result },
        (_, layout) => Stored::of(out.dtype, layout, m, n).filter(|stored| !stored.transposed)?,
    };
    Some([Stored::of(dtype, b, k, n)?, Stored::of(dtype, a, m, k)?, input, result])
}

pub(super) fn is_expressible(product: &Product) -> bool {
    operands(product).is_some()
}

fn data_type(dtype: DType) -> cudaDataType {
    match dtype {
        DType::F32 => cudaDataType::CUDA_R_32F,
        DType::F64 => cudaDataType::CUDA_R_64F,
        DType::F16 => cudaDataType::CUDA_R_16F,
        DType::Bf16 => cudaDataType::CUDA_R_16BF,
        DType::I8 => cudaDataType::CUDA_R_8I,
        DType::I32 => cudaDataType::CUDA_R_32I,
        DType::I64 => cudaDataType::CUDA_R_64I,
    }
}

/// The descriptors of one product, and the algorithms that the library suggests for it, best first.
pub(super) struct Description {
    pub(super) operation: Object,
    pub(super) layouts: Vec<Object>,
    /// The type of alpha and beta.
    pub(super) scalar: DType,
    pub(super) suggestions: Vec<sys::cublasLtMatmulHeuristicResult_t>,
}

impl Description {
    pub(super) fn new(library: &Library, handle: &Object, product: &Product) -> Result<Self> {
        let operands =
            operands(product).ok_or_else(|| Error::Unsupported("cuBLASLt cannot express this product".into()))?;
        let (compute, scalar) = match (product.dtype, product.math) {
            (DType::F64, _) => (CUBLAS_COMPUTE_64F, DType::F64),
            (DType::I8, _) => (CUBLAS_COMPUTE_32I, DType::I32),
            (_, Math::Tf32) => (CUBLAS_COMPUTE_32F_FAST_TF32, DType::F32),
            _ => (CUBLAS_COMPUTE_32F, DType::F32),
        };
        // SAFETY: each object is made, set and destroyed by the functions of its kind, and the heuristic gets room for
        // as many suggestions as it is asked for.
        unsafe {
            let operation = Object::new(library.cublasLtMatmulDescDestroy, |new| {
                (library.cublasLtMatmulDescCreate)(new, compute, data_type(scalar))
            })?;
            for (attribute, _) in [CUBLASLT_MATMUL_DESC_TRANSA, CUBLASLT_MATMUL_DESC_TRANSB]
                .into_iter()
                .zip(operands)
                .filter(|(_, stored)| stored.transposed)
            {
                operation.set(library.cublasLtMatmulDescSetAttribute, attribute as u32, CUBLAS_OP_T)?;
            }
            let layouts =
                operands.iter().map(|stored| layout(library, stored, product.count())).collect::<Result<Vec<_>>>()?;
            let preference = preference(library, product, &operands, scalar)?;
            let (mut suggestions, mut found) = (Vec::with_capacity(SUGGESTIONS), 0);
            let [b, a, input, out] = [0, 1, 2, 3].map(|index| layouts[index].handle);
            let (room, wanted) = (suggestions.as_mut_ptr(), SUGGESTIONS as i32);
            check(
                "cublasLtMatmulAlgoGetHeuristic",
                (library.cublasLtMatmulAlgoGetHeuristic)(
                    handle.handle,
                    operation.handle,
                    b,
                    a,
                    input,
                    out,
                    preference.handle,
                    wanted,
                    room,
                    &raw mut found,
                ),
            )?;
            suggestions.set_len(found as usize);
            Ok(Self { operation, layouts, scalar, suggestions })
        }
    }
}

fn layout(library: &Library, stored: &Stored, count: u64) -> Result<Object> {
    let (&Stored { dtype, layout, width, lines, leading, .. }, set) =
        (stored, library.cublasLtMatrixLayoutSetAttribute);
    // SAFETY: the object is made, set and destroyed by the functions of its kind.
    unsafe {
        let object = Object::new(library.cublasLtMatrixLayoutDestroy, |new| {
            (library.cublasLtMatrixLayoutCreate)(new, data_type(dtype), width, lines, leading)
        })?;
        object.set(set, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT as u32, count as i32)?;
        if layout.indirect != 0 {
            object.set(set, CUBLASLT_MATRIX_LAYOUT_BATCH_MODE, CUBLASLT_BATCH_MODE_POINTER_ARRAY)?;
        } else {
            object.set(set, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET as u32, layout.batch[1])?;
        }
        Ok(object)
    }
}

fn preference(library: &Library, product: &Product, operands: &[Stored; 4], sum: DType) -> Result<Object> {
    let set = library.cublasLtMatmulPreferenceSetAttribute;
    // Partial sums may pass through the output only if that has the type of a sum. With a broadcast input, such an
    // algorithm is suggested but fails to start.
    let in_place =
        if product.out.dtype == sum && operands[2].leading != 0 { CUBLASLT_REDUCTION_SCHEME_INPLACE as u32 } else { 0 };
    let alignments = [
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
        CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
    ];
    // SAFETY: the object is made, set and destroyed by the functions of its kind.
    unsafe {
        let object =
            Object::new(library.cublasLtMatmulPreferenceDestroy, |new| (library.cublasLtMatmulPreferenceCreate)(new))?;
        object.set(set, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as u32, WORKSPACE)?;
        object.set(
            set,
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as u32,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32 | in_place,
        )?;
        if product.math == Math::Full {
            // The environment can turn TF32 on for a whole process.
            object.set(set, CUBLASLT_MATMUL_PREF_IMPL_MASK as u32, !CUBLASLT_NUMERICAL_IMPL_FLAGS_INPUT_TF32)?;
        }
        for (attribute, stored) in alignments.into_iter().zip(operands) {
            object.set(set, attribute as u32, stored.layout.line_align(stored.dtype))?;
        }
        Ok(object)
    }
}

#[cfg(test)]
mod tests {
    use polygemm_core::ops::Output;

    use super::*;
    use crate::streaming::sample;

    #[test]
    fn only_a_wide_output_may_be_its_own_input() {
        for (dtype, in_place) in [(DType::Bf16, false), (DType::F32, true)] {
            let product = sample(DType::Bf16, [136, 72, 88], true);
            let with = |input| {
                let out = Output { dtype, input, input_layout: product.out.layout, ..product.out };
                is_expressible(&Product { out, ..product })
            };
            assert!(with(Input::None) && with(Input::Separate));
            assert_eq!(with(Input::Out), in_place);
        }
    }
}
