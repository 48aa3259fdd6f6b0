//! Memory, streams and events. A stream's handle is its command list.
//!
//! The unsafe code is sound because the callers of [`Runtime`] pass live handles and valid ranges.

use std::{ptr::null_mut, sync::Arc};

use parking_lot::Mutex;
use polygemm_core::{Direction, Error, Handle, MemoryKind, Result, Runtime};

use crate::{LevelZero, api::ze, context::Memory, marks::Mark, streams::appending};

/// What an event's handle points at: its latest recording.
type Event = Mutex<Option<Arc<Mark>>>;

/// # Safety
///
/// The handle is a live event's.
unsafe fn recording(event: Handle) -> Option<Arc<Mark>> {
    // SAFETY: the contract is the caller's.
    unsafe { &*event.0.cast::<Event>() }.lock().clone()
}

/// The ticks between two readings of a clock of `bits` bits, which may have wrapped. It is zero if `end` came first.
fn ticks_between(start: u64, end: u64, bits: u32) -> u64 {
    let unused = 64 - bits.clamp(1, 64);
    ((end.wrapping_sub(start) << unused) as i64 >> unused).max(0) as u64
}

impl LevelZero {
    /// Allocates; and if there is no room, again after the frees that are queued.
    pub(crate) fn allocate_now(&self, kind: MemoryKind, bytes: usize) -> Result<*mut u8> {
        self.streams.collect();
        match self.streams.context.allocate(kind, bytes) {
            Err(Error::OutOfMemory(_)) => {
                self.streams.finish();
                self.streams.context.allocate(kind, bytes)
            }
            other => other,
        }
    }
}

impl Runtime for LevelZero {
    const ASYNCHRONOUS: bool = true;

    unsafe fn allocate(&self, _: Handle, kind: MemoryKind, bytes: usize) -> Result<*mut u8> {
        self.allocate_now(kind, bytes)
    }

    unsafe fn free(&self, stream: Handle, _: MemoryKind, memory: *mut u8, _: usize) -> Result<()> {
        // SAFETY: see the module's documentation.
        unsafe { self.streams.release_after(stream, Memory::new(&self.streams.context, memory)) }
    }

    unsafe fn copy(&self, stream: Handle, _: Direction, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: see the module's documentation.
        appending(stream, |list| unsafe {
            ze!(zeCommandListAppendMemoryCopy(list, to.cast(), from.cast(), bytes, null_mut(), 0, null_mut()))
        })
    }

    unsafe fn fill(&self, stream: Handle, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        let pattern = (&raw const byte).cast();
        // SAFETY: see the module's documentation. The driver copies the pattern before it returns.
        appending(stream, |list| unsafe {
            ze!(zeCommandListAppendMemoryFill(list, to.cast(), pattern, 1, bytes, null_mut(), 0, null_mut()))
        })
    }

    fn native_context(&self) -> Handle {
        self.streams.context.handle
    }

    fn create_stream(&self) -> Result<Handle> {
        self.streams.create()
    }

    unsafe fn import_stream(&self, native: Handle) -> Result<Handle> {
        if native == Handle::NULL {
            return Err(Error::invalid("stream", "Level Zero has no default stream: pass an immediate command list"));
        }
        Ok(self.streams.adopt(native))
    }

    unsafe fn destroy_stream(&self, stream: Handle, owned: bool) {
        // SAFETY: see the module's documentation.
        unsafe { self.streams.let_go(stream, owned) }
    }

    unsafe fn synchronize(&self, stream: Handle) -> Result<()> {
        // SAFETY: see the module's documentation.
        unsafe { self.streams.synchronize(stream) }
    }

    fn create_event(&self) -> Result<Handle> {
        Ok(Handle(Box::into_raw(Box::<Event>::default()).cast()))
    }

    unsafe fn destroy_event(&self, event: Handle) {
        // SAFETY: the handle is the box from above.
        drop(unsafe { Box::from_raw(event.0.cast::<Event>()) });
    }

    unsafe fn record_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: see the module's documentation.
        unsafe { *(*event.0.cast::<Event>()).lock() = Some(self.streams.timed_mark(stream)?) };
        Ok(())
    }

    unsafe fn wait_event(&self, stream: Handle, event: Handle) -> Result<()> {
        // SAFETY: see the module's documentation. The mark is kept until the stream has stopped waiting for it.
        unsafe {
            let Some(mark) = recording(event) else { return Ok(()) };
            appending(stream, |list| ze!(zeCommandListAppendWaitOnEvents(list, 1, &mut mark.event())))?;
            self.streams.release_after(stream, mark)
        }
    }

    unsafe fn poll_event(&self, event: Handle, block: bool) -> Result<bool> {
        // SAFETY: see the module's documentation.
        unsafe { recording(event) }.map_or(Ok(true), |mark| mark.is_passed(block))
    }

    unsafe fn elapsed(&self, start: Handle, end: Handle) -> Result<f64> {
        // SAFETY: see the module's documentation. The device wrote a mark's time before it signalled the mark.
        let time = |event| unsafe { recording(event).map(|mark| mark.time().read_volatile()) };
        let (start, end) = time(start).zip(time(end)).ok_or_else(|| Error::invalid("event", "it was not recorded"))?;
        let card = &self.streams.context.card;
        Ok(ticks_between(start, end, card.timestamp_bits) as f64 / card.ticks_per_second as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::ticks_between;

    #[test]
    fn a_clock_may_wrap() {
        assert_eq!(ticks_between(10, 25, 64), 15);
        assert_eq!(ticks_between((1 << 36) - 10, 5, 36), 15);
        assert_eq!(ticks_between(25, 10, 32), 0);
    }
}
