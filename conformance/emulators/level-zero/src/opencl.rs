//! Building and running SPIR-V with Intel's OpenCL runtime for CPUs. Its kernels share this process's addresses.

use std::{
    env,
    ffi::{CStr, CString},
    ptr::{null, null_mut},
    sync::LazyLock,
};

use parking_lot::Mutex;
use polygemm_gpu::DiskCache;

use crate::cl::*;

const BUILTINS: &str = include_str!("../builtins.cl");
/// The rules that `builtins.cl` reports by number, from 1.
const RULES: [&str; 7] = [
    "a builtin needs every lane of a sub-group of the device's smallest size",
    "the base of a 2D block load must be aligned to 64 bytes",
    "the width of a 2D block load must be a multiple of 4 from 64 to 2^24 bytes",
    "the height of a 2D block load must be from 1 to 2^24",
    "the pitch of a 2D block load must be a multiple of 16 bytes, and at least the width",
    "a 2D block load must start at a whole word",
    "every lane must give a 2D block load the same operands",
];

struct Runtime {
    api: OpenCl,
    device: cl_device_id,
    context: cl_context,
    queue: cl_command_queue,
    /// Building takes far longer than the tests run.
    built: DiskCache,
}

// OpenCL's objects may be used from any thread, except for a kernel's arguments, which are behind a lock.
unsafe impl Send for Runtime {}
unsafe impl Sync for Runtime {}
unsafe impl Send for Program {}
unsafe impl Sync for Program {}
unsafe impl Send for Kernel {}
unsafe impl Sync for Kernel {}

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| unsafe {
    let setting = |name| env::var_os(name).expect("the emulator is started by conformance/emulate");
    let api = OpenCl::new(setting("POLYGEMM_EMULATOR_OPENCL")).unwrap();
    let (mut platform, mut device) = (null_mut(), null_mut());
    ok(api.clGetPlatformIDs(1, &raw mut platform, null_mut()));
    ok(api.clGetDeviceIDs(platform, CL_DEVICE_TYPE_CPU.into(), 1, &raw mut device, null_mut()));
    let context = api.clCreateContext(null(), 1, &raw const device, None, null_mut(), null_mut());
    let queue = api.clCreateCommandQueueWithProperties(context, device, null(), null_mut());
    assert!(!queue.is_null(), "the OpenCL runtime did not start");
    Runtime { api, device, context, queue, built: DiskCache::at(setting("POLYGEMM_EMULATOR_CACHE").into()) }
});

#[track_caller]
fn ok(status: cl_int) {
    assert_eq!(status, CL_SUCCESS as cl_int, "an OpenCL call failed");
}

pub(crate) struct Program(cl_program);

impl Program {
    /// Builds a module with the builtins of a device with this smallest sub-group. An error is the compiler's log.
    pub(crate) fn build(spirv: &[u8], constants: &[(u32, u32)], sub_group: u32) -> Result<Self, String> {
        let Runtime { api, device, context, built, .. } = &*RUNTIME;
        let key = [spirv, format!("{constants:?} {sub_group} {BUILTINS}").as_bytes()].concat();
        unsafe {
            if let Some(binary) = built.get(&key) {
                let (length, mut start) = (binary.len(), binary.as_ptr());
                let program =
                    api.clCreateProgramWithBinary(*context, 1, device, &length, &mut start, null_mut(), null_mut());
                return Self(program).checked(api.clBuildProgram(program, 0, null(), null(), None, null_mut()));
            }
            let module = Self(api.clCreateProgramWithIL(*context, spirv.as_ptr().cast(), spirv.len(), null_mut()));
            for (id, value) in constants {
                ok(api.clSetProgramSpecializationConstant(module.0, *id, 4, (&raw const *value).cast()));
            }
            let (mut text, length) = (BUILTINS.as_ptr().cast(), BUILTINS.len());
            let builtins = Self(api.clCreateProgramWithSource(*context, 1, &mut text, &length, null_mut()));
            let parts = [module.compiled("")?, builtins.compiled(&format!("-cl-std=CL3.0 -DSUB_GROUP={sub_group}"))?];
            let (handles, mut status) = ([parts[0].0, parts[1].0], 0);
            let linked =
                api.clLinkProgram(*context, 0, null(), null(), 2, handles.as_ptr(), None, null_mut(), &mut status);
            let linked = Self(linked).checked(status)?;
            built.put(&key, &linked.binary());
            Ok(linked)
        }
    }

    unsafe fn compiled(self, options: &str) -> Result<Self, String> {
        let (options, api) = (CString::new(options).unwrap(), &RUNTIME.api);
        let status = api.clCompileProgram(self.0, 0, null(), options.as_ptr(), 0, null(), null_mut(), None, null_mut());
        self.checked(status)
    }

    unsafe fn checked(self, status: cl_int) -> Result<Self, String> {
        if status == CL_SUCCESS as cl_int {
            return Ok(self);
        }
        let (mut log, Runtime { api, device, .. }) = (vec![0u8; 1 << 20], &*RUNTIME);
        api.clGetProgramBuildInfo(
            self.0,
            *device,
            CL_PROGRAM_BUILD_LOG,
            log.len(),
            log.as_mut_ptr().cast(),
            null_mut(),
        );
        let log = CStr::from_bytes_until_nul(&log).unwrap().to_string_lossy();
        let lines = log.lines().filter(|line| !line.starts_with("remark:") && !line.starts_with("warning:"));
        Err(format!("OpenCL status {status}: {}", Vec::from_iter(lines).join("\n")))
    }

    unsafe fn binary(&self) -> Vec<u8> {
        let (mut length, api, word) = (0usize, &RUNTIME.api, size_of::<usize>());
        ok(api.clGetProgramInfo(self.0, CL_PROGRAM_BINARY_SIZES, word, (&raw mut length).cast(), null_mut()));
        let mut binary = vec![0u8; length];
        let mut start = binary.as_mut_ptr();
        ok(api.clGetProgramInfo(self.0, CL_PROGRAM_BINARIES, word, (&raw mut start).cast(), null_mut()));
        binary
    }

    pub(crate) fn kernel(&self, name: &CStr) -> Option<Kernel> {
        let create = |name: &CStr| unsafe { RUNTIME.api.clCreateKernel(self.0, name.as_ptr(), null_mut()) };
        let main = Some(create(name)).filter(|kernel| !kernel.is_null())?;
        Some(Kernel(Mutex::new([main, create(c"take_broken_rule")])))
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        unsafe { RUNTIME.api.clReleaseProgram(self.0) };
    }
}

/// A kernel of one argument, and the kernel that asks its program which rule it broke.
pub(crate) struct Kernel(Mutex<[cl_kernel; 2]>);

unsafe fn set_argument(kernel: cl_kernel, value: &[u8]) -> cl_int {
    RUNTIME.api.clSetKernelArg(kernel, 0, value.len(), value.as_ptr().cast())
}

impl Kernel {
    pub(crate) fn required_group_size(&self) -> [usize; 3] {
        let (mut size, Runtime { api, device, .. }) = ([0; 3], &*RUNTIME);
        let (fact, bytes, to) = (CL_KERNEL_COMPILE_WORK_GROUP_SIZE, size_of_val(&size), size.as_mut_ptr().cast());
        ok(unsafe { api.clGetKernelWorkGroupInfo(self.0.lock()[0], *device, fact, bytes, to, null_mut()) });
        size
    }

    /// Whether an argument has the parameter's size.
    pub(crate) fn accepts(&self, argument: &[u8]) -> bool {
        unsafe { set_argument(self.0.lock()[0], argument) == CL_SUCCESS as cl_int }
    }

    /// Runs the kernel to its end. An error is the rule of a builtin that it broke.
    pub(crate) fn run(&self, groups: u32, threads: u32, argument: &[u8]) -> Result<(), String> {
        let (kernels, Runtime { api, queue, .. }, mut rule) = (self.0.lock(), &*RUNTIME, 0u32);
        let launch = |kernel, argument: &[u8], all: usize, group: usize| unsafe {
            ok(set_argument(kernel, argument));
            ok(api.clEnqueueNDRangeKernel(*queue, kernel, 1, null(), &all, &group, 0, null(), null_mut()));
        };
        launch(kernels[0], argument, groups as usize * threads as usize, threads as usize);
        launch(kernels[1], &(&raw mut rule as usize).to_ne_bytes(), 1, 1);
        ok(unsafe { api.clFinish(*queue) });
        (rule as usize).checked_sub(1).map_or(Ok(()), |index| Err(RULES[index].into()))
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.0.get_mut().iter().for_each(|kernel| ok(unsafe { RUNTIME.api.clReleaseKernel(*kernel) }));
    }
}
