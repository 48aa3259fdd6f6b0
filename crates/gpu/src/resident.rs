//! Device memory that belongs to no stream: schedules, and the workspace of a graph.

use std::sync::Arc;

use polygemm_core::Result;

use crate::Driver;

/// Device memory that any stream may use. Dropping it waits for queued work.
///
/// A kernel that passes it to a launch calls [`Gpu::retain`](crate::Gpu::retain), so that a graph keeps it alive.
pub struct Resident<D: Driver> {
    driver: Arc<D>,
    address: u64,
    bytes: usize,
}

impl<D: Driver> Resident<D> {
    pub(crate) fn new(driver: &Arc<D>, bytes: usize) -> Result<Self> {
        let address = driver.allocate_resident(bytes.max(1))? as u64;
        Ok(Self { driver: driver.clone(), address, bytes })
    }

    /// The device address, aligned to 256.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl<D: Driver> Drop for Resident<D> {
    fn drop(&mut self) {
        // SAFETY: the address came from `allocate_resident`, and nothing can launch with it any more.
        unsafe { self.driver.free_resident(self.address as *mut u8) }
    }
}
