//! The steps of an embedding cache. Each is an op, and they share one problem and one set of arguments.
//!
//! Every back end keeps the same [state](CacheState) by the same rules, so one trace gives the same tags on all.
//!
//! A bad key, slot, index or offset touches nothing. It is counted, and an [`Alarm`] tells the host of it. A step that
//! changes the cache then does nothing at all, and so does every step of a device that finishes before it returns.

mod state;

use std::fmt;

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};
pub use state::{CacheHeader, CacheState, CacheStats, MAX_TABLE_ROWS, Tag, stamp_after};

use super::{NoStructure, Op, OpId};
use crate::DType;

/// The most keys of one step.
pub const MAX_CACHE_KEYS: u64 = 1 << 30;
/// The most elements of a row.
pub const MAX_CACHE_DIM: u32 = 1 << 20;

/// Which row a full set gives up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Policy {
    /// The one whose last prefetch is longest ago.
    #[default]
    Lru = 0,
    /// The one that prefetches have named least often, unless the newcomer is rarer still.
    Lfu = 1,
}

impl std::str::FromStr for Policy {
    type Err = crate::Error;

    fn from_str(text: &str) -> crate::Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "lru" => Ok(Self::Lru),
            "lfu" => Ok(Self::Lfu),
            _ => Err(crate::Error::invalid("policy", format!("{text:?} is not lru or lfu"))),
        }
    }
}

/// How the rows of a bag become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub enum Pooling {
    /// Their sum, taken in f32 in the order of the keys.
    Sum = 0,
    /// That sum over the number of keys that are not skipped; zeros if there is none.
    Mean = 1,
}

/// One step, whose code is its [`OpId`]. Each names the [`CacheArgs`] that it uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum CacheStep {
    /// Turns the indices in `keys` into i64 keys in `data`, by `offsets` and `features`.
    MapKeys = 5,
    /// Makes `keys` resident, as far as their sets have unprotected ways.
    Prefetch = 6,
    /// Writes the i32 slot of each of `keys` to `data`, or -1.
    Find = 7,
    /// Writes the row of each of `keys` to `data`.
    Gather = 8,
    /// Writes one pooled row to `data` for each bag of `keys` that `offsets` marks.
    Pool = 9,
    /// Overwrites the row of each of `keys` with its row of `data`. Of repeated keys the last wins.
    Update = 10,
    /// Writes every dirty row to the table.
    Flush = 11,
    /// As `Find`, and adds a pin to each slot that is found.
    Pin = 12,
    /// Takes a pin from each slot in `keys` that has one.
    Unpin = 13,
    /// Fills an empty cache with the rows that the i64 `[sets, ways]` tags in `data` name.
    Import = 14,
    /// Writes the i64 `[sets, ways]` tags to `data`.
    Export = 15,
}

/// One step of one kind of cache. Its kernels serve any strides and alignment, which are arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct CacheProblem {
    /// This struct's size in bytes.
    pub size: u32,
    /// The step.
    pub step: CacheStep,
    /// The eviction policy.
    pub policy: Policy,
    /// The type of the rows: f32, f16 or bf16.
    pub dtype: DType,
    /// At least 1. `sets * ways` is below 2^31.
    pub sets: u32,
    /// From 1 to 128.
    pub ways: u32,
    /// Elements of a row, from 1 to [`MAX_CACHE_DIM`].
    pub dim: u32,
    /// The number of keys, rounded up to a power of two. The exact number is an argument.
    pub capacity: u32,
}

impl CacheProblem {
    /// The ways of all sets.
    pub const fn slots(&self) -> usize {
        self.sets as usize * self.ways as usize
    }

    /// The bytes of one row.
    pub const fn row_bytes(&self) -> usize {
        self.dim as usize * self.dtype.size()
    }
}

/// A matrix, or a vector of `len` rows. It is all zeros where a step does not use it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CacheOperand {
    /// The address of the first element.
    pub address: u64,
    /// The number of rows.
    pub len: u64,
    /// Bytes from one row to the next.
    pub row: i64,
    /// Bytes from one column to the next.
    pub col: i64,
    /// Bytes of an element. Keys, indices and offsets are signed integers of 4 or 8.
    pub bytes: u64,
}

impl CacheOperand {
    /// The address of an element.
    #[inline]
    pub const fn at(&self, row: usize, col: usize) -> *mut u8 {
        self.address.wrapping_add_signed(row as i64 * self.row + col as i64 * self.col) as *mut u8
    }
}

/// The pointers and scalars of one step.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CacheArgs {
    /// This struct's size in bytes.
    pub size: u32,
    /// The code of a [`Pooling`].
    pub pooling: u32,
    /// The address of an [`Alarm`] in memory that the host can read too.
    pub alarm: u64,
    /// The cache.
    pub state: CacheState,
    /// The backing table, whose rows are contiguous.
    pub table: CacheOperand,
    /// The keys; a negative one is skipped.
    pub keys: CacheOperand,
    /// The step's output, or the rows or tags that it takes.
    pub data: CacheOperand,
    /// Where each bag starts among the keys, and then where the last one ends. Every feature has as many bags.
    pub offsets: CacheOperand,
    /// Two i64 for each feature: the table row of its index 0, negative if it is not cached, and its number of rows.
    pub features: CacheOperand,
}

/// What was wrong with an element of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, NoUninit, CheckedBitPattern)]
#[repr(u32)]
pub enum Fault {
    /// A key is past the table.
    Key = 1,
    /// A slot is past the cache.
    Slot = 2,
    /// An offset is negative, past the keys or above the next.
    Offset = 3,
    /// An index is past its feature's rows, or its key is past the table.
    Index = 4,
    /// A tag is outside the table, in another set than its own, or in its set twice.
    Tag = 5,
}

/// One bad element, which a kernel stores with a single write.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(16))]
pub struct Alarm {
    /// The element.
    pub value: i64,
    /// Where it is in its operand.
    pub position: u32,
    /// The code of a [`Fault`], or zero.
    pub fault: u32,
}

// SAFETY: the three structs are `repr(C)` and start with their size.
unsafe impl Op for CacheProblem {
    const IDS: &[OpId] = &[
        OpId::CACHE_MAP_KEYS,
        OpId::CACHE_PREFETCH,
        OpId::CACHE_FIND,
        OpId::CACHE_GATHER,
        OpId::CACHE_POOL,
        OpId::CACHE_UPDATE,
        OpId::CACHE_FLUSH,
        OpId::CACHE_PIN,
        OpId::CACHE_UNPIN,
        OpId::CACHE_IMPORT,
        OpId::CACHE_EXPORT,
    ];
    type Structure = NoStructure;
    type Args = CacheArgs;

    fn id(&self) -> OpId {
        OpId(self.step as u32)
    }

    fn covers(&self, other: &Self) -> bool {
        *self == Self { capacity: other.capacity.max(self.capacity), ..*other }
    }
}

impl fmt::Display for CacheProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { policy, dtype, sets, ways, dim, capacity, .. } = self;
        write!(f, "{} up to {capacity} keys sets={sets} ways={ways} {policy:?} rows of {dim} {dtype}", self.id().name())
    }
}
