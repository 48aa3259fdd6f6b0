//! Finding NVRTC and cuBLASLt, whether a toolkit, conda or pip installed them.

use std::{
    env,
    ffi::c_void,
    path::{Path, PathBuf},
};

use libloading::Library;
pub(crate) use polygemm_gpu::library::{entries, file_of};

/// Opens `lib<stem>.so.<major>` for the first major version that is installed. `package` is its folder in CUDA 12's
/// wheels. The library is never unloaded.
pub fn open(stem: &str, package: &str, majors: &[u32]) -> Option<&'static Library> {
    let mut files = majors.iter().flat_map(|major| {
        let file = if cfg!(windows) {
            format!("{stem}64_{major}{}.dll", if stem == "nvrtc" { "0_0" } else { "" })
        } else {
            format!("lib{stem}.so.{major}")
        };
        // The bare name comes first: it finds the copy that the process has loaded already, or the system's.
        [PathBuf::new()].into_iter().chain(folders(package, *major)).map(move |folder| folder.join(&file))
    });
    files.find_map(|file| load(&file))
}

/// Loads one file for good.
pub(crate) fn load(file: &Path) -> Option<&'static Library> {
    // SAFETY: the file is one of NVIDIA's libraries, in a place that the user or an installer chose.
    let library =
        unsafe { Library::new(file) }.inspect_err(|error| log::trace!("{}: {error:?}", file.display())).ok()?;
    log::debug!("loaded {}", file.display());
    Some(Box::leak(Box::new(library)))
}

fn folders(package: &str, major: u32) -> Vec<PathBuf> {
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"]
        .into_iter()
        .filter_map(env::var_os)
        .map(PathBuf::from);
    // An active Python environment is the one whose `bin` folder is on the search path.
    let on_path = env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .filter(|bin| bin.join("python3").exists())
        .collect::<Vec<_>>();
    let prefixes = named
        .chain(on_path.iter().filter_map(|bin| bin.parent().map(Path::to_owned)))
        .chain(["/usr/local/cuda".into()]);
    // Inside a Python package, this code is two levels below the folder that holds NVIDIA's wheels too.
    let own_site = file_of(folders as *const c_void).and_then(|file| Some(file.parent()?.parent()?.to_owned()));
    let wheels = |site: PathBuf| {
        site.join("nvidia").join(if major == 12 { package.to_owned() } else { format!("cu{major}") }).join("lib")
    };
    let mut all: Vec<_> = own_site.map(wheels).into_iter().collect();
    for prefix in prefixes {
        all.extend([prefix.join("lib64"), prefix.join("lib")]);
        all.extend(entries(&prefix.join("lib"), "python3").map(|python| wheels(python.join("site-packages"))));
    }
    // A relative folder would depend on the working directory.
    all.retain(|folder| folder.is_absolute());
    all
}

/// Declares a struct of a library's functions, and its `find`, which names the first that is missing.
macro_rules! imports {
    (struct $table:ident { $($name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        #[allow(non_snake_case, reason = "the fields are the library's own names")]
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn find(library: &'static libloading::Library) -> std::result::Result<Self, &'static str> {
                // SAFETY: each type is that of the library's header, and the library is never unloaded.
                unsafe { Ok(Self { $($name: *library.get(stringify!($name)).map_err(|_| stringify!($name))?,)* }) }
            }
        }
    };
}
pub(crate) use imports;
