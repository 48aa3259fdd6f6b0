//! f32 and f64 through the matrixmultiply crate, which has kernels for NEON and for AVX without FMA.
//!
//! It allocates its packing buffer at every call, so it is the default only for large products on such processors.

use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Request, Result,
    ops::{GemmProblem, Product, ProductArgs},
};

use super::{
    families::rank_of,
    operands::{Operands, Outlet, Shared, entry},
    tiling::{Kind, Tiling},
};
use crate::{
    Cpu,
    kernels::{Matrix, engines},
    threads::{self, parallel_for, scratch},
};

/// Rows and columns of a task.
const SIDE: usize = 256;

pub(super) struct MatrixMultiply;

struct Prepared(Product, Outlet);

fn portable_tiling(product: &Product) -> Option<Tiling> {
    let engine = engines().find(|engine| engine.input == product.dtype && engine.sum == product.dtype)?;
    Some(Tiling::best(engine, Kind::Tiles, product.m as usize, product.n as usize))
}

impl Family<Cpu, GemmProblem> for MatrixMultiply {
    type Config = &'static str;

    fn name(&self) -> &str {
        "matrixmultiply"
    }

    fn offers(&self, _: &Cpu, problem: &GemmProblem) -> Vec<Offer<&'static str>> {
        let Some(tiling) = portable_tiling(problem).filter(|_| problem.k > 0) else { return Vec::new() };
        let ([m, n], k) = ([problem.m, problem.n].map(|length| length as usize), problem.k as f64);
        let (rows, cols) = (m.min(SIDE), n.min(SIDE));
        let task = 5000.0 + 0.75 * tiling.cycles(rows, cols, k, 1.0) + 2.0 * k * (rows + cols) as f64;
        let tasks = problem.count() as usize * m.div_ceil(SIDE) * n.div_ceil(SIDE);
        vec![Offer { rank: rank_of(task * tasks.div_ceil(threads::count()) as f64), config: "" }]
    }

    fn prepare(
        &self,
        _: &Cpu,
        request: &Request<'_, GemmProblem>,
        _: &str,
    ) -> Result<Box<dyn Kernel<Cpu, GemmProblem>>> {
        let tiling = portable_tiling(request.problem).expect("the problem was offered");
        Ok(Box::new(Prepared(request.problem.product, Outlet::new(&tiling, request.problem))))
    }
}

impl Kernel<Cpu, GemmProblem> for Prepared {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &ProductArgs) -> Result<()> {
        let (Self(product, outlet), shared) = (self, Shared::new(args));
        let [m, n, k] = [product.m, product.n, product.k].map(|length| length as usize);
        let (across, size) = (n.div_ceil(SIDE), product.dtype.size());
        let tiles = m.div_ceil(SIDE) * across;
        scratch::get()?;
        parallel_for(threads::count(), product.count() as usize * tiles, |task| {
            let (row, col) = (task % tiles / across * SIDE, task % across * SIDE);
            let (rows, cols) = (SIDE.min(m - row), SIDE.min(n - col));
            let sums = Matrix::rows(scratch::get().expect("every member has its memory"), product.dtype, SIDE * size);
            macro_rules! multiply {
                ($gemm:ident, $a:expr, $b:expr) => {{
                    let ([a, b, c], size) = ([$a, $b, sums], size as isize);
                    matrixmultiply::$gemm(
                        rows,
                        k,
                        cols,
                        1.0,
                        a.at.cast(),
                        a.row / size,
                        a.col / size,
                        b.at.cast(),
                        b.row / size,
                        b.col / size,
                        0.0,
                        c.at.cast(),
                        c.row / size,
                        1,
                    )
                }};
            }
            // SAFETY: the caller vouches for the arguments, each task has its own tile, and two fit in scratch memory.
            unsafe {
                let Operands { a, b, epilogue } = Operands::new(product, shared.get(), entry(product, task / tiles));
                match product.dtype {
                    DType::F32 => multiply!(sgemm, a.from(row, 0), b.from(0, col)),
                    _ => multiply!(dgemm, a.from(row, 0), b.from(0, col)),
                }
                outlet.finish(&epilogue.from(row, col), sums, [rows, cols], sums.from(SIDE, 0).at);
            }
        });
        Ok(())
    }
}
