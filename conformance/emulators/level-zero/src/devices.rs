//! The driver's three GPUs, and their properties.

use std::{env, ffi::c_void};

use polygemm_level_zero_sys::*;

pub(crate) const MEMORY_BYTES: usize = 8 << 30;
/// The largest allocation without the extension that relaxes it.
pub(crate) const USUAL_LIMIT: usize = (4 << 30) - 8192;
pub(crate) const TICKS_PER_SECOND: u64 = 19_200_000;
pub(crate) const TIMESTAMP_BITS: u32 = 36;
/// The queue group that runs kernels. It is not the first, so that a caller has to look for it.
pub(crate) const COMPUTE_GROUP: u32 = 1;

pub(crate) struct Device {
    name: &'static str,
    /// The architecture and its release.
    version: [u32; 2],
    pub(crate) smallest_sub_group: u32,
    pub(crate) has_matrix_units: bool,
    pub(crate) has_f64: bool,
}

static DEVICES: [Device; 3] = [
    Device { name: "Emulated Max", version: [12, 60], smallest_sub_group: 16, has_matrix_units: true, has_f64: true },
    Device { name: "Emulated Arc A", version: [12, 55], smallest_sub_group: 8, has_matrix_units: true, has_f64: false },
    Device { name: "Emulated Iris", version: [12, 0], smallest_sub_group: 8, has_matrix_units: false, has_f64: false },
];

impl Device {
    pub(crate) fn of(handle: ze_device_handle_t) -> &'static Self {
        &DEVICES[handle.addr() - 1]
    }
}

/// Answers a call that first asks for a count and then for that many items.
unsafe fn enumerate<T>(count: *mut u32, items: *mut T, total: u32, fill: impl Fn(u32, &mut T)) -> ze_result_t {
    if *count == 0 || items.is_null() {
        *count = total;
    } else {
        *count = total.min(*count);
        (0..*count).for_each(|index| fill(index, &mut *items.add(index as usize)));
    }
    ZE_RESULT_SUCCESS
}

/// The struct with this tag in a chain of extensions.
pub(crate) unsafe fn extension<'a, T>(mut next: *const c_void, tag: ze_structure_type_t) -> Option<&'a mut T> {
    // Every struct of a chain starts like this one.
    while let Some(link) = next.cast::<ze_context_desc_t>().as_ref() {
        if link.stype == tag {
            return next.cast_mut().cast::<T>().as_mut();
        }
        next = link.pNext;
    }
    None
}

pub(crate) unsafe extern "C" fn init(_: ze_init_flags_t) -> ze_result_t {
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn drivers(count: *mut u32, all: *mut ze_driver_handle_t) -> ze_result_t {
    enumerate(count, all, 1, |_, driver| *driver = std::ptr::dangling_mut())
}

pub(crate) unsafe extern "C" fn driver_properties(
    _: ze_driver_handle_t,
    to: *mut ze_driver_properties_t,
) -> ze_result_t {
    let build = env::var("POLYGEMM_EMULATOR_BUILD").map_or(39122, |build| build.parse().expect("a build is a number"));
    (*to).driverVersion = 0x0103_0000 + build;
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn devices(
    _: ze_driver_handle_t,
    count: *mut u32,
    all: *mut ze_device_handle_t,
) -> ze_result_t {
    // The integrated GPU comes first, as it does in many laptops.
    enumerate(count, all, 3, |index, device| *device = [3usize, 1, 2][index as usize] as _)
}

pub(crate) unsafe extern "C" fn properties(device: ze_device_handle_t, to: *mut ze_device_properties_t) -> ze_result_t {
    let (device, to) = (Device::of(device), &mut *to);
    (to.type_, to.vendorId, to.maxMemAllocSize) = (ZE_DEVICE_TYPE_GPU, 0x8086, USUAL_LIMIT as u64);
    to.flags = if device.has_matrix_units { 0 } else { ZE_DEVICE_PROPERTY_FLAG_INTEGRATED };
    (to.numSlices, to.numSubslicesPerSlice, to.timestampValidBits) = (1, 4, TIMESTAMP_BITS);
    let in_ticks = to.stype == ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES_1_2;
    to.timerResolution = if in_ticks { TICKS_PER_SECOND } else { 1_000_000_000 / TICKS_PER_SECOND };
    to.name.iter_mut().zip(device.name.bytes().chain([0])).for_each(|(slot, byte)| *slot = byte as _);
    if let Some(ip) = extension::<ze_device_ip_version_ext_t>(to.pNext, ZE_STRUCTURE_TYPE_DEVICE_IP_VERSION_EXT) {
        ip.ipVersion = device.version[0] << 22 | device.version[1] << 14;
    }
    if let Some(blocks) =
        extension::<ze_intel_device_block_array_exp_properties_t>(to.pNext, INTEL_BLOCK_ARRAY_PROPERTIES)
    {
        blocks.flags = if device.smallest_sub_group == 16 { ZE_INTEL_DEVICE_EXP_FLAG_2D_BLOCK_LOAD } else { 0 };
    }
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn compute_properties(
    device: ze_device_handle_t,
    to: *mut ze_device_compute_properties_t,
) -> ze_result_t {
    let to = &mut *to;
    (to.maxTotalGroupSize, to.maxSharedLocalMemory) = (1024, 64 << 10);
    to.subGroupSizes[..3].copy_from_slice(&[32, 16, 8]);
    to.numSubGroupSizes = if Device::of(device).smallest_sub_group == 8 { 3 } else { 2 };
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn module_properties(
    device: ze_device_handle_t,
    to: *mut ze_device_module_properties_t,
) -> ze_result_t {
    let (device, to) = (Device::of(device), &mut *to);
    to.flags = ZE_DEVICE_MODULE_FLAG_FP16 | if device.has_f64 { ZE_DEVICE_MODULE_FLAG_FP64 } else { 0 };
    if let Some(dot) = extension::<ze_intel_device_module_dp_exp_properties_t>(to.pNext, INTEL_DP_PROPERTIES) {
        let systolic = if device.has_matrix_units { ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DPAS } else { 0 };
        dot.flags = ZE_INTEL_DEVICE_MODULE_EXP_FLAG_DP4A | systolic;
    }
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn memory_properties(
    _: ze_device_handle_t,
    count: *mut u32,
    all: *mut ze_device_memory_properties_t,
) -> ze_result_t {
    enumerate(count, all, 1, |_, memory| memory.totalSize = MEMORY_BYTES as u64)
}

pub(crate) unsafe extern "C" fn cache_properties(
    _: ze_device_handle_t,
    count: *mut u32,
    all: *mut ze_device_cache_properties_t,
) -> ze_result_t {
    enumerate(count, all, 1, |_, cache| cache.cacheSize = 1 << 20)
}

pub(crate) unsafe extern "C" fn queue_groups(
    _: ze_device_handle_t,
    count: *mut u32,
    all: *mut ze_command_queue_group_properties_t,
) -> ze_result_t {
    enumerate(count, all, COMPUTE_GROUP + 1, |ordinal, group| {
        let computes = if ordinal == COMPUTE_GROUP { ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE } else { 0 };
        (group.flags, group.numQueues) = (ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COPY | computes, 1);
    })
}
