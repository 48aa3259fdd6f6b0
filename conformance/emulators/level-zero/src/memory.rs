//! Contexts and their allocations. Each allocation starts as ones, and ends within its alignment of a guard page.

use std::{collections::BTreeMap, ffi::c_void, ops::Range, ptr};

use parking_lot::Mutex;
use polygemm_level_zero_sys::*;

use crate::{
    Objects,
    devices::{MEMORY_BYTES, USUAL_LIMIT, extension},
    lists,
};

const PAGE: usize = 4096;
/// Only this much is filled, so that a huge allocation costs nothing until it is touched.
const FILLED_BYTES: usize = 16 << 20;

#[derive(Clone)]
pub(crate) struct Allocation {
    pub(crate) range: Range<usize>,
    pub(crate) context: usize,
    /// The device that holds it, if it is not the host's.
    pub(crate) device: Option<usize>,
    mapping: Range<usize>,
}

static CONTEXTS: Mutex<Objects<()>> = Mutex::new(Objects::new());
static ALLOCATIONS: Mutex<BTreeMap<usize, Allocation>> = Mutex::new(BTreeMap::new());

/// The allocation that holds an address.
pub(crate) fn find(address: usize) -> Option<Allocation> {
    let allocations = ALLOCATIONS.lock();
    allocations.range(..=address).next_back().map(|(_, it)| it.clone()).filter(|it| it.range.contains(&address))
}

pub(crate) unsafe extern "C" fn create_context(
    _: ze_driver_handle_t,
    _: *const ze_context_desc_t,
    to: *mut ze_context_handle_t,
) -> ze_result_t {
    CONTEXTS.lock().create((), to)
}

pub(crate) unsafe extern "C" fn destroy_context(context: ze_context_handle_t) -> ze_result_t {
    CONTEXTS.lock().destroy(context.addr());
    assert!(
        ALLOCATIONS.lock().values().all(|it| it.context != context.addr()),
        "a context is destroyed before its memory"
    );
    ZE_RESULT_SUCCESS
}

unsafe fn allocate(
    context: ze_context_handle_t,
    device: Option<usize>,
    next: *const c_void,
    bytes: usize,
    alignment: usize,
    to: *mut *mut c_void,
) -> ze_result_t {
    CONTEXTS.lock().get(context.addr());
    let relaxed = extension::<ze_relaxed_allocation_limits_exp_desc_t>(
        next,
        ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
    );
    let relaxed = relaxed.is_some_and(|it| it.flags & ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE != 0);
    if bytes > if relaxed { MEMORY_BYTES } else { USUAL_LIMIT } {
        return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    }
    let mut allocations = ALLOCATIONS.lock();
    let used: usize = allocations.values().filter(|it| it.device == device).map(|it| it.range.len()).sum();
    if used + bytes > MEMORY_BYTES {
        return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    }
    let (usable, flags) = (bytes.next_multiple_of(PAGE), libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
    let mapping = libc::mmap(ptr::null_mut(), usable + 2 * PAGE, libc::PROT_NONE, flags, -1, 0);
    if mapping == libc::MAP_FAILED {
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    }
    assert_eq!(libc::mprotect(mapping.add(PAGE), usable, libc::PROT_READ | libc::PROT_WRITE), 0);
    let memory = mapping.add(PAGE + usable - bytes.next_multiple_of(alignment.clamp(8, PAGE)));
    memory.write_bytes(0xff, bytes.min(FILLED_BYTES));
    let (start, first) = (memory as usize, mapping as usize);
    let mapping = first..first + usable + 2 * PAGE;
    allocations.insert(start, Allocation { range: start..start + bytes, context: context.addr(), device, mapping });
    *to = memory;
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn allocate_on_device(
    context: ze_context_handle_t,
    description: *const ze_device_mem_alloc_desc_t,
    bytes: usize,
    alignment: usize,
    device: ze_device_handle_t,
    to: *mut *mut c_void,
) -> ze_result_t {
    allocate(context, Some(device.addr()), (*description).pNext, bytes, alignment, to)
}

pub(crate) unsafe extern "C" fn allocate_on_host(
    context: ze_context_handle_t,
    description: *const ze_host_mem_alloc_desc_t,
    bytes: usize,
    alignment: usize,
    to: *mut *mut c_void,
) -> ze_result_t {
    allocate(context, None, (*description).pNext, bytes, alignment, to)
}

pub(crate) unsafe extern "C" fn free(context: ze_context_handle_t, memory: *mut c_void) -> ze_result_t {
    assert!(!lists::is_queued(memory as usize), "memory is freed while a queued command uses it");
    let allocation = ALLOCATIONS.lock().remove(&(memory as usize)).expect("the pointer is not an allocation");
    assert_eq!(allocation.context, context.addr(), "memory is freed in another context");
    assert_eq!(libc::munmap(allocation.mapping.start as _, allocation.mapping.len()), 0);
    ZE_RESULT_SUCCESS
}
