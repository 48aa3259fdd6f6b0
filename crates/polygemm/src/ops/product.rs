//! The epilogue that Gemm, BatchedGemm and BsrAddmm share: setting it, and validating it.

use std::{ffi::c_void, mem, ptr};

use polygemm_core::{
    DType, Error, Result,
    ops::{self, Activation, GemmProblem, Input, Layout, Math, Output, ProductArgs, Scale, size_tag},
};

use super::check_apart;
use crate::{
    Device, MatRef,
    call::Use,
    runtime::usage::Access,
    view::raw::{COLS, ROWS, Raw},
};

/// A product and its epilogue. Use it as [`Gemm`](crate::Gemm), [`BatchedGemm`](crate::BatchedGemm) or
/// [`BsrAddmm`](crate::BsrAddmm), and run it through [`Call`](crate::Call).
///
/// `out[i,j] = activation(alpha * left_alpha[i] * right_alpha[j] * sum_k A[i,k] * B[k,j] + beta * input[i,j])`
#[must_use = "a product does nothing until it is run"]
pub struct Product<'a, Operands> {
    pub(super) operands: Operands,
    pub(super) epilogue: Epilogue<'a>,
}

#[derive(Clone, Copy)]
pub(super) enum Addend<'a> {
    None,
    Out,
    View(Raw<'a>),
}

pub(super) struct Epilogue<'a> {
    pub(super) alpha: f64,
    pub(super) beta: f64,
    pub(super) input: Addend<'a>,
    left: Option<Raw<'a>>,
    right: Option<Raw<'a>>,
    activation: Activation,
    math: Math,
}

impl<'a, Operands> Product<'a, Operands> {
    #[inline]
    pub(super) fn of(operands: Operands) -> Self {
        let (activation, math) = (Activation::None, Math::Full);
        Self {
            operands,
            epilogue: Epilogue {
                alpha: 1.0,
                beta: 1.0,
                input: Addend::None,
                left: None,
                right: None,
                activation,
                math,
            },
        }
    }

    /// Multiplies the sum by `alpha`, which is 1 by default. If it is zero, A, B and the scales are not read.
    #[inline]
    pub fn alpha(mut self, alpha: f64) -> Self {
        self.epilogue.alpha = alpha;
        self
    }

    /// Adds `beta` times the output's old value, as BLAS does. If `beta` is zero, the old value is not read.
    #[inline]
    pub fn accumulate(mut self, beta: f64) -> Self {
        (self.epilogue.input, self.epilogue.beta) = (Addend::Out, beta);
        self
    }

    /// Adds `beta` times `input`, which has the output's type. If `beta` is zero, `input` is not read.
    ///
    /// Its axes of length 1 are broadcast, so a single row or column is a bias.
    #[inline]
    pub fn input<T>(mut self, beta: f64, input: MatRef<'a, T>) -> Self {
        (self.epilogue.input, self.epilogue.beta) = (Addend::View(input.raw), beta);
        self
    }

    /// Multiplies each row of the sum by its scale. `scales` is one row or column, of f32 or the output's type, and
    /// may have batch axes.
    #[inline]
    pub fn left_alpha<T>(mut self, scales: MatRef<'a, T>) -> Self {
        self.epilogue.left = Some(scales.raw);
        self
    }

    /// Multiplies each column of the sum by its scale, as [`left_alpha`](Self::left_alpha) does each row.
    #[inline]
    pub fn right_alpha<T>(mut self, scales: MatRef<'a, T>) -> Self {
        self.epilogue.right = Some(scales.raw);
        self
    }

    /// Applies a function last. An i32 output takes only ReLU.
    #[inline]
    pub fn activation(mut self, activation: Activation) -> Self {
        self.epilogue.activation = activation;
        self
    }

    /// Allows or forbids rounding f32 operands to TF32. It is forbidden by default, and means nothing for other types.
    #[inline]
    pub fn math(mut self, math: Math) -> Self {
        self.epilogue.math = math;
        self
    }
}

/// A matrix operand on its way into a problem: a view, or a pointer array that stands for many views of one layout.
#[derive(Clone, Copy)]
pub(super) struct Operand<'a> {
    /// For a pointer array: the array's address and origin, with the entries' type, shape and strides.
    pub(super) view: &'a Raw<'a>,
    /// For a pointer array, the alignment that all entries have.
    pub(super) indirect: Option<u32>,
}

impl<'a> Operand<'a> {
    #[inline]
    pub(super) fn direct(view: &'a Raw<'a>) -> Self {
        Self { view, indirect: None }
    }

    #[inline]
    fn layout(&self) -> Layout {
        let layout = self.view.layout();
        self.indirect.map_or(layout, |align| Layout { align, indirect: 1, ..layout })
    }
}

/// A product that is valid, but not yet normalised. Its axes of length 1 have stride zero.
pub(super) struct Validated<'a> {
    pub(super) problem: GemmProblem,
    pub(super) args: ProductArgs,
    pub(super) uses: [Use<'a>; 6],
}

/// Refuses a view whose first `axes` axes neither match the output's nor have length 1.
#[inline]
pub(super) fn check_broadcast(name: &'static str, view: &Raw<'_>, out: [usize; 4], axes: usize) -> Result<()> {
    if (0..axes).all(|axis| view.shape[axis] == out[axis] || view.shape[axis] == 1) {
        return Ok(());
    }
    Err(view.wrong_shape(name, std::array::from_fn(|axis| if axis < axes { out[axis] } else { view.shape[axis] })))
}

impl<'a> Epilogue<'a> {
    /// Validates `out = a * b` with this epilogue, where A is `m` x `k`. The caller checks A's batch axes, and any
    /// overlap that involves a pointer array. The result says whether the output has any elements.
    ///
    /// It fills a blank `valid` in place, since every copy of one adds a tenth to the time of a tiny call.
    #[inline(always)]
    pub(super) fn validate(
        &'a self,
        device: &Device,
        [(a_name, a), (b_name, b)]: [(&'static str, Operand<'a>); 2],
        out: Operand<'a>,
        [m, k]: [usize; 2],
        valid: &mut Validated<'a>,
    ) -> Result<bool> {
        let (dtype, [outer, inner, ..], n) = (a.view.dtype, out.view.shape, b.view.shape[COLS]);
        a.view.check_type(a_name, &[DType::F32, DType::F64, DType::F16, DType::Bf16, DType::I8])?;
        b.view.check_type(b_name, &[dtype])?;
        out.view.check_type("out", dtype.outputs())?;
        if b.view.shape[ROWS] != k {
            return Err(b.view.wrong_shape(b_name, [b.view.shape[0], b.view.shape[1], k, n]));
        }
        if (out.view.shape[ROWS], out.view.shape[COLS]) != (m, n) {
            return Err(out.view.wrong_shape("out", [outer, inner, m, n]));
        }
        check_broadcast(b_name, b.view, out.view.shape, 2)?;
        out.view.check_device("out", device)?;
        for (name, operand) in [(a_name, a), (b_name, b)] {
            check_source(device, name, operand, out)?;
        }

        let Validated { problem: GemmProblem { product, .. }, args, uses } = valid;
        let output = &mut product.out;
        (output.dtype, output.activation, output.layout) = (out.view.dtype, self.activation, out.layout());
        (uses[0].0, uses[1].0, uses[2]) =
            (a.view.allocation(), b.view.allocation(), (out.view.allocation(), Access::Write));
        (args.a, args.b, args.out) = (a.view.pointer.cast(), b.view.pointer.cast(), out.view.pointer.cast());
        args.alpha = self.alpha;
        if let Some((input, operand)) = self.addend(device, out)? {
            (output.input, output.input_layout, args.beta) = (input, operand.layout(), self.beta);
            (args.input, uses[3].0) = (operand.view.pointer.cast(), operand.view.allocation());
        }
        if let Some(left) = &self.left {
            (output.left, args.left, uses[4].0) =
                (scale(device, "left_alpha", left, m, out)?, left.pointer.cast(), left.allocation());
        }
        if let Some(right) = &self.right {
            (output.right, args.right, uses[5].0) =
                (scale(device, "right_alpha", right, n, out)?, right.pointer.cast(), right.allocation());
        }
        if output.dtype == DType::I32 {
            check_whole(output, args)?;
        }
        (product.dtype, product.math) = (dtype, if dtype == DType::F32 { self.math } else { Math::Full });
        (product.m, product.n, product.k, product.batch) = (m as u64, n as u64, k as u64, [outer as u64, inner as u64]);
        (product.a, product.b) = (a.layout(), b.layout());
        if self.alpha == 0.0 || k == 0 {
            (output.left, output.right) = Default::default();
            (args.alpha, args.left, args.right) = (0.0, ptr::null(), ptr::null());
            valid.drop_sum();
        }
        Ok(!out.view.is_empty())
    }

    /// The input that is read, if one is.
    #[inline(always)]
    fn addend(&'a self, device: &Device, out: Operand<'a>) -> Result<Option<(Input, Operand<'a>)>> {
        let addend = match &self.input {
            Addend::None => return Ok(None),
            Addend::Out => (Input::Out, out),
            Addend::View(view) => {
                view.check_type("input", &[out.view.dtype])?;
                view.check_device("input", device)?;
                check_broadcast("input", view, out.view.shape, 4)?;
                if out.indirect.is_none() && view.pointer == out.view.pointer && view.strides == out.view.strides {
                    (Input::Out, out)
                } else {
                    if self.beta != 0.0 {
                        check_source(device, "input", Operand::direct(view), out)?;
                    }
                    (Input::Separate, Operand::direct(view))
                }
            }
        };
        Ok((self.beta != 0.0).then_some(addend))
    }

    /// The views that the epilogue reads.
    pub(super) fn sources(&self) -> impl Iterator<Item = (&'static str, &Raw<'a>)> {
        let input = if let Addend::View(view) = &self.input { (self.beta != 0.0).then_some(view) } else { None };
        let all = [("input", input), ("left_alpha", self.left.as_ref()), ("right_alpha", self.right.as_ref())];
        all.into_iter().filter_map(|(name, view)| Some((name, view?)))
    }
}

impl Validated<'_> {
    /// What [`Epilogue::validate`] starts from. Copying a constant takes a third of the stores that building it does.
    pub(super) const BLANK: Self = {
        // SAFETY: zeros are the default of every field of a product, and null pointers.
        let (product, args): (ops::Product, ProductArgs) = unsafe { mem::zeroed() };
        let args = ProductArgs { size: size_tag::<ProductArgs>(), ..args };
        Self { problem: GemmProblem::new(product), args, uses: [(None, Access::Read); 6] }
    };

    /// Makes every sum empty, so that A and B are never read.
    pub(super) fn drop_sum(&mut self) {
        let unread = Layout { align: ops::MAX_ALIGN, ..Layout::default() };
        let product = &mut self.problem.product;
        (product.k, product.a, product.b) = (0, unread, unread);
        (self.args.a, self.args.b) = (ptr::null::<c_void>(), ptr::null());
    }
}

#[inline(always)]
fn check_source(device: &Device, name: &'static str, source: Operand<'_>, out: Operand<'_>) -> Result<()> {
    source.view.check_device(name, device)?;
    if source.indirect.or(out.indirect).is_some() {
        Ok(())
    } else {
        check_apart(("out", out.view), (name, source.view))
    }
}

fn scale(device: &Device, name: &'static str, view: &Raw<'_>, len: usize, out: Operand<'_>) -> Result<Scale> {
    if out.view.dtype == DType::I32 {
        return Err(Error::invalid(name, "an i32 output is exact, and takes no scale vector"));
    }
    view.check_type(name, &[DType::F32, out.view.dtype])?;
    check_broadcast(name, view, out.view.shape, 2)?;
    let stride = view.vector_stride(name, len)?;
    check_source(device, name, Operand::direct(view), out)?;
    Ok(Scale { present: 1, dtype: view.dtype, stride, batch: view.layout().batch })
}

fn check_whole(output: &Output, args: &ProductArgs) -> Result<()> {
    for (name, value) in [("alpha", args.alpha), ("beta", args.beta)] {
        if f64::from(value as i32) != value {
            return Err(Error::invalid(name, format!("an i32 output needs an integer that i32 holds, not {value}")));
        }
    }
    match output.activation {
        Activation::None | Activation::Relu => Ok(()),
        other => Err(Error::invalid("activation", format!("an i32 output takes only relu, not {}", other.name()))),
    }
}
