//! polygemm's CPU back end.

mod lookup;
mod memory;
mod reference;

use std::ffi::CStr;

use memory::HostMemory;
use polygemm_core::{Backend, DeviceInfo, Handle, Registry, Result};

/// The host's processors, as one device.
pub struct Cpu;

impl Backend for Cpu {
    const NAME: &'static CStr = c"cpu";
    const HOST_MEMORY: bool = true;
    type Runtime = HostMemory;

    fn devices() -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo { name: std::env::consts::ARCH.into(), unusable: None }])
    }

    unsafe fn open(_: usize, _: Handle) -> Result<Self> {
        Ok(Self)
    }

    fn runtime(&self) -> &HostMemory {
        &HostMemory
    }

    fn register(&self, registry: &mut Registry<Self>) {
        reference::register(registry);
        lookup::register(registry);
    }

    fn describe(&self) -> Vec<(&'static str, String)> {
        vec![("architecture", std::env::consts::ARCH.into()), ("emulated", "false".into())]
    }
}
