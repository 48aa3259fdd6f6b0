//! The values of a product's operands.
//!
//! A has at most [`DISTINCT`] different rows and B as many different columns, dealt out at random. So the oracle sums
//! at most `DISTINCT^2 * k` terms and still knows every element of the result, however large the product is.

use fastrand::Rng;
use polygemm::DType;

use super::spec::{Pattern, Sparsity, Spec};
use crate::{
    layout::Layout,
    number::{Format, noise, power_of_two},
};

const DISTINCT: usize = 128;

/// A kind of values for A and B.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Data {
    /// Small whole numbers and never zero, so that every term shows in the sum. i8 takes its whole range.
    Whole,
    Ones,
    /// Positive whole numbers, whose sums 16 bits cannot hold: rounding before the epilogue shows.
    Counts,
    /// The second half of each sum all but cancels the first, so that a partial sum kept in 16 bits shows.
    Seesaw,
    /// Only -128 and 127, which saturate 16-bit sums of pairs.
    Extremes,
    /// Whole numbers, with a NaN or an infinity in some rows and columns, and some zeros to meet them.
    Special,
    Normal,
    Positive,
    /// Large terms that nearly cancel.
    Cancelling,
    /// Exponents from a wide range.
    Wide,
    /// Every bit of A is used, and B picks columns of it. Any rounding of an operand, as to TF32, shows.
    PickA,
    /// The same with the operands' roles exchanged.
    PickB,
    /// B picks from an A that is near the largest finite value.
    Largest,
    /// B picks from an A of subnormal and barely normal values.
    Tiniest,
}

impl Data {
    pub(crate) const ALL: &[(&str, Self)] = &[
        ("whole", Self::Whole),
        ("ones", Self::Ones),
        ("counts", Self::Counts),
        ("seesaw", Self::Seesaw),
        ("extremes", Self::Extremes),
        ("special", Self::Special),
        ("normal", Self::Normal),
        ("positive", Self::Positive),
        ("cancelling", Self::Cancelling),
        ("wide", Self::Wide),
        ("pick-a", Self::PickA),
        ("pick-b", Self::PickB),
        ("largest", Self::Largest),
        ("tiniest", Self::Tiniest),
    ];

    /// Whether every value is a whole number.
    pub(crate) fn is_whole(self) -> bool {
        matches!(self, Self::Whole | Self::Ones | Self::Counts | Self::Seesaw | Self::Extremes)
    }

    /// Whether each sum has one term that is not zero, and that term is an operand's element.
    pub(crate) fn picks(self) -> bool {
        matches!(self, Self::PickA | Self::PickB | Self::Largest | Self::Tiniest)
    }

    /// Whether sums have rounding errors.
    pub(crate) fn is_real(self) -> bool {
        matches!(self, Self::Normal | Self::Positive | Self::Cancelling | Self::Wide)
    }

    /// A row of A, or a column of B.
    fn line(self, rng: &mut Rng, dtype: DType, of_a: bool, len: usize) -> Vec<f64> {
        let format = Format::of(dtype);
        let sign = |rng: &mut Rng| if rng.bool() { 1.0 } else { -1.0 };
        let wide = |rng: &mut Rng| {
            let range = format.max_exponent.min(100) / 3;
            sign(rng) * (1.0 + rng.f64()) * power_of_two(rng.i32(-range..range))
        };
        let picked = rng.usize(..len.max(1));
        let mut element = |index: usize| match self {
            _ if self.picks() && of_a == (self == Self::PickB) => f64::from(index == picked),
            Self::Whole if dtype == DType::I8 => rng.i8(..).into(),
            Self::Whole => sign(rng) * f64::from(rng.u8(1..=4)),
            Self::Special => rng.i8(-3..=3).into(),
            Self::Ones => 1.0,
            Self::Counts | Self::Seesaw => rng.u8(1..=7).into(),
            Self::Extremes => [-128.0, -128.0, -128.0, 127.0][rng.usize(..4)],
            Self::Normal | Self::Cancelling => (0..3).map(|_| 2.0 * rng.f64() - 1.0).sum(),
            Self::Positive => 0.01 + rng.f64(),
            Self::Wide | Self::PickA | Self::PickB => wide(rng),
            Self::Largest => sign(rng) * format.largest() * (1.0 - rng.f64() * power_of_two(-rng.i32(4..28))),
            Self::Tiniest => {
                sign(rng) * format.smallest_normal() * ((1.0 + rng.f64()) * power_of_two(rng.i32(-format.digits..16)))
            }
        };
        let mut line: Vec<f64> = (0..len).map(|index| format.round(element(index))).collect();
        if matches!(self, Self::Seesaw | Self::Cancelling) {
            // The middle stays as it is, so that the sums are small but not all zero.
            for index in 0..(len / 2).saturating_sub(2) {
                // Exact opposites would also cancel the rounding errors of a sum that goes in order.
                let nearly = if self == Self::Cancelling { 1.0 + rng.f64() / 256.0 } else { 1.0 };
                line[len - 1 - index] = if of_a { line[index] } else { format.round(-nearly * line[index]) };
            }
        }
        if self == Self::Special && len > 0 && rng.u8(..4) == 0 {
            // The ends are where a kernel's padding meets real values.
            line[[0, picked, len - 1][rng.usize(..3)]] = [f64::NAN, f64::INFINITY, f64::NEG_INFINITY][rng.usize(..3)];
        }
        line
    }
}

/// The different rows of A or columns of B.
pub(crate) struct Lines {
    pub(crate) lines: Vec<Vec<f64>>,
    /// Which of them each stored row or column is, if they are fewer than those.
    dealt: Option<u64>,
}

impl Lines {
    /// Every line, in order.
    fn all(lines: Vec<Vec<f64>>) -> Self {
        Self { lines, dealt: None }
    }

    /// The rows of a batch of row-major matrices, or their columns.
    pub(crate) fn of_matrices(values: &[f64], [count, rows, cols]: [usize; 3], columns: bool) -> Self {
        let ([lines, len], [to_line, to_next]) =
            if columns { ([cols, rows], [1, cols]) } else { ([rows, cols], [cols, 1]) };
        let first = |line: usize| line / lines * rows * cols + line % lines * to_line;
        Self::all(
            (0..count * lines).map(|line| (0..len).map(|at| values[first(line) + at * to_next]).collect()).collect(),
        )
    }

    /// The rows of a sparse matrix with these row-major blocks.
    pub(crate) fn of_blocks(values: &[f64], indices: &Indices, [rows, cols]: [usize; 2]) -> Self {
        let row = |row: usize| {
            let stretch = |block| &values[(block * rows + row % rows) * cols..][..cols];
            indices.row(row / rows).flat_map(stretch).copied().collect()
        };
        Self::all((0..(indices.crow.len() - 1) * rows).map(row).collect())
    }

    /// The lines of a layout whose last axis is the one that is summed over.
    fn random(spec: &Spec, rng: &mut Rng, layout: &Layout, of_a: bool) -> Self {
        let (stored, k) = (layout.stored(), layout.shape[3]);
        let count = stored[..3].iter().product::<usize>();
        let mut line = || spec.data.line(rng, layout.dtype, of_a, stored[3]).into_iter().cycle().take(k).collect();
        Self {
            lines: (0..count.min(DISTINCT)).map(|_| line()).collect(),
            dealt: (count > DISTINCT).then(|| rng.u64(..)),
        }
    }

    /// Which line the stored row or column of this number is.
    pub(crate) fn which(&self, number: usize) -> usize {
        self.dealt.map_or(number, |seed| noise(seed, number) as usize % DISTINCT)
    }
}

/// The indices of a sparse matrix.
#[derive(Clone, Default)]
pub(crate) struct Indices {
    pub(crate) crow: Vec<i64>,
    pub(crate) col: Vec<i64>,
}

impl Indices {
    pub(crate) fn random(spec: &Spec, Sparsity { block, keep, pattern, .. }: Sparsity) -> Self {
        let mut rng = Rng::with_seed(spec.seed);
        let (rows, cols) = (spec.a.shape[2] / block[0], (spec.k() / block[1]) as i64);
        let (mut this, full) = (Self { crow: vec![0], col: Vec::new() }, rng.usize(..rows.max(1)));
        for row in 0..rows {
            // One row always has a block, so that a small matrix does not turn into a dense problem by chance.
            let certain = (row == full && keep > 0).then(|| rng.i64(0..cols.max(1)));
            let keep = match pattern {
                Pattern::Uneven if row == full => 100,
                Pattern::Uneven => keep / 8 * u32::from(rng.bool()),
                _ => keep,
            };
            let mut columns: Vec<_> = (0..cols).filter(|&col| rng.u32(..100) < keep || certain == Some(col)).collect();
            if pattern == Pattern::Repeats {
                columns.extend_from_within(..columns.len().div_ceil(3));
            }
            if matches!(pattern, Pattern::Unsorted | Pattern::Repeats) {
                rng.shuffle(&mut columns);
            }
            this.col.extend(columns);
            this.crow.push(this.col.len() as i64);
        }
        this
    }

    /// The blocks of a block row.
    pub(crate) fn row(&self, block_row: usize) -> std::ops::Range<usize> {
        self.crow[block_row] as usize..self.crow[block_row + 1] as usize
    }
}

/// The values of the epilogue's operands, by the number of a stored element.
pub(crate) enum Elements {
    Given(Vec<f64>),
    /// Whole numbers from -64 to 63.
    Whole(u64),
    /// Those, with some NaN and infinities.
    Special(u64),
    /// Powers of two, of either sign.
    Powers(u64),
    /// Numbers between -2 and 2 that use every bit of a format.
    Real(u64, Format),
}

impl Elements {
    pub(crate) fn at(&self, number: usize) -> f64 {
        match *self {
            Self::Given(ref values) => values[number],
            Self::Whole(seed) => (noise(seed, number) % 128) as f64 - 64.0,
            Self::Special(seed) => match noise(seed, number) % 128 {
                0 => f64::NAN,
                1 => f64::INFINITY,
                2 => f64::NEG_INFINITY,
                other => other as f64 - 64.0,
            },
            Self::Powers(seed) => [0.25, 0.5, 1.0, 2.0, -0.5, -1.0, -2.0][noise(seed, number) as usize % 7],
            Self::Real(seed, format) => format.round(noise(seed, number) as i64 as f64 * power_of_two(-62)),
        }
    }
}

/// The values of every operand.
pub(crate) struct Values {
    /// The rows of A. That of a sparse matrix is its rows of the blocks of its block row, one after another.
    pub(crate) a: Lines,
    /// The columns of B.
    pub(crate) b: Lines,
    pub(crate) input: Elements,
    pub(crate) left: Elements,
    pub(crate) right: Elements,
}

impl Values {
    pub(crate) fn random(spec: &Spec, indices: &Indices, seed: u64) -> Self {
        let mut rng = Rng::with_seed(seed);
        let a = match spec.sparsity {
            Some(Sparsity { block: [rows, cols], .. }) => {
                let row = |row| spec.data.line(&mut rng, spec.a.dtype, true, indices.row(row / rows).len() * cols);
                Lines::all((0..spec.a.shape[2]).map(row).collect())
            }
            None => Lines::random(spec, &mut rng, &spec.a, true),
        };
        let b = Lines::random(spec, &mut rng, &spec.b.transposed(), false);
        let real = spec.data.is_real();
        let mut scales = |layout: Option<Layout>| match layout {
            Some(layout) if real => Elements::Real(rng.u64(..), Format::of(layout.dtype)),
            _ => Elements::Powers(rng.u64(..)),
        };
        let (left, right) = (scales(spec.left), scales(spec.right));
        let input = match spec.data {
            Data::Special => Elements::Special(rng.u64(..)),
            _ if real => Elements::Real(rng.u64(..), Format::of(spec.out.dtype)),
            _ => Elements::Whole(rng.u64(..)),
        };
        Self { a, b, input, left, right }
    }

    /// Which of `a.lines` a row of the output uses.
    pub(crate) fn row(&self, spec: &Spec, [outer, inner, row]: [usize; 3]) -> usize {
        if spec.sparsity.is_some() { row } else { self.a.which(spec.a.line_number([outer, inner, row])) }
    }

    /// Which of `b.lines` a column of the output uses.
    pub(crate) fn column(&self, spec: &Spec, [outer, inner, col]: [usize; 3]) -> usize {
        self.b.which(spec.b.transposed().line_number([outer, inner, col]))
    }
}
