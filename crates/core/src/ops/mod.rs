//! The ops, as data.
//!
//! An op is three `repr(C)` structs: a problem (shapes, strides, types and alignment: all that a kernel's validity
//! depends on), a structure (fixed data that a kernel may build a schedule from) and arguments (pointers and scalars).
//! Each starts with its own size as a `u32` and grows only at the end, where zero means "as before".

mod bsr;
pub mod cache;
mod gemm;
mod lookup;
mod product;

use std::fmt::{Debug, Display};

pub use bsr::{BsrProblem, BsrStructure};
use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};
use cache::CacheStep;
pub use gemm::{GemmProblem, GemmStructure};
pub use lookup::{LookupArgs, LookupProblem, MAX_WAYS, Sets, hash_key};
pub use product::{Activation, Input, Layout, MAX_ALIGN, Math, Output, Product, ProductArgs, Scale};

/// An op's number in the plug-in table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(transparent)]
pub struct OpId(pub u32);

impl OpId {
    /// One dense product: a [`GemmProblem`] without a batch.
    pub const GEMM: Self = Self(1);
    /// Many dense products: a [`GemmProblem`] with batch axes or pointer arrays.
    pub const BATCHED_GEMM: Self = Self(2);
    /// A block-sparse product: a [`BsrProblem`].
    pub const BSR_ADDMM: Self = Self(3);
    /// A set-associative lookup: a [`LookupProblem`].
    pub const CACHE_LOOKUP: Self = Self(4);
    /// An embedding cache's [`CacheStep::MapKeys`].
    pub const CACHE_MAP_KEYS: Self = Self(CacheStep::MapKeys as u32);
    /// An embedding cache's [`CacheStep::Prefetch`].
    pub const CACHE_PREFETCH: Self = Self(CacheStep::Prefetch as u32);
    /// An embedding cache's [`CacheStep::Find`].
    pub const CACHE_FIND: Self = Self(CacheStep::Find as u32);
    /// An embedding cache's [`CacheStep::Gather`].
    pub const CACHE_GATHER: Self = Self(CacheStep::Gather as u32);
    /// An embedding cache's [`CacheStep::Pool`].
    pub const CACHE_POOL: Self = Self(CacheStep::Pool as u32);
    /// An embedding cache's [`CacheStep::Update`].
    pub const CACHE_UPDATE: Self = Self(CacheStep::Update as u32);
    /// An embedding cache's [`CacheStep::Flush`].
    pub const CACHE_FLUSH: Self = Self(CacheStep::Flush as u32);
    /// An embedding cache's [`CacheStep::Pin`].
    pub const CACHE_PIN: Self = Self(CacheStep::Pin as u32);
    /// An embedding cache's [`CacheStep::Unpin`].
    pub const CACHE_UNPIN: Self = Self(CacheStep::Unpin as u32);
    /// An embedding cache's [`CacheStep::Import`].
    pub const CACHE_IMPORT: Self = Self(CacheStep::Import as u32);
    /// An embedding cache's [`CacheStep::Export`].
    pub const CACHE_EXPORT: Self = Self(CacheStep::Export as u32);

    /// Every op, with the name that reports use.
    pub const ALL: &[(Self, &str)] = &[
        (Self::GEMM, "gemm"),
        (Self::BATCHED_GEMM, "batched_gemm"),
        (Self::BSR_ADDMM, "bsr_addmm"),
        (Self::CACHE_LOOKUP, "cache_lookup"),
        (Self::CACHE_MAP_KEYS, "cache_map_keys"),
        (Self::CACHE_PREFETCH, "cache_prefetch"),
        (Self::CACHE_FIND, "cache_find"),
        (Self::CACHE_GATHER, "cache_gather"),
        (Self::CACHE_POOL, "cache_pool"),
        (Self::CACHE_UPDATE, "cache_update"),
        (Self::CACHE_FLUSH, "cache_flush"),
        (Self::CACHE_PIN, "cache_pin"),
        (Self::CACHE_UNPIN, "cache_unpin"),
        (Self::CACHE_IMPORT, "cache_import"),
        (Self::CACHE_EXPORT, "cache_export"),
    ];

    /// The name that reports use.
    pub fn name(self) -> &'static str {
        Self::ALL.iter().find(|(id, _)| *id == self).map_or("unknown", |(_, name)| name)
    }
}

/// An op, implemented by its problem.
///
/// # Safety
///
/// `Self`, `Structure` and `Args` are `repr(C)`, and the first field of each is its size in bytes as a `u32`.
pub unsafe trait Op: NoUninit + CheckedBitPattern + Eq + Debug + Display + Send + Sync {
    /// The ops that this problem describes.
    const IDS: &[OpId];
    /// Fixed data that `prepare` may read.
    type Structure: Zeroable + Copy + Debug;
    /// Pointers and scalars of one call.
    type Args: Zeroable + Copy + Debug;

    /// Which of [`IDS`](Self::IDS) this problem is.
    fn id(&self) -> OpId {
        Self::IDS[0]
    }

    /// Whether a kernel that was prepared for this problem also serves `other`.
    fn covers(&self, other: &Self) -> bool {
        self == other
    }
}

/// The structure of an op that has none.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub struct NoStructure {
    /// This struct's size in bytes.
    pub size: u32,
}

impl NoStructure {
    /// The only value.
    pub const NEW: Self = Self { size: size_tag::<Self>() };
}

/// The value of the leading `size` field of a `T`.
pub const fn size_tag<T>() -> u32 {
    size_of::<T>() as u32
}
