//! Building SPIR-V for a device, and launching its kernel.

use std::{
    ffi::{CStr, CString},
    ptr::{self, null_mut},
    sync::Arc,
};

use parking_lot::Mutex;
use polygemm_core::{Error, Handle, Result};
use polygemm_gpu::Program;

use crate::{
    Recipe,
    api::{check, loader, sys, tagged, ze},
    streams::{Streams, appending},
};

/// A loaded kernel.
pub struct Function {
    module: Handle,
    /// The argument is state of the handle, so setting it and launching happen under one lock.
    kernel: Mutex<Handle>,
    streams: Arc<Streams>,
}

/// The text of a build log, which this destroys.
///
/// # Safety
///
/// The log is null or live.
unsafe fn take_log(log: sys::ze_module_build_log_handle_t) -> Result<String> {
    if log.is_null() {
        return Ok(String::new());
    }
    let (mut size, mut text) = (0, Vec::new());
    // SAFETY: the log is live, and the buffer has the size that the driver asked for.
    unsafe {
        let read = ze!(zeModuleBuildLogGetString(log, &raw mut size, null_mut())).and_then(|()| {
            text.resize(size + 1, 0);
            ze!(zeModuleBuildLogGetString(log, &raw mut size, text.as_mut_ptr().cast()))
        });
        ze!(zeModuleBuildLogDestroy(log)).and(read)?;
    }
    Ok(CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy().trim().to_owned())
}

impl Function {
    /// # Safety
    ///
    /// `binary` is the SPIR-V of `program`.
    pub(crate) unsafe fn load(streams: &Arc<Streams>, program: &Program, binary: &[u8]) -> Result<Self> {
        let (recipe, loader, card) = (Recipe::new(program), loader()?, &streams.context.card);
        let ids: Vec<_> = (0..recipe.constants.len() as u32).collect();
        let mut values: Vec<_> = recipe.constants.iter().map(|value| ptr::from_ref(value).cast()).collect();
        let constants = sys::ze_module_constants_t {
            numConstants: ids.len() as u32,
            pConstantIds: ids.as_ptr(),
            pConstantValues: values.as_mut_ptr(),
        };
        let source = tagged!(ze_module_desc_t: ZE_STRUCTURE_TYPE_MODULE_DESC,
            format: sys::ZE_MODULE_FORMAT_IL_SPIRV,
            inputSize: binary.len(),
            pInputModule: binary.as_ptr(),
            pBuildFlags: recipe.flags.as_ptr(),
            pConstants: if ids.is_empty() { ptr::null() } else { &raw const constants });
        let entry = CString::new(program.entry).expect("a kernel's name holds no zero byte");
        let named = tagged!(ze_kernel_desc_t: ZE_STRUCTURE_TYPE_KERNEL_DESC, pKernelName: entry.as_ptr());

        let (context, device) = (streams.context.handle.0.cast(), card.device.0.cast());
        let (mut module, mut log, mut kernel) = (null_mut(), null_mut(), null_mut());
        // SAFETY: the caller vouches for the binary, the handles are live, and each answer has its room.
        unsafe {
            let built = (loader.zeModuleCreate)(context, device, &raw const source, &raw mut module, &raw mut log);
            let log = take_log(log).unwrap_or_else(|error| error.to_string());
            // Another kernel may still serve, unless the device is lost.
            let accepted = |function, status| match check(function, status) {
                Err(error) if status != sys::ZE_RESULT_ERROR_DEVICE_LOST => {
                    let message = format!("the driver (build {}) refused {program}: {error}\n{log}", card.build);
                    Err(Error::Unavailable(message.trim_end().into()))
                }
                other => other,
            };
            accepted("zeModuleCreate", built)?;
            let mut this =
                Self { module: Handle(module.cast()), kernel: Handle::NULL.into(), streams: streams.clone() };
            accepted("zeKernelCreate", (loader.zeKernelCreate)(module, &raw const named, &raw mut kernel))?;
            *this.kernel.get_mut() = Handle(kernel.cast());
            accepted("zeKernelSetGroupSize", (loader.zeKernelSetGroupSize)(kernel, program.threads, 1, 1))?;
            // Addresses travel inside the parameter, where the driver cannot tell which allocations they keep in use.
            let anywhere = sys::ZE_KERNEL_INDIRECT_ACCESS_FLAG_DEVICE
                | sys::ZE_KERNEL_INDIRECT_ACCESS_FLAG_HOST
                | sys::ZE_KERNEL_INDIRECT_ACCESS_FLAG_SHARED;
            accepted("zeKernelSetIndirectAccess", (loader.zeKernelSetIndirectAccess)(kernel, anywhere))?;
            Ok(this)
        }
    }

    /// # Safety
    ///
    /// The stream is live, and `groups` and `params` are what the kernel expects.
    #[inline]
    pub(crate) unsafe fn launch(&self, stream: Handle, groups: u32, params: &[u8]) -> Result<()> {
        let held = self.kernel.lock();
        let groups = sys::ze_group_count_t { groupCountX: groups, groupCountY: 1, groupCountZ: 1 };
        let kernel = held.0.cast();
        // SAFETY: the caller vouches for the launch, which takes a copy of the argument.
        unsafe {
            ze!(zeKernelSetArgumentValue(kernel, 0, params.len(), params.as_ptr().cast()))?;
            appending(stream, |list| {
                ze!(zeCommandListAppendLaunchKernel(list, kernel, &raw const groups, null_mut(), 0, null_mut()))
            })
        }
    }
}

impl Drop for Function {
    fn drop(&mut self) {
        let kernel = *self.kernel.get_mut();
        if kernel != Handle::NULL {
            self.streams.finish();
            // SAFETY: the kernel is live, and no launch of it is left.
            let _ = unsafe { ze!(zeKernelDestroy(kernel.0.cast())) };
        }
        // SAFETY: the module is live, and has no kernel left.
        let _ = unsafe { ze!(zeModuleDestroy(self.module.0.cast())) };
    }
}
