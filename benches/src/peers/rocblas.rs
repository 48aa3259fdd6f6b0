//! rocBLAS, with its own choice of kernel.

use std::ptr;

use polygemm::{
    Buffer, DType, Error, Result, Stream,
    workload::{Addresses, Problem},
};
use polygemm_hip_sys::rocblas as sys;

use super::{Call, Gemm, Library};

/// What PyTorch gives rocBLAS. With a workspace from outside, it does not allocate during a capture.
const WORKSPACE_BYTES: usize = 32 << 20;

super::functions! {
    struct Runtime {
        hipSetDevice(i32) -> i32;
    }
}

pub(super) struct Rocblas {
    api: sys::Rocblas,
    version: String,
    handle: sys::rocblas_handle,
    _workspace: Buffer<u8>,
}

fn check(status: sys::rocblas_status) -> Result<()> {
    match status {
        sys::rocblas_status_success | sys::rocblas_status_perf_degraded => Ok(()),
        _ => Err(Error::Backend(format!("rocBLAS returned status {status}"))),
    }
}

fn type_code(dtype: DType) -> sys::rocblas_datatype {
    match dtype {
        DType::F32 => sys::rocblas_datatype_f32_r,
        DType::F64 => sys::rocblas_datatype_f64_r,
        DType::F16 => sys::rocblas_datatype_f16_r,
        DType::Bf16 => sys::rocblas_datatype_bf16_r,
        DType::I8 => sys::rocblas_datatype_i8_r,
        DType::I32 => sys::rocblas_datatype_i32_r,
        DType::I64 => sys::rocblas_datatype_invalid,
    }
}

impl Rocblas {
    /// Opens the copy that the back end has loaded, and makes the device this thread's.
    pub(super) fn open(stream: &Stream) -> Option<Self> {
        // The back end names a version only if rocBLAS has kernels for the device. Without them it would abort.
        let version =
            stream.device().facts().get("libraries")?.split(", ").find_map(|it| it.strip_prefix("rocBLAS "))?;
        let (file, mut handle) = (format!("librocblas.so.{}", version.split('.').next()?), ptr::null_mut());
        let (runtime, workspace) = (Runtime::find(super::load(&file)?)?, stream.zeros::<u8>(WORKSPACE_BYTES).ok()?);
        // SAFETY: the library is rocBLAS, and the workspace lives as long as the handle.
        unsafe {
            let api = sys::Rocblas::new(&file).ok()?;
            ((runtime.hipSetDevice)(stream.device().ordinal() as i32) == 0).then_some(())?;
            check(api.rocblas_create_handle(&raw mut handle)).ok()?;
            check(api.rocblas_set_workspace(handle, workspace.as_ptr().cast(), workspace.len())).ok()?;
            Some(Self { api, version: version.to_owned(), handle, _workspace: workspace })
        }
    }

    /// rocBLAS is column-major, so this asks for the transposed product.
    #[rustfmt::skip]
    fn gemm(&self, gemm: &Gemm, stream: &Stream, at: &Addresses) -> Result<()> {
        let (&Gemm { types, shape: [m, n, k], batch, matrices: [a, b, c], .. }, Self { api, handle, .. }) = (gemm, self);
        let [op_a, op_b] =
            [a, b].map(|it| if it.transposed { sys::rocblas_operation_transpose } else { sys::rocblas_operation_none });
        let (input, output, scalars) = (type_code(types.0), type_code(types.1), gemm.scalars(at.beta));
        let compute = if types.1.is_half() { sys::rocblas_datatype_f32_r } else { output };
        let [alpha, beta] = scalars.each_ref().map(|scalar| ptr::from_ref(scalar).cast());
        // SAFETY: the handle and the stream are live, and the operands fit the problem.
        unsafe {
            check(api.rocblas_set_stream(*handle, stream.native().0.cast()))?;
            let status = if gemm.pointers {
                api.rocblas_gemm_batched_ex(
                    *handle, op_b, op_a, n, m, k, alpha, at.b, input, b.leading, at.a, input, a.leading, beta, at.out,
                    output, c.leading, at.out, output, c.leading, batch, compute, sys::rocblas_gemm_algo_standard, 0, 0,
                )
            } else {
                api.rocblas_gemm_strided_batched_ex(
                    *handle, op_b, op_a, n, m, k, alpha, at.b, input, b.leading, b.stride, at.a, input, a.leading,
                    a.stride, beta, at.out, output, c.leading, c.stride, at.out, output, c.leading, c.stride, batch,
                    compute, sys::rocblas_gemm_algo_standard, 0, 0,
                )
            };
            // rocBLAS looks at its old stream when it gets a new one, and a capture's stream is gone by then.
            check(status).and(check(api.rocblas_set_stream(*handle, ptr::null_mut())))
        }
    }
}

impl Library for Rocblas {
    fn name(&self) -> &str {
        "rocblas"
    }

    fn version(&self) -> String {
        self.version.clone()
    }

    fn prepare(&self, problem: &Problem) -> Option<Call<'_>> {
        let gemm = Gemm::of(problem).filter(|gemm| gemm.types.0 != DType::I8 || gemm.types.1 == DType::I32)?;
        Some(Box::new(move |stream, at| self.gemm(&gemm, stream, at)))
    }
}

impl Drop for Rocblas {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { self.api.rocblas_destroy_handle(self.handle) };
    }
}
