//! Finding ROCm's libraries, whether the system, conda or PyTorch installed them. None is ever unloaded.

use std::{
    env,
    error::Error as _,
    path::{Path, PathBuf},
};

use libloading::Library;
use polygemm_core::{Error, Result};

/// The folders of the installations that the environment names, and of AMD's default one.
pub(crate) fn installations() -> Vec<PathBuf> {
    let named = ["ROCM_PATH", "HIP_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    // A relative folder would depend on the working directory.
    named.chain(["/opt/rocm".into()]).filter(|prefix| prefix.is_absolute()).map(|prefix| prefix.join("lib")).collect()
}

/// The library of this name, if the process has loaded it already.
fn loaded(name: &str) -> Option<Library> {
    // SAFETY: this runs none of the library's code.
    #[cfg(target_os = "linux")]
    return unsafe { libloading::os::unix::Library::open(Some(name), libc::RTLD_NOLOAD | libc::RTLD_LAZY) }
        .ok()
        .map(Library::from);
    #[cfg(not(target_os = "linux"))]
    None
}

/// Opens `lib<stem>.so` in one of these major versions: the copy that the process has loaded, else the one in `home`,
/// else the system's, else one in `elsewhere`.
///
/// A loaded copy comes first because streams and pointers of one HIP runtime mean nothing to another. PyTorch's copies
/// have no version in their names.
pub(crate) fn open(stem: &str, majors: &[u32], home: Option<&Path>, elsewhere: &[PathBuf]) -> Result<Library> {
    let versioned: Vec<_> = majors.iter().map(|major| format!("lib{stem}.so.{major}")).collect();
    let all = [&versioned[..], &[format!("lib{stem}.so")]].concat();
    if let Some(library) = all.iter().find_map(|name| loaded(name)) {
        return Ok(library);
    }
    let inside = |folder: &Path, names: &[String]| names.iter().map(|name| folder.join(name)).collect::<Vec<_>>();
    let files = home.into_iter().flat_map(|home| inside(home, &all)).chain(versioned.iter().map(PathBuf::from));
    let mut refusal = None;
    for file in files.chain(elsewhere.iter().flat_map(|folder| inside(folder, &versioned))) {
        // SAFETY: the file is one of AMD's libraries, in a place that the user or an installer chose.
        match unsafe { Library::new(&file) } {
            Ok(library) => return Ok(library),
            Err(error) => {
                // The loader names the file that it could not open. Any other reason means that this one is there.
                let reason = error.source().unwrap_or(&error).to_string();
                if !reason.starts_with(&format!("{}: cannot open", file.display())) {
                    refusal.get_or_insert(format!("{} did not load: {reason}", file.display()));
                }
            }
        }
    }
    Err(Error::Unavailable(refusal.unwrap_or_else(|| format!("{} was not found", versioned.join(" or ")))))
}

/// The error of a library that lacks a function.
pub(crate) fn incomplete(error: libloading::Error) -> Error {
    Error::Unavailable(format!("a library is not from ROCm 6 or 7: {}", error.source().unwrap_or(&error)))
}
