//! Whether strided views share a byte.
//!
//! Two elements meet when a sum of strides times bounded integers equals the distance between the views. The search
//! for such a sum is exact and, for the layouts that programs use, takes a few steps. It gives up after [`STEPS`], and
//! the views then count as overlapping.

use super::raw::Raw;

const STEPS: u32 = 1 << 20;

/// `stride * x`, for any `x` from `low` to `high`.
#[derive(Clone, Copy, Default)]
struct Term {
    stride: i128,
    low: i128,
    high: i128,
}

fn gcd(a: i128, b: i128) -> i128 {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Whether terms with positive, falling strides can sum to `target`.
fn search(terms: &[Term], target: i128, steps: &mut u32) -> bool {
    let Some((first, rest)) = terms.split_first() else { return target == 0 };
    if target % terms.iter().fold(0, |divisor, term| gcd(term.stride, divisor)) != 0 {
        return false;
    }
    let (least, most) = rest
        .iter()
        .fold((0, 0), |(least, most), term| (least + term.stride * term.low, most + term.stride * term.high));
    let from = first.low.max(-(most - target).div_euclid(first.stride));
    let to = first.high.min((target - least).div_euclid(first.stride));
    (from..=to).any(|x| {
        *steps += 1;
        *steps > STEPS || search(rest, target - x * first.stride, steps)
    })
}

/// Whether any terms, at most nine, can sum to `target`.
fn solvable(given: impl Iterator<Item = Term>, target: i128) -> bool {
    let (mut terms, mut count) = ([Term::default(); 9], 0);
    for Term { stride, low, high } in given.filter(|term| term.stride != 0) {
        terms[count] =
            if stride > 0 { Term { stride, low, high } } else { Term { stride: -stride, low: -high, high: -low } };
        count += 1;
    }
    terms[..count].sort_unstable_by_key(|term| term.stride);
    // A term whose stride is a multiple of a smaller one's, and which that one spans, only widens the smaller one's range.
    let mut kept = 0;
    for index in 0..count {
        let term = terms[index];
        let absorbs = |small: &&mut Term| {
            term.stride % small.stride == 0 && term.stride / small.stride <= small.high - small.low + 1
        };
        if let Some(small) = terms[..kept].iter_mut().find(absorbs) {
            let ratio = term.stride / small.stride;
            (small.low, small.high) = (small.low + ratio * term.low, small.high + ratio * term.high);
        } else {
            terms[kept] = term;
            kept += 1;
        }
    }
    terms[..kept].reverse();
    search(&terms[..kept], target, &mut 0)
}

/// Whether two elements of a view share an address.
#[inline]
pub(crate) fn with_itself(view: &Raw<'_>) -> bool {
    // Nearly always each axis steps over all those inside it, with the rows either outside or inside the columns.
    let nested = |order: [usize; 4]| {
        let step = |span: usize, axis: usize| {
            let (len, stride) = (view.shape[axis], view.strides[axis].unsigned_abs());
            (len == 1 || stride >= span).then(|| span + stride * (len - 1))
        };
        order.into_iter().try_fold(1, step).is_some()
    };
    !view.is_empty() && !nested([3, 2, 1, 0]) && !nested([2, 3, 1, 0]) && repeats(view)
}

fn repeats(view: &Raw<'_>) -> bool {
    let either_way = |axis: usize| {
        let high = view.shape[axis] as i128 - 1;
        Term { stride: view.strides[axis] as i128, low: -high, high }
    };
    // Two different elements differ first along some axis, and can be named so that the difference there is positive.
    (0..4)
        .filter(|&axis| view.shape[axis] > 1)
        .any(|axis| solvable([Term { low: 1, ..either_way(axis) }].into_iter().chain((axis + 1..4).map(either_way)), 0))
}

/// Whether two views share a byte.
#[inline]
pub(crate) fn between(a: &Raw<'_>, b: &Raw<'_>) -> bool {
    if a.is_empty() || b.is_empty() {
        return false;
    }
    let distance = b.pointer.addr() as i128 - a.pointer.addr() as i128;
    let (reach_a, reach_b) = (a.reach(), b.reach());
    let near = distance + (reach_b.start as i128) < reach_a.end as i128
        && (reach_a.start as i128) < distance + reach_b.end as i128;
    near && meet(a, b, distance)
}

fn meet(a: &Raw<'_>, b: &Raw<'_>, distance: i128) -> bool {
    fn terms(view: &Raw<'_>, sign: i128) -> impl Iterator<Item = Term> {
        let bytes = sign * view.dtype.size() as i128;
        view.shape.into_iter().zip(view.strides).map(move |(len, stride)| Term {
            stride: stride as i128 * bytes,
            low: 0,
            high: len as i128 - 1,
        })
    }
    // Elements are aligned to their size, so they can meet only at multiples of the smaller one.
    let (size_a, size_b) = (a.dtype.size() as i128, b.dtype.size() as i128);
    let unit = size_a.min(size_b);
    let inside = Term { stride: unit, low: 1 - size_b / unit, high: size_a / unit - 1 };
    solvable(terms(a, 1).chain(terms(b, -1)).chain([inside]), distance)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use polygemm_core::DType;
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::view::raw::Origin;

    fn view(dtype: DType, offset: usize, shape: [usize; 4], strides: [isize; 4]) -> Raw<'static> {
        let pointer = std::ptr::without_provenance_mut(4096 + offset * dtype.size());
        Raw::new(Origin::Host, dtype, pointer, &shape, &strides).unwrap()
    }

    fn views() -> impl Strategy<Value = Raw<'static>> {
        let types = prop::sample::select(vec![DType::I8, DType::F16, DType::F32]);
        (types, 0..24usize, prop::array::uniform4(1..4usize), prop::array::uniform4(-20..20isize))
            .prop_map(|(dtype, offset, shape, strides)| view(dtype, offset, shape, strides))
    }

    impl std::fmt::Debug for Raw<'_> {
        fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
            (self.dtype, self.pointer, self.shape, self.strides).fmt(f)
        }
    }

    fn bytes(view: &Raw<'_>) -> Vec<isize> {
        let size = view.dtype.size() as isize;
        let mut all: Vec<_> = (0..size).map(|byte| view.pointer.addr() as isize + byte).collect();
        for (len, stride) in view.shape.into_iter().zip(view.strides) {
            all = (0..len as isize).flat_map(|index| all.iter().map(move |at| at + index * stride * size)).collect();
        }
        all
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn agrees_with_listing_every_byte(a in views(), b in views()) {
            let distinct: BTreeSet<_> = bytes(&a).into_iter().collect();
            prop_assert_eq!(with_itself(&a), distinct.len() < bytes(&a).len());
            prop_assert_eq!(between(&a, &b), bytes(&b).iter().any(|byte| distinct.contains(byte)));
        }
    }

    #[test]
    fn column_slices_of_a_tall_matrix_are_told_apart() {
        let columns = |first| view(DType::F32, first, [1, 1, 1 << 30, 8], [0, 0, 16, 1]);
        assert!(!between(&columns(0), &columns(8)));
        assert!(between(&columns(0), &columns(7)));
    }
}
