//! Finding vendors' libraries.

use std::{
    ffi::{CStr, OsStr, c_void},
    fs,
    mem::MaybeUninit,
    path::{Path, PathBuf},
};

/// The entries of a folder whose names start with `prefix`.
pub fn entries(folder: &Path, prefix: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.filter(move |entry| entry.file_name().as_encoded_bytes().starts_with(prefix.as_bytes()))
        .map(|entry| entry.path())
}

/// The loaded file that holds an address.
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "`dladdr` only compares the address")]
pub fn file_of(address: *const c_void) -> Option<PathBuf> {
    #[cfg(unix)]
    {
        let mut info = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: on success `dladdr` fills the struct, whose name lives as long as the file is loaded.
        let name = unsafe {
            (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| CStr::from_ptr(info.assume_init().dli_fname))
        }?;
        Some(<OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(name.to_bytes()).into())
    }
    #[cfg(not(unix))]
    None
}
