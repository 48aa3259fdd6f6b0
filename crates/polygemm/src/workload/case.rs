//! A problem on a device, as a call that can be planned without any operands.

use std::ptr;

use polygemm_core::{
    DType, Error, Result,
    ops::{self, Input, Layout, MAX_ALIGN, Scale},
};

use super::{
    Blocks, Problem,
    operand::{MAX_SPAN, Placement},
};
use crate::{
    BatchedGemm, BsrAddmm, BsrPattern, CacheLookup, Call, Device, MatList, MatListMut, MatRef, Plan, Product, Stream,
    call::{Lower, Visitor},
    workload,
};

/// An operand's place among a call's. A lookup's keys are A, and its tags are B.
pub(super) const A: usize = 0;
pub(super) const B: usize = 1;
pub(super) const OUT: usize = 2;
pub(super) const INPUT: usize = 3;
pub(super) const LEFT: usize = 4;
pub(super) const RIGHT: usize = 5;

/// For each operand, the address of its first element or of its pointer array.
pub(super) type Pointers = [*mut u8; 6];

/// The most blocks, and block rows, that are made up.
const MAX_BLOCKS: u64 = 1 << 26;

/// A problem on a stream. It takes no device memory, and many threads can make its plans at once.
#[derive(Clone, Debug)]
pub struct Case {
    pub(super) stream: Stream,
    pub(super) problem: Problem,
    pub(super) pattern: Option<BsrPattern>,
    pub(super) placements: [Option<Placement>; 6],
}

/// A call of any op that a workload holds.
pub(super) enum AnyCall<'a> {
    Dense(&'a BatchedGemm<'a>),
    Sparse(&'a BsrAddmm<'a>),
    Lookup(&'a CacheLookup<'a>),
}

impl Lower for AnyCall<'_> {
    fn lower<V: Visitor>(&self, stream: &Stream, visitor: V) -> Result<V::Output> {
        match self {
            Self::Dense(call) => call.lower(stream, visitor),
            Self::Sparse(call) => call.lower(stream, visitor),
            Self::Lookup(call) => call.lower(stream, visitor),
        }
    }
}

impl Case {
    /// Lays out a problem's operands and, if it is sparse, places its blocks. An invalid problem is refused.
    pub fn new(stream: &Stream, problem: Problem) -> Result<Self> {
        let mut case = Self { stream: stream.clone(), problem, pattern: None, placements: [None; 6] };
        let vector = |col, batch| Layout { row: 0, col, batch, align: MAX_ALIGN, indirect: 0 };
        let operands = match &problem {
            Problem::Lookup(lookup) => vec![
                Some((lookup.key_type, [1, 1, 1, lookup.queries], vector(lookup.key_stride, [0, 0]))),
                Some((DType::I64, [1, 1, lookup.sets.into(), lookup.ways.into()], lookup.tags)),
                Some((DType::I32, [1, 1, 1, lookup.queries], vector(lookup.out_stride, [0, 0]))),
            ],
            Problem::Dense(product) | Problem::Sparse(product, _) => {
                let &ops::Product { dtype, m, n, k, batch: [outer, inner], ref out, .. } = product;
                let mut a_shape = [outer, inner, m, k];
                if let Problem::Sparse(_, blocks) = &problem {
                    a_shape = [1, blocks.count, blocks.shape[0], blocks.shape[1]].map(u64::from);
                    case.pattern = Some(random_pattern(stream, [m, k], blocks)?);
                }
                let scale = |Scale { present, dtype, stride, batch }, len| {
                    (present != 0).then(|| (dtype, [outer, inner, 1, len], vector(stride, batch)))
                };
                vec![
                    Some((dtype, a_shape, product.a)),
                    Some((dtype, [outer, inner, k, n], product.b)),
                    Some((out.dtype, [outer, inner, m, n], out.layout)),
                    (out.input == Input::Separate).then_some((out.dtype, [outer, inner, m, n], out.input_layout)),
                    scale(out.left, m),
                    scale(out.right, n),
                ]
            }
        };
        for (placement, operand) in case.placements.iter_mut().zip(operands) {
            *placement = operand.map(|(dtype, shape, layout)| Placement::new(dtype, shape, &layout)).transpose()?;
        }
        if case.candidates()?.is_empty() {
            return Err(Error::Unsupported(format!("{} has no kernel for {problem}", stream.device())));
        }
        Ok(case)
    }

    /// The problem.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// As [`Call::candidates`].
    pub fn candidates(&self) -> Result<Vec<String>> {
        self.inspect(|call| call.candidates(&self.stream))
    }

    /// As [`Call::plan`].
    pub fn plan(&self) -> Result<Plan> {
        self.inspect(|call| call.plan(&self.stream))
    }

    /// As [`Call::plan_kernel`].
    pub fn plan_kernel(&self, kernel: &str) -> Result<Plan> {
        self.inspect(|call| call.plan_kernel(&self.stream, kernel))
    }

    /// The device.
    pub fn device(&self) -> &Device {
        self.stream.device()
    }

    /// Shows the call's step to a visitor that does not run it.
    pub(crate) fn visit<V: Visitor>(&self, visitor: V) -> Result<V::Output> {
        self.inspect(|call| call.lower(&self.stream, visitor))
    }

    /// A, B or the output, which every problem has.
    pub(super) fn placement(&self, operand: usize) -> &Placement {
        self.placements[operand].as_ref().expect("every problem has A, B and an output")
    }

    /// The factor of the input. One half keeps an output that is accumulated into again and again from overflowing.
    pub(super) fn beta(&self) -> f64 {
        if self.placement(OUT).dtype == DType::I32 { 1.0 } else { 0.5 }
    }

    /// Lends a call whose addresses are aligned and apart as real ones would be.
    fn inspect<R>(&self, ask: impl FnOnce(&AnyCall<'_>) -> Result<R>) -> Result<R> {
        let pointers = std::array::from_fn(|operand| {
            let start = ptr::without_provenance_mut(2 * MAX_SPAN * (operand + 1));
            self.placements[operand].filter(|it| it.indirect.is_none()).map_or(start, |it| it.address(start, 0))
        });
        // SAFETY: the call is only asked about, and nothing but running it reaches its operands.
        unsafe { self.with_call(&pointers, |call| ask(&call)) }
    }

    /// # Safety
    ///
    /// If the call is run, the pointers are to operands that fit the placements, valid as for [`MatRef::from_raw`].
    pub(super) unsafe fn with_call<R>(
        &self,
        pointers: &Pointers,
        then: impl FnOnce(AnyCall<'_>) -> Result<R>,
    ) -> Result<R> {
        let device = self.stream.device();
        // SAFETY: the contract is the caller's.
        unsafe {
            let source = |operand: usize| self.placement(operand).view::<false>(device, pointers[operand]);
            let out = || self.placement(OUT).view::<true>(device, pointers[OUT]);
            let product = match &self.problem {
                Problem::Dense(product) | Problem::Sparse(product, _) => product,
                Problem::Lookup(_) => {
                    let lookup = CacheLookup::new(source(A)?, source(B)?, out()?);
                    return then(AnyCall::Lookup(&lookup.invalid_index(workload::Lookup::INVALID_INDEX)));
                }
            };
            let optional = |operand: usize| self.placements[operand].map(|_| source(operand)).transpose();
            let parts = [optional(INPUT)?, optional(LEFT)?, optional(RIGHT)?];
            if let Some(pattern) = &self.pattern {
                then(AnyCall::Sparse(&self.finish(
                    BsrAddmm::from_parts(pattern, source(A)?, source(B)?, out()?),
                    product,
                    parts,
                )))
            } else if product.is_indirect() {
                let list = |operand: usize| self.placement(operand).list(pointers[operand]);
                let (a, b) = (MatList::from_raw(device, &list(A))?, MatList::from_raw(device, &list(B))?);
                let mut out = MatListMut::from_raw(device, &list(OUT))?;
                then(AnyCall::Dense(&self.finish(BatchedGemm::lists(&a, &b, &mut out), product, parts)))
            } else {
                then(AnyCall::Dense(&self.finish(BatchedGemm::strided(source(A)?, source(B)?, out()?), product, parts)))
            }
        }
    }

    /// Adds the epilogue to a call.
    fn finish<'a, Operands>(
        &self,
        call: Product<'a, Operands>,
        product: &ops::Product,
        [input, left, right]: [Option<MatRef<'a>>; 3],
    ) -> Product<'a, Operands> {
        let mut call = call.activation(product.out.activation).math(product.math);
        if product.out.input == Input::Out {
            call = call.accumulate(self.beta());
        }
        call = input.into_iter().fold(call, |call, input| call.input(self.beta(), input));
        call = left.into_iter().fold(call, Product::left_alpha);
        right.into_iter().fold(call, Product::right_alpha)
    }
}

fn random_pattern(stream: &Stream, [m, k]: [u64; 2], blocks: &Blocks) -> Result<BsrPattern> {
    let [rows, cols] = [(m, blocks.shape[0]), (k, blocks.shape[1])].map(|(len, side)| len / u64::from(side.max(1)));
    let (count, longest) = (u64::from(blocks.count), blocks.longest_row.map_or(cols, u64::from).min(cols));
    if count.max(rows).max(cols) > MAX_BLOCKS || rows == 0 || count > rows * longest {
        let reason =
            format!("{count} blocks do not fit in {rows} rows of {longest}, or pass the limit of {MAX_BLOCKS}");
        return Err(Error::invalid("workload", reason));
    }
    let mut random = fastrand::Rng::with_seed(count);
    // Each block falls on a free place, so the rows' lengths vary as they do when places are drawn independently.
    let (mut lengths, mut placed) = (vec![0; rows as usize], 0);
    if blocks.longest_row.is_some() {
        placed = longest.min(count);
        lengths[random.usize(..rows as usize)] = placed;
    }
    while placed < count {
        let length = &mut lengths[random.usize(..rows as usize)];
        if *length < longest && random.u64(..cols) >= *length {
            (*length, placed) = (*length + 1, placed + 1);
        }
    }
    let (mut crow, mut col, mut columns) = (vec![0], Vec::new(), (0..cols as u32).collect::<Vec<_>>());
    let mut repeat = blocks.repeats;
    for length in lengths.into_iter().map(|length| length as usize) {
        (0..length).for_each(|taken| columns.swap(taken, random.usize(taken..cols as usize)));
        let start = col.len();
        col.extend_from_slice(&columns[..length]);
        col[start..].sort_unstable();
        if repeat && length > 1 {
            (col[start + 1], repeat) = (col[start], false);
        }
        crow.push(col.len() as u32);
    }
    BsrPattern::new(stream.device(), [m as usize, k as usize], blocks.shape.map(|side| side as usize), &crow, &col)
}
