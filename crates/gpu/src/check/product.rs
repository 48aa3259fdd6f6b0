//! Miniatures of dense and block-sparse products.

use std::{
    ptr,
    sync::atomic::{AtomicU64, Ordering},
};

use polygemm_core::{
    Kernel, Result,
    ops::{
        Activation, BsrProblem, BsrStructure, GemmProblem, GemmStructure, Input, Layout, Op, Product, ProductArgs,
        Scale, size_tag,
    },
};

use super::{
    Checkable, Mistake, Prepare,
    operand::{Numbers, Operand, resize, restride, restride_matrix},
};
use crate::{Driver, Gpu};

/// A stretched output passes the edge of the largest tile, and a stretched sum takes several steps.
const SIDE: u64 = 256;
const TERMS: u64 = 64;
/// Alpha and beta keep every result zero or far from it, where all activations agree with ReLU.
const ALPHA: f64 = 64.0;
const BETA: f64 = -128.0;

fn shape(product: &Product, rows: u64, cols: u64) -> [u64; 4] {
    [product.batch[0], product.batch[1], rows, cols]
}

/// The product at new sizes. A's layout is left to the caller.
fn resized(product: &Product, m: u64, k: u64, stretched: bool) -> Product {
    let batch = product.batch.map(|length| length.min(2));
    let mut new = Product { m, n: resize(product.n, SIDE, stretched), k, batch, ..*product };
    let (b_shape, out_shape) = (shape(&new, k, new.n), shape(&new, m, new.n));
    restride_matrix(&mut new.b, b_shape);
    restride_matrix(&mut new.out.layout, out_shape);
    restride_matrix(&mut new.out.input_layout, out_shape);
    for (Scale { stride, batch: [outer, inner], .. }, length) in [(&mut new.out.left, m), (&mut new.out.right, new.n)] {
        restride([(stride, length), (inner, batch[1]), (outer, batch[0])]);
    }
    new
}

fn variety(product: &Product) -> String {
    let Product { dtype, a, b, out, .. } = product;
    let contiguous = [a, b, &out.layout].map(|layout| (layout.row == 1, layout.col == 1));
    let form = (product.k > 0, product.count() > 1, product.is_indirect());
    format!("{dtype} {} {contiguous:?} {form:?} {:?}", out.dtype, out.input)
}

/// Adds the product of two packed row-major matrices to `sums`, whose rows have `n` elements.
fn accumulate(sums: &mut [f32], a: &[f32], b: &[f32], n: usize) {
    for (sums, a) in sums.chunks_exact_mut(n).zip(a.chunks_exact((b.len() / n).max(1))) {
        for (&a, b) in a.iter().zip(b.chunks_exact(n)).filter(|(a, _)| **a != 0.0) {
            sums.iter_mut().zip(b).for_each(|(sum, b)| *sum += a * b);
        }
    }
}

/// Runs a product whose A has `a_shape`. `multiply` gets the sums and B of one entry of the batch, and all of A.
fn solve<D: Driver, O: Op<Args = ProductArgs>>(
    gpu: &Gpu<D>,
    kernel: &dyn Kernel<Gpu<D>, O>,
    product: &Product,
    a_shape: [u64; 4],
    multiply: impl Fn(usize, &mut [f32], &[f32], &[f32]),
) -> Result<Mistake> {
    let (Product { dtype, m, n, k, out, .. }, mut numbers) = (*product, Numbers::new());
    let mut random = |dtype, shape, layout: &Layout| Operand::new(dtype, shape, layout).filled(|_| numbers.within(2));
    let (a, b) = (random(dtype, a_shape, &product.a), random(dtype, shape(product, k, n), &product.b));
    let input = (out.input != Input::None).then(|| random(out.dtype, shape(product, m, n), &out.input_layout));
    let [left, right] = [(out.left, m), (out.right, n)].map(|(scale, length)| {
        let layout = Layout { col: scale.stride, batch: scale.batch, ..Layout::default() };
        (scale.present != 0).then(|| random(scale.dtype, shape(product, 1, length), &layout))
    });
    let before = match &input {
        Some(input) if out.input == Input::Out => input.clone(),
        _ => Operand::new(out.dtype, shape(product, m, n), &out.layout),
    };

    let (a_values, b_values, b_size) = (a.values(), b.values(), (k * n) as usize);
    let mut sums = vec![0.0; (product.count() * m * n) as usize];
    for (entry, sums) in sums.chunks_exact_mut((m * n) as usize).enumerate() {
        multiply(entry, sums, &a_values, &b_values[entry * b_size..][..b_size]);
    }
    let mut sums = sums.into_iter();
    let expected = before.clone().filled(|at @ [outer, inner, row, col]| {
        let scale =
            |vector: &Option<Operand>, i| vector.as_ref().map_or(1.0, |vector| vector.get([outer, inner, 0, i]));
        let product = ALPHA * scale(&left, row) * scale(&right, col) * f64::from(sums.next().unwrap_or_default());
        let value = product + input.as_ref().map_or(0.0, |input| BETA * input.get(at));
        if out.activation == Activation::None { value } else { value.max(0.0) }
    });

    let upload = |operand: Option<&Operand>| operand.map(|operand| operand.upload(gpu)).transpose();
    let (a, b, result) = (a.upload(gpu)?, b.upload(gpu)?, before.upload(gpu)?);
    let separate = input.as_ref().filter(|_| out.input == Input::Separate);
    let optional = [upload(separate)?, upload(left.as_ref())?, upload(right.as_ref())?];
    let [separate, left, right] =
        optional.each_ref().map(|held| held.as_ref().map_or(ptr::null_mut(), |it| it.argument));
    let args = ProductArgs {
        size: size_tag::<ProductArgs>(),
        a: a.argument,
        b: b.argument,
        input: if out.input == Input::Out { result.argument } else { separate },
        left,
        right,
        out: result.argument,
        alpha: ALPHA,
        beta: if input.is_some() { BETA } else { 0.0 },
    };
    // SAFETY: the operands fit the problem, and outlive the wait.
    gpu.on_private_stream(|stream| unsafe { kernel.launch(gpu, stream, &args) })?;
    Ok(expected.compare(gpu, &result)?.map(|mistake| format!("for {product}, {mistake}")))
}

impl Checkable for GemmProblem {
    fn miniature(&self, stretched: bool) -> Self {
        let (m, k) = (resize(self.m, SIDE, stretched), resize(self.k, TERMS, stretched));
        let mut product = resized(self, m, k, stretched);
        let a_shape = shape(&product, m, k);
        restride_matrix(&mut product.a, a_shape);
        Self::new(product)
    }

    fn variety(&self) -> String {
        variety(self)
    }

    fn solve<D: Driver>(&self, gpu: &Gpu<D>, prepare: Prepare<'_, D, Self>) -> Result<Option<Mistake>> {
        let Some(kernel) = prepare(self, &GemmStructure::NONE)? else { return Ok(None) };
        let (a_size, n) = ((self.m * self.k) as usize, self.n as usize);
        let multiply =
            |entry, sums: &mut [f32], a: &[f32], b: &[f32]| accumulate(sums, &a[entry * a_size..][..a_size], b, n);
        solve(gpu, &*kernel, self, shape(self, self.m, self.k), multiply).map(Some)
    }
}

/// The row starts and block columns of a sparse miniature: rows of two blocks, none and one, in turn and unsorted.
fn indices(block_rows: u64, block_cols: u64) -> (Vec<u32>, Vec<u32>) {
    let (mut crow, mut col) = (vec![0], Vec::new());
    for row in 0..block_rows {
        col.extend([row + 2, row].iter().take([2, 0, 1][row as usize % 3]).map(|at| (at % block_cols) as u32));
        crow.push(col.len() as u32);
    }
    (crow, col)
}

impl Checkable for BsrProblem {
    fn miniature(&self, stretched: bool) -> Self {
        let [block_m, block_k] = [self.block_m, self.block_k].map(|side| resize(side.into(), SIDE / 2, false));
        let [block_rows, block_cols] = [(SIDE / block_m).max(3), (TERMS / block_k).max(3)];
        let blocks = indices(block_rows, block_cols).1.len() as u32;
        let mut product = resized(self, block_rows * block_m, block_cols * block_k, stretched);
        // A single block has no stride to the next.
        if self.blocks == 1 {
            product.a.batch[1] = 1 << 62;
        }
        restride_matrix(&mut product.a, [1, blocks.into(), block_m, block_k]);
        Self { block_m: block_m as u32, block_k: block_k as u32, blocks, longest_row: 2, repeats: 0, product, ..*self }
    }

    fn variety(&self) -> String {
        format!("{}x{} {}", self.block_m, self.block_k, variety(self))
    }

    fn solve<D: Driver>(&self, gpu: &Gpu<D>, prepare: Prepare<'_, D, Self>) -> Result<Option<Mistake>> {
        // The host numbers its structures upwards, so these never meet them.
        static NEXT_ID: AtomicU64 = AtomicU64::new(u64::MAX);
        let (id, (crow, col)) =
            (NEXT_ID.fetch_sub(1, Ordering::Relaxed), indices(self.block_rows(), self.block_cols()));
        let structure = BsrStructure { size: size_tag::<BsrStructure>(), id, crow: crow.as_ptr(), col: col.as_ptr() };
        let Some(kernel) = prepare(self, &structure)? else { return Ok(None) };
        let (rows, terms, n) = (self.block_m as usize, self.block_k as usize, self.n as usize);
        let multiply = |_, sums: &mut [f32], values: &[f32], b: &[f32]| {
            for (sums, ends) in sums.chunks_exact_mut(rows * n).zip(crow.windows(2)) {
                for block in ends[0] as usize..ends[1] as usize {
                    let b = &b[col[block] as usize * terms * n..][..terms * n];
                    accumulate(sums, &values[block * rows * terms..][..rows * terms], b, n);
                }
            }
        };
        solve(gpu, &*kernel, self, [1, self.blocks.into(), rows as u64, terms as u64], multiply).map(Some)
    }
}
