//! `gemm` and `bsr_addmm`.

use polygemm::{Activation, BatchedGemm, BsrAddmm, Call, DType, MatMut, Math, Product};
use pyo3::prelude::*;

use crate::{
    array::Array,
    bsr::Bsr,
    error::{Raise, bad_type, bad_value},
    target::Operands,
};

type Given<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// The arguments that both products share.
struct Epilogue<'a, 'py> {
    input: Given<'a, 'py>,
    alpha: f64,
    beta: f64,
    left_alpha: Given<'a, 'py>,
    right_alpha: Given<'a, 'py>,
    activation: Option<&'a str>,
    out: Given<'a, 'py>,
    out_dtype: Given<'a, 'py>,
    tf32: bool,
}

/// The epilogue's arrays, and its other settings. Boxes spare a tiny call the copying of absent arrays.
struct Resolved<'py> {
    input: Option<Box<Array<'py>>>,
    left: Option<Box<Array<'py>>>,
    right: Option<Box<Array<'py>>>,
    out: Array<'py>,
    alpha: f64,
    beta: f64,
    activation: Activation,
    math: Math,
}

impl<'py> Epilogue<'_, 'py> {
    /// Describes the arrays of an epilogue whose output has this shape, and makes the output if there is none.
    #[inline]
    fn resolve(&self, operands: &Operands<'py>, shape: &[usize]) -> PyResult<Resolved<'py>> {
        let activation = self.activation.map_or(Ok(Activation::None), str::parse).raise()?;
        let input = operands.optional("input", self.input)?;
        let left =
            operands.optional("left_alpha", self.left_alpha)?.map(|left| oriented(left, shape, 2)).transpose()?;
        let right =
            operands.optional("right_alpha", self.right_alpha)?.map(|right| oriented(right, shape, 3)).transpose()?;
        let asked = self.out_dtype.map(dtype_of).transpose()?;
        // An i8 product is scaled into the type of its scales, and any product may widen to the type of its input.
        let (source, allowed) = (operands.lead.dtype, operands.lead.dtype.outputs());
        let scaled = left.as_ref().or(right.as_ref()).filter(|_| source == DType::I8);
        let implied = input.as_ref().or(scaled).map(|array| array.dtype).filter(|dtype| allowed.contains(dtype));
        let out = operands.output(self.out, shape, asked.or(implied).or(allowed.first().copied()).unwrap_or(source))?;
        if let Some(asked) = asked.filter(|&asked| asked != out.dtype) {
            return Err(bad_type("out", format_args!("has type {}, but `out_dtype` is {asked}", out.dtype)));
        }
        let math = if self.tf32 { Math::Tf32 } else { Math::Full };
        Ok(Resolved { input, left, right, out, alpha: self.alpha, beta: self.beta, activation, math })
    }
}

impl<'py> Resolved<'py> {
    /// Runs the product that `start` makes of the output, and returns the output. It reads the lead and `other`.
    #[inline]
    fn run<'a, O>(
        &'a self,
        operands: &'a Operands<'py>,
        other: &Array<'py>,
        start: impl FnOnce(MatMut<'a>) -> Product<'a, O>,
    ) -> PyResult<Bound<'py, PyAny>>
    where
        Product<'a, O>: Call + Send,
    {
        let target = &*operands.target;
        let mut product = start(self.out.view(target)?).alpha(self.alpha).activation(self.activation).math(self.math);
        if let Some(input) = &self.input {
            product = product.input(self.beta, input.view(target)?);
        }
        if let Some(left) = &self.left {
            product = product.left_alpha(left.view(target)?);
        }
        if let Some(right) = &self.right {
            product = product.right_alpha(right.view(target)?);
        }
        let read = [Some(other), self.input.as_deref(), self.left.as_deref(), self.right.as_deref()];
        operands.finish(&read, Some(&self.out), |stream| product.run(stream))?;
        Ok(self.out.object.clone())
    }
}

/// Scales along one axis of the output's four: a vector or a batch of them, or a column or row that broadcasts.
fn oriented<'py>(mut scales: Box<Array<'py>>, out: &[usize], axis: usize) -> PyResult<Box<Array<'py>>> {
    let (len, other) = (out[out.len() + axis - 4], 5 - axis);
    if scales.rank < out.len() && scales.shape[3] == len {
        scales.insert_unit_axis(other);
    } else if (scales.shape[axis], scales.shape[other]) != (len, 1) {
        let found = scales.axes();
        return Err(bad_value(
            scales.name,
            format_args!("has shape {found:?}, but an output of {out:?} needs vectors of {len}"),
        ));
    }
    Ok(scales)
}

fn dtype_of(object: &Bound<'_, PyAny>) -> PyResult<DType> {
    let name: String = object.py().import("polygemm._kinds")?.call_method1("short_type_name", (object,))?.extract()?;
    name.parse().map_err(|_| bad_type("out_dtype", format_args!("is {name}, which no op takes")))
}

/// Computes `activation(alpha * left_alpha * right_alpha * (a @ b) + beta * input)`.
///
/// `a` and `b` have 2 to 4 axes and any strides, and their batch axes broadcast as in `matmul`. `input` broadcasts to
/// the output, so a vector is a bias; it may be `out` itself, and is not read if `beta` is 0. `left_alpha` scales the
/// rows and has shape `[..., m]`; `right_alpha` scales the columns and has shape `[..., n]`. `activation` is "relu",
/// "gelu", "gelu_tanh" or "silu". `tf32` allows rounding float32 operands to TF32.
///
/// The result is `out`, or a new array of the kind of `a`. Its type is `out_dtype`, else that of `input`, else that of
/// `a`; for int8 operands, that of the scales, else int32.
#[pyfunction]
#[pyo3(signature = (a, b, *, input=None, alpha=1.0, beta=1.0, left_alpha=None, right_alpha=None, activation=None, out=None, out_dtype=None, tf32=false))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub(crate) fn gemm<'py>(
    a: &Bound<'py, PyAny>,
    b: &Bound<'py, PyAny>,
    input: Given<'_, 'py>,
    alpha: f64,
    beta: f64,
    left_alpha: Given<'_, 'py>,
    right_alpha: Given<'_, 'py>,
    activation: Option<&str>,
    out: Given<'_, 'py>,
    out_dtype: Given<'_, 'py>,
    tf32: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let operands = Operands::led_by("a", a)?;
    let (a, b) = (&operands.lead, &operands.array("b", b)?);
    a.check_axes(2).and(b.check_axes(2))?;
    let batch = |axis: usize| if a.shape[axis] == 1 { b.shape[axis] } else { a.shape[axis] };
    let shape = [batch(0), batch(1), a.shape[2], b.shape[3]];
    let epilogue = Epilogue { input, alpha, beta, left_alpha, right_alpha, activation, out, out_dtype, tf32 };
    let resolved = epilogue.resolve(&operands, &shape[4 - a.rank.max(b.rank)..])?;
    let (left, right) = (a.view(&operands.target)?, b.view(&operands.target)?);
    resolved.run(&operands, b, |out| BatchedGemm::strided(left, right, out))
}

/// Computes `activation(alpha * left_alpha * right_alpha * (bsr @ dense) + beta * input)`.
///
/// `input` may be None. `dense` has 2 to 4 axes and any strides. An absent block contributes nothing, even where
/// `dense` holds NaN. The other arguments are those of `gemm`, and a new result has the kind of `dense`.
#[pyfunction]
#[pyo3(signature = (input, bsr, dense, *, alpha=1.0, beta=1.0, left_alpha=None, right_alpha=None, activation=None, out=None, out_dtype=None, tf32=false))]
#[allow(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
pub(crate) fn bsr_addmm<'py>(
    input: Given<'_, 'py>,
    bsr: &Bound<'py, PyAny>,
    dense: &Bound<'py, PyAny>,
    alpha: f64,
    beta: f64,
    left_alpha: Given<'_, 'py>,
    right_alpha: Given<'_, 'py>,
    activation: Option<&str>,
    out: Given<'_, 'py>,
    out_dtype: Given<'_, 'py>,
    tf32: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let not_bsr =
        |_| bad_type("bsr", "must be a polygemm.Bsr: convert it once, with Bsr.from_torch, from_scipy or from_dense");
    let (pattern, values) = bsr.cast::<Bsr>().map_err(not_bsr)?.get().parts(dense.py());
    let operands = Operands::led_by("dense", dense)?;
    let (dense, values) = (&operands.lead, &operands.array("bsr.values", &values)?);
    dense.check_axes(2)?;
    let shape = [dense.shape[0], dense.shape[1], pattern.shape()[0], dense.shape[3]];
    let epilogue = Epilogue { input, alpha, beta, left_alpha, right_alpha, activation, out, out_dtype, tf32 };
    let resolved = epilogue.resolve(&operands, &shape[4 - dense.rank..])?;
    let (left, right) = (values.view(&operands.target)?, dense.view(&operands.target)?);
    resolved.run(&operands, values, |out| BsrAddmm::from_parts(pattern, left, right, out))
}
