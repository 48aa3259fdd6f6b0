//! cuBLAS, called as PyTorch calls it.

use std::{ffi::c_void, ptr};

use polygemm::{
    Buffer, DType, Error, Result, Stream,
    workload::{Addresses, Problem},
};

use super::{Call, Gemm, Library, cuda_driver::Driver};

/// What PyTorch gives cuBLAS on Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

// From `cublas_api.h`.
const GEMM_DEFAULT: i32 = -1;
const GEMM_DEFAULT_TENSOR_OP: i32 = 99;
const COMPUTE_32F: i32 = 68;
const COMPUTE_64F: i32 = 70;
const COMPUTE_32I: i32 = 72;
const COMPUTE_32F_FAST_TF32: i32 = 77;

/// A `cudaDataType`, from `library_types.h`.
fn type_code(dtype: DType) -> i32 {
    match dtype {
        DType::F32 => 0,
        DType::F64 => 1,
        DType::F16 => 2,
        DType::I8 => 3,
        DType::I32 => 10,
        DType::Bf16 => 14,
        DType::I64 => 24,
    }
}

type Mut = *mut c_void;
type Const = *const c_void;

#[rustfmt::skip]
super::functions! {
    struct Functions {
        cublasCreate_v2(*mut Mut) -> i32;
        cublasDestroy_v2(Mut) -> i32;
        cublasGetVersion_v2(Mut, *mut i32) -> i32;
        cublasSetStream_v2(Mut, Mut) -> i32;
        cublasSetWorkspace_v2(Mut, Mut, usize) -> i32;
        cublasGemmEx(Mut, i32, i32, i32, i32, i32, Const, Const, i32, i32, Const, i32, i32, Const, Mut, i32, i32, i32, i32) -> i32;
        cublasGemmBatchedEx(
            Mut, i32, i32, i32, i32, i32, Const, Const, i32, i32, Const, i32, i32, Const, Mut, i32, i32, i32, i32, i32,
        ) -> i32;
        cublasGemmStridedBatchedEx(
            Mut, i32, i32, i32, i32, i32, Const, Const, i32, i32, i64, Const, i32, i32, i64, Const, Mut, i32, i32, i64,
            i32, i32, i32,
        ) -> i32;
    }
}

pub(super) struct Cublas {
    functions: Functions,
    handle: Mut,
    workspace: Buffer<u8>,
}

fn check(status: i32) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Backend(format!("cuBLAS returned status {status}"))) }
}

impl Cublas {
    /// Opens the library, and makes the device's context this thread's.
    pub(super) fn open(stream: &Stream) -> Option<Self> {
        let majors: Vec<_> = (12..=Driver::open(stream).ok()?.major_version()).rev().collect();
        let functions = Functions::find(polygemm_cuda::open_library("cublas", "cublas", &majors)?)?;
        let (workspace, mut handle) = (stream.zeros(WORKSPACE_BYTES).ok()?, ptr::null_mut());
        // SAFETY: the pointer is to room for the answer, and the context lives as long as the workspace.
        check(unsafe { (functions.cublasCreate_v2)(&raw mut handle) }).ok()?;
        Some(Self { functions, handle, workspace })
    }

    /// cuBLAS is column-major, so this asks for the transposed product.
    #[rustfmt::skip]
    fn gemm(&self, gemm: &Gemm, stream: &Stream, at: &Addresses) -> Result<()> {
        let &Gemm { types, shape: [m, n, k], batch, matrices: [a, b, c], .. } = gemm;
        let compute = match types {
            (DType::F64, _) => COMPUTE_64F,
            (_, DType::I32) => COMPUTE_32I,
            (DType::F32, _) if gemm.tf32 => COMPUTE_32F_FAST_TF32,
            _ => COMPUTE_32F,
        };
        let algorithm = if types.0.is_half() { GEMM_DEFAULT_TENSOR_OP } else { GEMM_DEFAULT };
        let scalars = gemm.scalars(at.beta);
        let [alpha, beta] = scalars.each_ref().map(|scalar| ptr::from_ref(scalar).cast());
        let (input, output) = (type_code(types.0), type_code(types.1));
        let (op_a, op_b, Self { functions, handle, workspace }) = (a.transposed.into(), b.transposed.into(), self);
        // SAFETY: the handle and the stream are live, and the operands fit the problem.
        unsafe {
            check((functions.cublasSetStream_v2)(*handle, stream.native().0))?;
            check((functions.cublasSetWorkspace_v2)(*handle, workspace.as_ptr().cast(), workspace.len()))?;
            check(if gemm.pointers {
                (functions.cublasGemmBatchedEx)(
                    *handle, op_b, op_a, n, m, k, alpha, at.b, input, b.leading, at.a, input, a.leading,
                    beta, at.out, output, c.leading, batch, compute, algorithm,
                )
            } else if batch > 1 {
                (functions.cublasGemmStridedBatchedEx)(
                    *handle, op_b, op_a, n, m, k, alpha, at.b, input, b.leading, b.stride, at.a, input, a.leading,
                    a.stride, beta, at.out, output, c.leading, c.stride, batch, compute, algorithm,
                )
            } else {
                (functions.cublasGemmEx)(
                    *handle, op_b, op_a, n, m, k, alpha, at.b, input, b.leading, at.a, input, a.leading,
                    beta, at.out, output, c.leading, compute, algorithm,
                )
            })
        }
    }
}

impl Library for Cublas {
    fn name(&self) -> &str {
        "cublas"
    }

    fn version(&self) -> String {
        let mut version = 0;
        // SAFETY: the handle is live, and the pointer is to room for the answer.
        unsafe { (self.functions.cublasGetVersion_v2)(self.handle, &raw mut version) };
        format!("{}.{}.{}", version / 10000, version / 100 % 100, version % 100)
    }

    fn prepare(&self, problem: &Problem) -> Option<Call<'_>> {
        let gemm = Gemm::of(problem)?;
        Some(Box::new(move |stream, at| self.gemm(&gemm, stream, at)))
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.functions.cublasDestroy_v2)(self.handle) };
    }
}
