//! A Level Zero driver for tests. The real loader opens it, and it runs SPIR-V on Intel's OpenCL runtime for CPUs.
//!
//! It is stricter than a real driver. Work runs only when something waits for it, and a call that breaks a rule of the
//! specification aborts the process with the rule. A kernel that breaks the rule of a builtin loses the device.
//!
//! Every entry point is unsafe code that is sound because its caller passes the pointers that the specification asks for.

#![allow(clippy::undocumented_unsafe_blocks, unsafe_op_in_unsafe_fn, reason = "see above")]

#[allow(dead_code, nonstandard_style, clippy::all)]
mod cl;
mod devices;
mod lists;
mod memory;
mod modules;
mod opencl;
#[allow(nonstandard_style)]
mod tables;

use std::{
    collections::BTreeMap,
    ffi::c_void,
    sync::atomic::{AtomicUsize, Ordering},
};

use polygemm_level_zero_sys::{Loader, ZE_RESULT_SUCCESS, ze_result_t};

/// Objects of one kind by handle. No handle is given out twice, so a stale one is always noticed.
struct Objects<T>(BTreeMap<usize, T>);

impl<T> Objects<T> {
    const fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// Adds an object, and writes its handle to `answer`.
    unsafe fn create<H>(&mut self, object: T, answer: *mut *mut H) -> ze_result_t {
        static NEXT: AtomicUsize = AtomicUsize::new(64);
        let handle = NEXT.fetch_add(64, Ordering::Relaxed);
        self.0.insert(handle, object);
        answer.write(handle as *mut H);
        ZE_RESULT_SUCCESS
    }

    #[track_caller]
    fn get(&mut self, handle: usize) -> &mut T {
        self.0.get_mut(&handle).expect("the handle is not live")
    }

    #[track_caller]
    fn destroy(&mut self, handle: usize) -> T {
        self.0.remove(&handle).expect("the handle is not live")
    }
}

/// Exports the functions that fill the loader's tables. Each entry must have the type of the API's function.
macro_rules! tables {
    ($($getter:ident($table:ident) { $($field:ident as $function:ident: $entry:path,)* })*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $getter(_version: u32, table: *mut tables::$table) -> ze_result_t {
            $(
                let _typed = |loader: &mut Loader| loader.$function = $entry;
                (*table).$field = $entry as *const () as usize;
            )*
            ZE_RESULT_SUCCESS
        }
    )*};
}

tables! {
    zeGetGlobalProcAddrTable(_ze_global_dditable_t) {
        pfnInit as zeInit: devices::init,
    }
    zeGetDriverProcAddrTable(_ze_driver_dditable_t) {
        pfnGet as zeDriverGet: devices::drivers,
        pfnGetProperties as zeDriverGetProperties: devices::driver_properties,
    }
    zeGetDeviceProcAddrTable(_ze_device_dditable_t) {
        pfnGet as zeDeviceGet: devices::devices,
        pfnGetProperties as zeDeviceGetProperties: devices::properties,
        pfnGetComputeProperties as zeDeviceGetComputeProperties: devices::compute_properties,
        pfnGetModuleProperties as zeDeviceGetModuleProperties: devices::module_properties,
        pfnGetMemoryProperties as zeDeviceGetMemoryProperties: devices::memory_properties,
        pfnGetCacheProperties as zeDeviceGetCacheProperties: devices::cache_properties,
        pfnGetCommandQueueGroupProperties as zeDeviceGetCommandQueueGroupProperties: devices::queue_groups,
    }
    zeGetContextProcAddrTable(_ze_context_dditable_t) {
        pfnCreate as zeContextCreate: memory::create_context,
        pfnDestroy as zeContextDestroy: memory::destroy_context,
    }
    zeGetMemProcAddrTable(_ze_mem_dditable_t) {
        pfnAllocDevice as zeMemAllocDevice: memory::allocate_on_device,
        pfnAllocHost as zeMemAllocHost: memory::allocate_on_host,
        pfnFree as zeMemFree: memory::free,
    }
    zeGetCommandListProcAddrTable(_ze_command_list_dditable_t) {
        pfnCreateImmediate as zeCommandListCreateImmediate: lists::create,
        pfnDestroy as zeCommandListDestroy: lists::destroy,
        pfnHostSynchronize as zeCommandListHostSynchronize: lists::synchronize,
        pfnAppendMemoryCopy as zeCommandListAppendMemoryCopy: lists::copy,
        pfnAppendMemoryFill as zeCommandListAppendMemoryFill: lists::fill,
        pfnAppendLaunchKernel as zeCommandListAppendLaunchKernel: lists::launch,
        pfnAppendSignalEvent as zeCommandListAppendSignalEvent: lists::signal,
        pfnAppendWaitOnEvents as zeCommandListAppendWaitOnEvents: lists::wait,
        pfnAppendWriteGlobalTimestamp as zeCommandListAppendWriteGlobalTimestamp: lists::write_time,
    }
    zeGetEventPoolProcAddrTable(_ze_event_pool_dditable_t) {
        pfnCreate as zeEventPoolCreate: lists::create_pool,
        pfnDestroy as zeEventPoolDestroy: lists::destroy_pool,
    }
    zeGetEventProcAddrTable(_ze_event_dditable_t) {
        pfnCreate as zeEventCreate: lists::create_event,
        pfnDestroy as zeEventDestroy: lists::destroy_event,
        pfnHostSynchronize as zeEventHostSynchronize: lists::synchronize_event,
        pfnHostReset as zeEventHostReset: lists::reset_event,
    }
    zeGetModuleProcAddrTable(_ze_module_dditable_t) {
        pfnCreate as zeModuleCreate: modules::create,
        pfnDestroy as zeModuleDestroy: modules::destroy,
    }
    zeGetModuleBuildLogProcAddrTable(_ze_module_build_log_dditable_t) {
        pfnGetString as zeModuleBuildLogGetString: modules::read_log,
        pfnDestroy as zeModuleBuildLogDestroy: modules::destroy_log,
    }
    zeGetKernelProcAddrTable(_ze_kernel_dditable_t) {
        pfnCreate as zeKernelCreate: modules::create_kernel,
        pfnDestroy as zeKernelDestroy: modules::destroy_kernel,
        pfnSetGroupSize as zeKernelSetGroupSize: modules::set_group_size,
        pfnSetArgumentValue as zeKernelSetArgumentValue: modules::set_argument,
        pfnSetIndirectAccess as zeKernelSetIndirectAccess: modules::set_indirect_access,
    }
}

/// Exports the functions for tables that stay empty, which the loader insists on.
macro_rules! empty_tables {
    ($($getter:ident)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $getter(_version: u32, _table: *mut c_void) -> ze_result_t {
            ZE_RESULT_SUCCESS
        }
    )*};
}

empty_tables! {
    zeGetCommandQueueProcAddrTable zeGetFenceProcAddrTable zeGetImageProcAddrTable zeGetPhysicalMemProcAddrTable
    zeGetSamplerProcAddrTable zeGetVirtualMemProcAddrTable
}
