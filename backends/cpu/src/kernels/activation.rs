//! The smooth activations. The f32 forms have no branches or calls, so the compiler vectorises their loops.

use std::{f64::consts, slice};

use polygemm_core::ops::Activation;

use crate::simd::Isa;

/// `sqrt(2 / pi)` and the factor of the cube, in GELU's approximation by tanh.
const TANH_FORM: [f64; 2] = [consts::FRAC_2_SQRT_PI * consts::FRAC_1_SQRT_2, 0.044715];

/// An activation as the contract writes it.
pub(crate) fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Relu if x < 0.0 => 0.0,
        Activation::None | Activation::Relu => x,
        Activation::Gelu => 0.5 * x * libm::erfc(-x * consts::FRAC_1_SQRT_2),
        Activation::GeluTanh => x / (1.0 + (-2.0 * TANH_FORM[0] * (x + TANH_FORM[1] * x * x * x)).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
    }
}

pub(super) fn activate_f64(activation: Activation, values: &mut [f64]) {
    values.iter_mut().for_each(|x| *x = activate(activation, *x));
}

/// `a * b + c`, in one instruction if the processor has such.
#[inline(always)]
fn mul_add<const FUSED: bool>(a: f32, b: f32, c: f32) -> f32 {
    if FUSED { a.mul_add(b, c) } else { a * b + c }
}

/// The smooth activation of each lane.
#[inline(always)]
pub(super) fn activate_lanes<I: Isa>(activation: Activation, mut vector: I::V) -> I::V {
    // SAFETY: a vector is plain bytes, and aligned for its lanes.
    let lanes = unsafe { slice::from_raw_parts_mut((&raw mut vector).cast(), I::BYTES / 4) };
    // Every instruction set with wider vectors than the portable one has FMA.
    if I::BYTES > 16 {
        activate_f32::<true>(activation, lanes)
    } else {
        activate_f32::<false>(activation, lanes)
    }
    vector
}

#[inline(always)]
fn activate_f32<const FUSED: bool>(activation: Activation, values: &mut [f32]) {
    if activation == Activation::Gelu {
        for x in values {
            *x *= normal_distribution::<FUSED>(*x);
        }
    } else if activation == Activation::GeluTanh {
        let [linear, cubic] = [2.0 * TANH_FORM[0], 2.0 * TANH_FORM[0] * TANH_FORM[1]].map(|factor| factor as f32);
        for x in values {
            *x *= sigmoid::<FUSED>(*x * mul_add::<FUSED>(cubic * *x, *x, linear));
        }
    } else {
        for x in values {
            *x *= sigmoid::<FUSED>(*x);
        }
    }
}

#[inline(always)]
fn polynomial<const FUSED: bool, const N: usize>(x: f32, ascending: [f32; N]) -> f32 {
    let mut value = ascending[N - 1];
    for power in (0..N - 1).rev() {
        value = mul_add::<FUSED>(value, x, ascending[power]);
    }
    value
}

/// `exp(x)` for `x <= 0`, and zero where that is not a normal number.
#[inline(always)]
fn decay<const FUSED: bool>(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // ln 2 in two parts. The first is short enough for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (consts::LN_2 - 355.0 / 512.0) as f32];
    let shifted = mul_add::<FUSED>(x, consts::LOG2_E as f32, ROUNDER);
    let rest = mul_add::<FUSED>(shifted - ROUNDER, -LN_2[1], mul_add::<FUSED>(shifted - ROUNDER, -LN_2[0], x));
    // A least-squares fit of exp on |rest| <= ln(2) / 2.
    let mantissa =
        polynomial::<FUSED, 7>(rest, [1.0, 1.0, 0.4999999, 0.1666642, 0.04166836, 0.008374807, 0.0013829385]);
    if x < -87.0 { 0.0 } else { mantissa * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23) }
}

#[inline(always)]
fn sigmoid<const FUSED: bool>(x: f32) -> f32 {
    let small = decay::<FUSED>(-x.abs());
    (if x < 0.0 { small } else { 1.0 }) / (1.0 + small)
}

#[inline(always)]
fn normal_distribution<const FUSED: bool>(x: f32) -> f32 {
    // A least-squares fit of the tail's ratio to `t * exp(-x^2 / 2)`, to a relative error of 4e-8.
    const FIT: [f32; 10] = [
        0.099744186,
        0.09956934,
        0.094838545,
        0.075348206,
        0.07640991,
        0.032865,
        0.0029106652,
        0.07177013,
        -0.071764424,
        0.018308453,
    ];
    let t = 1.0 / mul_add::<FUSED>(0.25, x.abs(), 1.0);
    let tail = t * polynomial::<FUSED, 10>(t, FIT) * decay::<FUSED>(-0.5 * x * x);
    if x < 0.0 { tail } else { 1.0 - tail }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_f32_forms_match_the_f64_ones() {
        let extremes = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 1e-30];
        let inputs: Vec<_> = (-20_000..20_000).map(|i| i as f32 / 199.0).chain(extremes).collect();
        let activations = [Activation::Gelu, Activation::GeluTanh, Activation::Silu];
        for (activation, form) in activations
            .into_iter()
            .flat_map(|it| [(it, activate_f32::<true> as fn(_, &mut _)), (it, activate_f32::<false>)])
        {
            let mut outputs = inputs.clone();
            form(activation, &mut outputs[..]);
            for (&x, &found) in inputs.iter().zip(&outputs) {
                let (found, right) = (f64::from(found), activate(activation, x.into()));
                // Rounding the exponent costs accuracy in the left tail, where the values are tiny.
                let allowed = right.abs() * 4e-7 * (1.0 + f64::from(x.clamp(-14.0, 0.0)).powi(2)) + 1e-35;
                let same = found == right || (found.is_nan() && right.is_nan());
                assert!(same || (found - right).abs() <= allowed, "{activation:?}({x}) is {found}, not {right}");
            }
        }
    }
}
