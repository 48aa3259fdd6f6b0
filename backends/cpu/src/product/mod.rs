//! Gemm, BatchedGemm and BsrAddmm on an [`Engine`](crate::kernels::Engine): how a problem is cut up, and which way is
//! the fastest.

mod blocked;
mod blocking;
mod estimate;
mod families;
mod library;
mod operands;
mod pattern;
mod shape;
mod small;
mod tiling;
mod weights;

pub(crate) use families::register;

/// The consecutive parts of a range, of which only the last may be shorter than `size`.
#[inline]
fn parts(range: std::ops::Range<usize>, size: usize) -> impl Iterator<Item = std::ops::Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let part = start..range.end.min(start + size);
        start = part.end;
        (!part.is_empty()).then_some(part)
    })
}
