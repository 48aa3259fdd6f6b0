//! NVIDIA's driver, called directly.

use std::{ffi::c_void, ptr};

use anyhow::{Context, Result, ensure};
use polygemm::Stream;

type Object = *mut c_void;

// From `cuda.h`.
const CAPTURE_MODE_RELAXED: i32 = 2;

/// A `CUDA_KERNEL_NODE_PARAMS_v2`.
#[derive(Default)]
#[repr(C)]
struct Node {
    function: Object,
    grid: [u32; 3],
    block: [u32; 3],
    shared_bytes: u32,
    parameters: Object,
    extra: Object,
    kernel: Object,
    context: Object,
}

super::functions! {
    struct Functions {
        cuDriverGetVersion(&mut i32) -> i32;
        cuCtxSetCurrent(Object) -> i32;
        cuStreamBeginCapture_v2(Object, i32) -> i32;
        cuStreamEndCapture(Object, &mut Object) -> i32;
        cuGraphGetNodes(Object, *mut Object, &mut usize) -> i32;
        cuGraphKernelNodeGetParams_v2(Object, &mut Node) -> i32;
        cuLaunchKernel(Object, u32, u32, u32, u32, u32, u32, u32, Object, Object, Object) -> i32;
    }
}

fn check(status: i32) -> Result<()> {
    ensure!(status == 0, "the driver returned status {status}");
    Ok(())
}

pub(crate) struct Driver(Functions);

impl Driver {
    /// Opens the driver, and makes the context of a CUDA stream this thread's, as it is in an application.
    pub(crate) fn open(stream: &Stream) -> Result<Self> {
        let library = super::load(if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" });
        let functions = library.and_then(Functions::find).context("the driver did not load")?;
        // SAFETY: the context is live.
        check(unsafe { (functions.cuCtxSetCurrent)(stream.device().native_context().0) }).map(|()| Self(functions))
    }

    pub(super) fn major_version(&self) -> u32 {
        let mut version = 0;
        // SAFETY: it only writes the number.
        unsafe { (self.0.cuDriverGetVersion)(&mut version) };
        version as u32 / 1000
    }

    /// The bare launch of the one kernel that `call` queues, with the same grid and parameters.
    ///
    /// # Safety
    ///
    /// The stream, the call's operands and its plan outlive the launches.
    pub(crate) unsafe fn bare_launch(
        self,
        stream: &Stream,
        call: impl FnOnce() -> polygemm::Result<()>,
    ) -> Result<impl Fn() -> Result<()>> {
        let (api, stream, mut node) = (self.0, stream.native().0, Node::default());
        let (mut graph, mut nodes, mut count) = (ptr::null_mut(), [ptr::null_mut(); 2], 2);
        // SAFETY: the stream is live, and there is room for `count` nodes. The graph holds the kernel's parameters, and
        // is never destroyed.
        unsafe {
            check((api.cuStreamBeginCapture_v2)(stream, CAPTURE_MODE_RELAXED))?;
            let called = call();
            check((api.cuStreamEndCapture)(stream, &mut graph))?;
            called?;
            check((api.cuGraphGetNodes)(graph, nodes.as_mut_ptr(), &mut count))?;
            ensure!(count == 1, "the call is not a single kernel");
            check((api.cuGraphKernelNodeGetParams_v2)(nodes[0], &mut node))?;
        }
        let Node { function, grid: [x, y, z], block: [i, j, k], shared_bytes, parameters, extra, .. } = node;
        Ok(move || {
            // SAFETY: this is the launch that the call made, and the caller keeps what it uses alive.
            check(unsafe { (api.cuLaunchKernel)(function, x, y, z, i, j, k, shared_bytes, stream, parameters, extra) })
        })
    }
}
