//! Compiling kernels with hiprtc, which needs no device.

use std::{
    ffi::{CStr, CString, c_char, c_int, c_void},
    ptr,
    sync::OnceLock,
};

use polygemm_core::{Error, Result};
use polygemm_gpu::{Program, Source, library::file_of, source};
use polygemm_hip_sys::{
    comgr::{AMD_COMGR_STATUS_SUCCESS, Comgr},
    hiprtc::{HIPRTC_SUCCESS, Hiprtc, hiprtcProgram, hiprtcResult},
};

use crate::{api::Api, libraries};

const PRELUDE: Source = source!("prelude.hip");
const OPTIONS: [&str; 2] = ["-O3", "-std=c++17"];

/// The run-time compiler.
pub struct Compiler {
    functions: Hiprtc,
    /// hiprtc reports the same version in every release, so the runtime's stands for it.
    release: String,
    /// hiprtc hands its work to this library, which knows the targets.
    comgr: Comgr,
}

impl Compiler {
    /// The compiler that goes with the installed HIP runtime.
    pub fn get() -> Result<&'static Self> {
        static COMPILER: OnceLock<Result<Compiler>> = OnceLock::new();
        COMPILER.get_or_init(Self::load).as_ref().map_err(Error::clone)
    }

    fn load() -> Result<Self> {
        let api = Api::get()?;
        let open = |stem, majors| {
            libraries::open(stem, majors, api.home(), &[])
                .map_err(|error| Error::Unavailable(format!("hiprtc is needed to compile the kernels, but {error}")))
        };
        // hiprtc aborts if it cannot load comgr, so that is opened first.
        let comgr = open("amd_comgr", if api.version >= [6, 4, 0] { &[3, 2] } else { &[2, 3] })?;
        let hiprtc = open("hiprtc", &api.version[..1])?;
        // SAFETY: each library is the one that its struct describes.
        let (functions, comgr) = unsafe { (Hiprtc::from_library(hiprtc), Comgr::from_library(comgr)) };
        let (functions, comgr) = (functions.map_err(libraries::incomplete)?, comgr.map_err(libraries::incomplete)?);
        Ok(Self { functions, release: api.name(), comgr })
    }

    /// All that a binary depends on besides its program and architecture.
    pub(crate) fn identity(&self) -> String {
        // A distribution may replace the compiler without a new release of HIP.
        let file = file_of(self.comgr.amd_comgr_get_isa_count as *const c_void).unwrap_or_default();
        let changed = file.metadata().and_then(|metadata| metadata.modified()).ok();
        format!("{} {changed:?} {OPTIONS:?}\n{}", self.release, PRELUDE.text)
    }

    /// Refuses a target such as `gfx942` if the compiler does not know it. hiprtc itself would crash.
    pub fn check_target(&self, architecture: &str) -> Result<()> {
        let (wanted, mut count) = (format!("amdgcn-amd-amdhsa--{architecture}"), 0);
        // SAFETY: each pointer is to room for the answer, and a name is a static string.
        let known = unsafe {
            self.comgr.amd_comgr_get_isa_count(&raw mut count);
            (0..count).any(|index| {
                let mut name = ptr::null();
                self.comgr.amd_comgr_get_isa_name(index, &raw mut name) == AMD_COMGR_STATUS_SUCCESS
                    && CStr::from_ptr(name).to_bytes() == wanted.as_bytes()
            })
        };
        known.then_some(()).ok_or_else(|| {
            Error::Unavailable(format!(
                "the hiprtc of {} does not know {architecture}: install a newer ROCm",
                self.release
            ))
        })
    }

    /// The code object of a program, for a target such as `gfx942`.
    pub fn compile(&self, program: &Program, architecture: &str) -> Result<Vec<u8>> {
        self.check_target(architecture)?;
        let terminated = |text: String| CString::new(text).expect("kernel source holds no zero byte");
        let (text, name) = (terminated(program.text(PRELUDE)), terminated(program.entry.into()));
        let target = format!("--offload-arch={architecture}");
        let options = [OPTIONS[0].into(), OPTIONS[1].into(), target].map(terminated);
        let (mut options, f) = (options.each_ref().map(|option| option.as_ptr()), &self.functions);
        let failed = |reason: &str| {
            let release = &self.release;
            Error::Unavailable(format!("the hiprtc of {release} cannot compile {program} for {architecture}: {reason}"))
        };
        let mut unit = ptr::null_mut();
        // SAFETY: the strings outlive the calls, each buffer has the size that hiprtc asks for, and the unit is
        // destroyed after its last use.
        unsafe {
            let none = ptr::null_mut();
            if f.hiprtcCreateProgram(&raw mut unit, text.as_ptr(), name.as_ptr(), 0, none, none) != HIPRTC_SUCCESS {
                return Err(failed("it refused the source"));
            }
            let fetch =
                |size: unsafe extern "C" fn(hiprtcProgram, *mut usize) -> hiprtcResult,
                 get: unsafe extern "C" fn(hiprtcProgram, *mut c_char) -> hiprtcResult| {
                    let mut bytes = 0;
                    size(unit, &raw mut bytes);
                    // The size of a log may not count its terminator.
                    let mut data = vec![0u8; bytes + 1];
                    get(unit, data.as_mut_ptr().cast());
                    data.truncate(bytes);
                    data
                };
            let result = match f.hiprtcCompileProgram(unit, options.len() as c_int, options.as_mut_ptr()) {
                HIPRTC_SUCCESS => Ok(fetch(f.hiprtcGetCodeSize, f.hiprtcGetCode)),
                _ => Err(failed(&String::from_utf8_lossy(&fetch(f.hiprtcGetProgramLogSize, f.hiprtcGetProgramLog)))),
            };
            f.hiprtcDestroyProgram(&raw mut unit);
            result
        }
    }
}
