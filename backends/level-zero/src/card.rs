//! The GPUs that the loader's drivers have, and their properties.
//!
//! The unsafe code is sound because drivers and devices live as long as the process, and each other pointer is to a
//! tagged struct or to as many as its count says.

use std::{ffi::CStr, ptr};

use polygemm_core::{DeviceInfo, Handle, Result};
use polygemm_gpu::Caps;

use crate::{
    Units,
    api::{enumerate, sys, tagged, ze},
};

const INTEL: u32 = 0x8086;
/// Intel's driver adds its build number to this, to give its version.
const VERSION_BASE: u32 = 0x0103_0000;
/// The build of release 24.35, the first that tells whether a device has 2D block loads. Much older ones accept the
/// flag for in-order command lists and ignore it.
const OLDEST_BUILD: u32 = 30872;

/// A GPU that is not open.
pub(crate) struct Card {
    pub(crate) driver: Handle,
    pub(crate) device: Handle,
    pub(crate) name: String,
    pub(crate) build: u32,
    vendor: u32,
    /// The queue group that runs kernels.
    pub(crate) compute_group: Option<u32>,
    /// The largest allocation that needs no extension.
    pub(crate) usual_limit: u64,
    pub(crate) ticks_per_second: u64,
    pub(crate) timestamp_bits: u32,
    pub(crate) units: Option<Units>,
    pub(crate) caps: Caps,
}

impl Card {
    /// Every GPU, the discrete ones first.
    pub(crate) fn all() -> Result<Vec<Self>> {
        let mut cards = Vec::new();
        // SAFETY: see the module's documentation.
        unsafe {
            for driver in enumerate(ptr::null_mut(), |count, drivers| ze!(zeDriverGet(count, drivers)))? {
                for device in enumerate(ptr::null_mut(), |count, devices| ze!(zeDeviceGet(driver, count, devices)))? {
                    // With this tag the timer's resolution is in ticks a second.
                    let mut properties = tagged!(ze_device_properties_t: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2);
                    ze!(zeDeviceGetProperties(device, &raw mut properties))?;
                    // The application may have started the driver of an NPU too.
                    if properties.type_ == sys::ZE_DEVICE_TYPE_GPU {
                        let integrated = properties.flags & sys::ZE_DEVICE_PROPERTY_FLAG_INTEGRATED != 0;
                        cards.push((integrated, Self::new(driver, device, properties)?));
                    }
                }
            }
        }
        cards.sort_by_key(|(integrated, _)| *integrated);
        Ok(cards.into_iter().map(|(_, card)| card).collect())
    }

    fn new(
        driver: sys::ze_driver_handle_t,
        device: sys::ze_device_handle_t,
        mut properties: sys::ze_device_properties_t,
    ) -> Result<Self> {
        let mut version = tagged!(ze_driver_properties_t: ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES);
        let mut compute = tagged!(ze_device_compute_properties_t: ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES);
        let mut dot = tagged!(ze_intel_device_module_dp_exp_properties_t: INTEL_DP_PROPERTIES);
        let mut module = tagged!(ze_device_module_properties_t: ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES,
            pNext: (&raw mut dot).cast());
        let mut blocks = tagged!(ze_intel_device_block_array_exp_properties_t: INTEL_BLOCK_ARRAY_PROPERTIES);
        let mut ip = tagged!(ze_device_ip_version_ext_t: ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT,
            pNext: (&raw mut blocks).cast());
        properties.pNext = (&raw mut ip).cast();
        let memory = tagged!(ze_device_memory_properties_t: ZE_STRUCTURE_TYPE_DEVICE_MEMORY_PROPERTIES);
        let cache = tagged!(ze_device_cache_properties_t: ZE_STRUCTURE_TYPE_DEVICE_CACHE_PROPERTIES);
        let group = tagged!(ze_command_queue_group_properties_t: ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES);
        // SAFETY: see the module's documentation.
        let (memories, caches, groups) = unsafe {
            ze!(zeDriverGetProperties(driver, &raw mut version))?;
            ze!(zeDeviceGetProperties(device, &raw mut properties))?;
            ze!(zeDeviceGetComputeProperties(device, &raw mut compute))?;
            ze!(zeDeviceGetModuleProperties(device, &raw mut module))?;
            (
                enumerate(memory, |count, all| ze!(zeDeviceGetMemoryProperties(device, count, all)))?,
                enumerate(cache, |count, all| ze!(zeDeviceGetCacheProperties(device, count, all)))?,
                enumerate(group, |count, all| ze!(zeDeviceGetCommandQueueGroupProperties(device, count, all)))?,
            )
        };

        // The matrix instruction is defined only for the smallest sub-group that a device has.
        let smallest = compute.subGroupSizes.iter().take(compute.numSubGroupSizes as usize).min();
        let units = match smallest.filter(|_| dot.flags & sys::ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS != 0) {
            Some(8) => Some(Units::Narrow),
            Some(16) if blocks.flags & sys::ZE_INTEL_DEVICE_EXP_FLAG_2D_BLOCK_LOAD != 0 => Some(Units::Wide),
            _ => None,
        };
        let computes = |flags| flags & sys::ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE != 0;
        let name = properties.name.map(|byte| byte as u8);
        Ok(Self {
            driver: Handle(driver.cast()),
            device: Handle(device.cast()),
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
            build: version.driverVersion.saturating_sub(VERSION_BASE),
            vendor: properties.vendorId,
            compute_group: groups.iter().position(|group| computes(group.flags)).map(|ordinal| ordinal as u32),
            usual_limit: properties.maxMemAllocSize,
            ticks_per_second: properties.timerResolution,
            timestamp_bits: properties.timestampValidBits,
            units,
            caps: Caps {
                // The upper ten bits are the architecture, and the next eight its release.
                architecture: format!("xe-{}.{}", ip.ipVersion >> 22, ip.ipVersion >> 14 & 0xff),
                units: properties.numSlices * properties.numSubslicesPerSlice,
                shared_bytes: compute.maxSharedLocalMemory,
                cache_bytes: caches.iter().map(|cache| cache.cacheSize as u64).max().unwrap_or(0),
                memory_bytes: memories.iter().map(|memory| memory.totalSize).sum(),
                f64: module.flags & sys::ZE_DEVICE_MODULE_FLAG_FP64 != 0,
            },
        })
    }

    pub(crate) fn info(&self) -> DeviceInfo {
        let unusable = if self.vendor != INTEL {
            Some(format!("its vendor is {:#06x}, and the kernels are for Intel's GPUs", self.vendor))
        } else if self.build < OLDEST_BUILD {
            Some(format!("its driver is build {}, and 24.35.{OLDEST_BUILD} or newer is needed", self.build))
        } else {
            self.compute_group.is_none().then(|| "it has no queue that runs kernels".into())
        };
        DeviceInfo { name: self.name.clone(), unusable }
    }
}
