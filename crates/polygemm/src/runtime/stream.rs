//! Streams: queues of work that run in order.

use std::{
    fmt,
    sync::{Arc, atomic::AtomicBool},
};

use parking_lot::Mutex;
use polygemm_core::{Error, Handle, Result};

use super::{
    device::Device,
    event::Event,
    link::{Link, invoke},
    usage::{Access, Allocation},
};

/// A queue of work on one device. On the CPU every call finishes before it returns. Clones name the same stream.
#[derive(Clone)]
pub struct Stream {
    pub(crate) queue: Arc<Queue>,
    pub(crate) device: Device,
}

impl Stream {
    /// The device.
    #[inline]
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Waits for all that is queued, and reports a bad key that an embedding cache on this stream has met meanwhile.
    pub fn synchronize(&self) -> Result<()> {
        self.refuse_capture("wait for")?;
        self.queue.synchronize()?;
        self.device.0.alarms.check(&self.queue)
    }

    /// Whether the stream's work is being recorded into a graph instead of being run.
    pub fn is_capturing(&self) -> Result<bool> {
        Ok(self.queue.capture_id()?.is_some())
    }

    /// The vendor's stream, such as a `CUstream`, for queueing one's own kernels; null on the CPU.
    pub fn native(&self) -> Handle {
        let Queue { link, handle, .. } = &*self.queue;
        // SAFETY: the stream is live.
        link.table.native_stream.map_or(*handle, |native| unsafe { native(link.handle, *handle) })
    }

    pub(crate) fn refuse_capture(&self, action: &str) -> Result<()> {
        if self.is_capturing()? {
            return Err(Error::invalid(
                "stream",
                format!("cannot {action} a stream that is being captured into a graph"),
            ));
        }
        Ok(())
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stream {:?} on {}", self.queue.handle.0, self.device)
    }
}

/// A back end's stream.
pub(crate) struct Queue {
    pub(crate) link: Arc<Link>,
    pub(crate) handle: Handle,
    owned: bool,
    /// Whether [`Device::capture`] is recording this stream.
    pub(crate) recording: AtomicBool,
    /// The buffers that the recorded work uses.
    pub(crate) recorded: Mutex<Vec<(Arc<Allocation>, Access)>>,
}

impl Queue {
    fn new(link: &Arc<Link>, handle: Handle, owned: bool) -> Arc<Self> {
        Arc::new(Self { link: link.clone(), handle, owned, recording: false.into(), recorded: Mutex::default() })
    }

    pub(crate) fn create(link: &Arc<Link>) -> Result<Arc<Self>> {
        let mut handle = Handle::NULL;
        if link.is_asynchronous() {
            // SAFETY: the device is open.
            unsafe { invoke!(link, create_stream(&raw mut handle)) }?;
        }
        Ok(Self::new(link, handle, true))
    }

    /// # Safety
    ///
    /// As for [`Device::import_stream`].
    pub(crate) unsafe fn import(link: &Arc<Link>, native: Handle) -> Result<Arc<Self>> {
        let mut handle = Handle::NULL;
        if link.is_asynchronous() {
            // SAFETY: the caller vouches for the stream.
            unsafe { invoke!(link, import_stream(native, &raw mut handle)) }?;
        }
        Ok(Self::new(link, handle, false))
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        if !self.link.is_asynchronous() {
            return Ok(());
        }
        // SAFETY: the stream is live.
        unsafe { invoke!(self.link, synchronize(self.handle)) }
    }

    pub(crate) fn capture_id(&self) -> Result<Option<u64>> {
        let mut id = 0;
        if self.link.table.capture_id.is_some() {
            // SAFETY: the stream is live.
            unsafe { invoke!(self.link, capture_id(self.handle, &raw mut id)) }?;
        }
        Ok((id != 0).then_some(id))
    }

    /// Makes later work on this stream wait for all that is queued on `other`.
    pub(crate) fn follow(&self, other: &Self) -> Result<()> {
        if self.handle == other.handle {
            return Ok(());
        }
        // An event cannot cross the edge of a capture. Recorded work has not run, so there is nothing to wait for; work
        // from before a capture has to be over, because a replay will not wait for it.
        match (self.capture_id()?, other.capture_id()?) {
            (ours, theirs) if ours == theirs => {
                let mut event = Event::on(&self.link)?;
                event.record_on(other)?;
                event.hold(self)
            }
            (_, Some(_)) => Ok(()),
            (_, None) => other.synchronize(),
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Some(destroy) = self.link.table.destroy_stream {
            // SAFETY: the stream is live, and is not used again.
            unsafe { destroy(self.link.handle, self.handle, self.owned) }
        }
    }
}
