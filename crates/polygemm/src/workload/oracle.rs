//! The right values of a sample of a product's output, in f64, and comparing an output with them.

use std::fmt::Write;

use polygemm_core::{
    DType, Element, Error, Result,
    ops::{Activation, Input, Math, Product},
    with_element,
};

use super::{
    case::{A, B, Case, INPUT, LEFT, OUT, RIGHT},
    operand::{Placement, Tile},
};
use crate::{Buffer, Stream};

/// About how many terms are summed for one problem's sample.
const TERMS: usize = 1 << 22;
/// The longest sum. The host holds whole rows and columns in f64.
const MAX_K: u64 = 1 << 24;
/// Samples that are nearer than this many bytes are fetched in one copy.
const GAP: usize = 32 << 10;

/// One element of the output.
pub(super) struct Sample {
    pub(super) index: [usize; 4],
    pub(super) value: f64,
    pub(super) tolerance: f64,
    /// The further error of a peer that rounds its partial sums to the output's type, as cuBLAS may.
    pub(super) peer_tolerance: f64,
}

/// Up to `count` indices below `len`: the first, the last, and one from each even stretch between them.
pub(super) fn spread(len: usize, count: usize, random: &mut fastrand::Rng) -> Vec<usize> {
    if len <= count {
        return (0..len).collect();
    }
    let bound = |stretch: usize| 1 + stretch * (len - 2) / (count - 2);
    let between = (0..count - 2).map(|stretch| random.usize(bound(stretch)..bound(stretch + 1)));
    [0].into_iter().chain(between).chain([len - 1]).collect()
}

/// Half the distance from 1 to the next number.
fn unit_roundoff(dtype: DType) -> f64 {
    match dtype {
        DType::F64 => f64::EPSILON / 2.0,
        DType::F32 => f64::from(f32::EPSILON) / 2.0,
        DType::F16 => 1.0 / 2048.0,
        DType::Bf16 => 1.0 / 256.0,
        DType::I8 | DType::I32 | DType::I64 => 0.0,
    }
}

/// How far a sum of `k` products of a [`Tile`]'s values may be off.
fn sum_tolerance(product: &Product) -> f64 {
    let k = product.k as f64;
    // Rounding errors add up like a random walk, to the order of k. Matrix units truncate, which gives k^1.5.
    let growth = 64.0 + 32.0 * k + k.powf(1.5) / 2.0;
    match product.dtype {
        DType::I8 => 0.0,
        DType::F64 => unit_roundoff(DType::F64) * growth,
        DType::F32 if product.math == Math::Tf32 => unit_roundoff(DType::F32) * growth + (k.sqrt() + 2.0) / 64.0,
        _ => unit_roundoff(DType::F32) * growth,
    }
}

/// The result, and how far hardware's approximate exponentials may move it.
fn activate(activation: Activation, x: f64) -> (f64, f64) {
    let gate = match activation {
        Activation::None => return (x, 0.0),
        Activation::Relu => return (x.max(0.0), 0.0),
        Activation::Gelu => (1.0 + libm::erf(x / 2f64.sqrt())) / 2.0,
        Activation::GeluTanh => (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh()) / 2.0,
        Activation::Silu => 1.0 / (1.0 + (-x).exp()),
    };
    (x * gate, x.abs() / 1024.0)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest), mut sums) = (a.as_chunks::<4>(), b.as_chunks::<4>(), [0.0; 4]);
    for (a, b) in a.iter().zip(b) {
        sums = [sums[0] + a[0] * b[0], sums[1] + a[1] * b[1], sums[2] + a[2] * b[2], sums[3] + a[3] * b[3]];
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}

/// A grid of rows and columns, edges included, in each of some entries of the batch.
pub(super) fn samples(case: &Case, product: &Product, tiles: &[Option<Tile>; 6]) -> Result<Vec<Sample>> {
    if product.k > MAX_K {
        return Err(Error::OutOfMemory(format!(
            "checking sums of more than {MAX_K} terms takes too much of the host's"
        )));
    }
    let ([outer, inner, m, n], k) = (case.placement(OUT).shape, product.k as usize);
    let operand = |operand: usize| case.placements[operand].as_ref().zip(tiles[operand].as_ref());
    let at = |which: usize, index| operand(which).map(|(placement, tile)| tile.at(placement.offset(index)));
    let (Some((a, a_tile)), Some((b, b_tile))) = (operand(A), operand(B)) else {
        unreachable!("a product has A and B")
    };
    let row_of_a = |[outer, inner]: [usize; 2], i: usize| -> Vec<f64> {
        let Some(pattern) = &case.pattern else {
            return (0..k).map(|l| a_tile.at(a.offset([outer, inner, i, l]))).collect();
        };
        let ([rows, cols], mut row) = (pattern.block(), vec![0.0; k]);
        for block in pattern.crow()[i / rows] as usize..pattern.crow()[i / rows + 1] as usize {
            let start = pattern.col()[block] as usize * cols;
            (0..cols).for_each(|l| row[start + l] += a_tile.at(a.offset([0, block, i % rows, l])));
        }
        row
    };

    let mut random = fastrand::Rng::with_seed(0);
    let entries = spread(outer * inner, (TERMS / k.max(1) / (m * n).min(256)).clamp(3, 16), &mut random);
    let side = (TERMS / k.max(1) / entries.len()).isqrt().clamp(if k > TERMS { 2 } else { 8 }, 64);
    let (sum_tolerance, roundoff) = (sum_tolerance(product), unit_roundoff(product.out.dtype));
    let mut samples = Vec::new();
    for [outer, inner] in entries.into_iter().map(|entry| [entry / inner, entry % inner]) {
        let rows: Vec<_> = spread(m, side, &mut random).into_iter().map(|i| (i, row_of_a([outer, inner], i))).collect();
        for j in spread(n, side * (side / rows.len()).min(4), &mut random) {
            let column: Vec<_> = (0..k).map(|l| b_tile.at(b.offset([outer, inner, l, j]))).collect();
            for &(i, ref row) in &rows {
                let index = [outer, inner, i, j];
                let scale =
                    at(LEFT, [outer, inner, 0, i]).unwrap_or(1.0) * at(RIGHT, [outer, inner, 0, j]).unwrap_or(1.0);
                let input = at(if product.out.input == Input::Out { OUT } else { INPUT }, index);
                let terms = [scale * dot(row, &column), case.beta() * input.unwrap_or(0.0)];
                let (value, approximation) = activate(product.out.activation, terms[0] + terms[1]);
                let epilogue = 8.0 * roundoff.min(unit_roundoff(DType::F32)) * (terms[0].abs() + terms[1].abs() + 1.0);
                let tolerance = scale.abs() * sum_tolerance + epilogue + approximation + 1.01 * roundoff * value.abs();
                samples.push(Sample { index, value, tolerance, peer_tolerance: 16.0 * roundoff * (k as f64).sqrt() });
            }
        }
    }
    // A result near the largest f16 may round to infinity.
    samples.retain(|sample| product.out.dtype != DType::F16 || sample.value.abs() < 60_000.0);
    Ok(samples)
}

/// What is wrong with the first copy of an output, if anything is. The samples are in the order of their places.
pub(super) fn compare(
    stream: &Stream,
    (placement, out): (&Placement, &Buffer<u8>),
    samples: &[Sample],
    is_peer: bool,
) -> Result<Option<String>> {
    let size = placement.dtype.size();
    let place = |sample: &Sample| placement.offset(sample.index) * size;
    let (mut bytes, mut wrong) = (Vec::new(), Vec::new());
    for run in samples.chunk_by(|one, next| place(next) - place(one) < GAP) {
        let start = place(&run[0]);
        bytes.resize(place(&run[run.len() - 1]) + size - start, 0);
        stream.read(out, start, &mut bytes)?;
        for sample in run {
            let element = &bytes[place(sample) - start..][..size];
            let found = with_element!(placement.dtype, T => bytemuck::pod_read_unaligned::<T>(element).to_f64());
            let tolerance = sample.tolerance + if is_peer { sample.peer_tolerance } else { 0.0 };
            if found.is_nan() || (found - sample.value).abs() > tolerance {
                wrong.push((sample, found));
            }
        }
    }
    Ok((!wrong.is_empty()).then(|| describe(&wrong, samples)))
}

/// Says where the errors are, which tells a wrong edge, tile or batch entry from a wrong sum.
fn describe(wrong: &[(&Sample, f64)], samples: &[Sample]) -> String {
    let unwritten = wrong.iter().filter(|(_, found)| found.is_nan()).count();
    let mut text = format!(
        "{} of {} sampled elements are wrong, {unwritten} of them NaN or unwritten",
        wrong.len(),
        samples.len()
    );
    for (axis, name) in ["outer entries", "entries", "rows", "columns"].into_iter().enumerate() {
        let distinct = |indices: &mut dyn Iterator<Item = usize>| indices.collect::<std::collections::BTreeSet<_>>();
        let (bad, all) = (
            distinct(&mut wrong.iter().map(|(sample, _)| sample.index[axis])),
            distinct(&mut samples.iter().map(|sample| sample.index[axis])),
        );
        if bad.len() < all.len() {
            let first: Vec<_> = bad.iter().take(24).collect();
            let _ = write!(text, "\n  in {} of {} sampled {name}: {first:?}", bad.len(), all.len());
        }
    }
    for (Sample { index, value, tolerance, .. }, found) in wrong.iter().step_by(wrong.len().div_ceil(6)) {
        let _ = write!(text, "\n  out{index:?} is {found:.7e}, not {value:.7e} within {tolerance:.1e}");
    }
    text
}
