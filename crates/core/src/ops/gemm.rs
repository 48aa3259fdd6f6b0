//! Gemm and BatchedGemm.

use std::{ffi::c_void, fmt, ops::Deref, ptr};

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};

use super::{Op, OpId, Product, ProductArgs, size_tag};

/// A dense product or a batch of them.
///
/// The host has normalised it. A column-major output is turned into a row-major one, and a single column into a
/// single row, by transposing the product. Batch axes are merged, and folded into `m` where B is shared. An alpha of
/// zero has become `k = 0`, which some kernel of a complete back end must serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct GemmProblem {
    /// This struct's size in bytes.
    pub size: u32,
    /// Zero.
    pub reserved: u32,
    /// Shapes, layouts and the epilogue.
    pub product: Product,
}

impl GemmProblem {
    /// The problem of a product.
    #[inline]
    pub const fn new(product: Product) -> Self {
        Self { size: size_tag::<Self>(), reserved: 0, product }
    }
}

/// An operand that has the same values at every launch, if there is one. A kernel may keep a packed copy of it.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub struct GemmStructure {
    /// This struct's size in bytes.
    pub size: u32,
    /// A number that no other such operand in this process has, under which kernels can share the copy; or zero.
    pub id: u64,
    /// A's argument if it is that operand, else null.
    pub a: *const c_void,
    /// B's argument if it is that operand, else null.
    pub b: *const c_void,
}

impl GemmStructure {
    /// Both operands may change.
    pub const NONE: Self = Self { size: size_tag::<Self>(), id: 0, a: ptr::null(), b: ptr::null() };
}

// SAFETY: the three structs are `repr(C)` and start with their size.
unsafe impl Op for GemmProblem {
    const IDS: &[OpId] = &[OpId::GEMM, OpId::BATCHED_GEMM];
    type Structure = GemmStructure;
    type Args = ProductArgs;

    fn id(&self) -> OpId {
        if self.count() > 1 || self.is_indirect() { OpId::BATCHED_GEMM } else { OpId::GEMM }
    }

    fn covers(&self, other: &Self) -> bool {
        self == other || *self == Self { product: other.aligned_like(self), ..*other }
    }
}

impl Deref for GemmProblem {
    type Target = Product;

    #[inline]
    fn deref(&self) -> &Product {
        &self.product
    }
}

impl fmt::Display for GemmProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.id().name(), self.product)
    }
}
