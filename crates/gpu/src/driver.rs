//! What a vendor supplies.

use std::{any::Any, ffi::CStr, sync::Arc};

use polygemm_core::{DeviceInfo, Handle, Registry, Result, Runtime};

use crate::{Gpu, Program};

/// What kernel selection needs to know of a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caps {
    /// The compiler's name for the device, such as `sm_90a` or `gfx942`.
    pub architecture: String,
    /// Multiprocessors, compute units or Xe cores.
    pub units: u32,
    /// The most shared memory that one block can have, in bytes.
    pub shared_bytes: u32,
    /// The last-level cache, in bytes.
    pub cache_bytes: u64,
    /// The device's memory, in bytes.
    pub memory_bytes: u64,
    /// Whether kernels can use f64.
    pub f64: bool,
}

/// The shape of one launch. The threads of a block are the [`Program`]'s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// Blocks, along one axis.
    pub blocks: u32,
    /// Dynamic shared memory of each block, in bytes. Portable kernels use none.
    pub shared_bytes: u32,
    /// Blocks of a cluster; 1 where there are no clusters.
    pub cluster: u32,
    /// Whether the kernel may start before its predecessor has finished, because it waits for it by itself.
    pub early_start: bool,
}

impl Grid {
    /// The most blocks that [`over`](Self::over) gives. Times 1024 threads, it stays below the 2^32 threads that every
    /// vendor allows.
    pub const MAX_BLOCKS: u32 = 1 << 21;

    /// A plain launch with one block for each piece of work, up to the limit.
    pub fn over(pieces: u64) -> Self {
        Self {
            blocks: pieces.clamp(1, Self::MAX_BLOCKS.into()) as u32,
            shared_bytes: 0,
            cluster: 1,
            early_start: false,
        }
    }
}

/// One open GPU: a [`Runtime`] that can also compile and launch.
pub trait Driver: Runtime + Sized {
    /// The name that `POLYGEMM_BACKEND` selects.
    const NAME: &'static CStr;
    /// Whether kernels must pass the [first-use check](crate::check), because none has run on this vendor's hardware.
    const CHECK_KERNELS: bool = false;
    /// A loaded kernel. It is dropped only when the device is closed, and before the driver.
    type Function: Send + Sync + 'static;

    /// The devices, by ordinal; or why there are none.
    fn devices() -> Result<Vec<DeviceInfo>>;

    /// Opens a device, in the caller's context unless that is null.
    ///
    /// # Safety
    ///
    /// `context` is null, or a context of this vendor and device that outlives the result.
    unsafe fn open(ordinal: usize, context: Handle) -> Result<Self>;

    /// What kernel selection needs to know.
    fn caps(&self) -> &Caps;

    /// The `driver`, `libraries` and `emulated` facts of [`Backend::describe`](polygemm_core::Backend::describe).
    fn describe(&self) -> Vec<(&'static str, String)>;

    /// Adds the vendor's own kernel families.
    fn register(&self, registry: &mut Registry<Gpu<Self>>);

    /// All that a binary depends on besides its program: the compiler's version, its flags and the prelude. `None` if
    /// binaries are prebuilt, so that caching them on disk would gain nothing.
    fn compiler(&self) -> Result<Option<String>>;

    /// The binary of a program. Failing to get one is [`Unavailable`](polygemm_core::Error::Unavailable).
    fn compile(&self, program: &Program) -> Result<Vec<u8>>;

    /// Loads a binary. A binary that the driver refuses is [`Unavailable`](polygemm_core::Error::Unavailable).
    ///
    /// # Safety
    ///
    /// `binary` came from [`compile`](Self::compile) for this program.
    unsafe fn load(&self, program: &Program, binary: &[u8]) -> Result<Self::Function>;

    /// Queues a kernel. Every kernel has one parameter, a struct passed by value, and `params` is its bytes.
    ///
    /// # Safety
    ///
    /// The stream is live, and `grid` and `params` are what the kernel expects.
    unsafe fn launch(&self, function: &Self::Function, stream: Handle, grid: Grid, params: &[u8]) -> Result<()>;

    /// Allocates device memory, aligned to 256, that any stream may use at once. It disturbs no graph capture.
    fn allocate_resident(&self, bytes: usize) -> Result<*mut u8>;

    /// Frees resident memory, after waiting for queued work that may use it. It disturbs no graph capture.
    ///
    /// # Safety
    ///
    /// `memory` came from [`allocate_resident`](Self::allocate_resident), and no later work uses it.
    unsafe fn free_resident(&self, memory: *mut u8);

    /// Whether an address that kernels can reach is known to be in the host's memory. Only speed depends on it.
    fn is_host_address(&self, _address: u64) -> bool {
        false
    }

    /// Keeps `object` alive as long as the graph that `stream` is being captured into.
    ///
    /// # Safety
    ///
    /// The stream is live and is being captured. A driver without graphs is never asked.
    unsafe fn retain_in_capture(&self, _stream: Handle, _object: Arc<dyn Any + Send + Sync>) -> Result<()> {
        Err(polygemm_core::Error::Unsupported("this back end has no graphs".into()))
    }
}
