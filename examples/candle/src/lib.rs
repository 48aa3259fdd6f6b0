//! candle's CPU tensors multiplied by polygemm, for inference. Operands are read in place, whatever their strides.
//!
//! ```
//! use candle_core::{Device, Tensor};
//! use polygemm_candle::Product;
//!
//! let a = Tensor::new(&[[1f32, 2.0], [3.0, 4.0]], &Device::Cpu)?;
//! let bias = Tensor::new(&[10f32, 20.0], &Device::Cpu)?;
//! let y = Product { input: Some(&bias), ..Product::default() }.of(&a, &a.t()?)?;
//! assert_eq!(y.to_vec2::<f32>()?, [[15.0, 31.0], [21.0, 45.0]]);
//! # Ok::<(), candle_core::Error>(())
//! ```

use std::sync::OnceLock;

use candle_core::{DType, Error, Layout, Result, Storage, Tensor, WithDType, bail};
pub use polygemm::Activation;
use polygemm::{BatchedGemm, Call, Device, Element, MatMut, MatRef, Stream, bf16, f16};

/// `activation(alpha * a * b + input)`, in one pass.
#[derive(Clone, Copy, Debug)]
pub struct Product<'a> {
    /// The product's factor.
    pub alpha: f64,
    /// What is added, broadcast to the output: a bias, a mask or a residual.
    pub input: Option<&'a Tensor>,
    /// What is applied last.
    pub activation: Activation,
}

impl Default for Product<'_> {
    fn default() -> Self {
        Self { alpha: 1.0, input: None, activation: Activation::None }
    }
}

impl Product<'_> {
    /// Multiplies tensors of 2 to 4 axes, whose batch axes broadcast. The result has no gradient.
    pub fn of(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        if [a, b].into_iter().chain(self.input).any(Tensor::track_op) {
            bail!("polygemm computes no gradient, but an operand needs one: detach it");
        }
        match a.dtype() {
            DType::F32 => self.typed::<f32>(a, b),
            DType::F64 => self.typed::<f64>(a, b),
            DType::F16 => self.typed::<f16>(a, b),
            DType::BF16 => self.typed::<bf16>(a, b),
            other => Err(Error::UnsupportedDTypeForOp(other, "polygemm")),
        }
    }

    fn typed<T: Element + WithDType>(self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        let ([a_batch @ .., m, _], [b_batch @ .., _, n]) = (a.dims(), b.dims()) else {
            bail!("polygemm needs operands of at least 2 axes, not {:?} and {:?}", a.shape(), b.shape());
        };
        let batch = candle_core::Shape::from(a_batch).broadcast_shape_binary_op(&b_batch.into(), "polygemm")?;
        let shape = batch.extend(&[*m, *n]);
        let mut out = vec![T::zeroed(); shape.elem_count()];

        let (left, right, addend) =
            (a.storage_and_layout(), b.storage_and_layout(), self.input.map(Tensor::storage_and_layout));
        let target = MatMut::new(&mut out, shape.dims()).map_err(Error::wrap)?;
        let mut product = BatchedGemm::strided(view::<T>(&left.0, left.1)?, view(&right.0, right.1)?, target);
        if let Some((storage, layout)) = &addend {
            product = product.input(1.0, view::<T>(storage, layout)?);
        }
        product.alpha(self.alpha).activation(self.activation).run(stream()?).map_err(Error::wrap)?;
        Tensor::from_vec(out, shape, a.device())
    }
}

fn view<'a, T: Element + WithDType>(storage: &'a Storage, layout: &Layout) -> Result<MatRef<'a, T>> {
    let Storage::Cpu(storage) = storage else { bail!("polygemm-candle takes only CPU tensors") };
    let strides: Vec<_> = layout.stride().iter().map(|&stride| stride as isize).collect();
    MatRef::strided(storage.as_slice::<T>()?, layout.start_offset(), layout.dims(), strides).map_err(Error::wrap)
}

fn stream() -> Result<&'static Stream> {
    static STREAM: OnceLock<polygemm::Result<Stream>> = OnceLock::new();
    STREAM.get_or_init(|| Ok(Device::open("cpu")?.stream())).as_ref().map_err(|error| Error::wrap(error.clone()))
}
