//! A product in rocBLAS's terms: `D = alpha * op(A) * op(B) + beta * C`, with every matrix column-major.

use std::{ffi::c_void, ptr};

use polygemm_core::{
    DType, Result,
    ops::{Activation, Input, Layout, Product, ProductArgs},
};
use polygemm_hip_sys::rocblas::{self as sys, rocblas_handle};

use super::library::Library;

/// The most products in one call. Some cards take no more.
const MOST_PRODUCTS: u64 = 65535;
/// The most calls for one problem. Beyond that one launch of our own kernels is faster.
const MOST_CALLS: u64 = 64;

fn datatype(dtype: DType) -> Option<sys::rocblas_datatype> {
    match dtype {
        DType::F32 => Some(sys::rocblas_datatype_f32_r),
        DType::F64 => Some(sys::rocblas_datatype_f64_r),
        DType::F16 => Some(sys::rocblas_datatype_f16_r),
        DType::Bf16 => Some(sys::rocblas_datatype_bf16_r),
        DType::I8 => Some(sys::rocblas_datatype_i8_r),
        DType::I32 => Some(sys::rocblas_datatype_i32_r),
        DType::I64 => None,
    }
}

#[derive(Clone, Copy)]
struct Matrix {
    operation: sys::rocblas_operation,
    leading: i32,
    datatype: sys::rocblas_datatype,
    batch: [i64; 2],
    /// Bytes from one entry of the outer and of the inner batch axis to the next, in the matrices or the pointer array.
    steps: [i64; 2],
}

impl Matrix {
    fn new(layout: &Layout, [rows, cols]: [u64; 2], dtype: DType, indirect: bool) -> Option<Self> {
        let (operation, leading, lines) = match *layout {
            Layout { row: 1, col, .. } if col >= rows as i64 => (sys::rocblas_operation_none, col, cols),
            Layout { row, col: 1, .. } if row >= cols as i64 => (sys::rocblas_operation_transpose, row, rows),
            _ => return None,
        };
        // Its kernels address one matrix with 32 bits.
        let small = (leading as u64).saturating_mul(lines).saturating_mul(dtype.size() as u64) <= u32::MAX.into();
        let served = small && (layout.indirect != 0) == indirect && layout.batch.iter().all(|&stride| stride >= 0);
        let steps = if indirect { [0, 8] } else { layout.batch.map(|stride| stride * dtype.size() as i64) };
        let (leading, datatype) = (leading.try_into().ok()?, datatype(dtype)?);
        served.then_some(Self { operation, leading, datatype, batch: layout.batch, steps })
    }

    fn at(&self, address: *const c_void, entry: [u64; 2]) -> *mut c_void {
        address
            .wrapping_byte_offset((entry[0] as i64 * self.steps[0] + entry[1] as i64 * self.steps[1]) as isize)
            .cast_mut()
    }
}

/// The arguments that depend only on the problem.
pub(super) struct Call {
    /// Whether rocBLAS computes the transposed product, as it does for a row-major output.
    transposed: bool,
    sizes: [i32; 3],
    /// A, B, C and D.
    matrices: [Matrix; 4],
    compute: sys::rocblas_datatype,
    batch: [u64; 2],
    indirect: bool,
    input: Input,
}

/// Calls one of rocBLAS's functions for pointer arrays, or its strided twin. They differ only in the batch strides.
macro_rules! gemm {
    ($call:ident, $table:expr, $indirect:ident | $strided:ident, $handle:expr, $scalars:expr, $addresses:expr,
     $count:expr, $($last:expr),*) => {{
        let ([a, b, c, d], [m, n, k]) = (&$call.matrices, $call.sizes);
        let [at_a, at_b, at_c, at_d] = $addresses;
        let [alpha, beta] = $scalars.each_ref().map(|scalar| ptr::from_ref(scalar).cast());
        if $call.indirect {
            $table.$indirect(
                $handle, a.operation, b.operation, m, n, k, alpha,
                at_a, a.datatype, a.leading, at_b, b.datatype, b.leading, beta,
                at_c, c.datatype, c.leading, at_d, d.datatype, d.leading,
                $count as i32, $call.compute, $($last),*
            )
        } else {
            $table.$strided(
                $handle, a.operation, b.operation, m, n, k, alpha,
                at_a, a.datatype, a.leading, a.batch[1], at_b, b.datatype, b.leading, b.batch[1], beta,
                at_c, c.datatype, c.leading, c.batch[1], at_d, d.datatype, d.leading, d.batch[1],
                $count as i32, $call.compute, $($last),*
            )
        }
    }};
}

impl Call {
    /// The call for a product, if rocBLAS can compute it in one step.
    pub(super) fn new(product: &Product) -> Option<Self> {
        let transposed = product.out.layout.col == 1;
        let Product { dtype, m, n, k, batch, a, b, out, .. } = if transposed { product.transposed() } else { *product };
        let compute = match (dtype, out.dtype) {
            (DType::I8, DType::I32) => DType::I32,
            (DType::I8, _) => return None,
            (DType::F64, _) => DType::F64,
            _ => DType::F32,
        };
        let indirect = product.is_indirect();
        let d = Matrix::new(&out.layout, [m, n], out.dtype, indirect)?;
        let c =
            if out.input == Input::Separate { Matrix::new(&out.input_layout, [m, n], out.dtype, indirect)? } else { d };
        let (a, b) = (Matrix::new(&a, [m, k], dtype, indirect)?, Matrix::new(&b, [k, n], dtype, indirect)?);
        let plain = !out.is_scaled() && out.activation == Activation::None;
        let upright = [c, d].iter().all(|matrix| matrix.operation == sys::rocblas_operation_none);
        let sizes = [m.try_into().ok()?, n.try_into().ok()?, k.try_into().ok()?];
        let (matrices, compute) = ([a, b, c, d], datatype(compute)?);
        (plain && upright && k > 0 && batch[0] * batch[1].div_ceil(MOST_PRODUCTS) <= MOST_CALLS).then_some(Self {
            transposed,
            sizes,
            matrices,
            compute,
            batch,
            indirect,
            input: out.input,
        })
    }

    /// Alpha and beta in the type of the sums, each at the start of 8 bytes.
    fn scalars(&self, values: [f64; 2]) -> [u64; 2] {
        values.map(|value| match self.compute {
            sys::rocblas_datatype_f64_r => value.to_bits(),
            sys::rocblas_datatype_i32_r => (value as i32 as u32).into(),
            _ => (value as f32).to_bits().into(),
        })
    }

    /// Queues the product with a solution's index, or with rocBLAS's own choice.
    ///
    /// # Safety
    ///
    /// The handle is live, and `args` are those of the problem.
    pub(super) unsafe fn run(
        &self,
        library: &Library,
        handle: rocblas_handle,
        solution: Option<i32>,
        args: &ProductArgs,
    ) -> Result<()> {
        let args = if self.transposed { args.transposed() } else { *args };
        // Without an input beta is zero, and then C is not read.
        let addresses = [args.a, args.b, if self.input == Input::None { args.out } else { args.input }, args.out];
        let scalars = self.scalars([args.alpha, args.beta]);
        let algorithm = solution.map_or(sys::rocblas_gemm_algo_standard, |_| sys::rocblas_gemm_algo_solution_index);
        for outer in 0..self.batch[0] {
            for inner in (0..self.batch[1]).step_by(MOST_PRODUCTS as usize) {
                let addresses = [0, 1, 2, 3].map(|i| self.matrices[i].at(addresses[i], [outer, inner]));
                let (count, index) = ((self.batch[1] - inner).min(MOST_PRODUCTS), solution.unwrap_or(0));
                // SAFETY: the addresses are those of this part of the batch, and the scalars are read during the call.
                library.check(unsafe {
                    gemm!(
                        self,
                        library.functions,
                        rocblas_gemm_batched_ex | rocblas_gemm_strided_batched_ex,
                        handle,
                        scalars,
                        addresses,
                        count,
                        algorithm,
                        index,
                        sys::rocblas_gemm_flags_none
                    )
                })?;
            }
        }
        Ok(())
    }

    /// The indices of the solutions that can compute the product.
    ///
    /// # Safety
    ///
    /// The handle is live. `memory` stands in for the operands, which must not be null but are never touched.
    pub(super) unsafe fn solutions(
        &self,
        library: &Library,
        handle: rocblas_handle,
        memory: *mut c_void,
    ) -> Result<Vec<i32>> {
        // The last call of a longer batch is another problem, for which a solution may not be valid.
        let Some(beta) = library.beta.as_ref().filter(|_| self.batch[1] <= MOST_PRODUCTS) else {
            return Ok(Vec::new());
        };
        let input = memory.wrapping_byte_add(if self.input == Input::Separate { 256 } else { 0 });
        // A solution may serve only some scalars, such as ones, so these have no special values.
        let scalars = self.scalars([3.0, if self.input == Input::None { 0.0 } else { 3.0 }]);
        // SAFETY: a list is null, or has room for `length` indices.
        let list = |list: *mut i32, length: &mut i32| unsafe {
            library.check(gemm!(
                self,
                beta,
                rocblas_gemm_batched_ex_get_solutions | rocblas_gemm_strided_batched_ex_get_solutions,
                handle,
                scalars,
                [memory, memory, input, memory],
                self.batch[1],
                sys::rocblas_gemm_algo_solution_index,
                sys::rocblas_gemm_flags_none,
                list,
                length
            ))
        };
        let mut length = 0;
        list(ptr::null_mut(), &mut length)?;
        let mut indices = vec![0; length.max(0) as usize];
        list(indices.as_mut_ptr(), &mut length)?;
        // Zero means the default, and stays wherever the list was not filled.
        indices.retain(|&index| index != 0);
        // rocBLAS's order changes from one process to the next.
        indices.sort_unstable();
        Ok(indices)
    }
}
