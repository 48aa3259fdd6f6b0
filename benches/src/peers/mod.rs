//! The libraries that polygemm is timed beside. None of them runs polygemm's kernels.

mod blas;
#[cfg(feature = "cuda")]
mod cublas;

pub use blas::{Gemm, Matrix};
use polygemm::{
    Stream,
    workload::{Peer, Problem},
};

/// A peer's call, prepared for one problem.
pub type Call<'a> = Box<Peer<'a>>;

/// Another library that does some of the same ops.
pub trait Library {
    /// Its name in reports: one short word.
    fn name(&self) -> &str;

    /// Its version, if it tells.
    fn version(&self) -> String {
        String::new()
    }

    /// Its call for a problem, unless it has none.
    fn prepare(&self, problem: &Problem) -> Option<Call<'_>>;
}

/// The peers that are installed for a stream's device.
pub fn installed(stream: &Stream) -> Vec<Box<dyn Library>> {
    let mut peers: Vec<Box<dyn Library>> = Vec::new();
    match stream.device().backend() {
        #[cfg(feature = "cuda")]
        "cuda" => peers.extend(cublas::Cublas::open(stream).map(|peer| Box::new(peer) as _)),
        _ => {}
    }
    peers
}

/// Opens a shared library for good: its threads may outlive any use of it.
pub fn load(file: impl AsRef<std::ffi::OsStr>) -> Option<&'static libloading::Library> {
    // SAFETY: the file is a peer's library, which the user installed.
    Some(Box::leak(Box::new(unsafe { libloading::Library::new(file.as_ref()) }.ok()?)))
}

/// Declares a struct of a library's functions, and its `find`.
#[allow(unused_macros)]
macro_rules! functions {
    (struct $table:ident { $($name:ident($($argument:ty),* $(,)?) -> $result:ty;)* }) => {
        #[allow(non_snake_case, clippy::type_complexity, reason = "the fields are the library's own functions")]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn find(library: &'static libloading::Library) -> Option<Self> {
                // SAFETY: each type is that of the library's header, and the library is never unloaded.
                unsafe { Some(Self { $($name: *library.get(stringify!($name)).ok()?,)* }) }
            }
        }
    };
}
#[allow(unused_imports)]
use functions;
