//! The libraries that polygemm is timed beside. None of them runs polygemm's kernels.

mod blas;
mod cpu_blas;
#[cfg(feature = "cuda")]
mod cublas;
#[cfg(feature = "cuda")]
pub(crate) mod cuda_driver;
#[cfg(feature = "faer")]
mod faer;
mod hash_map;
pub mod host;
mod one_dnn;
#[cfg(feature = "rocm")]
mod rocblas;
mod xsmm;

pub use blas::{Gemm, Matrix};
pub(crate) use hash_map::HashMap;
use polygemm::{
    Device, Stream,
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

fn boxed(library: Option<impl Library + 'static>) -> Option<Box<dyn Library>> {
    library.map(|library| Box::new(library) as _)
}

/// The peers that are installed for a stream's device. Those of the CPU get as many threads as polygemm has.
pub fn installed(stream: &Stream) -> Vec<Box<dyn Library>> {
    let device = stream.device();
    let peers = match device.backend() {
        #[cfg(feature = "cuda")]
        "cuda" => vec![boxed(cublas::Cublas::open(stream))],
        #[cfg(feature = "rocm")]
        "rocm" => vec![boxed(rocblas::Rocblas::open(stream))],
        _ if device.has_host_memory() => {
            set_threads(device);
            vec![
                #[cfg(feature = "faer")]
                boxed(Some(faer::Faer)),
                boxed(cpu_blas::Blas::open_blas()),
                boxed(cpu_blas::Blas::mkl()),
                boxed(one_dnn::OneDnn::open()),
                boxed(xsmm::Xsmm::open()),
                boxed(Some(HashMap)),
            ]
        }
        _ => Vec::new(),
    };
    peers.into_iter().flatten().collect()
}

/// Gives the CPU's peers as many threads as a CPU device has.
pub(crate) fn set_threads(device: &Device) {
    let threads = device.facts().get("threads").and_then(|threads| threads.parse().ok()).unwrap_or(0);
    // The only failure is that this has been done before.
    let _ = rayon::ThreadPoolBuilder::new().num_threads(threads).build_global();
}

/// Opens a shared library for good: its threads may outlive any use of it.
pub fn load(file: impl AsRef<std::ffi::OsStr>) -> Option<&'static libloading::Library> {
    // SAFETY: the file is a peer's library, which the user installed.
    Some(Box::leak(Box::new(unsafe { libloading::Library::new(file.as_ref()) }.ok()?)))
}

/// Declares a struct of a library's functions, and its `find`.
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
use functions;
