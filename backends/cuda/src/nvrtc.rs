//! Compiling kernels with NVRTC, which needs no driver.
//!
//! cudarc looks only for the NVRTC of the version that it was built for, so this module loads the library itself.

use std::{
    ffi::{CString, c_char, c_int, c_void},
    ptr,
};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};
use polygemm_core::{Error, Result};
use polygemm_gpu::{Program, Source, source};

use crate::libraries::{self, imports};

const PRELUDE: Source = source!("prelude.cuh");
// The headers that dense and sparse kernels share.
pub(crate) const EDGE: Source = source!("edge.cuh");
pub(crate) const TERMS: Source = source!("terms.cuh");
pub(crate) const WARP: Source = source!("warp.cuh");
const OPTIONS: [&str; 2] = ["--std=c++17", "--ptxas-options=-v"];
const SUCCESS: u32 = nvrtcResult::NVRTC_SUCCESS as u32;

imports! {
    struct Functions {
        nvrtcVersion(*mut c_int, *mut c_int) -> u32;
        nvrtcGetNumSupportedArchs(*mut c_int) -> u32;
        nvrtcGetSupportedArchs(*mut c_int) -> u32;
        nvrtcCreateProgram(*mut nvrtcProgram, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char) -> u32;
        nvrtcDestroyProgram(*mut nvrtcProgram) -> u32;
        nvrtcCompileProgram(nvrtcProgram, c_int, *const *const c_char) -> u32;
        nvrtcGetProgramLogSize(nvrtcProgram, *mut usize) -> u32;
        nvrtcGetProgramLog(nvrtcProgram, *mut c_char) -> u32;
        nvrtcGetCUBINSize(nvrtcProgram, *mut usize) -> u32;
        nvrtcGetCUBIN(nvrtcProgram, *mut c_char) -> u32;
        nvrtcGetPTXSize(nvrtcProgram, *mut usize) -> u32;
        nvrtcGetPTX(nvrtcProgram, *mut c_char) -> u32;
    }
}

/// The run-time compiler.
pub struct Nvrtc {
    functions: Functions,
    version: [c_int; 2],
    architectures: Vec<c_int>,
}

/// What the compiler made of a program.
pub struct Compiled {
    /// A cubin; or terminated PTX, for a device that is newer than the compiler.
    pub binary: Vec<u8>,
    /// The compiler's messages, with the registers, shared memory and spills.
    pub log: String,
}

impl Nvrtc {
    /// The first installed NVRTC of these major versions.
    pub fn load(majors: &[u32]) -> Result<Self> {
        let library = libraries::open("nvrtc", "cuda_nvrtc", majors).ok_or_else(|| {
            let package = if majors.contains(&13) { "nvidia-cuda-nvrtc" } else { "nvidia-cuda-nvrtc-cu12" };
            Error::Unavailable(format!(
                "NVRTC, which compiles the kernels, is not installed. Run `pip install {package}` in the active Python \
                 environment, or install the CUDA toolkit and set CUDA_HOME"
            ))
        })?;
        let functions = Functions::find(library).map_err(|name| Error::Unavailable(format!("NVRTC lacks {name}")))?;
        // NVRTC opens its built-ins by name, which finds them outside the library path only if they are loaded already.
        if let Some(folder) =
            libraries::file_of(functions.nvrtcVersion as *const c_void).as_deref().and_then(|file| file.parent())
        {
            libraries::entries(folder, "libnvrtc-builtins.so.").for_each(|file| _ = libraries::load(&file));
        }
        let ([mut major, mut minor], mut count) = ([0; 2], 0);
        // SAFETY: each pointer is to room for what the function writes.
        let architectures = unsafe {
            (functions.nvrtcVersion)(&raw mut major, &raw mut minor);
            (functions.nvrtcGetNumSupportedArchs)(&raw mut count);
            let mut architectures = vec![0; count as usize];
            (functions.nvrtcGetSupportedArchs)(architectures.as_mut_ptr());
            architectures
        };
        Ok(Self { functions, version: [major, minor], architectures })
    }

    /// The version, as `13.0`.
    pub fn version(&self) -> String {
        format!("{}.{}", self.version[0], self.version[1])
    }

    /// All that a binary depends on besides its program and architecture.
    pub(crate) fn identity(&self) -> String {
        format!("nvrtc {} {OPTIONS:?}\n{}", self.version(), PRELUDE.text)
    }

    /// The target to compile for a compute capability, given as 10 times the major number plus the minor.
    pub fn architecture(&self, capability: i32) -> String {
        match self.architectures.iter().copied().filter(|&known| known <= capability).max() {
            Some(90) if capability == 90 => "sm_90a".into(),
            Some(older) if older < capability => format!("compute_{older}"),
            _ => format!("sm_{capability}"),
        }
    }

    /// Compiles a program for a target such as `sm_90a`.
    pub fn compile(&self, program: &Program, architecture: &str) -> Result<Compiled> {
        let terminated = |text: String| CString::new(text).expect("kernel source holds no zero byte");
        let (text, name) = (terminated(program.text(PRELUDE)), terminated(program.entry.into()));
        let options: Vec<_> = OPTIONS
            .map(String::from)
            .into_iter()
            .chain([format!("--gpu-architecture={architecture}")])
            // NVRTC's own cache would keep a second copy of what is in ours.
            .chain((self.version >= [12, 9]).then(|| "--no-cache".into()))
            .map(terminated)
            .collect();
        let (options, f): (Vec<_>, _) = (options.iter().map(|option| option.as_ptr()).collect(), &self.functions);
        let failed = |reason: &str| {
            Error::Unavailable(format!(
                "NVRTC {} cannot compile {program} for {architecture}: {reason}",
                self.version()
            ))
        };
        let mut unit = ptr::null_mut();
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asks for, and the unit is
        // destroyed after its last use.
        unsafe {
            if (f.nvrtcCreateProgram)(&raw mut unit, text.as_ptr(), name.as_ptr(), 0, ptr::null(), ptr::null())
                != SUCCESS
            {
                return Err(failed("it refused the source"));
            }
            let status = (f.nvrtcCompileProgram)(unit, options.len() as c_int, options.as_ptr());
            let fetch = |(size, get): (
                unsafe extern "C" fn(nvrtcProgram, *mut usize) -> u32,
                unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> u32,
            )| {
                let mut bytes = 0;
                size(unit, &raw mut bytes);
                let mut data = vec![0u8; bytes];
                get(unit, data.as_mut_ptr().cast());
                data
            };
            let log =
                String::from_utf8_lossy(&fetch((f.nvrtcGetProgramLogSize, f.nvrtcGetProgramLog))).replace('\0', "");
            let output = if architecture.starts_with("sm_") {
                (f.nvrtcGetCUBINSize, f.nvrtcGetCUBIN)
            } else {
                (f.nvrtcGetPTXSize, f.nvrtcGetPTX)
            };
            let binary = (status == SUCCESS).then(|| fetch(output));
            (f.nvrtcDestroyProgram)(&raw mut unit);
            Ok(Compiled { binary: binary.ok_or_else(|| failed(&log))?, log })
        }
    }
}
