//! Events: marks in a stream, for ordering and timing.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use polygemm_core::{Error, Handle, Result};

use super::{
    link::{Link, invoke},
    stream::{Queue, Stream},
};

/// A mark in a stream, made by [`Stream::record`].
pub struct Event {
    link: Arc<Link>,
    /// `None` on a back end that does not queue work, where the host's clock serves.
    handle: Option<Handle>,
    recorded: Instant,
}

impl Event {
    pub(crate) fn on(link: &Arc<Link>) -> Result<Self> {
        let mut handle = link.is_asynchronous().then_some(Handle::NULL);
        if let Some(handle) = &mut handle {
            // SAFETY: the device is open.
            unsafe { invoke!(link, create_event(handle)) }?;
        }
        Ok(Self { link: link.clone(), handle, recorded: Instant::now() })
    }

    fn check_device(&self, link: &Arc<Link>) -> Result<()> {
        if Arc::ptr_eq(&self.link, link) {
            return Ok(());
        }
        let name = |link: &Link| format!("{}:{}", link.backend, link.ordinal);
        Err(Error::Device { operand: "event", found: name(&self.link), expected: name(link) })
    }

    pub(crate) fn record_on(&mut self, queue: &Queue) -> Result<()> {
        self.check_device(&queue.link)?;
        self.recorded = Instant::now();
        // SAFETY: the stream and the event are live, and of one device.
        self.handle.map_or(Ok(()), |event| unsafe { invoke!(self.link, record_event(queue.handle, event)) })
    }

    pub(crate) fn hold(&self, queue: &Queue) -> Result<()> {
        self.check_device(&queue.link)?;
        // SAFETY: the stream and the event are live, and of one device.
        self.handle.map_or(Ok(()), |event| unsafe { invoke!(self.link, wait_event(queue.handle, event)) })
    }

    fn poll(&self, block: bool) -> Result<bool> {
        let mut done = true;
        if let Some(event) = self.handle {
            // SAFETY: the event is live and was recorded.
            unsafe { invoke!(self.link, poll_event(event, block, &raw mut done)) }?;
        }
        Ok(done)
    }

    /// Moves this event to the present end of a stream of its device, which is cheaper than making a new one.
    pub fn record(&mut self, stream: &Stream) -> Result<()> {
        self.record_on(&stream.queue)
    }

    /// Whether the device has passed the event.
    pub fn is_done(&self) -> Result<bool> {
        self.poll(false)
    }

    /// Waits until the device has passed the event.
    pub fn synchronize(&self) -> Result<()> {
        self.poll(true).map(drop)
    }

    /// Waits for both events, and gives the time from `start` to this one on the device's clock.
    pub fn since(&self, start: &Self) -> Result<Duration> {
        start.check_device(&self.link)?;
        let Some((from, to)) = start.handle.zip(self.handle) else { return Ok(self.recorded - start.recorded) };
        start.synchronize()?;
        self.synchronize()?;
        let mut seconds = 0.0;
        // SAFETY: both events are live, of one device, and passed.
        unsafe { invoke!(self.link, elapsed(from, to, &raw mut seconds)) }?;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Some((destroy, event)) = self.link.table.destroy_event.zip(self.handle) {
            // SAFETY: the event is live, and is not used again.
            unsafe { destroy(self.link.handle, event) }
        }
    }
}

impl Stream {
    /// Marks the present end of the stream.
    pub fn record(&self) -> Result<Event> {
        let mut event = Event::on(&self.queue.link)?;
        event.record(self)?;
        Ok(event)
    }

    /// Makes later work on this stream wait for an event of the same device. Buffers need no such call.
    pub fn wait(&self, event: &Event) -> Result<()> {
        event.hold(&self.queue)
    }
}
