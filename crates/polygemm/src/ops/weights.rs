//! A right operand that does not change, so that a back end can pack it once.

use std::fmt;

use polygemm_core::Result;

use crate::{Device, Dyn, MatRef, select::PlanCache};

/// The right operand of many [`Gemm::with_weights`](crate::Gemm::with_weights) calls.
///
/// Where a call would rearrange it for the kernel, the CPU does so at the first call, and keeps that copy until the
/// weights and their plans are dropped. The other back ends read the view. Results are those of a plain call, up to the
/// order of summation.
///
/// ```
/// use polygemm::{Call, Device, Gemm, MatMut, MatRef, Weights};
///
/// let stream = Device::open("cpu")?.stream();
/// let values = [1.0f32, 1.0, -3.0, 0.0];
/// let weights = Weights::new(stream.device(), MatRef::new(&values, [2, 2])?.transposed())?;
/// for (x, right) in [([1.0f32, 2.0], [3.0, -3.0]), ([0.0, 1.0], [1.0, 0.0])] {
///     let mut y = [0.0f32; 2];
///     Gemm::with_weights(MatRef::new(&x, [1, 2])?, &weights, MatMut::new(&mut y, [1, 2])?).run(&stream)?;
///     assert_eq!(y, right);
/// }
/// # Ok::<(), polygemm::Error>(())
/// ```
pub struct Weights<'a, T = Dyn> {
    pub(super) view: MatRef<'a, T>,
    pub(super) kernels: Kernels,
}

/// What a device has prepared for one set of weights.
pub(super) struct Kernels {
    pub(super) id: u64,
    pub(super) plans: PlanCache,
    pub(super) device: Device,
}

impl<'a, T> Weights<'a, T> {
    /// Weights for calls on `device`. The borrow keeps them from changing; foreign memory must not change either.
    pub fn new(device: &Device, view: MatRef<'a, T>) -> Result<Self> {
        view.raw.check_device("weights", device)?;
        Ok(Self { view, kernels: Kernels { id: super::new_id(), plans: PlanCache::default(), device: device.clone() } })
    }
}

impl<T> fmt::Debug for Weights<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "weights {:?} on {}", self.view, self.kernels.device)
    }
}
