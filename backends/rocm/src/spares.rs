//! Device memory that is freed in stream order, over `hipMalloc`.
//!
//! HIP's own pools are not used: on ROCm 6 they run out of memory early, and on ROCm 7 they are reported to hand out
//! memory that is then zeroed. `hipFree` waits for the whole device, so a freed block waits here instead. Its own
//! stream may take it again at once, since that stream runs the new uses after the old ones.

use std::{collections::VecDeque, ptr};

use parking_lot::Mutex;
use polygemm_core::{Error, Handle, Result};
use polygemm_gpu::WORKSPACE_LIMIT;

use crate::api::{Card, within};

/// The most freed memory that is held back from the application, and in how many blocks.
const MOST_BYTES: usize = 2 * WORKSPACE_LIMIT;
const MOST_BLOCKS: usize = 256;
const GRAIN: usize = 256;

struct Block {
    stream: Handle,
    memory: Handle,
    bytes: usize,
}

/// The freed blocks of one device, oldest first.
pub(crate) struct Spares {
    card: Card,
    blocks: Mutex<VecDeque<Block>>,
}

impl Spares {
    pub(crate) fn new(card: Card) -> Self {
        Self { card, blocks: Mutex::default() }
    }

    /// New memory, for which the spare blocks make room if they must.
    pub(crate) fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        let mut memory = ptr::null_mut();
        let mut attempt = || within!(self.setup, hipMalloc(&raw mut memory, bytes.next_multiple_of(GRAIN)));
        match attempt() {
            Err(Error::OutOfMemory(_)) => self.release(|_| true).and_then(|()| attempt()),
            outcome => outcome,
        }?;
        Ok(memory.cast())
    }

    /// Memory for use in the order of `stream`.
    pub(crate) fn take(&self, stream: Handle, bytes: usize) -> Result<*mut u8> {
        let mut blocks = self.blocks.lock();
        let fits = |block: &Block| block.stream == stream && block.bytes == bytes.next_multiple_of(GRAIN);
        let spare = blocks.iter().rposition(fits).and_then(|index| blocks.remove(index));
        drop(blocks);
        spare.map_or_else(|| self.allocate(bytes), |block| Ok(block.memory.0.cast()))
    }

    /// Takes back memory that only the work queued on `stream` still uses.
    pub(crate) fn give(&self, stream: Handle, memory: *mut u8, bytes: usize) -> Result<()> {
        let block = Block { stream, memory: Handle(memory.cast()), bytes: bytes.next_multiple_of(GRAIN) };
        if block.bytes > MOST_BYTES {
            return self.free([block]);
        }
        let mut blocks = self.blocks.lock();
        blocks.push_back(block);
        let mut held = 0;
        let newest = blocks.iter().rev().take(MOST_BLOCKS).take_while(|block| {
            held += block.bytes;
            held <= MOST_BYTES
        });
        let excess = blocks.len() - newest.count();
        let oldest: Vec<_> = blocks.drain(..excess).collect();
        drop(blocks);
        self.free(oldest)
    }

    /// Frees the blocks of the streams that `chosen` accepts.
    pub(crate) fn release(&self, chosen: impl Fn(Handle) -> bool) -> Result<()> {
        let mut blocks = self.blocks.lock();
        let (gone, kept): (VecDeque<_>, _) = blocks.drain(..).partition(|block| chosen(block.stream));
        *blocks = kept;
        drop(blocks);
        self.free(gone)
    }

    fn free(&self, blocks: impl IntoIterator<Item = Block>) -> Result<()> {
        blocks.into_iter().try_for_each(|block| within!(self.setup, hipFree(block.memory.0)))
    }
}

impl Drop for Spares {
    fn drop(&mut self) {
        self.release(|_| true).unwrap_or_else(|error| log::debug!("{error}"));
    }
}
