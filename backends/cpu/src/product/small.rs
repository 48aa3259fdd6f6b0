//! Products that fit in the first-level cache, alone or in a batch: no blocking, and as little else as can be.

use std::{ops::Range, ptr};

use polygemm_core::{
    Result,
    ops::{Product, ProductArgs},
};

use super::{
    blocking::{Shape, worth},
    operands::{Operands, Outlet, Shared, entry},
    pattern::DENSE,
    tiling::Tiling,
};
use crate::{
    kernels::{Engine, Matrix, Pack, Places, Run, Store, Sweep, TileKernel},
    simd::LINE,
    threads::{parallel_for, scratch},
};

/// The most words of any one matrix.
const MOST_WORDS: u64 = 8192;
/// Bytes of scratch memory that the products of a group share, so that it stays in the first-level cache.
const GROUP_BYTES: usize = 8192;

/// A batch of small products that is ready to run.
pub(super) struct Small {
    product: Product,
    tiling: Tiling,
    outlet: Outlet,
    /// The kernel, if one tile covers a product.
    single: Option<TileKernel>,
    /// Bytes of one product's packed A, packed B and sums. Zero stands for one that is used where it is.
    a_bytes: usize,
    b_bytes: usize,
    sums_bytes: usize,
    /// The most products that are packed together, and the products of a task.
    group: usize,
    per_task: usize,
    threads: usize,
    pub(super) cycles: f64,
}

impl Small {
    /// The plan for a dense product, if it is small.
    pub(super) fn new(engine: &'static Engine, shape: &Shape) -> Option<Self> {
        let product @ Product { m, n, k, .. } = shape.product;
        let words = k.div_ceil(engine.terms as u64);
        if [m * words, words * n, m * n].iter().any(|&size| size > MOST_WORDS) {
            return None;
        }
        let ([m, n, k], word, count) =
            ([m, n, k].map(|length| length as usize), engine.word(), product.count() as usize);
        let tiling = Tiling::best(engine, false, m, n);
        let outlet = Outlet::new(&tiling, &product);
        let lines = |wanted: bool, bytes: usize| if wanted { bytes.next_multiple_of(LINE) } else { 0 };
        let a_bytes = lines(!shape.a_is_words(engine), m * tiling.depth(k) * word);
        let b_bytes =
            lines(!shape.b_is_words(engine), n.next_multiple_of(tiling.width) * tiling.packed_depth(k) * word);
        let sums_bytes = lines(!outlet.in_place, m * outlet.sums_pitch(n));
        let single = (n <= tiling.width && m <= tiling.height(n)).then(|| tiling.kernel(m, n).1);

        let packing = |bytes: usize, lines: usize, contiguous, across| {
            if bytes == 0 { 0.0 } else { 20.0 + tiling.packing_cycles(lines as f64, k as f64, contiguous, across) }
        };
        let each = tiling.cycles(m, n, k.next_multiple_of(engine.granule * engine.terms) as f64, 1.0)
            + packing(a_bytes, m, shape.a_contiguous(), false)
            + packing(b_bytes, n, shape.b_contiguous(), true)
            + outlet.cycles(&tiling, m as f64, n as f64)
            + ((m + n) * k * engine.input.size()) as f64 / 40.0;
        let (threads, handover) = worth(each * count as f64);
        let (threads, setup) = (threads.min(count), if engine.granule > 1 { 300.0 } else { 0.0 });
        let cycles = setup + each * count.div_ceil(threads) as f64 + if threads > 1 { handover } else { 0.0 };
        let group = if product.is_indirect() {
            1
        } else {
            GROUP_BYTES.checked_div(a_bytes + b_bytes + sums_bytes).unwrap_or(count).max(1)
        };
        let per_task = if threads > 1 { count.div_ceil(16 * threads) } else { count };
        Some(Self { product, tiling, outlet, single, a_bytes, b_bytes, sums_bytes, group, per_task, threads, cycles })
    }

    /// # Safety
    ///
    /// The arguments are valid for the plan's product.
    #[inline]
    pub(super) unsafe fn run(&self, args: &ProductArgs) -> Result<()> {
        let count = self.product.count() as usize;
        let memory =
            || if self.a_bytes | self.b_bytes | self.sums_bytes == 0 { Ok(ptr::null_mut()) } else { scratch::get() };
        let (scratch, shared) = (memory()?, Shared::new(args));
        // SAFETY: the caller vouches for the arguments, and each task has its own products.
        unsafe {
            if self.threads == 1 {
                self.run_range(args, 0..count, scratch);
                return Ok(());
            }
            parallel_for(self.threads, count.div_ceil(self.per_task), |task| {
                let (first, scratch) = (task * self.per_task, memory().expect("every member has its memory"));
                self.run_range(shared.get(), first..count.min(first + self.per_task), scratch);
            });
        }
        Ok(())
    }

    unsafe fn run_range(&self, args: &ProductArgs, mut range: Range<usize>, scratch: *mut u8) {
        self.tiling.engine.with_registers(|| {
            while !range.is_empty() {
                let first @ [_, inner] = entry(&self.product, range.start);
                let count = self.group.min(range.len()).min(self.product.batch[1] as usize - inner);
                // SAFETY: the products are in the caller's range.
                unsafe { self.run_group(args, first, count, scratch) };
                range.start += count;
            }
        });
    }

    /// Runs `count` products that follow each other on the inner batch axis.
    #[inline(always)]
    unsafe fn run_group(&self, args: &ProductArgs, first: [usize; 2], count: usize, scratch: *mut u8) {
        let Self { product, tiling, outlet, a_bytes, b_bytes, sums_bytes, .. } = self;
        let ([m, n, k], engine) = ([product.m, product.n, product.k].map(|length| length as usize), tiling.engine);
        let (word, depth, width) = (engine.word(), tiling.depth(k), tiling.width as isize);
        let [a_next, b_next] =
            [&product.a, &product.b].map(|layout| layout.batch[1] as isize * engine.input.size() as isize);
        let [input_next, out_next] = [&product.out.input_layout, &product.out.layout]
            .map(|layout| layout.batch[1] as isize * product.out.dtype.size() as isize);
        // SAFETY: the caller vouches for the products, and the scratch memory has room for a group.
        unsafe {
            let Operands { mut a, mut b, epilogue } = Operands::new(product, args, first);
            let mut next = Places { a: a_next, b: b_next, carry: input_next, out: out_next };
            let (mut a_step, mut b_panel) = (a.col * engine.terms as isize, b.col * width);
            if *a_bytes > 0 {
                let job = Pack::new(a, [m, k], depth, scratch, depth * word);
                (engine.pack_along)(&Pack { count, from_next: a_next, to_next: *a_bytes, ..job });
                (a, a_step, next.a) = (Matrix::rows(job.to, engine.sum, job.to_row), word as isize, *a_bytes as isize);
            }
            if *b_bytes > 0 {
                let to = scratch.add(count * a_bytes);
                let job = Pack::new(b.transposed(), [n, k], tiling.packed_depth(k), to, tiling.width * word);
                let to_panel = job.words * job.to_row;
                (engine.pack_across)(&Pack {
                    count,
                    from_next: b_next,
                    to_next: *b_bytes,
                    to_panel,
                    bias: engine.bias,
                    ..job
                });
                (b, b_panel, next.b) = (Matrix::rows(to, engine.sum, job.to_row), to_panel as isize, *b_bytes as isize);
            }
            let (store, mut carry, mut out) = (outlet.store(&epilogue), epilogue.input, epilogue.out);
            if store.is_none() {
                let sums = Matrix::rows(scratch.add(count * (a_bytes + b_bytes)), engine.sum, outlet.sums_pitch(n));
                (carry, out, next.carry, next.out) = (Matrix::ABSENT, sums, 0, *sums_bytes as isize);
            }
            let sweep = Sweep {
                down: Places { a: a.row, b: 0, carry: carry.row, out: out.row },
                a_step,
                b_step: b.row,
                depth,
                segments: DENSE,
                a_block: 0,
                a_position: 0,
                b_block: 0,
                b_ahead: next.b,
                store: store.unwrap_or(Store::SUMS),
            };
            let at = Places { a: a.at, b: b.at, carry: carry.at, out: out.at };
            if let Some(kernel) = self.single {
                kernel(&sweep, &Run { first: at, step: &next, count, rows: m, cols: n });
            } else {
                let right = Places { a: 0, b: b_panel, carry: carry.col * width, out: out.col * width };
                (0..count).for_each(|index| tiling.cover(&sweep, at.advanced(&next, index), &right, [m, n]));
            }
            if store.is_none() {
                for index in 0..count {
                    let epilogue = Operands::new(product, args, [first[0], first[1] + index]).epilogue;
                    let sums = Matrix { at: out.at.add(index * sums_bytes), ..out };
                    outlet.finish(&epilogue, sums, [m, n], out.at.add(count * sums_bytes));
                }
            }
        }
    }
}
