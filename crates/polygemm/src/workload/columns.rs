//! What the columns of a workload file mean, in both directions.

use polygemm_core::{
    DType,
    ops::{Activation, Input, Layout, MAX_ALIGN, MAX_WAYS, Math, Output, Product, Scale},
};

use super::{
    Blocks, Lookup, Problem,
    table::{Cells, whole},
};

/// Every column, in the order that files are written.
#[rustfmt::skip]
pub(crate) const ALL: &[&str] = &[
    "suite", "batch", "m", "n", "k", "layout", "in", "out", "block", "sparsity", "dense_layout", "dtype",
    "sets", "queries", "fill", "hit_rate", "invalid_rate", "distribution", "ways", "key_type",
    "outer_batch", "form", "input", "left_alpha", "right_alpha", "activation", "math", "longest_row", "repeats",
    "a_strides", "b_strides", "out_strides", "input_strides", "left_strides", "right_strides", "key_strides",
    "tag_strides", "a_align", "b_align", "out_align", "input_align", "tag_align",
];

/// The most elements of an operand, and the longest stride.
const MAX_ELEMENTS: u64 = 1 << 40;
const MAX_INDEX: u64 = i32::MAX as u64;

/// The columns of one operand's strides and alignment.
type LayoutColumns = [&'static str; 2];
const A: LayoutColumns = ["a_strides", "a_align"];
const B: LayoutColumns = ["b_strides", "b_align"];
const OUT: LayoutColumns = ["out_strides", "out_align"];
const INPUT: LayoutColumns = ["input_strides", "input_align"];
const TAGS: LayoutColumns = ["tag_strides", "tag_align"];
const LEFT: [&str; 2] = ["left_alpha", "left_strides"];
const RIGHT: [&str; 2] = ["right_alpha", "right_strides"];

const LAYOUTS: [(&str, [bool; 2]); 4] =
    [("nn", [false, false]), ("nt", [false, true]), ("tn", [true, false]), ("tt", [true, true])];
const BIAS: Layout = Layout { row: 0, col: 1, batch: [0, 0], align: MAX_ALIGN, indirect: 0 };

/// Matrices that follow each other with no gap.
fn packed([rows, cols]: [u64; 2], transposed: bool, [outer, inner]: [u64; 2]) -> Layout {
    let (row, col) = if transposed { (1, rows as i64) } else { (cols as i64, 1) };
    let stride = |len: u64, stride: u64| if len > 1 { stride as i64 } else { 0 };
    let batch = [stride(outer, inner * rows * cols), stride(inner, rows * cols)];
    Layout { row, col, batch, align: MAX_ALIGN, indirect: 0 }
}

/// The layouts of A, B and the output where no column says otherwise.
fn usual(product: &Product, transposed: [bool; 2], blocks: Option<&Blocks>, pointers: bool) -> [Layout; 3] {
    let &Product { m, n, k, batch, .. } = product;
    let matrices = |shape, transposed| match pointers {
        true => Layout { indirect: 1, ..packed(shape, transposed, [1, 1]) },
        false => packed(shape, transposed, batch),
    };
    let values = |blocks: &Blocks| packed(blocks.shape.map(u64::from), false, [1, blocks.count.into()]);
    [
        blocks.map_or_else(|| matrices([m, k], transposed[0]), values),
        matrices([k, n], transposed[1]),
        matrices([m, n], false),
    ]
}

pub(super) fn read(cells: &Cells<'_>) -> Result<Problem, String> {
    if cells.text("sets").or(cells.text("queries")).is_some() {
        return read_lookup(cells).map(Problem::Lookup);
    }
    let sparse = cells.text("block").or(cells.text("sparsity")).is_some();
    let length = |column, default| cells.count(column, default, 1..=MAX_ELEMENTS);
    let (m, n, k) = (length("m", None)?, length("n", None)?, cells.count("k", None, 0..=MAX_ELEMENTS)?);
    let batch = [length("outer_batch", Some(1))?, length("batch", Some(1))?];
    let elements = [m.max(k), m.min(k).max(n), batch[0], batch[1]].into_iter().fold(1, u64::saturating_mul);
    if elements > MAX_ELEMENTS {
        return Err(format!("an operand has more than the limit of {MAX_ELEMENTS} elements"));
    }
    let inputs = [DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I8];
    let dtype = read_type(cells, if sparse { "dtype" } else { "in" }, None, &inputs)?;
    let math = cells.choice("math", Some(Math::Full), &[("full", Math::Full), ("tf32", Math::Tf32)])?;
    let mut product = Product { dtype, math, m, n, k, batch, ..Product::default() };

    let blocks = sparse.then(|| read_blocks(cells, [m, k])).transpose()?;
    let (transposed, pointers) = if sparse {
        ([false, cells.choice("dense_layout", None, &[("n", false), ("t", true)])?], false)
    } else {
        let pointers = cells.choice("form", Some(false), &[("strided", false), ("pointers", true)])?;
        (cells.choice("layout", None, &LAYOUTS)?, pointers)
    };
    if pointers && batch[0] > 1 {
        return Err("pointer arrays have no `outer_batch`".into());
    }
    let [a, b, out] = usual(&product, transposed, blocks.as_ref(), pointers);
    (product.a, product.b) = (read_layout(cells, A, a, dtype)?, read_layout(cells, B, b, dtype)?);
    product.out = read_output(cells, &product, out)?;
    Ok(blocks.map_or(Problem::Dense(product), |blocks| Problem::Sparse(product, blocks)))
}

fn read_type(cells: &Cells<'_>, column: &str, default: Option<DType>, of: &[DType]) -> Result<DType, String> {
    cells.choice(column, default, &of.iter().map(|dtype| (dtype.name(), *dtype)).collect::<Vec<_>>())
}

/// Strides separated by spaces, from the outermost axis. Leading ones may be left out.
fn read_strides<const N: usize>(cells: &Cells<'_>, column: &str, usual: [i64; N]) -> Result<[i64; N], String> {
    cells.value(column, Some(usual), format_args!("up to {N} strides, separated by spaces"), |text| {
        let (given, mut strides) = (text.split_whitespace().collect::<Vec<_>>(), usual);
        for (stride, text) in strides[N.checked_sub(given.len())?..].iter_mut().zip(given) {
            *stride = text.parse().ok().filter(|stride: &i64| stride.unsigned_abs() <= MAX_ELEMENTS)?;
        }
        Some(strides)
    })
}

fn strides_of(layout: &Layout) -> [i64; 4] {
    [layout.batch[0], layout.batch[1], layout.row, layout.col]
}

fn read_layout(cells: &Cells<'_>, columns: LayoutColumns, usual: Layout, dtype: DType) -> Result<Layout, String> {
    let [outer, inner, row, col] = read_strides(cells, columns[0], strides_of(&usual))?;
    let size = dtype.size() as u64;
    let align = cells.value(columns[1], Some(usual.align), format_args!("a power of two from {size} on"), |text| {
        whole(text)
            .filter(|&align| align.is_power_of_two() && align >= size)
            .map(|align| align.min(MAX_ALIGN.into()) as u32)
    })?;
    Ok(Layout { row, col, batch: [outer, inner], align, ..usual })
}

fn read_output(cells: &Cells<'_>, product: &Product, usual: Layout) -> Result<Output, String> {
    let dtype = read_type(cells, "out", Some(product.dtype.outputs()[0]), product.dtype.outputs())?;
    let layout = read_layout(cells, OUT, usual, dtype)?;
    let inputs = [
        ("none", (Input::None, Layout::default())),
        ("out", (Input::Out, layout)),
        ("bias", (Input::Separate, BIAS)),
        ("matrix", (Input::Separate, packed([product.m, product.n], false, product.batch))),
    ];
    let (input, mut input_layout) = cells.choice("input", Some(inputs[0].1), &inputs)?;
    if input == Input::Separate {
        input_layout = read_layout(cells, INPUT, input_layout, dtype)?;
    }
    let scale = |[column, strides]: [&str; 2]| {
        let types = [("none", None), ("f32", Some(DType::F32)), (dtype.name(), Some(dtype))];
        let Some(dtype) = cells.choice(column, Some(None), &types)? else { return Ok(Scale::default()) };
        let [outer, inner, stride] = read_strides(cells, strides, [0, 0, 1])?;
        Ok::<_, String>(Scale { present: 1, dtype, stride, batch: [outer, inner] })
    };
    let activation = cells.choice("activation", Some(Activation::None), &Activation::ALL.map(|it| (it.name(), it)))?;
    Ok(Output { dtype, activation, input, reserved: 0, layout, input_layout, left: scale(LEFT)?, right: scale(RIGHT)? })
}

fn read_blocks(cells: &Cells<'_>, [m, k]: [u64; 2]) -> Result<Blocks, String> {
    let wanted = format_args!("a size such as 32 or 16x32 that divides m = {m} and k = {k}");
    let shape = cells.value("block", None, wanted, |text| {
        let (rows, cols) = text.split_once('x').unwrap_or((text, text));
        let side = |text: &str, len: u64| {
            whole(text.trim()).filter(|&side| (1..=len.min(MAX_INDEX)).contains(&side) && len.is_multiple_of(side))
        };
        Some([side(rows, m)?, side(cols, k)?])
    })?;
    let (rows, cols) = (m / shape[0], k / shape[1]);
    let count = ((1.0 - cells.share("sparsity", None)?) * (rows * cols) as f64).round() as u64;
    if count.max(rows).max(cols) > MAX_INDEX {
        return Err(format!("it has more than the limit of {MAX_INDEX} blocks, block rows or block columns"));
    }
    let longest = || cells.count("longest_row", None, count.div_ceil(rows)..=count.min(cols));
    let longest_row = cells.text("longest_row").map(|_| longest()).transpose()?.map(|longest| longest as u32);
    let repeats = cells.choice("repeats", Some(false), &[("no", false), ("yes", true)])?;
    Ok(Blocks { shape: shape.map(|side| side as u32), count: count as u32, longest_row, repeats })
}

fn read_lookup(cells: &Cells<'_>) -> Result<Lookup, String> {
    let ways = cells.count("ways", Some(32), 1..=MAX_WAYS.into())?;
    let sets = cells.count("sets", None, 1..=MAX_INDEX / ways)?;
    Ok(Lookup {
        sets: sets as u32,
        ways: ways as u32,
        queries: cells.count("queries", None, 1..=MAX_ELEMENTS)?,
        key_type: read_type(cells, "key_type", Some(DType::I64), &[DType::I32, DType::I64])?,
        key_stride: read_strides(cells, "key_strides", [1])?[0],
        out_stride: read_strides(cells, OUT[0], [1])?[0],
        tags: read_layout(cells, TAGS, packed([sets, ways], false, [1, 1]), DType::I64)?,
        fill: cells.share("fill", None)?,
        hit_rate: cells.share("hit_rate", None)?,
        invalid_rate: cells.share("invalid_rate", Some(0.0))?,
        zipf: cells.choice("distribution", Some(false), &[("uniform", false), ("zipf", true)])?,
    })
}

/// The cells of a row that is being written.
struct Written(Vec<(&'static str, String)>);

impl Written {
    fn put(&mut self, column: &'static str, value: impl ToString) {
        self.0.push((column, value.to_string()));
    }

    fn put_unless<T: PartialEq + ToString>(&mut self, column: &'static str, value: T, usual: T) {
        if value != usual {
            self.put(column, value);
        }
    }

    /// Only the strides of axes that are longer than 1 count.
    fn put_strides<const N: usize>(
        &mut self,
        column: &'static str,
        strides: [i64; N],
        usual: [i64; N],
        shape: [u64; N],
    ) {
        let differs = |&axis: &usize| shape[axis] > 1 && strides[axis] != usual[axis];
        if let Some(first) = (0..N).find(differs).filter(|_| !shape.contains(&0)) {
            self.put(
                column,
                strides[first.min(N.saturating_sub(2))..].iter().map(i64::to_string).collect::<Vec<_>>().join(" "),
            );
        }
    }

    fn put_layout(&mut self, columns: LayoutColumns, layout: &Layout, usual: &Layout, shape: [u64; 4]) {
        self.put_strides(columns[0], strides_of(layout), strides_of(usual), shape);
        self.put_unless(columns[1], layout.align, usual.align);
    }

    fn put_product(&mut self, product: &Product, blocks: Option<&Blocks>) {
        let &Product { m, n, k, batch: [outer, inner], ref out, .. } = product;
        let transposed = [product.a, product.b].map(|layout| layout.row == 1 && layout.col != 1);
        self.put_unless("outer_batch", outer, 1);
        self.put_unless("batch", inner, 1);
        [("m", m), ("n", n), ("k", k)].into_iter().for_each(|(column, len)| self.put(column, len));
        let letters = transposed.map(|transposed| if transposed { "t" } else { "n" });
        let mut a_shape = [outer, inner, m, k];
        if let Some(&Blocks { shape: [rows, cols], count, longest_row, repeats }) = blocks {
            a_shape = [1, count, rows, cols].map(u64::from);
            self.put("block", if rows == cols { rows.to_string() } else { format!("{rows}x{cols}") });
            self.put("sparsity", sparsity(count, m / u64::from(rows.max(1)) * (k / u64::from(cols.max(1)))));
            self.put("dense_layout", letters[1]);
            self.put("dtype", product.dtype);
            self.put_unless("out", out.dtype, product.dtype);
            longest_row.into_iter().for_each(|longest| self.put("longest_row", longest));
            self.put_unless("repeats", if repeats { "yes" } else { "no" }, "no");
        } else {
            self.put("layout", letters.concat());
            self.put("in", product.dtype);
            self.put("out", out.dtype);
            self.put_unless("form", if product.is_indirect() { "pointers" } else { "strided" }, "strided");
        }
        let usual = usual(product, transposed, blocks, product.is_indirect());
        self.put_layout(A, &product.a, &usual[0], a_shape);
        self.put_layout(B, &product.b, &usual[1], [outer, inner, k, n]);
        self.put_layout(OUT, &out.layout, &usual[2], [outer, inner, m, n]);
        match out.input {
            Input::None => {}
            Input::Out => self.put("input", "out"),
            Input::Separate => {
                let matrix = ("matrix", packed([m, n], false, product.batch));
                let (name, usual) = if out.input_layout.row == 0 { ("bias", BIAS) } else { matrix };
                self.put("input", name);
                self.put_layout(INPUT, &out.input_layout, &usual, [outer, inner, m, n]);
            }
        }
        for ([column, strides], scale, len) in [(LEFT, out.left, m), (RIGHT, out.right, n)] {
            if scale.present != 0 {
                self.put(column, scale.dtype);
                self.put_strides(
                    strides,
                    [scale.batch[0], scale.batch[1], scale.stride],
                    [0, 0, 1],
                    [outer, inner, len],
                );
            }
        }
        self.put_unless("activation", out.activation.name(), "none");
        self.put_unless("math", if product.math == Math::Tf32 { "tf32" } else { "full" }, "full");
    }

    fn put_lookup(&mut self, lookup: &Lookup) {
        let (sets, ways) = (lookup.sets.into(), lookup.ways.into());
        self.put("sets", sets);
        self.put("queries", lookup.queries);
        self.put("fill", lookup.fill);
        self.put("hit_rate", lookup.hit_rate);
        self.put_unless("invalid_rate", lookup.invalid_rate, 0.0);
        self.put_unless("distribution", if lookup.zipf { "zipf" } else { "uniform" }, "uniform");
        self.put_unless("ways", ways, 32);
        self.put_unless("key_type", lookup.key_type, DType::I64);
        self.put_strides("key_strides", [lookup.key_stride], [1], [lookup.queries]);
        self.put_strides(OUT[0], [lookup.out_stride], [1], [lookup.queries]);
        self.put_layout(TAGS, &lookup.tags, &packed([sets, ways], false, [1, 1]), [1, 1, sets, ways]);
    }
}

/// The share of absent blocks, in the fewest decimals that give the same count back.
fn sparsity(count: u32, places: u64) -> f64 {
    let exact = 1.0 - f64::from(count) / places as f64;
    let mut rounded = (1..15).map(|decimals| (exact * 10f64.powi(decimals)).round() / 10f64.powi(decimals));
    rounded.find(|share| ((1.0 - share) * places as f64).round() == f64::from(count)).unwrap_or(exact)
}

pub(super) fn write(problem: &Problem) -> Vec<(&'static str, String)> {
    let mut cells = Written(Vec::new());
    match problem {
        Problem::Dense(product) => cells.put_product(product, None),
        Problem::Sparse(product, blocks) => cells.put_product(product, Some(blocks)),
        Problem::Lookup(lookup) => cells.put_lookup(lookup),
    }
    cells.0
}
