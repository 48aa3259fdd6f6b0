//! The smooth activations. The f32 forms are written in vectors, since the compiler does not always find them.

use std::f64::consts;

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

/// The smooth activation of each f32 lane.
///
/// # Safety
///
/// The processor has the instruction set. That is all that the functions below need, too.
#[cfg_attr(optimised, inline(always))]
pub(super) unsafe fn activate_lanes<I: Isa>(activation: Activation, x: I::V) -> I::V {
    let [linear, cubic] = [2.0 * TANH_FORM[0], 2.0 * TANH_FORM[0] * TANH_FORM[1]].map(|factor| factor as f32);
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let gate = match activation {
            Activation::Gelu => normal_distribution::<I>(x),
            Activation::GeluTanh => {
                sigmoid::<I>(I::mul::<f32>(x, polynomial::<I, 2>(I::mul::<f32>(x, x), [linear, cubic])))
            }
            _ => sigmoid::<I>(x),
        };
        I::mul::<f32>(x, gate)
    }
}

#[cfg_attr(optimised, inline(always))]
unsafe fn polynomial<I: Isa, const N: usize>(x: I::V, ascending: [f32; N]) -> I::V {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let mut value = I::splat(ascending[N - 1]);
        for power in (0..N - 1).rev() {
            value = I::mul_add::<f32>(I::splat(ascending[power]), value, x);
        }
        value
    }
}

/// `exp(x)` for `x <= 0`, and zero where that is not a normal number.
#[cfg_attr(optimised, inline(always))]
unsafe fn decay<I: Isa>(x: I::V) -> I::V {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // ln 2 in two parts. The first is short enough for its multiples to be exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (consts::LN_2 - 355.0 / 512.0) as f32];
    // A least-squares fit of exp on |rest| <= ln(2) / 2.
    const FIT: [f32; 7] = [1.0, 1.0, 0.4999999, 0.1666642, 0.04166836, 0.008374807, 0.0013829385];
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let shifted = polynomial::<I, 2>(x, [ROUNDER, consts::LOG2_E as f32]);
        let whole = I::add::<f32>(shifted, I::splat(-ROUNDER));
        let rest = I::mul_add::<f32>(I::mul_add::<f32>(x, whole, I::splat(-LN_2[0])), whole, I::splat(-LN_2[1]));
        let power = I::shift_left(I::add::<i32>(shifted, I::splat(127)), 23);
        I::if_negative(
            I::add::<f32>(x, I::splat(87f32)),
            I::zero(),
            I::mul::<f32>(polynomial::<I, 7>(rest, FIT), power),
        )
    }
}

#[cfg_attr(optimised, inline(always))]
unsafe fn sigmoid<I: Isa>(x: I::V) -> I::V {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let (small, one) = (decay::<I>(I::xor(I::and(x, I::splat(i32::MAX)), I::splat(i32::MIN))), I::splat(1f32));
        I::div(I::if_negative(x, small, one), I::add::<f32>(one, small))
    }
}

#[cfg_attr(optimised, inline(always))]
unsafe fn normal_distribution<I: Isa>(x: I::V) -> I::V {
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
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let t = I::div(I::splat(1f32), polynomial::<I, 2>(I::and(x, I::splat(i32::MAX)), [1.0, 0.25]));
        let density = decay::<I>(I::mul::<f32>(I::mul::<f32>(x, I::splat(-0.5f32)), x));
        let tail = I::mul::<f32>(I::mul::<f32>(t, density), polynomial::<I, 10>(t, FIT));
        I::if_negative(x, tail, polynomial::<I, 2>(tail, [1.0, -1.0]))
    }
}

#[cfg(test)]
mod tests {
    use polygemm_core::DType;

    use super::*;
    use crate::kernels::{Epilogue, Matrix, engines};

    #[test]
    fn the_f32_forms_match_the_f64_ones() {
        let extremes = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 1e-30];
        let inputs: Vec<_> = (-20_000..20_000).map(|i| i as f32 / 199.0).chain(extremes).collect();
        let activations = [Activation::Gelu, Activation::GeluTanh, Activation::Silu];
        for (engine, activation) in engines().flat_map(|engine| activations.map(|it| (engine, it))) {
            let mut outputs = inputs.clone();
            let row = Matrix::rows(outputs.as_mut_ptr().cast(), DType::F32, 0);
            // SAFETY: the engine is the processor's, and the row has that many elements.
            unsafe { engine.finish[1](&Epilogue { activation, ..Epilogue::plain(row) }, row, [1, inputs.len()]) };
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
