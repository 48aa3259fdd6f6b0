//! Finding back ends: those linked in, and plug-ins on `POLYGEMM_PLUGIN_PATH`.

use std::{
    env,
    error::Error as _,
    fs,
    path::{Path, PathBuf},
    sync::OnceLock,
};

use libloading::Library;
use polygemm_core::{
    DeviceInfo, Error, Result,
    abi::{ABI_MAJOR, Table},
    environment,
};

use super::link::{Checked, other_version};

/// The order in which `auto` tries the GPU back ends that ship with polygemm. Others follow by name.
const PREFERENCE: [&str; 3] = ["cuda", "rocm", "level-zero"];

static LINKED: &[Table] = &[
    #[cfg(feature = "cpu")]
    polygemm_core::abi::table::<polygemm_cpu::Cpu>(),
    #[cfg(feature = "cuda")]
    polygemm_core::abi::table::<polygemm_cuda::Backend>(),
    #[cfg(feature = "rocm")]
    polygemm_core::abi::table::<polygemm_rocm::Backend>(),
    #[cfg(feature = "level-zero")]
    polygemm_core::abi::table::<polygemm_level_zero::Backend>(),
];

/// A back end, and the file that it came from unless it is linked in.
pub(crate) struct Found {
    pub(crate) backend: Checked,
    path: Option<PathBuf>,
}

/// All that the search found. It runs once in a process.
pub(crate) struct Discovery {
    /// In the order of `auto`: GPUs first.
    pub(crate) found: Vec<Found>,
    /// The files that are no usable plug-in, with the reason.
    pub(crate) refused: Vec<(PathBuf, Error)>,
}

impl Discovery {
    pub(crate) fn get() -> &'static Self {
        static DISCOVERY: OnceLock<Discovery> = OnceLock::new();
        DISCOVERY.get_or_init(Self::search)
    }

    fn search() -> Self {
        environment::start_logging();
        let mut this = Self { found: Vec::new(), refused: Vec::new() };
        for root in plugin_roots() {
            match fs::read_dir(&root) {
                Ok(entries) => {
                    let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
                    files.retain(|file| {
                        file.extension().is_some_and(|extension| extension == env::consts::DLL_EXTENSION)
                    });
                    files.sort();
                    files.into_iter().for_each(|file| this.add(load(&file), Some(file)));
                }
                Err(_) => this.add(load(&root), Some(root)),
            }
        }
        for table in LINKED {
            // SAFETY: these tables are built from back ends in this binary.
            this.add(unsafe { Checked::new(table) }, None);
        }
        this.found.sort_by_cached_key(|Found { backend, .. }| {
            let place = PREFERENCE.iter().position(|name| *name == backend.name).unwrap_or(PREFERENCE.len());
            (backend.has_host_memory(), backend.name != "cpu", place, backend.name.clone())
        });
        this
    }

    /// The first back end of a name wins, so a plug-in overrides a linked one.
    fn add(&mut self, backend: Result<Checked>, path: Option<PathBuf>) {
        match backend {
            Ok(backend) if self.found.iter().any(|found| found.backend.name == backend.name) => {}
            Ok(backend) => self.found.push(Found { backend, path }),
            Err(error) => {
                let path = path.unwrap_or_default();
                // A folder may hold other libraries, but a plug-in that fails must not be replaced in silence.
                if !matches!(error, Error::Unsupported(_)) {
                    environment::warn(format_args!("cannot use the plug-in {}: {error}", path.display()));
                }
                self.refused.push((path, error));
            }
        }
    }
}

/// The entries of `POLYGEMM_PLUGIN_PATH`, or else `lib/polygemm` beside the program's folder if that exists.
fn plugin_roots() -> Vec<PathBuf> {
    match env::var_os("POLYGEMM_PLUGIN_PATH") {
        // `absolute` refuses an empty entry, which would mean the working directory, and keeps the loader from searching.
        Some(list) => env::split_paths(&list).flat_map(std::path::absolute).collect(),
        None => {
            let installed =
                env::current_exe().ok().and_then(|program| Some(program.parent()?.parent()?.join("lib/polygemm")));
            installed.into_iter().filter(|folder| folder.is_dir()).collect()
        }
    }
}

fn load(path: &Path) -> Result<Checked> {
    // SAFETY: the user put this file on the plug-in path, and so vouches for its code.
    let library =
        unsafe { Library::new(path) }.map_err(|error| Error::Plugin(error.source().unwrap_or(&error).to_string()))?;
    // Nothing is ever unloaded: its threads and thread-local destructors may outlive every device.
    let library = std::mem::ManuallyDrop::new(library);
    let entry = |major: u32| {
        // SAFETY: a symbol of this name is an entry point, and only this version's is called.
        unsafe { library.get::<unsafe extern "C" fn() -> *const Table>(format!("polygemm_backend_v{major}")) }.ok()
    };
    match entry(ABI_MAJOR) {
        // SAFETY: the entry point returns a table that stays loaded.
        Some(entry) => unsafe { Checked::new(entry()) },
        None => Err(match (0..ABI_MAJOR + 16).find(|&major| entry(major).is_some()) {
            Some(major) => Error::Plugin(other_version(major)),
            None => Error::Unsupported(format!("it does not export polygemm_backend_v{ABI_MAJOR}")),
        }),
    }
}

/// What the search found of one back end or plug-in file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BackendReport {
    /// The name that selects it; `None` for a file that did not load.
    pub name: Option<String>,
    /// The plug-in's file; `None` if the back end is linked in.
    pub path: Option<PathBuf>,
    /// Its devices by ordinal, or why it has none.
    pub devices: Result<Vec<DeviceInfo>>,
}

/// Every back end, in the order that `auto` tries them, and then every plug-in file that did not load.
///
/// This starts each back end's driver.
pub fn backends() -> Vec<BackendReport> {
    let Discovery { found, refused } = Discovery::get();
    let found = found.iter().map(|Found { backend, path }| BackendReport {
        name: Some(backend.name.clone()),
        path: path.clone(),
        devices: backend.devices(),
    });
    let refused = refused.iter().map(|(path, error)| BackendReport {
        name: None,
        path: Some(path.clone()),
        devices: Err(error.clone()),
    });
    found.chain(refused).collect()
}
