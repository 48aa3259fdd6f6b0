//! From a description and addresses to a call of the library.

use polygemm::{
    BatchedGemm, BsrAddmm, BsrPattern, Call, Device, Gemm, MatList, MatListMut, MatRef, Product, Result, Stream,
    Weights,
};

use super::{
    data::Indices,
    spec::{Input, Spec},
};
use crate::layout::Layout;

/// One item for each operand: A, B, a separate input, the left and right scales, and the output.
pub(super) type PerOperand<T> = [Option<T>; 6];

pub(super) const NAMES: [&str; 6] = ["a", "b", "input", "left_alpha", "right_alpha", "out"];

/// The operands' layouts. A sparse A is its blocks.
pub(super) fn layouts(spec: &Spec, indices: &Indices) -> Result<PerOperand<Layout>> {
    let a = match spec.sparsity {
        Some(sparsity) => {
            sparsity.values.of(spec.a.dtype, [1, indices.col.len(), sparsity.block[0], sparsity.block[1]])?
        }
        None => spec.a,
    };
    let input = if let Input::Separate(layout) = spec.input { Some(layout) } else { None };
    Ok([Some(a), Some(spec.b), input, spec.left, spec.right, Some(spec.out)])
}

/// The validated indices of a sparse A, given in either index type.
pub(super) fn pattern(spec: &Spec, indices: &Indices, device: &Device) -> Result<Option<BsrPattern>> {
    let Some(sparsity) = spec.sparsity else { return Ok(None) };
    let (shape, Indices { crow, col }) = ([spec.a.shape[2], spec.k()], indices);
    let narrow = |indices: &[i64]| indices.iter().map(|&index| index as i32).collect::<Vec<_>>();
    Ok(Some(if spec.seed.is_multiple_of(2) {
        BsrPattern::new(device, shape, sparsity.block, crow, col)?
    } else {
        BsrPattern::new(device, shape, sparsity.block, &narrow(crow), &narrow(col))?
    }))
}

fn with_epilogue<'a, T>(
    spec: &Spec,
    product: Product<'a, T>,
    [input, left, right]: [Option<MatRef<'a>>; 3],
) -> Product<'a, T> {
    let mut product = product.alpha(spec.alpha).activation(spec.activation).math(spec.math);
    if let Input::Out = spec.input {
        product = product.accumulate(spec.beta);
    }
    if let Some(input) = input {
        product = product.input(spec.beta, input);
    }
    if let Some(left) = left {
        product = product.left_alpha(left);
    }
    if let Some(right) = right {
        product = product.right_alpha(right);
    }
    product
}

/// Builds the call on operands that start at these addresses, and hands it to `visit`.
///
/// # Safety
///
/// The operands are on the stream's device until its work is done, unless `visit` never runs the call.
pub(super) unsafe fn with_call<R>(
    spec: &Spec,
    (pattern, weights): (Option<&BsrPattern>, Option<&Weights<'_>>),
    operands: PerOperand<(Layout, *mut u8)>,
    stream: &Stream,
    visit: &mut dyn FnMut(&mut dyn Call) -> R,
) -> Result<R> {
    let [Some((a, a_at)), Some((b, b_at)), input, left, right, Some((out, out_at))] = operands else {
        unreachable!("every product has A, B and an output")
    };
    let device = stream.device();
    // SAFETY: the contract is the caller's.
    unsafe {
        let view =
            |operand: Option<(Layout, *mut u8)>| operand.map(|(layout, first)| layout.view(device, first)).transpose();
        let epilogue = [view(input)?, view(left)?, view(right)?];
        if spec.lists {
            let (a, b) =
                (MatList::new(stream, a.entries(device, a_at)?)?, MatList::new(stream, b.entries(device, b_at)?)?);
            let mut out = MatListMut::new(stream, out.entries(device, out_at)?)?;
            return Ok(visit(&mut with_epilogue(spec, BatchedGemm::lists(&a, &b, &mut out), epilogue)));
        }
        let (a, b, out) = (a.view(device, a_at)?, b.view(device, b_at)?, out.view(device, out_at)?);
        Ok(match (pattern, weights) {
            (Some(pattern), _) => visit(&mut with_epilogue(spec, BsrAddmm::from_parts(pattern, a, b, out), epilogue)),
            (_, Some(weights)) => visit(&mut with_epilogue(spec, Gemm::with_weights(a, weights, out), epilogue)),
            _ if spec.out.shape[..2] == [1, 1] => visit(&mut with_epilogue(spec, Gemm::new(a, b, out), epilogue)),
            _ => visit(&mut with_epilogue(spec, BatchedGemm::strided(a, b, out), epilogue)),
        })
    }
}
