//! Keeping a buffer's uses in order across streams.
//!
//! A buffer that stays on its home stream costs two loads a call. Once a second stream has used it, each use waits for
//! the other streams' earlier conflicting uses (reads never wait for reads), and the free waits for them all.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::Mutex;
use polygemm_core::{Error, MemoryKind, Result};

use super::{
    device::Device,
    link::invoke,
    stream::{Queue, Stream},
};

/// How a call uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The memory of a buffer.
pub struct Allocation {
    pub(crate) memory: *mut u8,
    bytes: usize,
    pub(crate) kind: MemoryKind,
    home: Arc<Queue>,
    /// Whether any stream but the home has used it, so that `history` is kept.
    shared: AtomicBool,
    history: Mutex<History>,
    pub(crate) device: Device,
}

// SAFETY: the memory is reached only through calls that `ordered` or a borrow of the buffer puts in order.
unsafe impl Send for Allocation {}
// SAFETY: as for `Send`.
unsafe impl Sync for Allocation {}

/// The most streams that a history holds on to. A server's weights may meet a new one in every request.
const MOST_USERS: usize = 32;

/// Uses are numbered by a clock that ticks at each.
#[derive(Default)]
struct History {
    clock: u64,
    users: Vec<User>,
}

struct User {
    queue: Arc<Queue>,
    /// When this stream last used the buffer, and last wrote it.
    used: u64,
    wrote: u64,
    /// Up to when it is behind the other streams' uses, and behind their writes.
    after_uses: u64,
    after_writes: u64,
}

impl History {
    fn user(&mut self, queue: &Arc<Queue>) -> usize {
        self.users.iter().position(|user| Arc::ptr_eq(&user.queue, queue)).unwrap_or_else(|| {
            self.users.push(User { queue: queue.clone(), used: 0, wrote: 0, after_uses: 0, after_writes: 0 });
            self.users.len() - 1
        })
    }

    fn note(&mut self, queue: &Arc<Queue>, access: Access) {
        self.clock += 1;
        let index = self.user(queue);
        self.users[index].used = self.clock;
        if access == Access::Write {
            self.users[index].wrote = self.clock;
        }
    }

    /// Lets go of the stream whose last use is oldest. The newest user waits for it, and then stands in for it.
    #[cold]
    fn forget_oldest(&mut self) -> Result<()> {
        let Some((newest, others)) = self.users.split_last_mut() else { return Ok(()) };
        let Some((index, oldest)) = others.iter().enumerate().min_by_key(|(_, user)| user.used) else { return Ok(()) };
        newest.queue.follow(&oldest.queue)?;
        (newest.used, newest.wrote) = (newest.used.max(oldest.used), newest.wrote.max(oldest.wrote));
        self.users.remove(index);
        Ok(())
    }

    fn wait(&mut self, queue: &Arc<Queue>, access: Access) -> Result<()> {
        let mut index = self.user(queue);
        if index >= MOST_USERS && index == self.users.len() - 1 {
            self.forget_oldest()?;
            index -= 1;
        }
        let User { after_uses, after_writes, .. } = self.users[index];
        for other in &self.users {
            if other.wrote > after_writes || (access == Access::Write && other.used > after_uses) {
                queue.follow(&other.queue)?;
            }
        }
        self.users[index].after_writes = self.clock;
        if access == Access::Write {
            self.users[index].after_uses = self.clock;
        }
        Ok(())
    }
}

impl Allocation {
    /// Uninitialised memory whose home is `stream`.
    pub(crate) fn new(stream: &Stream, kind: MemoryKind, bytes: usize) -> Result<Arc<Self>> {
        if bytes > isize::MAX as usize / 2 {
            return Err(Error::OutOfMemory(format!("{bytes} bytes is more than any device has")));
        }
        stream.refuse_capture("allocate on")?;
        let (home, bytes, mut memory) = (stream.queue.clone(), bytes.max(1), std::ptr::null_mut());
        // SAFETY: the stream is live.
        unsafe { invoke!(home.link, allocate(home.handle, kind as u32, bytes, &raw mut memory)) }?;
        let device = stream.device.clone();
        Ok(Arc::new(Self { memory, bytes, kind, home, shared: false.into(), history: Mutex::default(), device }))
    }

    #[inline]
    fn before(&self, queue: &Arc<Queue>, access: Access) -> Result<()> {
        if Arc::ptr_eq(&self.home, queue) && !self.shared.load(Ordering::SeqCst) {
            return Ok(());
        }
        let mut history = self.history.lock();
        if !self.shared.swap(true, Ordering::SeqCst) {
            history.note(&self.home, Access::Write);
        }
        history.wait(queue, access)
    }

    /// Noting a use only once it is queued means that whoever sees the note also waits for the work.
    #[inline]
    fn after(&self, queue: &Arc<Queue>, access: Access) {
        if self.shared.load(Ordering::SeqCst) {
            self.history.lock().note(queue, access);
        }
    }

    /// Whether a stream has made or used the memory.
    pub(crate) fn is_known_to(&self, queue: &Queue) -> bool {
        self.home.handle == queue.handle
            || self.history.lock().users.iter().any(|user| user.queue.handle == queue.handle)
    }

    /// Waits until no stream has work queued on the memory.
    pub(crate) fn settle(&self) -> Result<()> {
        let users: Vec<_> = self.history.lock().users.iter().map(|user| user.queue.clone()).collect();
        let mut queues = users.iter().chain([&self.home]);
        queues.try_for_each(|queue| if queue.capture_id()?.is_some() { Ok(()) } else { queue.synchronize() })
    }

    fn free(&mut self) -> Result<()> {
        // A free on a stream that its owner is capturing would end up in the graph.
        let queue = if self.home.capture_id()?.is_some() { &self.device.0.default_queue } else { &self.home };
        self.history.get_mut().users.iter().try_for_each(|user| queue.follow(&user.queue))?;
        // SAFETY: the memory came from this device, and the stream is now behind every use of it.
        unsafe { invoke!(queue.link, free(queue.handle, self.kind as u32, self.memory, self.bytes)) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.free().unwrap_or_else(|error| log::debug!("cannot free {} bytes on {}: {error}", self.bytes, self.device));
    }
}

/// Queues `work` on a stream, behind other streams' conflicting uses of its buffers.
#[inline(always)]
pub(crate) fn ordered<'a>(
    queue: &Arc<Queue>,
    uses: impl Iterator<Item = (&'a Arc<Allocation>, Access)> + Clone,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if queue.link.is_asynchronous() { queue_in_order(queue, uses, work) } else { work() }
}

fn queue_in_order<'a>(
    queue: &Arc<Queue>,
    uses: impl Iterator<Item = (&'a Arc<Allocation>, Access)> + Clone,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if queue.recording.load(Ordering::SeqCst) {
        queue.recorded.lock().extend(uses.map(|(allocation, access)| (allocation.clone(), access)));
        return work();
    }
    uses.clone().try_for_each(|(allocation, access)| allocation.before(queue, access))?;
    let result = work();
    uses.for_each(|(allocation, access)| allocation.after(queue, access));
    result
}
