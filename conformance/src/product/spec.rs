//! The description of a product.

use polygemm::{Activation, DType, Math, OpId, Result};

use super::data::Data;
use crate::{
    Profile,
    layout::Layout,
    placement::Placement,
    words::{Words, invalid, parse},
};

/// The most elements of one operand. Its bytes are kept on the host several times over.
const MOST_ELEMENTS: u128 = 1 << 28;

/// Where the `beta * input` term comes from.
#[derive(Clone, Copy)]
pub(crate) enum Input {
    None,
    /// The output's old value.
    Out,
    Separate(Layout),
}

/// How the blocks of a sparse matrix are placed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pattern {
    /// Each block is there by chance, and columns are sorted.
    Random,
    Unsorted,
    /// Unsorted, and some columns are named twice.
    Repeats,
    /// One full block row, among rows that are empty or nearly so.
    Uneven,
}

#[derive(Clone, Copy)]
pub(crate) struct Sparsity {
    pub(crate) block: [usize; 2],
    /// The percentage of blocks that are present.
    pub(crate) keep: u32,
    pub(crate) pattern: Pattern,
    pub(crate) values: Placement,
}

/// How a prepared kernel is called.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Usage {
    /// Twice, on one stream.
    Plain,
    /// From several threads at once, on their own streams and on a shared one.
    Threads,
    /// Captured in two graphs that replay at once.
    Graphs,
}

impl Usage {
    /// How many sets of operands it takes.
    pub(crate) fn copies(self) -> u64 {
        match self {
            Self::Plain => 1,
            Self::Threads => 4,
            Self::Graphs => 3,
        }
    }
}

/// Everything about a Gemm, BatchedGemm or BsrAddmm but the values.
#[derive(Clone)]
pub(crate) struct Spec {
    pub(crate) seed: u64,
    /// The layout of a dense A. Of a sparse one, only the type and shape count.
    pub(crate) a: Layout,
    pub(crate) sparsity: Option<Sparsity>,
    pub(crate) b: Layout,
    pub(crate) out: Layout,
    /// Whether the operands are pointer arrays.
    pub(crate) lists: bool,
    /// Whether B is given as constant weights.
    pub(crate) weights: bool,
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) input: Input,
    pub(crate) left: Option<Layout>,
    pub(crate) right: Option<Layout>,
    pub(crate) activation: Activation,
    pub(crate) math: Math,
    pub(crate) data: Data,
    pub(crate) usage: Usage,
}

/// A scale vector: `f32` or `out` for its type, and then layout tags.
fn scale(words: &mut Words<'_>, key: &str, out: &Layout, len: usize) -> Result<Option<Layout>> {
    let Some(value) = words.take(key) else { return Ok(None) };
    let (dtype, tags) = match value.split_once(',').unwrap_or((value, "")) {
        ("f32", tags) => (DType::F32, tags),
        ("out", tags) => (out.dtype, tags),
        _ => return Err(invalid(format!("{key} starts with f32 or out, unlike {value:?}"))),
    };
    tags.parse::<Placement>()?.of(dtype, [out.shape[0], out.shape[1], 1, len]).map(Some)
}

fn sparsity(words: &mut Words<'_>, [m, k]: [usize; 2]) -> Result<Sparsity> {
    let block = words.pair("block", |side| [side; 2])?.unwrap_or([1, 1]);
    if block.contains(&0) || !m.is_multiple_of(block[0]) || !k.is_multiple_of(block[1]) {
        return Err(invalid(format!("{m} x {k} is not a whole number of blocks of {block:?}")));
    }
    let patterns = [
        ("random", Pattern::Random),
        ("unsorted", Pattern::Unsorted),
        ("repeats", Pattern::Repeats),
        ("uneven", Pattern::Uneven),
    ];
    let values = Placement::take(words, "a")?;
    if values.repeated.contains(&true) {
        return Err(invalid("the blocks of a sparse matrix take no zero stride here"));
    }
    Ok(Sparsity { block, keep: words.or("keep", 50)?, pattern: words.choice("pattern", &patterns)?, values })
}

impl Spec {
    pub(crate) fn parse(mut words: Words<'_>) -> Result<Self> {
        let types = words.take("type").unwrap_or("f32");
        let (dtype, out_type) = types.split_once(':').unwrap_or((types, types));
        let (dtype, out_type): (DType, DType) = (parse("type", dtype)?, parse("type", out_type)?);
        if !dtype.outputs().contains(&out_type) {
            return Err(invalid(format!("no product goes from {dtype} to {out_type}")));
        }
        let (m, n, k) = (words.or("m", 1)?, words.or("n", 1)?, words.or("k", 1)?);
        let [outer, inner] = words.pair("batch", |len| [1, len])?.unwrap_or([1, 1]);
        for [rows, cols] in [[m, k], [k, n], [m, n]] {
            if [outer, inner, rows, cols].iter().fold(1u128, |size, &len| size.saturating_mul(len.max(1) as u128))
                > MOST_ELEMENTS
            {
                return Err(invalid(format!("an operand has more than the limit of {MOST_ELEMENTS} elements")));
            }
        }
        let sparsity = (words.op == "bsr").then(|| sparsity(&mut words, [m, k])).transpose()?;
        let lists = sparsity.is_none() && outer == 1 && words.take("lists").is_some();
        let mut operand = |key, dtype, [rows, cols]: [usize; 2]| {
            Placement::take(&mut words, key)?
                .of(dtype, [outer, inner, rows, cols])
                .map(|layout| Layout { shuffled: lists, ..layout })
        };
        let (a, b, out) =
            (operand("a", dtype, [m, k])?, operand("b", dtype, [k, n])?, operand("out", out_type, [m, n])?);
        let input = match words.take("input") {
            None => Input::None,
            Some("out") => Input::Out,
            Some(tags) => Input::Separate(tags.parse::<Placement>()?.of(out_type, out.shape)?),
        };
        let spec = Self {
            seed: words.seed,
            a,
            sparsity,
            b,
            out,
            lists,
            weights: words.take("weights").is_some(),
            alpha: words.or("alpha", 1.0)?,
            beta: if let Input::None = input { 0.0 } else { words.or("beta", 1.0)? },
            input,
            left: scale(&mut words, "left", &out, m)?,
            right: scale(&mut words, "right", &out, n)?,
            activation: words.or("act", Activation::None)?,
            math: words.take("tf32").map_or(Math::Full, |_| Math::Tf32),
            data: words.choice("data", Data::ALL)?,
            usage: words
                .choice("use", &[("plain", Usage::Plain), ("threads", Usage::Threads), ("graphs", Usage::Graphs)])?,
        };
        words.finish()?;
        if dtype == DType::I8 && !spec.data.is_whole() {
            return Err(invalid("i8 holds only whole numbers"));
        }
        if spec.weights && (sparsity.is_some() || lists || outer * inner != 1 || spec.usage != Usage::Plain) {
            return Err(invalid("only a single dense product in plain use takes weights"));
        }
        Ok(spec)
    }

    pub(crate) fn k(&self) -> usize {
        self.a.shape[3]
    }

    /// Roughly the bytes of all operands.
    fn bytes(&self) -> u64 {
        let a = self.sparsity.map_or(Some(self.a), |Sparsity { block, keep, pattern, values }| {
            let [rows, cols] = [self.a.shape[2] / block[0], self.k() / block[1]];
            // One row may be full, however few blocks are kept.
            let kept = (rows * cols * keep.min(100) as usize).div_ceil(100).max(cols);
            let blocks = if pattern == Pattern::Repeats { kept + kept.div_ceil(3) } else { kept };
            values.of(self.a.dtype, [1, blocks, block[0], block[1]]).ok()
        });
        let input = if let Input::Separate(layout) = self.input { Some(layout) } else { None };
        let operands = [a, Some(self.b), input, self.left, self.right, Some(self.out)];
        self.usage.copies() * operands.iter().flatten().map(Layout::bytes).sum::<u64>()
    }

    pub(crate) fn profile(&self) -> Profile {
        let [outer, inner, m, n] = self.out.shape;
        let op = match self.sparsity {
            Some(_) => OpId::BSR_ADDMM,
            None if self.lists || outer * inner != 1 => OpId::BATCHED_GEMM,
            None => OpId::GEMM,
        };
        let a = match &self.sparsity {
            Some(sparsity) => format!("block={:?}", sparsity.block),
            None => format!("a={}", self.a.kind()),
        };
        let mut variant = vec![a, format!("b={}", self.b.kind()), format!("out={}", self.out.kind())];
        let input = match self.input {
            Input::Separate(layout) if self.beta != 0.0 => match layout.strides {
                [.., 0, _] => "input=row",
                [.., 0] => "input=column",
                _ => "input=matrix",
            },
            Input::Out if self.beta != 0.0 => "input=out",
            _ => "input=none",
        };
        variant.extend([input.into(), format!("act={}", self.activation.name())]);
        let flags = [
            ("left", self.left.is_some()),
            ("right", self.right.is_some()),
            ("tf32", self.math == Math::Tf32),
            ("lists", self.lists),
        ];
        variant.extend(flags.iter().filter(|(_, set)| *set).map(|(name, _)| (*name).to_owned()));

        let shared = |layout: &Layout| layout.stored()[..2] != layout.shape[..2];
        let mut features = vec![
            format!("data={:?}", self.data),
            format!("use={:?}", (self.usage, self.weights)),
            format!("batch={:?}", [outer > 1, inner > 1, shared(&self.a), shared(&self.b)]),
            format!("size={:?}", [m.max(n) > 256, self.k() > 1024]),
        ];
        let far = |layout: &Layout| (layout.reach().len() >> 31 != 0).then(|| layout.stored()[1] > 1);
        features.push(format!("far={:?}", [&self.a, &self.b, &self.out].map(far)));
        features.push(format!("many={:?}", [outer * inner, m, n, self.k()].map(|len| len > 65535)));
        features.extend(self.sparsity.map(|sparsity| format!("pattern={:?}", sparsity.pattern)));
        let terms = self.k() as u64 * self.sparsity.map_or(100, |sparsity| sparsity.keep.into()) / 100;
        let calls = if self.usage == Usage::Plain { 1 } else { 8 };
        Profile {
            op: op.name(),
            types: format!("{} to {}", self.a.dtype, self.out.dtype),
            work: (outer * inner * m * n) as u64 * (terms + 8) * calls,
            bytes: self.bytes(),
            variant,
            features,
        }
    }
}
