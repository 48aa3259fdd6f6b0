//! The parameters of product kernels: the Rust side of `kernels/product.h`.

use std::ffi::c_void;

use bytemuck::{Pod, Zeroable};
use polygemm_core::ops::{Input, Layout, Output, Product, ProductArgs, Scale};

use crate::{Source, source};

/// Element types and the parameter structs.
pub const PRODUCT: Source = source!("product.h");
/// The epilogue of every product kernel. It follows [`PRODUCT`], and needs `IN_TYPE` defined.
pub const EPILOGUE: Source = source!("epilogue.h");

/// A matrix operand. The fields are those of [`Layout`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "`Layout` documents the fields")]
pub struct Matrix {
    pub address: u64,
    pub row: i64,
    pub col: i64,
    pub batch: [i64; 2],
    pub align: u32,
    pub indirect: u32,
}

impl Matrix {
    /// The operand at `address`.
    #[inline]
    pub fn new(address: *const c_void, layout: &Layout) -> Self {
        let Layout { row, col, batch, align, indirect } = *layout;
        Self { address: address as u64, row, col, batch, align, indirect }
    }
}

/// A scale vector, whose address is zero if it is absent. The fields are those of [`Scale`].
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
#[allow(missing_docs, reason = "`Scale` documents the fields")]
pub struct Scales {
    pub address: u64,
    pub stride: i64,
    pub batch: [i64; 2],
    pub dtype: u32,
    pub reserved: u32,
}

impl Scales {
    #[inline]
    fn new(address: *const c_void, scale: &Scale) -> Self {
        Self {
            address: address as u64,
            stride: scale.stride,
            batch: scale.batch,
            dtype: scale.dtype as u32,
            reserved: 0,
        }
    }
}

/// The output and the epilogue.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Epilogue {
    /// The output.
    pub out: Matrix,
    /// The input, whose address is zero if it is absent.
    pub input: Matrix,
    /// The row scales.
    pub left: Scales,
    /// The column scales.
    pub right: Scales,
    /// Alpha and beta, for f64.
    pub wide: [f64; 2],
    /// Alpha and beta, for every other floating-point output.
    pub real: [f32; 2],
    /// Alpha and beta, for i32.
    pub whole: [i32; 2],
    /// The output's type.
    pub dtype: u32,
    /// The activation.
    pub activation: u32,
}

impl Epilogue {
    /// The epilogue of one call.
    #[inline]
    pub fn new(out: &Output, args: &ProductArgs) -> Self {
        Self {
            out: Matrix::new(args.out, &out.layout),
            input: Matrix::new(args.input, &out.input_layout),
            left: Scales::new(args.left, &out.left),
            right: Scales::new(args.right, &out.right),
            wide: [args.alpha, args.beta],
            real: [args.alpha as f32, args.beta as f32],
            whole: [args.alpha as i32, args.beta as i32],
            dtype: out.dtype as u32,
            activation: out.activation as u32,
        }
    }

    /// The macros that fix the epilogue's choices at compile time. Without them it branches at run time.
    pub fn defines(out: &Output) -> [(&'static str, i64); 5] {
        [
            ("OUT_TYPE", out.dtype as i64),
            ("ACTIVATION", out.activation as i64),
            ("HAS_INPUT", (out.input != Input::None).into()),
            ("HAS_LEFT", out.left.present.into()),
            ("HAS_RIGHT", out.right.present.into()),
        ]
    }
}

/// One call of a product.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ProductParams {
    /// The left operand.
    pub a: Matrix,
    /// The right operand.
    pub b: Matrix,
    /// The output and the epilogue.
    pub epilogue: Epilogue,
    /// Rows of the output.
    pub m: i64,
    /// Columns of the output.
    pub n: i64,
    /// Terms of each sum.
    pub k: i64,
    /// The length of the inner batch axis.
    pub inner: i64,
    /// The number of products.
    pub count: i64,
}

impl ProductParams {
    /// The parameters of one call.
    #[inline]
    pub fn new(product: &Product, args: &ProductArgs) -> Self {
        Self {
            a: Matrix::new(args.a, &product.a),
            b: Matrix::new(args.b, &product.b),
            epilogue: Epilogue::new(&product.out, args),
            m: product.m as i64,
            n: product.n as i64,
            k: product.k as i64,
            inner: product.batch[1] as i64,
            count: product.count() as i64,
        }
    }
}
