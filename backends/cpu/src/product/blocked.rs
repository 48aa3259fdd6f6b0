//! The one blocking scheme, for dense and sparse products of any size.
//!
//! ```text
//! for each task: a range of rows, of columns and perhaps of terms      one thread each; they share nothing
//!   for each pass over the terms
//!     for each block of columns                                        B is packed, unless the last task left it so
//!       for each group of rows                                         and finished after the last pass
//!         for each band: the group's rows in one block row of A        A is packed if it must be
//!           cover the band with tiles                                  strip by strip, or panel by panel
//! ```
//!
//! The order of every sum is fixed by the plan, so the bits do not depend on which thread takes which task.

use std::{mem, ops::Range, ptr, slice, sync::Arc};

use polygemm_core::{DType, Result, ops::ProductArgs};

use super::{
    blocking::{Blocking, Grid, Path},
    operands::{Operands, Shared, entry},
    pattern::{DENSE, Pattern},
    shape::Shape,
    weights::PackedWeights,
};
use crate::{
    kernels::{Matrix, Pack, Places, Segment, Store, Sweep, copy_strided},
    parts,
    simd::LINE,
    threads::{parallel_for, parallel_for_with, scratch},
};

/// A product that is ready to run.
pub(super) struct Blocked {
    shape: Shape,
    blocking: Blocking,
    pattern: Option<Arc<Pattern>>,
    weights: Option<Arc<PackedWeights>>,
    /// The first row of each range of rows, and then the end.
    cuts: Vec<usize>,
    /// See [`Sweep::a_ahead`].
    a_ahead: isize,
}

/// One thread's work on one product. Its unsafe methods need operands that are valid for the plan.
struct Task<'a> {
    plan: &'a Blocked,
    operands: Operands,
    rows: Range<usize>,
    cols: Range<usize>,
    scratch: *mut u8,
    /// Whether the thread's last task left this one's B packed there.
    has_b: bool,
    /// How the microkernel writes the output, if it does.
    store: Option<Store>,
    /// Where the sums of the whole product go, if they are only a part to be added to others.
    part: Option<Matrix>,
}

/// A stretch of the sums: the same terms of each of some block columns.
struct Pass {
    columns: Range<usize>,
    terms: Range<usize>,
    first: bool,
    last: bool,
}

/// A pass's block of B, as the microkernel finds it.
struct Panels {
    /// Where block column 0 would be.
    at: *mut u8,
    step: isize,
    block: isize,
    panel: isize,
    ahead: isize,
}

impl Blocked {
    pub(super) fn new(shape: Shape, blocking: Blocking, pattern: Option<Arc<Pattern>>) -> Self {
        let (m, Blocking { grid, row_unit, many_passes, .. }) = (shape.product.m as usize, blocking);
        let cuts = match &pattern {
            // Only sums that wait between passes tie a task's rows to its scratch memory.
            Some(pattern) => pattern.balance(
                shape.block[0],
                row_unit,
                m.div_ceil(grid.rows),
                if many_passes { grid.rows } else { m },
            ),
            None => (0..m).step_by(grid.rows).chain([m]).collect(),
        };
        Self { shape, blocking, pattern, weights: None, cuts, a_ahead: blocking.a_ahead(&shape) }
    }

    /// A dense product whose blocking takes the prepacked path.
    pub(super) fn with_weights(shape: Shape, blocking: Blocking, weights: Arc<PackedWeights>) -> Self {
        Self { weights: Some(weights), ..Self::new(shape, blocking, None) }
    }

    /// # Safety
    ///
    /// The arguments are valid for the plan's product.
    pub(super) unsafe fn run(&self, args: &ProductArgs) -> Result<()> {
        let (Self { shape: Shape { product, block, .. }, blocking, cuts, .. }, Grid { splits, .. }) =
            (self, self.blocking.grid);
        let (grid, n) = (&blocking.grid, product.n as usize);
        let (down, across) = (cuts.len() - 1, n.div_ceil(grid.cols));
        let shared = Shared::new((args, scratch::get()?));
        let tasks = product.count() as usize * splits * across * down;
        parallel_for_with(grid.threads, tasks, |last_b: &mut Option<_>, index| {
            let ((args, callers), scratch) = (shared.get(), scratch::get().expect("every member has its memory"));
            let (row, col, part) = (index % down, index / down % across * grid.cols, index / down / across);
            let (outer, inner) = (entry(product, part / splits), part % splits * grid.terms);
            // SAFETY: the caller vouches for the arguments, and tasks write disjoint sums.
            unsafe {
                let mut operands = Operands::new(product, args, outer);
                if self.pattern.is_some() {
                    operands.a.at = args.a.cast_mut().cast();
                }
                let store = blocking.outlet.store(args).filter(|_| splits == 1);
                let (rows, cols) = (cuts[row]..cuts[row + 1], col..n.min(col + grid.cols));
                let part = (splits > 1).then(|| self.part(callers, part));
                let b = Some((operands.b.at, inner, col));
                let has_b = mem::replace(last_b, b) == b && blocking.keeps_b();
                let task = Task { plan: self, operands, rows, cols, scratch, has_b, store, part };
                blocking.tiling.engine.with_registers(|| task.run(inner..block[1].min(inner + grid.terms)));
            }
        });
        if splits > 1 {
            // SAFETY: the caller vouches for the arguments, and the tasks have written every part.
            unsafe { self.add_parts(args, shared.get().1) };
        }
        Ok(())
    }

    /// One of the parts of the sums, which are all in the calling thread's scratch memory.
    fn part(&self, scratch: *mut u8, index: usize) -> Matrix {
        let (regions, sum) = (self.blocking.scratch, self.blocking.tiling.engine.sum);
        Matrix::rows(scratch.wrapping_add(regions.sums), sum, regions.sums_pitch)
            .from(index * self.shape.product.m as usize, 0)
    }

    /// Adds up the parts of split sums, always in the same order, and finishes them.
    unsafe fn add_parts(&self, args: &ProductArgs, callers: *mut u8) {
        unsafe fn add<T: Copy>(to: Matrix, from: Matrix, count: usize, add: impl Fn(T, T) -> T) {
            // SAFETY: these are the same row of two parts.
            let (to, from) = unsafe {
                (slice::from_raw_parts_mut(to.at.cast(), count), slice::from_raw_parts(from.at.cast(), count))
            };
            to.iter_mut().zip(from).for_each(|(to, &from)| *to = add(*to, from));
        }
        let (product, Blocking { grid, outlet, group_rows, scratch: regions, .. }) =
            (&self.shape.product, self.blocking);
        let (m, n, shared) = (product.m as usize, product.n as usize, Shared::new((args, callers)));
        let group = m.div_ceil(grid.threads).min(group_rows);
        let (groups, threads) = (m.div_ceil(group), grid.threads.min(m * n * grid.splits / 4096));
        parallel_for(threads, product.count() as usize * groups, |index| {
            let ((args, callers), scratch) = (shared.get(), scratch::get().expect("every member has its memory"));
            let (first, row) = (index / groups * grid.splits, index % groups * group);
            let (sums, rows) = (self.part(callers, first).from(row, 0), group.min(m - row));
            // SAFETY: the caller vouches for the arguments, and each task has its own rows.
            unsafe {
                for (part, i) in (first + 1..first + grid.splits).flat_map(|part| (0..rows).map(move |i| (part, i))) {
                    let (to, from) = (sums.from(i, 0), self.part(callers, part).from(row + i, 0));
                    match sums.dtype {
                        DType::F32 => add(to, from, n, |x: f32, y| x + y),
                        DType::F64 => add(to, from, n, |x: f64, y| x + y),
                        _ => add(to, from, n, i32::wrapping_add),
                    }
                }
                let epilogue = Operands::new(product, args, entry(product, index / groups)).epilogue;
                outlet.finish(&epilogue.from(row, 0), sums, [rows, n], scratch.add(regions.spare));
            }
        });
    }
}

impl Task<'_> {
    unsafe fn run(&self, terms: Range<usize>) {
        let Blocked { shape, blocking, .. } = self.plan;
        let columns = if shape.sparse { shape.product.k as usize / shape.block[1] } else { 1 };
        for pass_columns in parts(0..columns, blocking.pass_columns) {
            // Even a sum of no terms takes a pass, which writes its zeros.
            for stretch in parts(terms.start..terms.end.max(1), blocking.pass_terms) {
                let first = pass_columns.start == 0 && stretch.start == terms.start;
                let last = pass_columns.end == columns && stretch.end >= terms.end;
                let terms = stretch.start..stretch.end.min(terms.end);
                // SAFETY: the pass lies inside the task.
                unsafe { self.pass(&Pass { columns: pass_columns.clone(), terms, first, last }) };
            }
        }
    }

    unsafe fn pass(&self, pass: &Pass) {
        let Blocked { shape: Shape { block: [block_m, _], .. }, blocking, pattern, .. } = self.plan;
        let left_over = blocking.fringe.map_or(0, |(cols, _)| cols);
        for cols in parts(self.cols.clone(), blocking.block_cols) {
            // A task that has a fringe has only one block of columns.
            let tiled = cols.start..cols.end - left_over;
            // SAFETY: every block lies inside the task.
            unsafe {
                let b = self.panels(pass, &tiled);
                if left_over > 0 && !self.has_b {
                    self.pack_fringe(pass, tiled.end..cols.end);
                }
                for group in parts(self.rows.clone(), blocking.group_rows) {
                    let sums = self.sums(group.start, cols.start);
                    let (mut row, mut block_row) = (group.start, group.start / block_m);
                    while row < group.end {
                        let band = row..group.end.min((block_row + 1) * block_m);
                        let columns = blocking.many_passes.then_some(&pass.columns);
                        let segments = pattern.as_ref().map_or(DENSE, |pattern| pattern.row(block_row, columns));
                        let a = self.operands.a.from(row - block_row * block_m, pass.terms.start);
                        self.band(pass, a, segments, &b, [&band, &tiled], sums.from(row - group.start, 0));
                        (row, block_row) = (band.end, block_row + 1);
                    }
                    if pass.last && self.store.is_none() && self.part.is_none() {
                        let epilogue = self.operands.epilogue.from(group.start, cols.start);
                        let spare = self.scratch.add(blocking.scratch.spare);
                        blocking.outlet.finish(&epilogue, sums, [group.len(), cols.len()], spare);
                    }
                }
            }
        }
    }

    /// Where the unfinished sums of a group and a block of columns are.
    fn sums(&self, row: usize, col: usize) -> Matrix {
        let Blocking { tiling, scratch: regions, many_passes, .. } = &self.plan.blocking;
        let own = Matrix::rows(self.scratch.wrapping_add(regions.sums), tiling.engine.sum, regions.sums_pitch);
        match (self.part, self.store) {
            (Some(part), _) => part.from(row, col),
            (_, Some(Store { narrow: false, .. })) => self.operands.epilogue.out.from(row, col),
            _ if *many_passes => own.from(row - self.rows.start, col - self.cols.start),
            _ => own,
        }
    }

    /// Packs a block of B, if the plan does.
    unsafe fn panels(&self, pass: &Pass, cols: &Range<usize>) -> Panels {
        let Blocked { shape: Shape { block: [_, block_k], .. }, blocking: Blocking { tiling, pack_b, .. }, .. } =
            self.plan;
        let (engine, b) = (tiling.engine, self.operands.b.from(pass.terms.start, cols.start));
        let (block, panel) = (b.row * *block_k as isize, b.col * tiling.width as isize);
        let step = tiling.width * engine.word();
        if let Some(weights) = &self.plan.weights {
            let at = weights.panel(cols.start / tiling.width).wrapping_add(tiling.depth(pass.terms.start) * step);
            let [step, panel] = [step, weights.panel_bytes].map(|bytes| bytes as isize);
            return Panels { at, step, block: 0, panel, ahead: 0 };
        }
        if !pack_b {
            let [rows, cols] = self.plan.blocking.b_ahead;
            let ahead = rows as isize * b.row + cols as isize * b.col;
            return Panels { at: b.at, step: if tiling.is_dot() { b.col } else { b.row }, block, panel, ahead };
        }
        let (depth, count) = (pass.terms.len(), pass.columns.len());
        let (from, words) = (b.from(pass.columns.start * block_k, 0).transposed(), tiling.packed_depth(depth));
        if tiling.is_dot() {
            let (size, pitch) = (engine.input.size(), self.plan.blocking.column_pitch());
            for col in (0..cols.len()).filter(|_| !self.has_b) {
                let to = (self.scratch.wrapping_add(col * pitch), size as isize);
                // SAFETY: the column is part of B, and the plan has room for it.
                unsafe { copy_strided(to, (from.from(col, 0).at, from.col), size, count * depth) };
            }
            let at = self.scratch.wrapping_sub(pass.columns.start * depth * size);
            let [step, block, panel] = [pitch, depth * size, tiling.width * pitch].map(|bytes| bytes as isize);
            return Panels { at, step, block, panel, ahead: 0 };
        }
        let to_panel = count * words * step;
        let mut job =
            Pack { to_panel, bias: engine.bias, ..Pack::new(from, [cols.len(), depth], words, self.scratch, step) };
        if words * engine.terms == depth {
            (job.depth, job.words) = (count * depth, count * words);
        } else {
            // Each block column is padded on its own, so that no word reaches into an absent block's rows.
            (job.count, job.from_next, job.to_next) = (count, block, words * step);
        }
        if !self.has_b {
            // SAFETY: the block is part of B, and the plan has room for it.
            unsafe { (engine.pack_across)(&job) };
        }
        let at = self.scratch.wrapping_sub(pass.columns.start * words * step);
        let [step, block, panel] = [step, words * step, to_panel].map(|bytes| bytes as isize);
        Panels { at, step, block, panel, ahead: 0 }
    }

    /// Packs columns of B for the dot kernels, in the same form as rows of A.
    unsafe fn pack_fringe(&self, pass: &Pass, cols: Range<usize>) {
        let Blocked { shape, blocking, .. } = self.plan;
        let (from, terms) = (self.operands.b.from(pass.terms.start, cols.start).transposed(), pass.terms.len());
        let (to, words) = (self.scratch.wrapping_add(blocking.scratch.fringe), blocking.tiling.depth(terms));
        let job = Pack::new(from, [cols.len(), terms], words, to, blocking.a_pitch(shape));
        // SAFETY: the columns are part of B, and the plan has room for them.
        unsafe { (blocking.tiling.engine.pack_along)(&job) };
    }

    /// Takes the sums of a band through a pass. `a` is the band's first row and the pass's first term in block 0.
    #[inline]
    unsafe fn band(
        &self,
        pass: &Pass,
        a: Matrix,
        segments: &[Segment],
        b: &Panels,
        [rows, cols]: [&Range<usize>; 2],
        sums: Matrix,
    ) {
        let (Blocked { shape, blocking, .. }, epilogue) = (self.plan, &self.operands.epilogue);
        let tiling = &blocking.tiling;
        // Repeated columns can give a pass more blocks than there is room to pack, which then take turns.
        let (room, mut done) = (if blocking.pack_a { blocking.pass_columns } else { usize::MAX }, 0);
        loop {
            let segments_now = &segments[done..][..room.min(segments.len() - done)];
            let (first, last) = (pass.first && done == 0, pass.last && done + segments_now.len() == segments.len());
            let carry = match (first, self.store) {
                (false, _) => sums,
                (true, Some(_)) => epilogue.input.from(rows.start, cols.start),
                (true, None) => Matrix::ABSENT,
            };
            let store = self.store.filter(|_| last);
            let out = if store.is_some() { epilogue.out.from(rows.start, cols.start) } else { sums };
            let mut sweep = Sweep {
                down: Places { a: a.row, b: 0, carry: carry.row, out: out.row },
                a_step: a.col * tiling.engine.terms as isize,
                b_step: b.step,
                depth: tiling.depth(pass.terms.len()),
                lacking: tiling.lacking(pass.terms.len()),
                segments: segments_now,
                a_block: shape.product.a.batch[1] as isize * a.dtype.size() as isize,
                a_position: 0,
                b_block: b.block,
                a_ahead: self.plan.a_ahead,
                b_ahead: b.ahead,
                b_is_padded: blocking.pack_b || self.plan.weights.is_some(),
                store: store.unwrap_or(Store::SUMS),
            };
            let mut at = Places { a: a.at, b: b.at, carry: carry.at, out: out.at };
            let column = Places { a: 0, b: 0, carry: carry.col, out: out.col };
            let right = Places { b: b.panel, ..column.times(tiling.width) };
            // SAFETY: the band lies inside the task.
            unsafe {
                if blocking.pack_a && !(blocking.aligns_a && self.operands.a.at.addr().is_multiple_of(LINE)) {
                    at.a = self.pack_a(&mut sweep, a, rows, pass.terms.len(), cols.start == self.cols.start);
                }
                if blocking.by_panel {
                    let copy = if blocking.path == Path::Panel { self.scratch } else { ptr::null_mut() };
                    tiling.cover_by_panel(&sweep, at, &right, [rows.len(), cols.len()], copy);
                } else {
                    tiling.cover(&sweep, at, &right, [rows.len(), cols.len()]);
                }
                if let Some((left_over, dots)) = &blocking.fringe {
                    let column = Places { b: blocking.a_pitch(shape) as isize, ..column };
                    let at =
                        Places { b: self.scratch.add(blocking.scratch.fringe), ..at.advanced(&column, cols.len()) };
                    (sweep.b_step, sweep.depth) = (column.b, pass.terms.len());
                    dots.cover(&sweep, at, &column.times(dots.width), [rows.len(), *left_over]);
                }
            }
            done += segments_now.len();
            if done == segments.len() {
                return;
            }
        }
    }

    /// Points a sweep at the packed form of its band of A, and makes that unless an earlier block of columns has.
    unsafe fn pack_a(
        &self,
        sweep: &mut Sweep<'_>,
        a: Matrix,
        rows: &Range<usize>,
        terms: usize,
        first_cols: bool,
    ) -> *mut u8 {
        let Blocked { shape, blocking, .. } = self.plan;
        let (engine, pitch, keeps) = (blocking.tiling.engine, blocking.a_pitch(shape), blocking.keeps_a());
        let to = self
            .scratch
            .wrapping_add(blocking.scratch.a + if keeps { (rows.start - self.rows.start) * pitch } else { 0 });
        if first_cols || !keeps {
            // SAFETY: the rows are the task's, and the plan has room for them.
            unsafe { self.pack_segments(sweep, Pack::new(a, [rows.len(), terms], sweep.depth, to, pitch)) };
        }
        (sweep.down.a, sweep.a_step, sweep.lacking) = (pitch as isize, engine.word() as isize, 0);
        (sweep.a_block, sweep.a_position) = (0, (rows.len() * pitch) as isize);
        to
    }

    /// Packs the sweep's segments one after another. `job` describes that for block 0.
    unsafe fn pack_segments(&self, sweep: &Sweep<'_>, mut job: Pack) {
        let (engine, first) = (self.plan.blocking.tiling.engine, job.from.at);
        (job.from_next, job.to_next) = (sweep.a_block, job.lines * job.to_row);
        for run in sweep.segments.chunk_by(|a, b| a.block + 1 == b.block) {
            (job.from.at, job.count) = (first.wrapping_offset(run[0].block as isize * sweep.a_block), run.len());
            // SAFETY: the blocks are A's, and the plan has room for them.
            unsafe { (engine.pack_along)(&job) };
            job.to = job.to.wrapping_add(run.len() * job.to_next);
        }
    }
}
