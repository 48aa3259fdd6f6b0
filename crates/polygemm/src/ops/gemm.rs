//! Gemm and BatchedGemm.

use polygemm_core::{Error, Result, ops::GemmStructure};

use super::{
    list::{Entries, MatList, MatListMut},
    product::{Epilogue, Operand, Product, Validated, check_broadcast},
    weights::{Kernels, Weights},
};
use crate::{
    Device, MatMut, MatRef, Stream,
    call::{Lower, Step, Use, Visitor},
    runtime::usage::Access,
    view::raw::{COLS, ROWS, Raw},
};

/// One dense product. See [`Product`] for the epilogue.
///
/// ```
/// use polygemm::{Activation, Call, Device, Gemm, MatMut, MatRef};
///
/// // A linear layer, `relu(x * W^T + bias)`, on plain slices.
/// let (x, weights, bias, mut y) = ([1.0f32, 2.0], [1.0f32, 1.0, -3.0, 0.0], [0.5f32, 0.5], [0.0f32; 2]);
/// Gemm::new(MatRef::new(&x, [1, 2])?, MatRef::new(&weights, [2, 2])?.transposed(), MatMut::new(&mut y, [1, 2])?)
///     .input(1.0, MatRef::new(&bias, [2])?)
///     .activation(Activation::Relu)
///     .run(&Device::open("cpu")?.stream())?;
/// assert_eq!(y, [3.5, 0.0]);
/// # Ok::<(), polygemm::Error>(())
/// ```
pub type Gemm<'a> = Product<'a, Single<'a>>;

/// Many dense products of one shape, strided or from lists. See [`Product`] for the epilogue.
pub type BatchedGemm<'a> = Product<'a, Batch<'a>>;

/// The operands of a [`Gemm`]: A, B and the output.
pub struct Single<'a>([Raw<'a>; 3], Option<&'a Kernels>);

/// The operands of a [`BatchedGemm`].
pub struct Batch<'a>(Form<'a>);

#[allow(clippy::large_enum_variant, reason = "boxing would make a warm call allocate")]
enum Form<'a> {
    Strided([Raw<'a>; 3]),
    Lists([&'a Entries<'a>; 3]),
}

impl<'a> Gemm<'a> {
    /// `out = a * b`, for views without batch axes.
    #[inline]
    pub fn new<T, O>(a: MatRef<'a, T>, b: MatRef<'a, T>, out: MatMut<'a, O>) -> Self {
        Self::of(Single([a.raw, b.raw, out.raw], None))
    }

    /// `out = a * weights`, which is faster where a plain call would spend time on packing the weights.
    #[inline]
    pub fn with_weights<T, O>(a: MatRef<'a, T>, weights: &'a Weights<'_, T>, out: MatMut<'a, O>) -> Self {
        Self::of(Single([a.raw, weights.view.raw, out.raw], Some(&weights.kernels)))
    }
}

impl<'a> BatchedGemm<'a> {
    /// `out = a * b` for every entry of the output's batch axes. A batch axis of length 1 in `a` or `b` is broadcast.
    #[inline]
    pub fn strided<T, O>(a: MatRef<'a, T>, b: MatRef<'a, T>, out: MatMut<'a, O>) -> Self {
        Self::of(Batch(Form::Strided([a.raw, b.raw, out.raw])))
    }

    /// `out[i] = a[i] * b[i]`, for lists of one length. The epilogue's input and scales are strided views.
    pub fn lists(a: &'a MatList<'a>, b: &'a MatList<'a>, out: &'a mut MatListMut<'_>) -> Self {
        Self::of(Batch(Form::Lists([&a.0, &b.0, &out.0])))
    }
}

#[inline(always)]
fn validate<'a>(
    epilogue: &'a Epilogue<'a>,
    device: &Device,
    [a, b, out]: [Operand<'a>; 3],
    valid: &mut Validated<'a>,
) -> Result<bool> {
    check_broadcast("a", a.view, out.view.shape, 2)?;
    epilogue.validate(device, [("a", a), ("b", b)], out, [a.view.shape[ROWS], a.view.shape[COLS]], valid)
}

/// Hands a valid dense product to a visitor. It also uses the buffers of `more_uses`, and B may be `weights`.
#[inline(always)]
pub(super) fn visit<V: Visitor>(
    stream: &Stream,
    valid: &mut Validated<'_>,
    more_uses: &[&[Use<'_>]],
    weights: Option<&Kernels>,
    visitor: V,
) -> Result<V::Output> {
    let (transposed, mut structure) = (valid.normalise_dense(), GemmStructure::NONE);
    if let Some(weights) = weights {
        super::check_home("weights", &weights.device, stream)?;
        structure.id = weights.id;
        if transposed { structure.a = valid.args.a } else { structure.b = valid.args.b }
    }
    let step = Step {
        problem: &valid.problem,
        structure: &structure,
        structure_id: structure.id,
        args: &valid.args,
        uses: &valid.uses,
        more_uses,
        plans: weights.map_or(&stream.device.0.plans, |weights| &weights.plans),
    };
    visitor.step(stream, &step)
}

#[inline]
fn lower_strided<V: Visitor>(
    epilogue: &Epilogue<'_>,
    views: &[Raw<'_>; 3],
    weights: Option<&Kernels>,
    stream: &Stream,
    visitor: V,
) -> Result<V::Output> {
    let valid = &mut { Validated::BLANK };
    if !validate(epilogue, stream.device(), views.each_ref().map(Operand::direct), valid)? {
        return visitor.nothing();
    }
    visit(stream, valid, &[], weights, visitor)
}

impl Lower for Gemm<'_> {
    #[inline]
    fn lower<V: Visitor>(&self, stream: &Stream, visitor: V) -> Result<V::Output> {
        let Single(views @ [.., out], weights) = &self.operands;
        if out.shape[0] != 1 || out.shape[1] != 1 {
            return Err(Error::invalid(
                "out",
                format!("shape {:?} has batch axes, which need BatchedGemm", out.trimmed_shape()),
            ));
        }
        lower_strided(&self.epilogue, views, *weights, stream, visitor)
    }
}

impl Lower for BatchedGemm<'_> {
    #[inline]
    fn lower<V: Visitor>(&self, stream: &Stream, visitor: V) -> Result<V::Output> {
        let lists @ [a, b, out] = match &self.operands.0 {
            Form::Strided(views) => return lower_strided(&self.epilogue, views, None, stream, visitor),
            Form::Lists(lists) => *lists,
        };
        for (name, list) in [("a", a), ("b", b)] {
            if list.len() != out.len() {
                return Err(Error::invalid(
                    name,
                    format!("it has {} entries, but `out` has {}", list.len(), out.len()),
                ));
            }
        }
        if out.len() == 0 {
            return visitor.nothing();
        }
        let views = lists.map(Entries::view);
        let operands = std::array::from_fn(|index| Operand { view: &views[index], indirect: Some(lists[index].align) });
        let valid = &mut { Validated::BLANK };
        if !validate(&self.epilogue, stream.device(), operands, valid)? {
            return visitor.nothing();
        }
        out.check_apart_from_lists([("a", a), ("b", b)])?;
        self.epilogue.sources().try_for_each(|(name, view)| out.check_apart(name, view))?;
        // The third use is the output's pointer array, which is only read.
        valid.uses[2].1 = Access::Read;
        visit(stream, valid, &lists.map(|list| &list.uses[..]), None, visitor)
    }
}
