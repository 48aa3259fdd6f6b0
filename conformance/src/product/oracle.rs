//! What a product's result must be.
//!
//! Every element gets an interval. Where each step is exact in the accumulator's type, the interval is one value: the
//! true result, rounded once. Elsewhere it is wide enough for any order of summation, and for matrix units that
//! truncate.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI};

use polygemm::{Activation, DType, Math};

use super::{
    data::{Data, Indices, Values},
    spec::{Input, Spec},
};
use crate::{
    layout::Layout,
    number::{Format, is_power_of_two, power_of_two},
};

/// Roundings that an epilogue may take, with room to spare.
const EPILOGUE_STEPS: f64 = 8.0;
/// The error allowed to a smooth activation, in units of the accumulator's epsilon times the argument.
const ACTIVATION_STEPS: f64 = 16.0;
/// No activation is steeper than this.
const STEEPEST: f64 = 1.13;

/// The sum of one row of A and one column of B.
#[derive(Clone, Copy, Default)]
pub(super) struct Sum {
    pub(super) value: f64,
    /// The sum of the terms' magnitudes.
    pub(super) magnitude: f64,
}

/// The values that an element may have.
#[derive(Clone, Copy)]
pub(super) struct Interval {
    pub(super) low: f64,
    pub(super) high: f64,
}

impl Interval {
    pub(super) fn exactly(value: f64) -> Self {
        Self { low: value, high: value }
    }

    pub(super) fn holds(self, value: f64) -> bool {
        (self.low <= value && value <= self.high) || (value.is_nan() && self.low.is_nan())
    }
}

/// The error function, from its series in positive terms.
fn erf(x: f64) -> f64 {
    if x.abs() > 6.0 {
        return x.signum();
    }
    let (mut term, mut sum, mut odd) = (x, x, 1.0);
    while term.abs() > sum.abs() * 1e-18 {
        odd += 2.0;
        term *= 2.0 * x * x / odd;
        sum += term;
    }
    FRAC_2_SQRT_PI * (-x * x).exp() * sum
}

fn activate(activation: Activation, x: f64) -> f64 {
    let gate = match activation {
        Activation::Relu if x < 0.0 => return 0.0,
        Activation::None | Activation::Relu => return x,
        Activation::Gelu => (1.0 + erf(x * FRAC_1_SQRT_2)) / 2.0,
        Activation::GeluTanh => (1.0 + (FRAC_2_PI.sqrt() * x * (1.0 + 0.044715 * x * x)).tanh()) / 2.0,
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
    };
    x * gate
}

/// Calls `visit` with each stretch of a row of A and the part of B's column that it meets.
pub(super) fn stretches(
    spec: &Spec,
    indices: &Indices,
    row: usize,
    [a, b]: [&[f64]; 2],
    mut visit: impl FnMut(&[f64], &[f64]),
) {
    let Some(sparsity) = &spec.sparsity else { return visit(a, b) };
    let [rows, cols] = sparsity.block;
    for (values, &col) in a.chunks_exact(cols).zip(&indices.col[indices.row(row / rows)]) {
        visit(values, &b[col as usize * cols..][..cols]);
    }
}

/// The sums of a product's different rows and columns.
pub(super) struct Oracle {
    sums: Vec<Sum>,
    /// The type that the kernel sums and finishes in.
    accumulator: Format,
}

impl Oracle {
    pub(super) fn new(spec: &Spec, indices: &Indices, values: &Values) -> Self {
        let mut sums = Vec::with_capacity(values.a.lines.len() * values.b.lines.len());
        for (row, a) in values.a.lines.iter().enumerate() {
            for b in &values.b.lines {
                let mut sum = Sum::default();
                stretches(spec, indices, row, [a, b], |a, b| {
                    let Sum { mut value, mut magnitude } = sum;
                    for (a, b) in a.iter().zip(b) {
                        value += a * b;
                        magnitude += (a * b).abs();
                    }
                    sum = Sum { value, magnitude };
                });
                sums.push(sum);
            }
        }
        Self { sums, accumulator: Format::of(if spec.a.dtype == DType::F64 { DType::F64 } else { DType::F32 }) }
    }

    /// The sum of `a.lines[row]` and `b.lines[column]`.
    pub(super) fn sum(&self, values: &Values, row: usize, column: usize) -> Sum {
        self.sums[row * values.b.lines.len() + column]
    }

    /// The values that an element of the output may have.
    pub(super) fn expect(
        &self,
        spec: &Spec,
        values: &Values,
        index @ [outer, inner, row, col]: [usize; 4],
    ) -> Interval {
        let line = values.row(spec, [outer, inner, row]);
        let mut sum = self.sum(values, line, values.column(spec, [outer, inner, col]));
        if spec.alpha == 0.0 {
            sum = Sum::default();
        }
        let input = match &spec.input {
            Input::Out if spec.beta != 0.0 => values.input.at(spec.out.number(index)),
            Input::Separate(layout) if spec.beta != 0.0 => values.input.at(layout.number(index)),
            _ => 0.0,
        };
        if spec.a.dtype == DType::I8 {
            sum.value = (sum.value as i64 as i32).into();
        }
        if spec.out.dtype == DType::I32 {
            let whole = (spec.alpha as i64 * sum.value as i64 + spec.beta as i64 * input as i64) as i32;
            return Interval::exactly(activate(spec.activation, whole.into()));
        }

        let number = |layout: &Layout, position| layout.number([outer, inner, 0, position]);
        let left = spec.left.as_ref().map_or(1.0, |layout| values.left.at(number(layout, row)));
        let right = spec.right.as_ref().map_or(1.0, |layout| values.right.at(number(layout, col)));
        let (factor, addend) = (spec.alpha * left * right, spec.beta * input);
        let x = factor * sum.value + addend;
        let (mut error, out) =
            (self.error(spec, sum, values.a.lines[line].len(), factor, addend), Format::of(spec.out.dtype));
        if !x.is_finite() {
            return Interval::exactly(activate(spec.activation, x));
        }
        // Hardware may flush a 16-bit subnormal operand to zero, which leaves only the addend.
        let may_flush = spec.data == Data::Tiniest
            && spec.a.dtype.is_half()
            && sum.magnitude < Format::of(spec.a.dtype).smallest_normal();
        let flushed = if may_flush { addend } else { x };
        let (low, high) = if let Activation::None | Activation::Relu = spec.activation {
            (activate(spec.activation, x.min(flushed) - error), activate(spec.activation, x.max(flushed) + error))
        } else {
            error = STEEPEST * error + ACTIVATION_STEPS * self.accumulator.epsilon() * x.abs();
            let y = activate(spec.activation, x);
            let flushed = if may_flush { activate(spec.activation, flushed) } else { y };
            (y.min(flushed) - error, y.max(flushed) + error)
        };
        Interval { low: out.round(low), high: out.round(high) }
    }

    /// A bound on the error of `factor * sum + addend`, where the sum has that many terms.
    fn error(&self, spec: &Spec, sum: Sum, terms: usize, factor: f64, addend: f64) -> f64 {
        let epsilon = self.accumulator.epsilon();
        let whole = spec.data.is_whole() || spec.data == Data::Special;
        // i8 is summed exactly, and only then scaled.
        let magnitude = factor.abs() * if spec.a.dtype == DType::I8 { sum.value.abs() } else { sum.magnitude };
        let shortened = if spec.math == Math::Tf32 && spec.a.dtype == DType::F32 && !whole {
            power_of_two(-9) * 1.001
        } else {
            0.0
        };
        if shortened == 0.0 && (factor == 0.0 || is_power_of_two(factor)) {
            // Every partial result is then a multiple of the smaller scale, and is exact if it has few enough digits.
            let scales = [factor, if addend == 0.0 { 0.0 } else { spec.beta }];
            let grain =
                scales.iter().filter(|&&scale| scale != 0.0).fold(f64::INFINITY, |grain, scale| grain.min(scale.abs()));
            let fits = (magnitude + addend.abs()) * epsilon <= 2.0 * grain;
            if (whole && fits && (addend == 0.0 || is_power_of_two(spec.beta))) || (spec.data.picks() && addend == 0.0)
            {
                return 0.0;
            }
        }
        let steps = EPILOGUE_STEPS + if spec.a.dtype == DType::I8 { 0.0 } else { terms as f64 };
        steps * epsilon * (magnitude + addend.abs()) + shortened * magnitude
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn activations_match_published_values() {
        // From Python's `math.erf`, `math.tanh` and `math.exp`.
        for (x, expected) in
            [(0.5, 0.520_499_877_813_046_5), (-2.0, -0.995_322_265_018_952_7), (5.0, 0.999_999_999_998_462_6)]
        {
            assert!((erf(x) - expected).abs() < 1e-15, "erf({x})");
        }
        let at_one = [1.0, 1.0, 0.841_344_746_068_542_9, 0.841_191_990_608_276_8, 0.731_058_578_630_004_9];
        for (activation, expected) in Activation::ALL.into_iter().zip(at_one) {
            assert!((activate(activation, 1.0) - expected).abs() < 1e-15, "{activation:?}");
            assert!(activate(activation, f64::NAN).is_nan(), "{activation:?}");
        }
    }
}
