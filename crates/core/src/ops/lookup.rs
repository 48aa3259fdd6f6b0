//! CacheLookup.

use std::{ffi::c_void, fmt};

use bytemuck::{CheckedBitPattern, NoUninit, Pod, Zeroable};

use super::{Layout, NoStructure, Op, OpId};
use crate::DType;

/// The most ways that a set can have.
pub const MAX_WAYS: u32 = 128;

/// MurmurHash3's 64-bit finaliser. A key's set is this value modulo the number of sets.
#[inline]
pub const fn hash_key(key: i64) -> u64 {
    let mut hash = key as u64;
    hash = (hash ^ (hash >> 33)).wrapping_mul(0xff51_afd7_ed55_8ccd);
    hash = (hash ^ (hash >> 33)).wrapping_mul(0xc4ce_b9fe_1a85_ec53);
    hash ^ (hash >> 33)
}

/// A number of sets below 2^31, with the reciprocal that finds a key's set without a division.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sets {
    count: u64,
    reciprocal: u64,
}

impl Sets {
    /// At least one set.
    pub const fn new(count: u32) -> Self {
        Self { count: count as u64, reciprocal: u64::MAX / count as u64 }
    }

    /// A key's set.
    #[inline]
    pub const fn of(self, key: i64) -> usize {
        let hash = hash_key(key);
        // The quotient is exact or one too small.
        let rest = hash - ((hash as u128 * self.reciprocal as u128) >> 64) as u64 * self.count;
        (if rest < self.count { rest } else { rest - self.count }) as usize
    }
}

/// For each key, `set * ways + way` of the lowest way of its set that holds it, else -1.
///
/// A key equal to the invalid index gives -1, reads no tags and is no miss. Otherwise a key of -1 is a miss.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, NoUninit, CheckedBitPattern)]
#[repr(C)]
pub struct LookupProblem {
    /// This struct's size in bytes.
    pub size: u32,
    /// i32 or i64.
    pub key_type: DType,
    /// At least 1. `sets * ways` is below 2^31.
    pub sets: u32,
    /// From 1 to 128.
    pub ways: u32,
    /// The number of keys, rounded up to a power of two. The exact number is an argument.
    pub capacity: u64,
    /// Elements from one key to the next.
    pub key_stride: i64,
    /// Elements from one result to the next.
    pub out_stride: i64,
    /// The i64 tags, with one row for each set and -1 in an empty way.
    pub tags: Layout,
}

impl LookupProblem {
    /// Whether the keys, the results and the tags are each contiguous.
    pub fn is_packed(&self) -> bool {
        let tags = (self.ways == 1 || self.tags.col == 1) && (self.sets == 1 || self.tags.row == i64::from(self.ways));
        tags && self.key_stride == 1 && self.out_stride == 1
    }
}

/// The pointers and scalars of a lookup.
#[derive(Clone, Copy, Debug, Zeroable)]
#[repr(C)]
pub struct LookupArgs {
    /// This struct's size in bytes.
    pub size: u32,
    /// The number of keys: at least 1, and at most the problem's capacity.
    pub count: u64,
    /// The key to skip.
    pub invalid_index: i64,
    /// The keys.
    pub keys: *const c_void,
    /// The tags.
    pub tags: *const i64,
    /// The results.
    pub out: *mut i32,
    /// Null, or a counter on the device that the misses are added to.
    pub misses: *mut i64,
    /// Null, or a count on the device. Only that many leading keys are looked up, and later results stay untouched.
    pub limit: *const i32,
}

// SAFETY: the three structs are `repr(C)` and start with their size.
unsafe impl Op for LookupProblem {
    const IDS: &[OpId] = &[OpId::CACHE_LOOKUP];
    type Structure = NoStructure;
    type Args = LookupArgs;

    fn covers(&self, other: &Self) -> bool {
        let tags = Layout { align: other.tags.align.min(self.tags.align), ..other.tags };
        *self == Self { capacity: other.capacity.max(self.capacity), tags, ..*other }
    }
}

impl fmt::Display for LookupProblem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { key_type, sets, ways, capacity, .. } = self;
        write!(f, "cache_lookup up to {capacity} {key_type} keys sets={sets} ways={ways} tags@{}", self.tags.align)?;
        if self.is_packed() { Ok(()) } else { write!(f, " strided") }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn hash_matches_fbgemm() {
        for (key, hash) in
            [(0, 0), (1, 0xb456_bcfc_34c2_cb2c), (-1, 0x64b5_720b_4b82_5f21), (1 << 32, 0xba3a_9e16_0a5f_1419)]
        {
            assert_eq!(super::hash_key(key), hash);
        }
    }

    #[test]
    fn the_reciprocal_gives_the_exact_remainder() {
        for sets in [1, 2, 3, 7, 1024, 312_500, (1 << 30) + 1, i32::MAX as u32] {
            for key in (-5000..5000).chain([i64::MIN, i64::MAX]) {
                assert_eq!(super::Sets::new(sets).of(key) as u64, super::hash_key(key) % u64::from(sets));
            }
        }
    }
}
