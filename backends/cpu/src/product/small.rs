//! Products that fit in a core's own caches, alone or in a batch: no blocking, and as little else as can be.

use std::{ops::Range, ptr};

use polygemm_core::{
    DType, Result,
    ops::{Input, Layout, Product, ProductArgs},
};

use super::{
    blocking::{CACHED_BYTES, is_compact, worth},
    operands::{Operands, Outlet, Shared, entry},
    pattern::DENSE,
    shape::Shape,
    tiling::{Kind, Tiling},
};
use crate::{
    kernels::{Engine, Matrix, Pack, Places, Run, Store, Sweep, TileKernel},
    simd::{LINE, prefetch},
    threads::{parallel_for, scratch},
};

/// The most bytes of any one matrix, as it is or in scratch memory.
const MOST_BYTES: usize = 192 << 10;
/// Bytes that the products of a group may take up, so that they stay in the first-level cache.
const GROUP_BYTES: usize = 20 << 10;

/// Bytes of one product's A, B and sums in scratch memory. Zero stands for one that is used where it is.
#[derive(Clone, Copy)]
struct Copies {
    a: usize,
    b: usize,
    sums: usize,
    /// Whether B is only widened, and keeps its rows. A gapless batch of those is converted as one long line.
    b_is_flat: bool,
}

impl Copies {
    fn bytes(&self) -> usize {
        self.a + self.b + self.sums
    }
}

/// The strides of a group's kernels, for one place that their sums can go to.
struct Route {
    sweep: Sweep<'static>,
    /// From one product to the next, and from one panel to the next.
    next: Places<isize>,
    right: Places<isize>,
}

struct Tile {
    kernel: TileKernel,
    row: usize,
    panel: usize,
    rows: usize,
    cols: usize,
    /// Tiles of this size below each other, and beside each other. There are several only if a group is one product.
    strips: usize,
    panels: usize,
}

impl Tile {
    /// The tiles of `m` x `n` sums: the whole panels strip by strip, so that the output is written in order, and then
    /// the last columns.
    fn cover(tiling: &Tiling, m: usize, n: usize) -> Vec<Self> {
        let (whole, rest) = (n / tiling.width, n % tiling.width);
        let blocks = [(0..whole, tiling.width), (whole..whole + 1, rest)].into_iter().filter(|(_, cols)| *cols > 0);
        let tiles = blocks.flat_map(|(panels, cols)| {
            let heights = tiling.strips(m, cols).flat_map(|(rows, count)| std::iter::repeat_n(rows, count));
            heights.scan(0, |end, rows| Some((std::mem::replace(end, *end + rows), rows))).flat_map(
                move |(row, rows)| {
                    let kernel = tiling.kernel(rows, cols).1;
                    panels.clone().map(move |panel| Self { kernel, row, panel, rows, cols, strips: 1, panels: 1 })
                },
            )
        });
        tiles.collect()
    }

    /// Takes in the next tile, if one call can run both. A call costs as much as several steps.
    fn join(&mut self, next: &Self, k: usize) -> bool {
        let is_alike = (next.rows, next.cols) == (self.rows, self.cols);
        let is_beside = is_alike && next.row == self.row;
        let is_below = is_alike && next.panel == self.panel && self.panels == 1 && self.strips * k < 256;
        self.panels += usize::from(is_beside);
        self.strips += usize::from(is_below);
        is_beside || is_below
    }

    /// Runs this tile of `count` products, the first of which is at `at`.
    #[cfg_attr(optimised, inline(always))]
    unsafe fn run(&self, route: &Route, sweep: &Sweep<'_>, at: Places<*mut u8>, count: usize) {
        let first = at.advanced(&sweep.down, self.row).advanced(&route.right, self.panel);
        let (step, count) = match (self.strips, self.panels) {
            (1, 1) => (&route.next, count),
            (1, panels) => (&route.right, panels),
            (strips, _) => (&sweep.down.times(self.rows), strips),
        };
        // SAFETY: the caller vouches for the products.
        unsafe { (self.kernel)(sweep, &Run::new(first, step, count, [self.rows, self.cols])) }
    }
}

/// A batch of small products that is ready to run.
pub(super) struct Small {
    product: Product,
    tiling: Tiling,
    outlet: Outlet,
    /// The tiles that cover a product. Each is run on a whole group at once.
    tiles: Vec<Tile>,
    /// To scratch memory, and straight to the output.
    routes: [Route; 2],
    /// Cache lines of the next group's A and B to ask for before each tile.
    lines_per_tile: [usize; 2],
    copies: Copies,
    /// Whether this is one product that needs nothing but its tiles, if alpha is 1.
    is_bare: bool,
    /// Whether a group's sums and epilogue are those of one tall matrix.
    stacks: bool,
    /// The most products that are packed together, and the products of a task.
    group: usize,
    per_task: usize,
    threads: usize,
    pub(super) cycles: f64,
}

impl Route {
    fn both(shape: &Shape, tiling: &Tiling, outlet: &Outlet, copies: &Copies, group: usize) -> [Self; 2] {
        let (Product { dtype, a, b, out, .. }, engine, k) = (&shape.product, tiling.engine, shape.product.k as usize);
        let [a_bytes, b_bytes, sums_bytes] = [copies.a, copies.b, copies.sums].map(|bytes| bytes as isize);
        let [word, width, depth] = [engine.word(), tiling.width, tiling.depth(k)].map(|value| value as isize);
        // Each operand's steps down, across and to the next product.
        let steps = |layout: &Layout, dtype: DType| {
            [layout.row, layout.col, layout.batch[1]].map(|step| step as isize * dtype.size() as isize)
        };
        let (mut a, mut b) = (steps(a, *dtype), steps(b, *dtype));
        a = if a_bytes > 0 { [depth * word, word, a_bytes] } else { [a[0], a[1] * engine.terms as isize, a[2]] };
        if copies.b_is_flat {
            b = [shape.product.n as isize * word, word, b_bytes];
        } else if b_bytes > 0 {
            b = [width * word, tiling.packed_depth(k) as isize * word, b_bytes];
        }
        let a_ahead = match (a_bytes, tiling.is_dot() && group == 1) {
            (1.., _) => 0,
            (_, true) => tiling.dot_ahead(shape, k, a[0]),
            _ => group.min(8) as isize * a[2],
        };

        let route = |carry: [isize; 3], out: [isize; 3], narrow| Self {
            sweep: Sweep {
                down: Places { a: a[0], b: 0, carry: carry[0], out: out[0] },
                a_step: a[1],
                b_step: b[usize::from(tiling.is_dot())],
                depth: depth as usize,
                lacking: if a_bytes > 0 { 0 } else { tiling.lacking(k) },
                segments: DENSE,
                a_block: 0,
                a_position: 0,
                b_block: 0,
                a_ahead,
                b_ahead: 0,
                b_is_padded: b_bytes > 0 && !copies.b_is_flat,
                store: Store { narrow, ..Store::SUMS },
            },
            next: Places { a: a[2], b: b[2], carry: carry[2], out: out[2] },
            right: Places { a: 0, b: b[1] * width, carry: carry[1] * width, out: out[1] * width },
        };
        [
            route([0; 3], [outlet.sums_pitch(shape.product.n as usize) as isize, word, sums_bytes], false),
            route(steps(&out.input_layout, out.dtype), steps(&out.layout, out.dtype), out.dtype != engine.sum),
        ]
    }
}

/// Whether each product's output, input and scales go on where the last one's end, as further rows would.
fn stacks(Product { m, out, .. }: &Product) -> bool {
    let goes_on = |next: i64, row: i64| row.checked_mul(*m as i64) == Some(next);
    goes_on(out.layout.batch[1], out.layout.row)
        && (out.input == Input::None || goes_on(out.input_layout.batch[1], out.input_layout.row))
        && (out.left.present == 0 || goes_on(out.left.batch[1], out.left.stride))
        && (out.right.present == 0 || out.right.batch[1] == 0)
}

impl Small {
    /// The plan for a dense product, if it is small. `dots` asks for the dot kernels, which read it in place.
    pub(super) fn new(engine: &'static Engine, shape: &Shape, dots: bool) -> Option<Self> {
        let (product, [m, n, k], size) = (shape.product, shape.lengths(), engine.input.size());
        let (word, count) = (engine.word(), product.count() as usize);
        if m * k * size > MOST_BYTES || k * n * size > MOST_BYTES || m * n * word > MOST_BYTES {
            return None;
        }
        if dots && !(shape.suits_dots(engine) && shape.b_contiguous()[0]) {
            return None;
        }
        // A few strips widen whole vectors of B as fast themselves, and many are worth padding its rows.
        let b_is_flat = !dots
            && (engine.terms == 1 && !engine.is_verbatim())
            && (shape.b_contiguous()[1] && n <= 64)
            && if n.is_multiple_of(engine.lanes) { m > 6 } else { m < 32 && (n < 2 * engine.lanes || m > 16) };
        let b_in_place = if dots { Some(Kind::Dots) } else { shape.b_in_place(engine).filter(|_| !b_is_flat) };
        let tiling =
            Tiling::best(engine, b_in_place.unwrap_or(Kind::Tiles).for_bands(engine, m).for_columns(engine, n), m, n);
        let outlet = Outlet::new(&tiling, &product);
        let a_bytes = if dots || shape.a_is_words(engine) { 0 } else { m * tiling.depth(k) * word };
        let b_cols = if b_is_flat { n } else { n.next_multiple_of(tiling.width) };
        let b_bytes = if b_in_place.is_some() { 0 } else { b_cols * tiling.packed_depth(k) * word };
        let sums_bytes = if outlet.in_place { 0 } else { m * outlet.sums_pitch(n) };
        if a_bytes.max(b_bytes).max(sums_bytes) > MOST_BYTES {
            return None;
        }
        let copies = Copies { a: a_bytes, b: b_bytes, sums: sums_bytes, b_is_flat };
        let mut tiles = Tile::cover(&tiling, m, n);

        let packing = |bytes: usize, lines: usize, contiguous, across| {
            if bytes == 0 { 0.0 } else { 20.0 + tiling.packing_cycles(lines as f64, k as f64, contiguous, across) }
        };
        let each = tiling.cycles(m, n, k.next_multiple_of(tiling.step()) as f64, 1.0)
            + packing(a_bytes, m, shape.a_contiguous(), false)
            + packing(b_bytes, n, shape.b_contiguous(), true)
            + outlet.cycles(&tiling, m as f64, n as f64)
            + ((m + n) * k * engine.input.size()) as f64 / 96.0;
        // Nothing is blocked here, so operands that are far from compact are not to be read again and again.
        let in_place = [(a_bytes, product.a.col), (b_bytes, product.b.row)]
            .map(|(bytes, step)| if bytes == 0 { step.unsigned_abs() as usize * size } else { 0 });
        let each = if in_place.iter().all(|&stride| is_compact(stride, k)) { each } else { 1.7 * each };
        let (threads, handover) = worth(each * count as f64);
        let (threads, setup) = (threads.min(count), if engine.granule > 1 { 300.0 } else { 0.0 });
        let cycles = setup + each * count.div_ceil(threads) as f64 + if threads > 1 { handover } else { 0.0 };
        // With more than one tile the operands and the output have to stay in the cache too.
        let revisited = if tiles.len() > 1 { (m + n) * k * size + m * n * word } else { 0 };
        let fitting = GROUP_BYTES.checked_div(copies.bytes() + revisited).unwrap_or(count);
        // A product of many tiles fills its own calls, and is better read in order.
        let group = if product.is_indirect() || tiles.len() >= 6 { 1 } else { fitting.max(1) };
        tiles.dedup_by(|next, run| group.min(count) == 1 && run.join(next, k));
        let per_task = if threads > 1 { count.div_ceil(16 * threads) } else { count };
        // The kernels prefetch the long rows of an A that is in place. The rest is asked for between tiles, if its batch is dense.
        // Where it may be in a cache, tiny products lose more time by asking than they gain.
        let is_in_memory = count.saturating_mul((m * k + k * n + m * n) * size) > group.min(3) * CACHED_BYTES;
        let share = |layout: &Layout, elements: usize, wanted: bool| {
            let is_dense = (1..=2 * elements as i64).contains(&layout.batch[1]) && layout.row.min(layout.col) >= 0;
            if is_in_memory && wanted && is_dense && tiles.len() > 1 {
                (group * layout.batch[1] as usize * size).div_ceil(tiles.len() * LINE)
            } else {
                0
            }
        };
        let lines_per_tile = [share(&product.a, m * k, a_bytes > 0 || k <= 16), share(&product.b, k * n, true)];
        let stacks = !outlet.flipped && sums_bytes > 0 && stacks(&product);
        let routes = Route::both(shape, &tiling, &outlet, &copies, group);
        Some(Self {
            product,
            tiling,
            outlet,
            tiles,
            routes,
            lines_per_tile,
            copies,
            is_bare: count == 1 && copies.bytes() == 0 && engine.granule == 1 && !product.is_indirect(),
            stacks,
            group,
            per_task,
            threads,
            cycles,
        })
    }

    /// # Safety
    ///
    /// The arguments are valid for the plan's product.
    #[cfg_attr(optimised, inline(always))]
    pub(super) unsafe fn run(&self, args: &ProductArgs) -> Result<()> {
        if !self.is_bare || args.alpha != 1.0 {
            // SAFETY: the contract is the caller's.
            return unsafe { self.run_batch(args) };
        }
        let [a, b] = [args.a, args.b].map(|operand| operand.cast_mut().cast());
        let (at, route) = (Places { a, b, carry: ptr::null_mut(), out: args.out.cast() }, &self.routes[1]);
        // SAFETY: the caller vouches for the arguments.
        unsafe {
            match *self.tiles {
                // Working out where a lone tile is would take a tenth of its call.
                [Tile { kernel, rows, cols, strips: 1, panels: 1, .. }] => {
                    kernel(&route.sweep, &Run::new(at, &route.next, 1, [rows, cols]));
                }
                _ => self.tiles.iter().for_each(|tile| tile.run(route, &route.sweep, at, 1)),
            }
        }
        Ok(())
    }

    #[inline(never)]
    unsafe fn run_batch(&self, args: &ProductArgs) -> Result<()> {
        let count = self.product.count() as usize;
        let memory = || if self.copies.bytes() == 0 { Ok(ptr::null_mut()) } else { scratch::get() };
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
    #[cfg_attr(optimised, inline(always))]
    unsafe fn run_group(&self, args: &ProductArgs, first: [usize; 2], count: usize, scratch: *mut u8) {
        let Self { product, tiling, outlet, copies, .. } = self;
        let Copies { a: a_bytes, b: b_bytes, sums: sums_bytes, b_is_flat } = *copies;
        let [a_room, b_room] = [a_bytes, b_bytes].map(|bytes| (count * bytes).next_multiple_of(LINE));
        let ([m, n, k], engine) = ([product.m, product.n, product.k].map(|length| length as usize), tiling.engine);
        let (out, store) = (&product.out, outlet.store(args));
        let route @ Route { sweep, right, .. } = &self.routes[usize::from(store.is_some())];
        // SAFETY: the caller vouches for the products, and the scratch memory has room for a group.
        unsafe {
            let operand = |base, layout| Matrix::entry(base, layout, product.dtype, first);
            let (a, b) = (operand(args.a, &product.a), operand(args.b, &product.b));
            let mut at = Places { a: a.at, b: b.at, carry: ptr::null_mut(), out: ptr::null_mut() };
            let from_next = |layout: &Layout| layout.batch[1] as isize * product.dtype.size() as isize;
            if a_bytes > 0 {
                at.a = scratch;
                let job = Pack::new(a, [m, k], sweep.depth, at.a, sweep.down.a as usize);
                (engine.pack_along)(&Pack { count, from_next: from_next(&product.a), to_next: a_bytes, ..job });
            }
            if b_bytes > 0 {
                at.b = scratch.add(a_room);
                let (pack, job) = if b_is_flat {
                    (engine.pack_along, Pack::new(b, [k, n], n, at.b, sweep.b_step as usize))
                } else {
                    let job = Pack::new(b.transposed(), [n, k], tiling.packed_depth(k), at.b, sweep.b_step as usize);
                    (engine.pack_across, Pack { to_panel: right.b as usize, bias: engine.bias, ..job })
                };
                pack(&Pack { count, from_next: from_next(&product.b), to_next: b_bytes, ..job });
            }
            if store.is_none() {
                at.out = scratch.add(a_room + b_room);
            } else {
                at.out = Matrix::entry(args.out, &out.layout, out.dtype, first).at;
                if out.input != Input::None {
                    at.carry = Matrix::entry(args.input, &out.input_layout, out.dtype, first).at;
                }
            }
            let scaled = store.filter(|store| store.alpha != 1.0).map(|store| Sweep { store, ..*sweep });
            let mut soon = [(a, &product.a), (b, &product.b)]
                .map(|(matrix, layout)| matrix.at.wrapping_offset(from_next(layout) * count as isize));
            for tile in &self.tiles {
                for (line, &lines) in soon.iter_mut().zip(&self.lines_per_tile) {
                    for _ in 0..lines {
                        prefetch::<true>(*line);
                        *line = line.wrapping_add(LINE);
                    }
                }
                tile.run(route, scaled.as_ref().unwrap_or(sweep), at, count);
            }
            if store.is_none() {
                let (matrices, rows) = if self.stacks { (1, count * m) } else { (count, m) };
                for index in 0..matrices {
                    let epilogue = Operands::new(product, args, [first[0], first[1] + index]).epilogue;
                    let sums = Matrix::rows(at.out.add(index * sums_bytes), engine.sum, sweep.down.out as usize);
                    outlet.finish(&epilogue, sums, [rows, n], at.out.add((count * sums_bytes).next_multiple_of(LINE)));
                }
            }
        }
    }
}
