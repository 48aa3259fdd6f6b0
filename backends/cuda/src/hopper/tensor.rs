//! Tensor maps: how TMA is told the shape of an array and of the boxes that it copies.

use std::mem::{self, MaybeUninit};

use bytemuck::{Pod, Zeroable};
use polygemm_core::Result;

use crate::{
    Cuda,
    api::{
        cuda,
        sys::{
            self, CUtensorMapDataType::*, CUtensorMapFloatOOBfill::*, CUtensorMapInterleave::*,
            CUtensorMapL2promotion::*, CUtensorMapSwizzle::*,
        },
    },
};

/// An encoded [`Tensor`]. Put it first in a kernel's parameter, and pad that to a multiple of 64 bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct TensorMap([u64; 16]);

/// One of the outer axes of a [`Tensor`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    /// The number of positions.
    pub len: u64,
    /// Elements from one position to the next. It is ignored if there is only one.
    pub stride: i64,
    /// The positions that a box covers, up to 256.
    pub boxed: u32,
}

impl Axis {
    /// An axis that is not there.
    pub const UNIT: Self = Self { len: 1, stride: 0, boxed: 1 };

    /// A batch axis, of which a box covers one entry. If it is broadcast it has one position: kernels must ask for 0.
    pub fn batch(len: u64, stride: i64) -> Self {
        Self { len: if stride == 0 { 1 } else { len }, stride, boxed: 1 }
    }
}

/// An array of four axes and the box that one copy moves, without an address.
///
/// A box lies in shared memory line after line. Lines of 32, 64 or 128 bytes are swizzled by that width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    element: sys::CUtensorMapDataType,
    swizzle: sys::CUtensorMapSwizzle,
    promotion: sys::CUtensorMapL2promotion,
    lengths: [u64; 4],
    strides: [u64; 3],
    boxed: [u32; 4],
}

impl Tensor {
    /// An array of elements of `bytes` bytes, in contiguous lines of `len`, of which a box covers `boxed`.
    ///
    /// `None` if TMA cannot walk it: each stride must be a positive multiple of 16 bytes, and coordinates are i32.
    pub fn new(bytes: usize, len: u64, boxed: u32, outer: [Axis; 3]) -> Option<Self> {
        let element = match bytes {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => return None,
        };
        let swizzle = match boxed as usize * bytes {
            32 => CU_TENSOR_MAP_SWIZZLE_32B,
            64 => CU_TENSOR_MAP_SWIZZLE_64B,
            128 => CU_TENSOR_MAP_SWIZZLE_128B,
            line if line % 16 == 0 => CU_TENSOR_MAP_SWIZZLE_NONE,
            _ => return None,
        };
        let [y, z, w] = outer;
        let (lengths, boxed) = ([len, y.len, z.len, w.len], [boxed, y.boxed, z.boxed, w.boxed]);
        let strides =
            outer.map(|axis| if axis.len == 1 { 16 } else { (axis.stride as u64).saturating_mul(bytes as u64) });
        // The margin keeps the corner of a box that lies past the end within i32.
        let fits = lengths.iter().all(|len| (1..(1 << 31) - 4096).contains(len))
            && boxed.iter().all(|side| (1..=256).contains(side))
            && strides.iter().all(|stride| stride % 16 == 0 && (16..1 << 40).contains(stride));
        fits.then_some(Self {
            element,
            swizzle,
            promotion: CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            lengths,
            strides,
            boxed,
        })
    }

    /// This array of f32, whose loads round each element to TF32. The matrix instruction by itself would truncate.
    pub fn rounded_to_tf32(self) -> Self {
        Self { element: CU_TENSOR_MAP_DATA_TYPE_TFLOAT32, ..self }
    }

    /// This array, whose loads make L2 fetch 128 bytes at a time and not 256.
    pub fn with_short_fetches(self) -> Self {
        Self { promotion: CU_TENSOR_MAP_L2_PROMOTION_L2_128B, ..self }
    }

    /// The map of the array at `address`, which is a multiple of 16. It allocates nothing.
    #[inline]
    pub fn at(&self, cuda: &Cuda, address: u64) -> Result<TensorMap> {
        let mut map = MaybeUninit::<sys::CUtensorMap>::zeroed();
        // SAFETY: the arrays have the lengths that four axes need, the address is only recorded, and a map is 128
        // bytes of plain data.
        cuda.context.enter(|| unsafe {
            cuda!(cuTensorMapEncodeTiled(
                map.as_mut_ptr(),
                self.element,
                4,
                address as *mut _,
                self.lengths.as_ptr(),
                self.strides.as_ptr(),
                self.boxed.as_ptr(),
                [1; 4].as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                self.swizzle,
                self.promotion,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            ))?;
            Ok(mem::transmute::<sys::CUtensorMap, TensorMap>(map.assume_init()))
        })
    }
}
