//! Modules and kernels.

use std::{
    env,
    ffi::{CStr, c_char, c_void},
    fs, slice,
    sync::Arc,
};

use parking_lot::Mutex;
use polygemm_level_zero_sys::*;

use crate::{
    Objects,
    devices::{Device, USUAL_LIMIT},
    lists,
    memory::{self, Allocation},
    opencl,
};

struct Module {
    program: opencl::Program,
    flags: String,
    device: &'static Device,
}

struct Kernel {
    module: Arc<Module>,
    function: Arc<opencl::Kernel>,
    group_size: Option<u32>,
    argument: Option<Vec<u8>>,
    indirect_access: ze_kernel_indirect_access_flags_t,
}

static MODULES: Mutex<Objects<Arc<Module>>> = Mutex::new(Objects::new());
static LOGS: Mutex<Objects<String>> = Mutex::new(Objects::new());
static KERNELS: Mutex<Objects<Kernel>> = Mutex::new(Objects::new());

/// `POLYGEMM_EMULATOR_SWAP=GOOD:BAD` plants a fault: a module that is the first file is built from the second.
fn swapped(spirv: &[u8]) -> Vec<u8> {
    let files = env::split_paths(&env::var_os("POLYGEMM_EMULATOR_SWAP").unwrap_or_default()).collect::<Vec<_>>();
    match &files[..] {
        [good, bad] if fs::read(good).unwrap() == spirv => fs::read(bad).unwrap(),
        _ => spirv.to_vec(),
    }
}

/// Whether a module declares the capability `Float64`. Capabilities come right after the header's five words.
fn uses_f64(spirv: &[u8]) -> bool {
    let instructions = spirv.get(20..).unwrap_or_default().as_chunks::<8>().0.iter();
    instructions.take_while(|instruction| instruction[..4] == [17, 0, 2, 0]).any(|it| it[4..] == [10, 0, 0, 0])
}

pub(crate) unsafe extern "C" fn create(
    _: ze_context_handle_t,
    device: ze_device_handle_t,
    source: *const ze_module_desc_t,
    to: *mut ze_module_handle_t,
    log: *mut ze_module_build_log_handle_t,
) -> ze_result_t {
    let (source, device) = (&*source, Device::of(device));
    assert_eq!(source.format, ZE_MODULE_FORMAT_IL_SPIRV, "only SPIR-V is emulated");
    let spirv = swapped(slice::from_raw_parts(source.pInputModule, source.inputSize));
    let constants = source.pConstants.as_ref().map_or(Vec::new(), |all| {
        let constant = |index| (*all.pConstantIds.add(index), *(*all.pConstantValues.add(index)).cast::<u32>());
        (0..all.numConstants as usize).map(constant).collect()
    });
    let built = if uses_f64(&spirv) && !device.has_f64 {
        Err("the device has no f64".into())
    } else {
        opencl::Program::build(&spirv, &constants, if device.has_matrix_units { device.smallest_sub_group } else { 0 })
    };
    if !log.is_null() {
        LOGS.lock().create(built.as_ref().err().cloned().unwrap_or_default(), log);
    }
    let flags = source.pBuildFlags.as_ref().map_or("".into(), |flags| CStr::from_ptr(flags).to_string_lossy()).into();
    match built {
        Ok(program) => MODULES.lock().create(Arc::new(Module { program, flags, device }), to),
        Err(_) => ZE_RESULT_ERROR_MODULE_BUILD_FAILURE,
    }
}

pub(crate) unsafe extern "C" fn destroy(module: ze_module_handle_t) -> ze_result_t {
    let module = MODULES.lock().destroy(module.addr());
    assert_eq!(Arc::strong_count(&module), 1, "a module is destroyed before its kernels");
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn read_log(
    log: ze_module_build_log_handle_t,
    size: *mut usize,
    to: *mut c_char,
) -> ze_result_t {
    let text = format!("{}\0", LOGS.lock().get(log.addr()));
    if !to.is_null() {
        assert!(*size >= text.len(), "the buffer is too short for the log");
        to.copy_from(text.as_ptr().cast(), text.len());
    }
    *size = text.len();
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn destroy_log(log: ze_module_build_log_handle_t) -> ze_result_t {
    LOGS.lock().destroy(log.addr());
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn create_kernel(
    module: ze_module_handle_t,
    named: *const ze_kernel_desc_t,
    to: *mut ze_kernel_handle_t,
) -> ze_result_t {
    let module = MODULES.lock().get(module.addr()).clone();
    let Some(function) = module.program.kernel(CStr::from_ptr((*named).pKernelName)) else {
        return ZE_RESULT_ERROR_INVALID_KERNEL_NAME;
    };
    let kernel = Kernel { module, function: Arc::new(function), group_size: None, argument: None, indirect_access: 0 };
    KERNELS.lock().create(kernel, to)
}

pub(crate) unsafe extern "C" fn destroy_kernel(kernel: ze_kernel_handle_t) -> ze_result_t {
    assert!(!lists::is_queued(kernel.addr()), "a kernel is destroyed while a launch of it is queued");
    KERNELS.lock().destroy(kernel.addr());
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn set_group_size(kernel: ze_kernel_handle_t, x: u32, y: u32, z: u32) -> ze_result_t {
    let mut kernels = KERNELS.lock();
    let Kernel { module, function, group_size, .. } = kernels.get(kernel.addr());
    // With the large register file a group has at most 32 sub-groups.
    let large = module.flags.contains("-ze-opt-large-register-file");
    let limit = if large { 32 * module.device.smallest_sub_group } else { 1024 };
    if x > limit || [x, y, z].map(|side| side as usize) != function.required_group_size() {
        return ZE_RESULT_ERROR_INVALID_GROUP_SIZE_DIMENSION;
    }
    *group_size = Some(x);
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn set_argument(
    kernel: ze_kernel_handle_t,
    index: u32,
    bytes: usize,
    value: *const c_void,
) -> ze_result_t {
    let (mut kernels, value) = (KERNELS.lock(), slice::from_raw_parts(value.cast::<u8>(), bytes));
    let Kernel { function, argument, .. } = kernels.get(kernel.addr());
    if index != 0 {
        return ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_INDEX;
    }
    if !function.accepts(value) {
        return ZE_RESULT_ERROR_INVALID_KERNEL_ARGUMENT_SIZE;
    }
    assert!(argument.replace(value.to_vec()).is_none(), "an argument is set again before its launch");
    drop(kernels);
    // This invites another thread in between the argument and its launch.
    std::thread::yield_now();
    ZE_RESULT_SUCCESS
}

pub(crate) unsafe extern "C" fn set_indirect_access(
    kernel: ze_kernel_handle_t,
    flags: ze_kernel_indirect_access_flags_t,
) -> ze_result_t {
    KERNELS.lock().get(kernel.addr()).indirect_access = flags;
    ZE_RESULT_SUCCESS
}

/// The allocations that a launch's argument points into, and the launch.
pub(crate) fn launch(
    kernel: ze_kernel_handle_t,
    groups: ze_group_count_t,
) -> (Vec<Allocation>, impl FnOnce() -> Result<(), String> + Send) {
    let mut kernels = KERNELS.lock();
    let Kernel { module, function, group_size, argument, indirect_access } = kernels.get(kernel.addr());
    let threads = group_size.expect("a kernel is launched without a group size");
    let argument = argument.take().expect("a kernel is launched without its argument");
    assert!(groups.groupCountX > 0 && groups.groupCountY == 1 && groups.groupCountZ == 1, "only one axis is emulated");

    let words = argument.as_chunks().0.iter().map(|word| usize::from_ne_bytes(*word));
    let memory: Vec<_> = words.filter_map(memory::find).collect();
    for allocation in &memory {
        let kind =
            allocation.device.map_or(ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST, |_| ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE);
        assert!(*indirect_access & kind != 0, "a kernel uses memory that is not made resident for it");
        let reaches = module.flags.contains("-ze-opt-greater-than-4GB-buffer-required");
        assert!(reaches || allocation.range.len() <= USUAL_LIMIT, "a kernel is not built for so large a buffer");
    }
    let function = function.clone();
    (memory, move || function.run(groups.groupCountX, threads, &argument))
}
