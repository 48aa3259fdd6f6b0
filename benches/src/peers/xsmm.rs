//! LIBXSMM 2, which generates one single-threaded kernel for each small shape.

use std::{ffi::c_void, ptr};

use polygemm::{DType, workload::Problem};
use rayon::prelude::*;

use super::{Call, Gemm, Library, functions, host};

// From `libxsmm_typedefs.h`.
const F64: i32 = 0;
const F32: i32 = 1;
const TRANSPOSE_A: u32 = 1;
const TRANSPOSE_B: u32 = 2;
const BETA_0: u32 = 4;

/// The most elements of B. Its kernels do not block for the caches, and transpose B on the stack.
const MOST_ELEMENTS: i64 = 1 << 16;

/// `libxsmm_gemm_shape`.
#[repr(C)]
struct Shape {
    mnk: [i32; 3],
    leading: [i32; 3],
    types: [i32; 4],
}

/// `libxsmm_gemm_param`. Of each matrix a plain product reads only the first pointer.
#[repr(C)]
struct Arguments {
    op: [*mut c_void; 4],
    matrices: [[*mut c_void; 6]; 3],
}

functions! {
    struct Functions {
        libxsmm_dispatch_gemm(Shape, u32, u32) -> Option<unsafe extern "C" fn(&Arguments)>;
    }
}

pub(super) struct Xsmm(Functions);

impl Xsmm {
    pub(super) fn open() -> Option<Self> {
        Functions::find(host::find(&["libxsmm.so.2"])?).map(Self)
    }
}

impl Library for Xsmm {
    fn name(&self) -> &str {
        "libxsmm"
    }

    fn prepare(&self, problem: &Problem) -> Option<Call<'_>> {
        let is_small = |gemm: &Gemm| i64::from(gemm.shape[1]) * i64::from(gemm.shape[2]) <= MOST_ELEMENTS;
        let gemm = Gemm::of(problem).filter(|gemm| is_small(gemm) && !gemm.accumulates)?;
        let dtype = match gemm.types.0 {
            DType::F32 => F32,
            DType::F64 => F64,
            _ => return None,
        };
        // It is column-major, so this asks for the transposed product.
        let ([m, n, k], [a, b, c]) = (gemm.shape, gemm.matrices);
        let shape = Shape { mnk: [n, m, k], leading: [b.leading, a.leading, c.leading], types: [dtype; 4] };
        let flags = BETA_0 | (u32::from(b.transposed) * TRANSPOSE_A) | (u32::from(a.transposed) * TRANSPOSE_B);
        // SAFETY: the arguments are plain numbers.
        let kernel = unsafe { (self.0.libxsmm_dispatch_gemm)(shape, flags, 0) }?;
        let (batch, threads) = (gemm.batch as usize, rayon::current_num_threads());
        // SAFETY: the operands fit the problem, and each product has its output to itself.
        Some(Box::new(move |_, at| unsafe {
            let (entries, share) = (gemm.entries(at), batch.div_ceil(threads));
            let run = |part: usize| {
                let mut arguments = Arguments { op: [ptr::null_mut(); 4], matrices: [[ptr::null_mut(); 6]; 3] };
                for [a, b, c] in (part * share..batch.min((part + 1) * share)).map(&entries) {
                    [arguments.matrices[0][0], arguments.matrices[1][0], arguments.matrices[2][0]] = [b.0, a.0, c.0];
                    kernel(&arguments);
                }
            };
            if batch == 1 {
                run(0)
            } else {
                (0..threads).into_par_iter().for_each(run)
            }
            Ok(())
        }))
    }
}
