//! Graphs: work that is recorded once and replayed with one launch.

use std::sync::{Arc, atomic::Ordering};

use polygemm_core::{Handle, Result};

use super::{
    device::Device,
    link::invoke,
    stream::Stream,
    usage::{Access, Allocation, ordered},
};
use crate::ops::check_home;

/// Recorded work. It keeps its buffers alive, and each replay reads their contents at that time.
pub struct Graph {
    handle: Handle,
    buffers: Vec<(Arc<Allocation>, Access)>,
    device: Device,
}

impl Device {
    /// Whether [`Device::capture`] works.
    pub fn has_graphs(&self) -> bool {
        self.0.link.table.begin_capture.is_some()
    }

    /// Records what `work` queues on the stream that it is given, without running it.
    ///
    /// That stream refuses to allocate, to copy from or to the host's slices, and to be waited for.
    pub fn capture(&self, work: impl FnOnce(&Stream) -> Result<()>) -> Result<Graph> {
        let stream = self.new_stream()?;
        let queue = &stream.queue;
        // SAFETY: the stream is live.
        unsafe { invoke!(queue.link, begin_capture(queue.handle)) }?;
        queue.recording.store(true, Ordering::SeqCst);
        let worked = work(&stream);
        let mut handle = Handle::NULL;
        // SAFETY: the stream is live and is being captured.
        let ended = unsafe { invoke!(queue.link, end_capture(queue.handle, &raw mut handle)) };
        queue.recording.store(false, Ordering::SeqCst);
        let mut buffers = std::mem::take(&mut *queue.recorded.lock());
        buffers.sort_unstable_by_key(|(allocation, access)| (Arc::as_ptr(allocation), *access != Access::Write));
        buffers.dedup_by_key(|(allocation, _)| Arc::as_ptr(allocation));
        let graph = ended.map(|()| Graph { handle, buffers, device: self.clone() });
        worked.and(graph)
    }
}

impl Graph {
    /// Queues one replay.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        check_home("graph", &self.device, stream)?;
        let (queue, uses) = (&stream.queue, self.buffers.iter().map(|(allocation, access)| (allocation, *access)));
        // SAFETY: the graph and the stream are of one device, and the graph's buffers are alive and ordered.
        ordered(queue, uses, || unsafe { invoke!(queue.link, launch_graph(queue.handle, self.handle)) })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let link = &self.device.0.link;
        if let Some(destroy) = link.table.destroy_graph {
            // SAFETY: the graph is live, and is not used again.
            unsafe { destroy(link.handle, self.handle) }
        }
    }
}
