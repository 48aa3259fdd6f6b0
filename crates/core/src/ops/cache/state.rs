//! What a cache keeps beside its rows. All zeros is an empty cache.

use bytemuck::{Pod, Zeroable};

use super::{CacheProblem, Policy};

/// The most rows of a table: what a [`Tag`] can tell apart, rounded down to a power of two.
pub const MAX_TABLE_ROWS: u64 = 1 << 39;

/// A key in five bytes. A lookup compares the prints of a whole set, and reads `low` only where one matches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    /// A hash of `low`, rotated within 1 to 255 by the key's upper bits. Zero is an empty way.
    pub print: u8,
    /// The key's lower 32 bits.
    pub low: u32,
}

impl Tag {
    /// A number below 255 that is independent of the key's set.
    #[inline]
    const fn scramble(low: u32) -> u32 {
        ((low.wrapping_mul(0x9e37_79b1) as u64 * 255) >> 32) as u32
    }

    /// The tag of a key below [`MAX_TABLE_ROWS`].
    #[inline]
    pub const fn of(key: i64) -> Self {
        let sum = Self::scramble(key as u32).wrapping_add((key >> 32) as u32);
        Self { print: if sum < 255 { sum + 1 } else { sum - 254 } as u8, low: key as u32 }
    }

    /// The key, or -1 for an empty way.
    #[inline]
    pub const fn key(self) -> i64 {
        let high = (self.print as u32 + 254 - Self::scramble(self.low)) % 255;
        if self.print == 0 { -1 } else { (high as i64) << 32 | self.low as i64 }
    }
}

/// The stamp of the prefetch that follows `prefetches` others.
///
/// Stamps step by two and are odd, so that they can wrap around without becoming the zero of an empty way. A row is
/// protected while its stamp is at most 2 behind. An imported row has stamp 1, which protects it from no prefetch.
#[inline]
pub const fn stamp_after(prefetches: u64) -> u32 {
    (prefetches as u32).wrapping_mul(2).wrapping_add(5)
}

/// What a cache has done since it was made or imported tags. Only a prefetch counts hits and misses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct CacheStats {
    /// Prefetches.
    pub prefetches: u64,
    /// Prefetched keys that were resident already, repeats included.
    pub hits: u64,
    /// Prefetched keys that were not, repeats included.
    pub misses: u64,
    /// Distinct misses of a prefetch that got a way.
    pub loads: u64,
    /// Distinct misses of a prefetch that got none, and so stay in the table.
    pub conflicts: u64,
    /// Rows that gave up their way.
    pub evictions: u64,
    /// Dirty rows that an eviction or a flush wrote to the table.
    pub write_backs: u64,
    /// Keys, slots, indices and offsets that were out of range.
    pub out_of_range: u64,
}

/// The scalars of a cache.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CacheHeader {
    /// The counters. They live on the device, as does the clock among them, so that a graph can replay a prefetch.
    pub stats: CacheStats,
    /// 1 once any slot has been pinned. Until then a prefetch reads no pins.
    pub pinned: u32,
    /// 1 if no key may get a way any more, because nothing would flush it.
    pub closed: u32,
}

/// The addresses of a cache's arrays, each aligned to 64 bytes. A slot is `set * ways + way`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CacheState {
    /// The [`CacheHeader`].
    pub header: u64,
    /// A u8 for each slot: its [`Tag::print`].
    pub prints: u64,
    /// A u32 for each slot: its [`Tag::low`].
    pub lows: u64,
    /// A u32 for each slot: the [stamp](stamp_after) of the last prefetch that named its key.
    pub stamps: u64,
    /// A u32 for each slot: its pins.
    pub pins: u64,
    /// A u8 for each slot: 1 if its row is newer than the table's.
    pub dirty: u64,
    /// Under LFU, a u64 for each slot: how often prefetches have named its key.
    pub slot_counts: u64,
    /// Under LFU, a u64 for each table row: the same count, while the row is not resident.
    pub row_counts: u64,
    /// A packed row for each slot.
    pub rows: u64,
}

impl CacheState {
    /// Lays out all but the rows from `start` on, and gives the bytes that this takes.
    pub fn lay_out(problem: &CacheProblem, table_rows: u64, start: u64, rows: u64) -> (Self, u64) {
        let (slots, count_bytes) = (problem.slots() as u64, if problem.policy == Policy::Lfu { 8 } else { 0 });
        let mut used = 0;
        let mut take = |bytes: u64| {
            let address = start + used;
            // A multiple of a GPU's cache line, so that no set of 32 ways straddles two.
            used += bytes.next_multiple_of(128);
            address
        };
        let state = Self {
            header: take(size_of::<CacheHeader>() as u64),
            prints: take(slots),
            lows: take(4 * slots),
            stamps: take(4 * slots),
            pins: take(4 * slots),
            dirty: take(slots),
            slot_counts: take(count_bytes * slots),
            row_counts: take(count_bytes * table_rows),
            rows,
        };
        (state, used)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_keeps_every_bit_of_its_key() {
        for high in 0..(MAX_TABLE_ROWS >> 32) as i64 {
            for low in (0..1 << 32).step_by(7_654_321).chain([0xffff_ffff]) {
                assert_eq!(Tag::of(high << 32 | low).key(), high << 32 | low);
            }
        }
        assert_eq!(Tag { print: 0, low: 0 }.key(), -1);
    }
}
