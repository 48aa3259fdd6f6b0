//! The products as the contract writes them: one element at a time, in f64.

use std::ffi::c_void;

use polygemm_core::{
    DType, Element, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{BsrProblem, GemmProblem, Input, Layout, Op, Product, ProductArgs, Scale},
    rank, with_element,
};

use crate::{Cpu, kernels::activate};

pub(crate) fn register(registry: &mut Registry<Cpu>) {
    registry.add::<GemmProblem>(Reference);
    registry.add::<BsrProblem>(Reference);
}

struct Reference;

/// The most terms of a problem that it is offered for. They take some tens of milliseconds.
const MOST_TERMS: f64 = (1 << 22) as f64;

fn offers(product: &Product, terms_of_a_sum: f64) -> Vec<Offer<&'static str>> {
    let terms = (product.count() * product.m * product.n) as f64 * terms_of_a_sum.max(1.0);
    Vec::from_iter((terms <= MOST_TERMS).then_some(Offer { rank: rank::REFERENCE, config: "" }))
}

/// A product whose A is a grid of blocks. A dense A is one block.
struct Prepared {
    product: Product,
    block: [i64; 2],
    sparse: Option<(Vec<u32>, Vec<u32>)>,
}

impl Family<Cpu, GemmProblem> for Reference {
    type Config = &'static str;

    fn name(&self) -> &str {
        "reference"
    }

    fn offers(&self, _: &Cpu, problem: &GemmProblem) -> Vec<Offer<&'static str>> {
        offers(problem, problem.k as f64)
    }

    fn prepare(
        &self,
        _: &Cpu,
        request: &Request<'_, GemmProblem>,
        _: &str,
    ) -> Result<Box<dyn Kernel<Cpu, GemmProblem>>> {
        let product = request.problem.product;
        Ok(Box::new(Prepared { product, block: [product.m as i64, product.k as i64], sparse: None }))
    }
}

impl Family<Cpu, BsrProblem> for Reference {
    type Config = &'static str;

    fn name(&self) -> &str {
        "reference-bsr"
    }

    fn offers(&self, _: &Cpu, problem: &BsrProblem) -> Vec<Offer<&'static str>> {
        offers(problem, problem.k as f64 * problem.density())
    }

    fn prepare(&self, _: &Cpu, request: &Request<'_, BsrProblem>, _: &str) -> Result<Box<dyn Kernel<Cpu, BsrProblem>>> {
        // SAFETY: requests come through the table.
        let (problem, (crow, col)) = (request.problem, unsafe { request.indices() });
        let block = [problem.block_m.into(), problem.block_k.into()];
        Ok(Box::new(Prepared { product: problem.product, block, sparse: Some((crow.to_vec(), col.to_vec())) }))
    }
}

unsafe fn element<T>(base: *const c_void, layout: &Layout, entry: [i64; 2], i: i64, j: i64) -> *mut T {
    // SAFETY: the caller names an element of the operand.
    unsafe {
        let matrix = if layout.indirect != 0 { *base.cast::<*const c_void>().offset(entry[1] as isize) } else { base };
        let offset = entry[0] * layout.batch[0] + entry[1] * layout.batch[1] + i * layout.row + j * layout.col;
        matrix.cast::<T>().cast_mut().offset(offset as isize)
    }
}

unsafe fn load(dtype: DType, base: *const c_void, layout: &Layout, entry: [i64; 2], i: i64, j: i64) -> f64 {
    // SAFETY: the caller names an element of the operand.
    with_element!(dtype, T => unsafe { *element::<T>(base, layout, entry, i, j) }.to_f64())
}

unsafe fn factor(base: *const c_void, scale: &Scale, entry: [i64; 2], index: i64) -> f64 {
    let layout = Layout { col: scale.stride, batch: scale.batch, ..Layout::default() };
    // SAFETY: the caller names an element of the vector.
    if scale.present == 0 { 1.0 } else { unsafe { load(scale.dtype, base, &layout, entry, 0, index) } }
}

impl Prepared {
    unsafe fn sum(&self, args: &ProductArgs, entry: [i64; 2], i: i64, j: i64) -> f64 {
        let (Product { dtype, a, b, .. }, [block_m, block_k]) = (&self.product, self.block);
        // SAFETY: the caller names an element of the output, so these are elements of A and B.
        let block_sum = |a_entry: [i64; 2], column: i64| unsafe {
            let term = |k| {
                load(*dtype, args.a, a, a_entry, i % block_m, k)
                    * load(*dtype, args.b, b, entry, column * block_k + k, j)
            };
            (0..block_k).map(term).fold(0.0, |sum, term| sum + term)
        };
        let Some((crow, col)) = &self.sparse else { return block_sum(entry, 0) };
        let row = (i / block_m) as usize;
        (crow[row]..crow[row + 1])
            .fold(0.0, |sum, block| sum + block_sum([0, block.into()], col[block as usize].into()))
    }

    unsafe fn compute(&self, args: &ProductArgs, entry: [i64; 2], i: i64, j: i64) {
        let Product { dtype, out, .. } = &self.product;
        // SAFETY: the caller names an element of the output, so these are elements of the operands.
        unsafe {
            let sum = self.sum(args, entry, i, j);
            let sum = if *dtype == DType::I8 { f64::from(sum as i64 as i32) } else { sum };
            let input = if out.input == Input::None {
                0.0
            } else {
                load(out.dtype, args.input, &out.input_layout, entry, i, j)
            };
            let value = if out.dtype == DType::I32 {
                f64::from(
                    (args.alpha as i32)
                        .wrapping_mul(sum as i32)
                        .wrapping_add((args.beta as i32).wrapping_mul(input as i32)),
                )
            } else {
                args.alpha * factor(args.left, &out.left, entry, i) * factor(args.right, &out.right, entry, j) * sum
                    + args.beta * input
            };
            with_element!(out.dtype, T => *element::<T>(args.out, &out.layout, entry, i, j) = <T as Element>::from_f64(activate(out.activation, value)));
        }
    }
}

impl<O: Op<Args = ProductArgs>> Kernel<Cpu, O> for Prepared {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &ProductArgs) -> Result<()> {
        let Product { m, n, batch: [_, inner], .. } = self.product;
        for index in 0..self.product.count() {
            for (i, j) in (0..m as i64).flat_map(|i| (0..n as i64).map(move |j| (i, j))) {
                // SAFETY: the entry and the position are inside the problem.
                unsafe { self.compute(args, [(index / inner) as i64, (index % inner) as i64], i, j) };
            }
        }
        Ok(())
    }
}
