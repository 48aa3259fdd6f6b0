//! The loader, and its results as errors.

use std::{error::Error as _, ptr, sync::OnceLock};

use polygemm_core::{Error, Result};
pub(crate) use polygemm_level_zero_sys as sys;
use sys::{Loader, ze_result_t};

/// The loader, started once in a process and never unloaded.
pub(crate) fn loader() -> Result<&'static Loader> {
    static LOADER: OnceLock<Result<&'static Loader>> = OnceLock::new();
    LOADER.get_or_init(start).clone()
}

fn start() -> Result<&'static Loader> {
    // SAFETY: a library of this name is the loader, whose functions have the types of its header.
    let loader = unsafe { Loader::new("libze_loader.so.1") }.map_err(|error| {
        let cause = error.source().unwrap_or(&error);
        Error::Unavailable(format!("the Level Zero loader is missing or too old: {cause}"))
    })?;
    let loader = Box::leak(Box::new(loader));
    // SAFETY: this may be called at any time, also after the application has called it.
    match unsafe { (loader.zeInit)(sys::ZE_INIT_FLAG_GPU_ONLY) } {
        sys::ZE_RESULT_SUCCESS => Ok(loader),
        sys::ZE_RESULT_ERROR_UNINITIALIZED => Err(Error::Unavailable(
            "the Level Zero loader found no GPU: it needs an Intel GPU, its compute driver and access to /dev/dri"
                .into(),
        )),
        status => Err(Error::Unavailable(failure("zeInit", status).to_string())),
    }
}

/// Calls a function of the loader, and turns its status into a result. The expansion is an unsafe call.
macro_rules! ze {
    ($name:ident($($argument:expr),* $(,)?)) => {
        $crate::api::loader().and_then(|loader| $crate::api::check(stringify!($name), (loader.$name)($($argument),*)))
    };
}
pub(crate) use ze;

/// A struct of the API with its type tag, the given fields, and zeros elsewhere.
macro_rules! tagged {
    ($name:ident: $tag:ident $(, $field:ident: $value:expr)* $(,)?) => {
        $crate::api::sys::$name { stype: $crate::api::sys::$tag, $($field: $value,)* ..Default::default() }
    };
}
pub(crate) use tagged;

#[inline]
pub(crate) fn check(function: &str, status: ze_result_t) -> Result<()> {
    if status == sys::ZE_RESULT_SUCCESS { Ok(()) } else { Err(failure(function, status)) }
}

#[cold]
fn failure(function: &str, status: ze_result_t) -> Error {
    let name = sys::RESULT_NAMES.iter().find(|(code, _)| *code == status);
    let name = name.map_or_else(|| format!("status {status:#x}"), |(_, name)| (*name).into());
    let message = format!("{function} failed with {name}");
    match status {
        sys::ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY
        | sys::ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY
        | sys::ZE_RESULT_ERROR_UNSUPPORTED_SIZE => Error::OutOfMemory(message),
        sys::ZE_RESULT_ERROR_DEVICE_LOST => {
            Error::Backend(format!("{message}: the GPU hung, was reset or was removed, and its memory is lost"))
        }
        _ => Error::Backend(message),
    }
}

/// The answer of a function that first gives a count and then fills that many copies of `blank`.
pub(crate) fn enumerate<T: Clone>(blank: T, ask: impl Fn(*mut u32, *mut T) -> Result<()>) -> Result<Vec<T>> {
    let mut count = 0;
    ask(&raw mut count, ptr::null_mut())?;
    let mut items = vec![blank; count as usize];
    if count > 0 {
        ask(&raw mut count, items.as_mut_ptr())?;
    }
    items.truncate(count as usize);
    Ok(items)
}
