//! hiprtc and comgr, over the host's clang; and loading what they make.
//!
//! A code object is a [`Header`] and then a shared library.

use std::{
    env,
    ffi::{CStr, c_char, c_int},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io,
    path::PathBuf,
    process::Command,
    ptr, slice,
};

use bytemuck::{Pod, Zeroable};
use libloading::Library;
use polygemm_hip_sys::{comgr::*, hip::*, hiprtc::*};

use crate::{
    lanes::{Entry, Function, Lane},
    refuse, require,
    settings::{DEVICES, FAULT, TARGETS, unit_of, wave_of},
    units::Unit,
};

const BUILT_IN: &str = include_str!("device.h");
/// The host must have the fused multiply-add and the f16 conversions that every AMD GPU has.
const FLAGS: &str = "-std=c++17 -O1 -mfma -mf16c -fPIC -shared -fvisibility=hidden -fno-exceptions \
                     -fno-strict-aliasing -fno-unroll-loops -nostdlib++ -w -Wl,--no-undefined -lm";

/// Macros that kernels use only in expressions. They become variables here, so that one slow compilation for the host
/// serves every epilogue.
const SETTINGS: [&str; 5] = ["OUT_TYPE", "ACTIVATION", "HAS_INPUT", "HAS_LEFT", "HAS_RIGHT"];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    target: [u8; 16],
    settings: [i32; 8],
    library_bytes: usize,
}

fn padded(target: &str) -> [u8; 16] {
    std::array::from_fn(|index| target.as_bytes().get(index).copied().unwrap_or(0))
}

#[derive(Default)]
struct Program {
    source: String,
    settings: [i32; 8],
    kernel: String,
    log: Vec<u8>,
    code: Vec<u8>,
}

impl Program {
    fn new(source: &str, kernel: &str) -> Self {
        let mut new = Self { kernel: kernel.into(), ..Self::default() };
        for line in FAULT.plant(source).lines() {
            let value = |name| line.strip_prefix("#define ")?.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
            if let Some((index, value)) =
                SETTINGS.iter().enumerate().find_map(|(index, name)| Some((index, value(name)?)))
            {
                new.settings[index] = value;
                new.source += &format!("#define {} emulated_settings[{index}]", SETTINGS[index]);
            } else {
                new.source += line;
            }
            new.source.push('\n');
        }
        new
    }

    /// The shared library, from the cache or from the compiler.
    fn library(&self, target: &str) -> io::Result<Vec<u8>> {
        // A kernel without matrix instructions is the same for every target.
        let unit = unit_of(target).filter(|_| self.source.contains("__builtin_amdgcn_")).map_or(0, Unit::builtins);
        let text = format!("#define EMULATED_UNIT {unit}\n{BUILT_IN}{}\nDESCRIBE({})\n", self.source, self.kernel);
        let mut hasher = DefaultHasher::new();
        (FLAGS, &text).hash(&mut hasher);
        let cache = env::var_os("POLYGEMM_EMULATOR_CACHE").map_or_else(env::temp_dir, PathBuf::from);
        let cached = cache.join(format!("{}-{:016x}.so", self.kernel, hasher.finish()));
        if !cached.exists() {
            fs::create_dir_all(&cache)?;
            let folder = tempfile::tempdir_in(&cache)?;
            let (source, library) = (folder.path().join("kernel.cpp"), folder.path().join("kernel.so"));
            fs::write(&source, text)?;
            let output = Command::new("clang++-15")
                .arg(source)
                .args(FLAGS.split_whitespace())
                .arg("-o")
                .arg(&library)
                .output()?;
            if !output.status.success() {
                return Err(io::Error::other(String::from_utf8_lossy(&output.stderr)));
            }
            fs::rename(library, &cached)?;
        }
        fs::read(cached)
    }
}

/// A code object that is loaded on a device.
pub(crate) struct Module {
    library: Library,
    device: usize,
    function: std::sync::OnceLock<Function>,
}

impl Module {
    /// # Safety
    ///
    /// `image` is a code object.
    pub(crate) unsafe fn load(image: *const u8, device: usize) -> Result<Self, hipError_t> {
        // SAFETY: the contract is the caller's, and the library has no initialisers.
        unsafe {
            let header = image.cast::<Header>().read_unaligned();
            require(header.target == padded(&DEVICES[device]), hipErrorNoBinaryForGpu, "code is for another target")?;
            let bytes = slice::from_raw_parts(image.add(size_of::<Header>()), header.library_bytes);
            let load = || {
                let file = tempfile::NamedTempFile::new()?;
                fs::write(&file, bytes)?;
                let library = Library::new(file.path()).map_err(io::Error::other)?;
                **library.get::<*mut [i32; 8]>("emulated_settings").map_err(io::Error::other)? = header.settings;
                Ok::<_, io::Error>(library)
            };
            let library = load().or_else(|error| refuse(hipErrorInvalidImage, error))?;
            Ok(Self { library, device, function: Default::default() })
        }
    }

    /// The module's one kernel.
    pub(crate) fn function(&self, name: &CStr) -> Result<&Function, hipError_t> {
        let (symbol, target) = (format!("emulated_{}", name.to_string_lossy()), &DEVICES[self.device]);
        // SAFETY: `device.h` gives these symbols these types.
        let (entry, lane) = unsafe {
            let entry = self.library.get::<*const Entry>(symbol).or_else(|error| refuse(hipErrorNotFound, error))?;
            let lane =
                self.library.get::<*mut Lane>("emulated_lane").or_else(|error| refuse(hipErrorNotFound, error))?;
            (**entry, *lane as usize)
        };
        let (device, wave, unit) = (self.device, wave_of(target), unit_of(target));
        Ok(self.function.get_or_init(|| Function { entry, lane, device, wave, unit }))
    }
}

exports! { Hiprtc => hiprtcResult;
    // The program's name must be its kernel's.
    fn hiprtcCreateProgram(
        program: *mut hiprtcProgram, source: *const c_char, name: *const c_char, headers: c_int,
        _texts: *mut *const c_char, _names: *mut *const c_char,
    ) {
        require(headers == 0, HIPRTC_ERROR_INVALID_INPUT, "headers are not modelled")?;
        let [source, kernel] = [source, name].map(|text| CStr::from_ptr(text).to_string_lossy());
        *program = Box::into_raw(Box::new(Program::new(&source, &kernel))).cast();
    }
    fn hiprtcDestroyProgram(program: *mut hiprtcProgram) { drop(Box::from_raw((*program).cast::<Program>())) }
    fn hiprtcCompileProgram(program: hiprtcProgram, count: c_int, options: *mut *const c_char) {
        let (program, options) = (&mut *program.cast::<Program>(), slice::from_raw_parts(options, count as usize));
        let mut options = options.iter().flat_map(|&option| CStr::from_ptr(option).to_str());
        let target = options.find_map(|option| option.strip_prefix("--offload-arch="));
        let Some(target) = target else { return refuse(HIPRTC_ERROR_INVALID_OPTION, "a target must be named") };
        let library = program.library(target).map_err(|error| {
            program.log = error.to_string().into();
            HIPRTC_ERROR_COMPILATION
        })?;
        let header = Header { target: padded(target), settings: program.settings, library_bytes: library.len() };
        program.code = [bytemuck::bytes_of(&header), &library].concat();
    }
    fn hiprtcGetProgramLogSize(program: hiprtcProgram, bytes: *mut usize) {
        *bytes = (*program.cast::<Program>()).log.len()
    }
    fn hiprtcGetCodeSize(program: hiprtcProgram, bytes: *mut usize) {
        *bytes = (*program.cast::<Program>()).code.len()
    }
    fn hiprtcGetProgramLog(program: hiprtcProgram, to: *mut c_char) {
        let log = &(*program.cast::<Program>()).log;
        ptr::copy(log.as_ptr(), to.cast(), log.len())
    }
    fn hiprtcGetCode(program: hiprtcProgram, to: *mut c_char) {
        let code = &(*program.cast::<Program>()).code;
        ptr::copy(code.as_ptr(), to.cast(), code.len())
    }
}

exports! { Comgr => amd_comgr_status_t;
    fn amd_comgr_get_isa_count(count: *mut usize) { *count = TARGETS.len() }
    fn amd_comgr_get_isa_name(index: usize, name: *mut *const c_char) {
        *name = TARGETS.get(index).ok_or(AMD_COMGR_STATUS_ERROR_INVALID_ARGUMENT)?.0.as_ptr()
    }
}
