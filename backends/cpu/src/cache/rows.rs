//! The steps that copy whole rows.

use std::{mem::offset_of, ptr};

use polygemm_core::ops::{
    cache::{CacheOperand, CacheStats},
    hash_key,
};

use super::directory::{Cache, at};
use crate::{
    keys::{BLOCK, KEYS_A_TASK, fetch, for_ranges, integer},
    threads,
};

/// How many rows ahead of its copies a loop asks for memory.
pub(super) const AHEAD: usize = 8;

impl Cache<'_> {
    /// Rows for one task.
    pub(super) fn row_grain(&self) -> usize {
        ((64 << 10) / self.problem.row_bytes()).clamp(1, KEYS_A_TASK)
    }

    /// Asks for the start of a row. The processor follows a longer one by itself.
    #[inline]
    pub(super) fn fetch_row(&self, row: *const u8) {
        (0..self.problem.row_bytes().min(512)).step_by(64).for_each(|offset| fetch(row.wrapping_add(offset)));
    }

    /// Calls `copy` with the index and the latest row of each key of a block, having asked for that row in time.
    #[inline]
    fn for_rows(&self, keys: &[i64], slots: &[i32], mut copy: impl FnMut(usize, *mut u8)) {
        let row = |index: usize| self.latest_row(keys[index], slots[index]);
        for index in 0..keys.len() + AHEAD {
            if index < keys.len() {
                self.fetch_row(row(index));
            }
            if let Some(index) = index.checked_sub(AHEAD) {
                copy(index, row(index));
            }
        }
    }

    /// Calls `part` with the address in `data`, the offset in the row and the size of each contiguous part of a row.
    #[inline]
    fn for_parts(&self, data: &CacheOperand, row: usize, part: impl Fn(*mut u8, usize, usize)) {
        let (dim, bytes) = (self.problem.dim as usize, data.bytes as usize);
        if data.col == bytes as i64 {
            part(data.at(row, 0), 0, dim * bytes);
        } else {
            (0..dim).for_each(|col| part(data.at(row, col), col * bytes, bytes));
        }
    }

    pub(super) fn gather(&self) {
        self.for_blocks(self.row_grain(), |first, keys, slots| {
            self.for_rows(keys, slots, |index, row| {
                // SAFETY: the output has a row for each key, apart from the cache and the table.
                self.for_parts(&self.args.data, first + index, |out, offset, bytes| unsafe {
                    if row.is_null() { out.write_bytes(0, bytes) } else { ptr::copy(row.add(offset), out, bytes) }
                });
            });
        });
    }

    /// Each thread passes over all keys in order and takes those of its share, so the last of a repeated key wins.
    pub(super) fn update(&self) {
        let count = self.args.keys.len as usize;
        let shares = threads::count().min(count.div_ceil(self.row_grain()));
        threads::parallel_for(shares, shares, |share| {
            let (mut keys, mut positions, mut held) = ([0; BLOCK], [0; BLOCK], 0);
            for position in 0..count {
                // SAFETY: the position is below the number of keys.
                let key = unsafe { integer(&self.args.keys, position) };
                (keys[held], positions[held]) = (key, position);
                held += usize::from((key >= 0) & (((hash_key(key) >> 32) * shares as u64) >> 32 == share as u64));
                if held == BLOCK || position + 1 == count {
                    self.update_block(&keys[..held], &positions);
                    held = 0;
                }
            }
        });
    }

    fn update_block(&self, keys: &[i64], positions: &[usize]) {
        let mut slots = [0; BLOCK];
        self.find_block(keys, &mut slots);
        // SAFETY: the keys are this thread's alone, and so are their slots and rows.
        self.for_rows(keys, &slots, |index, row| unsafe {
            if let Ok(slot) = usize::try_from(slots[index]) {
                *at::<u8>(self.args.state.dirty, slot) = 1;
            }
            self.for_parts(&self.args.data, positions[index], |new, offset, bytes| {
                ptr::copy(new, row.add(offset), bytes)
            });
        });
    }

    /// Writes a slot's row to the table if it is dirty, and tells whether it was.
    ///
    /// # Safety
    ///
    /// The slot exists and is this thread's alone.
    #[inline]
    pub(super) unsafe fn write_back(&self, slot: usize) -> bool {
        // SAFETY: the caller vouches for the slot, and a dirty one holds a key of the table.
        unsafe {
            let dirty = at::<u8>(self.args.state.dirty, slot);
            if *dirty == 0 {
                return false;
            }
            *dirty = 0;
            ptr::copy(self.cache_row(slot), self.table_row(self.tag(slot).key()), self.problem.row_bytes());
        }
        true
    }

    pub(super) fn flush(&self) {
        for_ranges(self.problem.slots(), 16 * self.row_grain(), |slots| {
            // SAFETY: the slots are this task's alone.
            let written = slots.filter(|&slot| unsafe { self.write_back(slot) }).count();
            self.count(offset_of!(CacheStats, write_backs), written as u64);
        });
    }

    pub(super) fn import(&self) {
        for_ranges(self.problem.slots(), self.row_grain(), |slots| {
            for slot in slots {
                // SAFETY: the slots are this task's alone, and their tags were checked.
                unsafe {
                    if let key @ 0.. = *self.args.data.at(slot / self.ways(), slot % self.ways()).cast::<i64>() {
                        self.occupy(slot, key, 1);
                    }
                }
            }
        });
    }
}
