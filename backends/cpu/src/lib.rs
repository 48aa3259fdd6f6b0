//! polygemm's CPU back end.

mod cache;
mod compare;
mod kernels;
mod keys;
mod lookup;
mod memory;
mod processor;
mod product;
mod reference;
mod simd;
mod threads;

use std::{ffi::CStr, ops::Range};

use memory::HostMemory;
use polygemm_core::{Backend, DeviceInfo, Handle, Registry, Result};
use processor::PROCESSOR;
pub use threads::{Lender, with_lent_threads};

/// The host's processors, as one device.
pub struct Cpu;

impl Backend for Cpu {
    const NAME: &'static CStr = c"cpu";
    const HOST_MEMORY: bool = true;
    type Runtime = HostMemory;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo { name: PROCESSOR.name.clone(), unusable: None }])
    }

    unsafe fn open(_: usize, _: Handle) -> Result<Self> {
        threads::prepare().map(|()| Self)
    }

    fn runtime(&self) -> &HostMemory {
        &HostMemory
    }

    fn register(&self, registry: &mut Registry<Self>) {
        product::register(registry);
        reference::register(registry);
        lookup::register(registry);
        cache::register(registry);
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        let levels: Vec<_> = PROCESSOR.levels.iter().map(|level| level.name()).collect();
        let mut facts = vec![
            ("architecture", std::env::consts::ARCH.into()),
            ("emulated", "false".into()),
            ("instruction_sets", levels.join(" ")),
            ("threads", threads::count().to_string()),
        ];
        facts.extend(PROCESSOR.caches.last().map(|bytes| ("cache_bytes", bytes.to_string())));
        facts.extend(processor::memory_bytes().map(|bytes| ("memory_bytes", bytes.to_string())));
        facts
    }
}

/// The consecutive parts of a range, of which only the last may be shorter than `size`.
#[inline]
fn parts(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    let mut start = range.start;
    std::iter::from_fn(move || {
        let part = start..range.end.min(start + size);
        start = part.end;
        (!part.is_empty()).then_some(part)
    })
}
