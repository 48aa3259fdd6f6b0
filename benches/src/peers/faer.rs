//! faer, the fastest matrix library in Rust.

use faer::{Accum, MatMut, MatRef, Par, linalg::matmul::matmul, traits::RealField};
use polygemm::{DType, Element, workload::Problem};

use super::{Call, Gemm, Library};

pub(super) struct Faer;

fn call<T: Element + RealField>(gemm: Gemm) -> Call<'static> {
    let [m, n, k] = gemm.shape.map(|len| len as usize);
    let [a, b, c] =
        gemm.matrices.map(|it| if it.transposed { (1, it.leading as isize) } else { (it.leading as isize, 1) });
    let threads = if gemm.shares_out() { Par::Seq } else { Par::rayon(0) };
    Box::new(move |_, at| {
        // SAFETY: the operands fit the problem, and each product has its output to itself.
        unsafe {
            gemm.for_each(at, |[a_at, b_at, c_at]| {
                let a = MatRef::<T>::from_raw_parts(a_at.0.cast(), m, k, a.0, a.1);
                let b = MatRef::<T>::from_raw_parts(b_at.0.cast(), k, n, b.0, b.1);
                let out = MatMut::<T>::from_raw_parts_mut(c_at.0.cast(), m, n, c.0, c.1);
                matmul(out, Accum::Replace, a, b, <T as Element>::from_f64(1.0), threads);
            });
        }
        Ok(())
    })
}

impl Library for Faer {
    fn name(&self) -> &str {
        "faer"
    }

    fn prepare(&self, problem: &Problem) -> Option<Call<'_>> {
        let gemm = Gemm::of(problem).filter(|gemm| !gemm.accumulates)?;
        match gemm.types.0 {
            DType::F32 => Some(call::<f32>(gemm)),
            DType::F64 => Some(call::<f64>(gemm)),
            _ => None,
        }
    }
}
