//! What Gemm, BatchedGemm and BsrAddmm share:
//!
//! `out[i,j] = activation(alpha * left[i] * right[j] * sum_k A[i,k] * B[k,j] + beta * input[i,j])`

use std::{ffi::c_void, fmt};

use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};

use crate::DType;

/// The largest alignment, in bytes, that a problem records.
pub const MAX_ALIGN: u32 = 16;

/// Where a matrix operand's elements are. Strides count elements, and may be zero or negative.
///
/// The stride of a row or column axis of length 1 is made up so that the matrix looks row-major or column-major with
/// a leading dimension that is a multiple of 16. No memory need stand behind that padding.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Layout {
    /// From one row to the next.
    pub row: i64,
    /// From one column to the next.
    pub col: i64,
    /// Along the outer and the inner batch axis; zero for an axis of length 1.
    pub batch: [i64; 2],
    /// A power of two up to 16 that divides the address of the first element, or every address of a pointer array.
    pub align: u32,
    /// If 1, the argument is a device array of one address for each entry of the inner batch axis.
    pub indirect: u32,
}

impl Layout {
    /// The same elements with rows and columns exchanged.
    #[inline]
    pub const fn transposed(self) -> Self {
        Self { row: self.col, col: self.row, ..self }
    }

    /// The largest power of two up to 16 that divides the byte address of every row (of every column, if those are
    /// contiguous) of every matrix of the batch. It is the element's size if neither axis is contiguous.
    pub fn line_align(&self, dtype: DType) -> u32 {
        let leading = match (self.row, self.col) {
            (row, 1) => row,
            (1, col) => col,
            _ => 1,
        };
        let bytes = ((leading | self.batch[0] | self.batch[1]) as u32).wrapping_mul(dtype.size() as u32);
        1 << (bytes | self.align | MAX_ALIGN).trailing_zeros()
    }
}

/// The function that the epilogue applies last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Activation {
    /// The identity.
    #[default]
    None = 0,
    /// `max(x, 0)`, and NaN for NaN.
    Relu = 1,
    /// `x / 2 * (1 + erf(x / sqrt(2)))`.
    Gelu = 2,
    /// `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
    GeluTanh = 3,
    /// `x / (1 + exp(-x))`.
    Silu = 4,
}

impl Activation {
    /// Every activation, in the order of their codes.
    pub const ALL: [Self; 5] = [Self::None, Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu];

    /// The lower-case name that files and the Python package use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Relu => "relu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Silu => "silu",
        }
    }
}

impl std::str::FromStr for Activation {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        Self::ALL.into_iter().find(|activation| activation.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            crate::Error::invalid("activation", format!("{text:?} is not one of {names}"))
        })
    }
}

/// How exactly f32 operands are multiplied.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Math {
    /// With all their bits.
    #[default]
    Full = 0,
    /// A kernel may first round them to TF32, which keeps 10 bits of the fraction.
    Tf32 = 1,
}

/// Whether the `beta * input` term is there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Input {
    /// No: beta is zero, and neither the input nor the old output may be read.
    #[default]
    None = 0,
    /// The input is disjoint from the output. A zero stride makes it a bias.
    Separate = 1,
    /// The input is the output's old value. Its pointer and layout equal the output's.
    Out = 2,
}

/// An optional scale vector.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Scale {
    /// 1 if the vector is there. If 0, so is every other field.
    pub present: u32,
    /// f32 or the output's type.
    pub dtype: DType,
    /// Elements from one scale to the next.
    pub stride: i64,
    /// Elements along the outer and the inner batch axis.
    pub batch: [i64; 2],
}

/// The output and the epilogue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Output {
    /// The type of the output and of the input.
    pub dtype: DType,
    /// Only none or ReLU for an i32 output, whose arithmetic wraps.
    pub activation: Activation,
    /// Whether there is an input.
    pub input: Input,
    /// Zero.
    pub reserved: u32,
    /// The output's layout.
    pub layout: Layout,
    /// The input's layout; zeros without an input.
    pub input_layout: Layout,
    /// One scale for each row.
    pub left: Scale,
    /// One scale for each column.
    pub right: Scale,
}

impl Output {
    /// Whether the epilogue is only `alpha * sum`.
    pub fn is_plain(&self) -> bool {
        self.input == Input::None && self.activation == Activation::None && !self.is_scaled()
    }

    /// Whether there is a scale vector.
    pub fn is_scaled(&self) -> bool {
        self.left.present != 0 || self.right.present != 0
    }

    /// The output of the transposed product, whose arguments are [`ProductArgs::transposed`].
    #[inline]
    pub const fn transposed(self) -> Self {
        Self {
            layout: self.layout.transposed(),
            input_layout: self.input_layout.transposed(),
            left: self.right,
            right: self.left,
            ..self
        }
    }
}

/// A batch of products of an `m` x `k` and a `k` x `n` matrix. `m`, `n` and the batch lengths are at least 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct Product {
    /// The type of A and B.
    pub dtype: DType,
    /// How exactly f32 is multiplied; full for every other type.
    pub math: Math,
    /// Rows of the output.
    pub m: u64,
    /// Columns of the output.
    pub n: u64,
    /// Terms of each sum. If it is zero, A and B may be null.
    pub k: u64,
    /// Lengths of the outer and the inner batch axis. The outer is 1 unless both are needed.
    pub batch: [u64; 2],
    /// The left operand.
    pub a: Layout,
    /// The right operand.
    pub b: Layout,
    /// The output and the epilogue.
    pub out: Output,
}

impl Product {
    /// The number of products.
    #[inline]
    pub const fn count(&self) -> u64 {
        self.batch[0] * self.batch[1]
    }

    /// Whether any operand is a pointer array.
    #[inline]
    pub const fn is_indirect(&self) -> bool {
        self.a.indirect | self.b.indirect | self.out.layout.indirect | self.out.input_layout.indirect != 0
    }

    /// Whether the output has several rows, and its elements are nearer to each other down a column than along a row.
    #[inline]
    pub const fn is_column_major(&self) -> bool {
        self.m > 1 && (self.n == 1 || self.out.layout.row.unsigned_abs() < self.out.layout.col.unsigned_abs())
    }

    /// This product, with no operand better aligned than in `limit`.
    #[inline]
    pub fn aligned_like(mut self, limit: &Self) -> Self {
        self.a.align = self.a.align.min(limit.a.align);
        self.b.align = self.b.align.min(limit.b.align);
        self.out.layout.align = self.out.layout.align.min(limit.out.layout.align);
        self.out.input_layout.align = self.out.input_layout.align.min(limit.out.input_layout.align);
        self
    }

    /// The dense product `B^T * A^T`, which writes the same elements given [`ProductArgs::transposed`].
    #[inline]
    pub const fn transposed(self) -> Self {
        let (a, b) = (self.b.transposed(), self.a.transposed());
        Self { m: self.n, n: self.m, a, b, out: self.out.transposed(), ..self }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, m, n, k, batch, out, .. } = self;
        write!(f, "{dtype}->{} m={m} n={n} k={k}", out.dtype)?;
        if self.count() > 1 {
            write!(f, " batch={batch:?}")?;
        }
        let input = (out.input == Input::Separate).then_some(("input", &out.input_layout));
        for (name, layout) in [("a", &self.a), ("b", &self.b), ("out", &out.layout)].into_iter().chain(input) {
            write!(f, " {name}=({},{})", layout.row, layout.col)?;
            if layout.batch != [0, 0] {
                write!(f, "{:?}", layout.batch)?;
            }
            write!(f, "{}@{}", if layout.indirect != 0 { "*" } else { "" }, layout.align)?;
        }
        let parts = [
            (out.input == Input::Out, "accumulate"),
            (out.left.present != 0, "left_alpha"),
            (out.right.present != 0, "right_alpha"),
            (out.activation != Activation::None, out.activation.name()),
            (self.math == Math::Tf32, "tf32"),
        ];
        parts.iter().filter(|(present, _)| *present).try_for_each(|(_, name)| write!(f, " {name}"))
    }
}

/// The pointers and scalars of a product. Each pointer is to element (0, 0) of the first matrix, or to a pointer array.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub struct ProductArgs {
    /// This struct's size in bytes.
    pub size: u32,
    /// The left operand; for BsrAddmm, the first block.
    pub a: *const c_void,
    /// The right operand.
    pub b: *const c_void,
    /// The input, or null.
    pub input: *const c_void,
    /// The row scales, or null.
    pub left: *const c_void,
    /// The column scales, or null.
    pub right: *const c_void,
    /// The output.
    pub out: *mut c_void,
    /// The product's factor. For an i32 output it is an integer that i32 holds.
    pub alpha: f64,
    /// The input's factor; zero without an input. For an i32 output it is an integer that i32 holds.
    pub beta: f64,
}

impl ProductArgs {
    /// The arguments of [`Product::transposed`].
    #[inline]
    pub const fn transposed(self) -> Self {
        Self { a: self.b, b: self.a, left: self.right, right: self.left, ..self }
    }
}
