//! Whether an f32 product is as accurate as a plain f32 sum. The per-element bound has to allow for the worst case, so
//! it would let through a kernel that is several times less accurate on average.

use super::{
    data::{Indices, Values},
    oracle::{Oracle, stretches},
    spec::{Input, Spec},
};
use crate::{Fault, check::require};
use polygemm::{Activation, DType, Math};

/// How much larger than the plain sum's a kernel's root-mean-square error may be.
const ALLOWED: f64 = 1.1;
/// With fewer sums, or shorter ones, the ratio varies too much by chance.
const LEAST_SUMS: usize = 1 << 14;
const LEAST_TERMS: usize = 128;

/// The squared errors of results and of plain sums, each relative to its terms' magnitudes.
pub(super) struct Accuracy {
    /// The squared error of the plain f32 sum of each row and column.
    plain: Vec<f64>,
}

/// Sums of squared errors: the kernel's, and the plain sum's.
pub(super) type Totals = [f64; 2];

impl Accuracy {
    /// The yardstick, for a plain f32 product of real values that is large enough.
    pub(super) fn new(spec: &Spec, indices: &Indices, values: &Values, oracle: &Oracle) -> Option<Self> {
        let plain = matches!(spec.input, Input::None) && spec.left.or(spec.right).is_none() && spec.alpha == 1.0;
        let large = values.a.lines.len() * values.b.lines.len() >= LEAST_SUMS && spec.k() >= LEAST_TERMS;
        let full = (spec.a.dtype, spec.math, spec.activation) == (DType::F32, Math::Full, Activation::None);
        if !(plain && large && full && spec.data.is_real()) {
            return None;
        }
        let mut plain = Vec::new();
        for (row, a) in values.a.lines.iter().enumerate() {
            for (column, b) in values.b.lines.iter().enumerate() {
                let mut sum = 0.0f32;
                stretches(spec, indices, row, [a, b], |a, b| {
                    sum = a.iter().zip(b).fold(sum, |sum, (&a, &b)| sum + a as f32 * b as f32);
                });
                plain.push(squared_error(values, oracle, [row, column], sum.into()));
            }
        }
        Some(Self { plain })
    }

    /// Counts one element of a result.
    pub(super) fn add(
        &self,
        totals: &mut Totals,
        values: &Values,
        oracle: &Oracle,
        [row, column]: [usize; 2],
        found: f64,
    ) {
        totals[0] += squared_error(values, oracle, [row, column], found);
        totals[1] += self.plain[row * values.b.lines.len() + column];
    }

    pub(super) fn judge([kernel, plain]: Totals) -> Result<(), Fault> {
        require!(
            kernel <= plain * ALLOWED * ALLOWED,
            "the root-mean-square error is {:.2} times that of a plain f32 sum, and at most {ALLOWED} is allowed",
            (kernel / plain).sqrt()
        );
        Ok(())
    }
}

fn squared_error(values: &Values, oracle: &Oracle, [row, column]: [usize; 2], found: f64) -> f64 {
    let sum = oracle.sum(values, row, column);
    if sum.magnitude == 0.0 { 0.0 } else { ((found - sum.value) / sum.magnitude).powi(2) }
}
