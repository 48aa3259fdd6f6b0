//! The mock's products.

use std::{
    ffi::c_void,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use polygemm::{
    Activation, DType, Element,
    backend::{
        Request,
        ops::{BsrProblem, GemmProblem, Input, Layout, Product, ProductArgs, Scale},
    },
    bf16, with_element,
};

use super::{Compute, Computed, Flaw};

struct Job {
    product: Product,
    /// For each row of A, each of its terms: the batch entry, row and column in A, and the row of B.
    terms: Vec<Vec<([u64; 3], u64)>>,
    sparse: bool,
    flaw: Flaw,
}

impl Job {
    fn compute(self) -> Arc<dyn Fn(&ProductArgs) + Send + Sync> {
        // SAFETY: the host passes operands that fit the problem.
        Arc::new(move |args| unsafe { self.run(args) })
    }
}

impl Computed for GemmProblem {
    fn prepare(request: &Request<'_, Self>, flaw: Flaw) -> Compute<Self> {
        let product = request.problem.product;
        let terms = (0..product.m).map(|i| (0..product.k).map(|k| ([0, i, k], k)).collect()).collect();
        Job { product, terms, sparse: false, flaw }.compute()
    }
}

impl Computed for BsrProblem {
    fn prepare(request: &Request<'_, Self>, flaw: Flaw) -> Compute<Self> {
        // SAFETY: the request came through the table.
        let (problem, (crow, col)) = (request.problem, unsafe { request.indices() });
        let (rows, cols) = (u64::from(problem.block_m), u64::from(problem.block_k));
        let row = |i: u64| {
            let [start, end] = [0, 1].map(|side| crow[(i / rows) as usize + side] as usize);
            let blocks = (start..end)
                .filter(|&block| flaw != Flaw::SkipsRepeatedColumns || !col[start..block].contains(&col[block]));
            blocks
                .flat_map(|block| {
                    (0..cols).map(move |k| ([block as u64, i % rows, k], u64::from(col[block]) * cols + k))
                })
                .collect()
        };
        Job { product: problem.product, terms: (0..problem.m).map(row).collect(), sparse: true, flaw }.compute()
    }
}

/// The error function, by Simpson's rule.
fn erf(x: f64) -> f64 {
    let (x, weight) = (x.clamp(-6.0, 6.0), |step: i32| if step % 400 == 0 { 1.0 } else { f64::from(2 + step % 2 * 2) });
    let area: f64 = (0..=400).map(|step| weight(step) * (-(x * f64::from(step) / 400.0).powi(2)).exp()).sum();
    area * x / 1200.0 * std::f64::consts::FRAC_2_SQRT_PI
}

impl Job {
    unsafe fn address(&self, base: *const c_void, dtype: DType, layout: &Layout, [entry, i, j]: [u64; 3]) -> *mut u8 {
        let (outer, inner) = if self.sparse && std::ptr::eq(layout, &self.product.a) {
            (0, entry)
        } else {
            (entry / self.product.batch[1], entry % self.product.batch[1])
        };
        // SAFETY: a pointer array has an address for each entry.
        let listed = |entry: u64| unsafe { base.cast::<*mut u8>().add(entry as usize).read() };
        let matrix = match (layout.indirect, self.flaw) {
            (0, Flaw::AssumesAlignment) => base.cast::<u8>().cast_mut().map_addr(|address| address & !3),
            (0, _) => base.cast::<u8>().cast_mut(),
            (_, Flaw::AssumesEvenLists) if inner > 1 => listed(inner - 1),
            _ => listed(inner),
        };
        let steps = [(outer, layout.batch[0]), (inner, layout.batch[1]), (i, layout.row), (j, layout.col)];
        let offset = steps.iter().map(|&(index, stride)| index as i64 * stride).sum::<i64>() * dtype.size() as i64;
        matrix.wrapping_offset(if self.flaw == Flaw::WrapsOffsets { offset as i32 as isize } else { offset as isize })
    }

    unsafe fn read(&self, base: *const c_void, dtype: DType, layout: &Layout, at: [u64; 3]) -> f64 {
        // SAFETY: the caller names an element, unless the flaw is that it does not.
        with_element!(dtype, T => unsafe { self.address(base, dtype, layout, at).cast::<T>().read_volatile() }.to_f64())
    }

    unsafe fn sum(&self, args: &ProductArgs, [entry, i, j]: [u64; 3]) -> f64 {
        let (Product { dtype, a, b, k, .. }, flaw) = (&self.product, self.flaw);
        let (mut sum, mut pair) = (0.0f64, 0.0);
        // SAFETY: the caller names an element of the output.
        unsafe {
            for (index, &([block, row, col], b_row)) in self.terms[i as usize].iter().enumerate() {
                let mut left = self.read(args.a, *dtype, a, [if self.sparse { block } else { entry }, row, col]);
                let subnormal = *dtype == DType::Bf16 && (left as f32).is_subnormal();
                match flaw {
                    Flaw::UsesTf32 => left = f32::from_bits((left as f32).to_bits() & !0x1fff).into(),
                    Flaw::FlushesSubnormals if subnormal => left = 0.0,
                    Flaw::NegatesSubnormals if subnormal => left = -left,
                    _ => {}
                }
                let term = left * self.read(args.b, *dtype, b, [entry, b_row, j]);
                let before = std::mem::replace(&mut pair, term);
                sum = match flaw {
                    Flaw::DropsOneTerm if index == 2048 => sum,
                    Flaw::HalvesPartialSums if index == 1024 => f64::from(bf16::from_f64(sum)) + term,
                    Flaw::TruncatesSums => f64::from_bits((sum + term).to_bits() >> 29 << 29),
                    Flaw::SumsF64InF32 => ((sum + term) as f32).into(),
                    Flaw::SaturatesPairs if index % 2 == 1 => sum - before + (before + term).min(32767.0),
                    _ => sum + term,
                };
            }
            match flaw {
                Flaw::ReadsPastEnd => _ = self.read(args.a, *dtype, a, [entry, i, *k]),
                Flaw::MultipliesAbsentBlocks => {
                    (0..*k).for_each(|row| sum += 0.0 * self.read(args.b, *dtype, b, [entry, row, j]))
                }
                _ => {}
            }
        }
        sum
    }

    fn activate(&self, x: f64) -> f64 {
        let logistic = |t: f64| x / (1.0 + (-t).exp());
        match (self.product.out.activation, self.flaw) {
            (Activation::None, _) => x,
            (Activation::Relu, Flaw::ReluDropsNan) => x.max(0.0),
            (Activation::Relu, _) => x.clamp(0.0, f64::INFINITY),
            (Activation::Silu, _) => logistic(x),
            (Activation::GeluTanh, _) | (_, Flaw::SwapsGelus) => {
                logistic((8.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3)))
            }
            (Activation::Gelu, _) => (x + x * erf(x / 2f64.sqrt())) / 2.0,
        }
    }

    unsafe fn element(&self, args: &ProductArgs, at @ [entry, i, j]: [u64; 3], launch: u64) -> f64 {
        let out = &self.product.out;
        // SAFETY: the caller names an element of the output.
        unsafe {
            let scale = |base, &Scale { present, dtype, stride, batch }: &Scale, index| {
                let layout = Layout { row: stride, batch, ..Layout::default() };
                if present == 1 { self.read(base, dtype, &layout, [entry, index, 0]) } else { 1.0 }
            };
            let mut x =
                self.sum(args, at) * args.alpha * scale(args.left, &out.left, i) * scale(args.right, &out.right, j);
            match self.flaw {
                Flaw::RoundsTwice => x = with_element!(out.dtype, T => T::from_f64(x).to_f64()),
                Flaw::ReadsOldOutput => x += 0.0 * self.read(args.out, out.dtype, &out.layout, at),
                Flaw::Wanders => x *= 1.0 + (launch % 2) as f64 * f64::from(f32::EPSILON),
                _ => {}
            }
            if out.input != Input::None {
                x += args.beta * self.read(args.input, out.dtype, &out.input_layout, at);
            }
            self.activate(if out.dtype == DType::I32 { (x as i64 as i32).into() } else { x })
        }
    }

    unsafe fn run(&self, args: &ProductArgs) {
        static LAUNCHES: AtomicU64 = AtomicU64::new(0);
        let (Product { m, n, dtype, a, out, .. }, flaw) = (&self.product, self.flaw);
        let launch = LAUNCHES.fetch_add((flaw == Flaw::Wanders).into(), Ordering::Relaxed);
        let count = self.product.count().min(if flaw == Flaw::CapsBatch { 65535 } else { u64::MAX });
        let cols = n - u64::from(flaw == Flaw::SkipsEdgeColumn && n % 128 == 1);
        // SAFETY: every access is inside an operand, or inside its guard band.
        unsafe {
            let write = |at, value| {
                with_element!(out.dtype, T => self.address(args.out, out.dtype, &out.layout, at).cast::<T>().write(T::from_f64(value)));
            };
            for at in (0..count * m * cols).map(|index| [index / cols / m, index / cols % m, index % cols]) {
                write(at, self.element(args, at, launch));
            }
            match flaw {
                Flaw::WritesPastRow => write([0, 0, *n], 0.0),
                Flaw::WritesToA => *self.address(args.a, *dtype, a, [0; 3]) = 1,
                _ => {}
            }
        }
    }
}
