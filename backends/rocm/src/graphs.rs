//! Graphs, and keeping alive what they use.

use std::ptr;

use parking_lot::Mutex;
use polygemm_core::{Handle, Result};
use polygemm_gpu::graphs::{Retained, user_object};
use polygemm_hip_sys::hip as sys;

use crate::{
    Rocm,
    api::{Card, within},
    runtime,
};

impl Rocm {
    /// The id and the graph of the capture that a stream is in. A capture that has failed has no graph.
    pub(crate) fn capture(&self, stream: Handle) -> Result<Option<(u64, sys::hipGraph_t)>> {
        // The default stream cannot be captured, and asking is an error while certain others are.
        if stream == Handle::NULL {
            return Ok(None);
        }
        let (mut status, mut id, mut graph) = (sys::hipStreamCaptureStatusNone, 0, ptr::null_mut());
        let (stream, nodes, count) = (stream.0.cast(), ptr::null_mut(), ptr::null_mut());
        within!(
            self.enter,
            hipStreamGetCaptureInfo_v2(stream, &raw mut status, &raw mut id, &raw mut graph, nodes, count)
        )?;
        Ok((status != sys::hipStreamCaptureStatusNone).then_some((id, graph)))
    }

    pub(crate) fn attach_to_graph(&self, stream: Handle, object: Retained) -> Result<()> {
        let Some((_, graph)) = self.capture(stream)?.filter(|(_, graph)| !graph.is_null()) else { return Ok(()) };
        // Before 6.2 an executable graph does not inherit its source's objects, and PyTorch destroys the source.
        if self.card.api.version < [6, 2, 0] && !runtime::is_ours(stream) {
            self.kept.lock().push(object);
            return Ok(());
        }
        let (mut user, (object, release)) = (ptr::null_mut(), user_object(object));
        within!(
            self.setup,
            hipUserObjectCreate(&raw mut user, object, Some(release), 1, sys::hipUserObjectNoDestructorSync)
        )?;
        within!(self.setup, hipGraphRetainUserObject(graph, user, 1, sys::hipGraphUserObjectMove))
    }
}

/// A graph that is ready to launch.
pub(crate) struct Graph {
    card: Card,
    /// The captured graph, which holds the retained objects.
    source: sys::hipGraph_t,
    executable: sys::hipGraphExec_t,
    /// The end of the latest launch. HIP neither orders the launches of one graph nor, before 6.3, waits for them.
    done: sys::hipEvent_t,
    latest_stream: Mutex<Option<Handle>>,
}

impl Graph {
    pub(crate) fn end_capture(card: Card, stream: Handle) -> Result<Self> {
        let (source, executable, done) = (ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        let mut new = Self { card, source, executable, done, latest_stream: Mutex::default() };
        within!(new.enter, hipStreamEndCapture(stream.0.cast(), &raw mut new.source))?;
        within!(new.setup, hipGraphInstantiateWithFlags(&raw mut new.executable, new.source, 0))?;
        within!(new.enter, hipEventCreateWithFlags(&raw mut new.done, sys::hipEventDisableTiming))?;
        Ok(new)
    }

    pub(crate) fn launch(&self, stream: Handle) -> Result<()> {
        let mut latest = self.latest_stream.lock();
        if latest.is_some_and(|latest| latest != stream) {
            within!(self.enter, hipStreamWaitEvent(stream.0.cast(), self.done, 0))?;
        }
        within!(self.enter, hipGraphLaunch(self.executable, stream.0.cast()))?;
        *latest = Some(stream);
        within!(self.enter, hipEventRecord(self.done, stream.0.cast()))
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // Later runtimes keep a graph until its launches are over, and each retained object waits for them itself.
        if self.card.api.version < [6, 3, 0] && self.latest_stream.get_mut().is_some() {
            let _ = within!(self.setup, hipEventSynchronize(self.done));
        }
        if !self.done.is_null() {
            let _ = within!(self.enter, hipEventDestroy(self.done));
        }
        if !self.executable.is_null() {
            let _ = within!(self.setup, hipGraphExecDestroy(self.executable));
        }
        if !self.source.is_null() {
            let _ = within!(self.setup, hipGraphDestroy(self.source));
        }
    }
}
