//! Dense products through cuBLASLt, where it is installed. Each algorithm that it suggests is a candidate.

mod describe;
mod library;

use std::{
    ffi::c_void,
    fmt, ptr,
    sync::{Arc, OnceLock},
};

use describe::Description;
use library::{Library, Object, check};
use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{GemmProblem, ProductArgs},
    rank,
};

use crate::{Backend, api::Api};

pub(crate) fn register(api: &Api, registry: &mut Registry<Backend>) {
    if let Some(library) = Library::get(api.majors()) {
        registry.add(CublasLt { library, handle: OnceLock::new() });
    }
}

/// The library's version, if it is installed.
pub(crate) fn version(api: &Api) -> Option<String> {
    Library::get(api.majors()).map(Library::version)
}

struct CublasLt {
    library: &'static Library,
    handle: OnceLock<Result<Arc<Object>>>,
}

/// One suggestion for one product. Its place in the list is stable for a device and a version of the library.
struct Algorithm {
    library: &'static Library,
    handle: Arc<Object>,
    description: Arc<Description>,
    index: usize,
}

impl fmt::Display for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "algorithm={}", self.index)
    }
}

impl CublasLt {
    fn algorithms(&self, problem: &GemmProblem) -> Result<impl Iterator<Item = Algorithm> + use<>> {
        let library = self.library;
        // SAFETY: the two functions are a pair.
        let create =
            || unsafe { Object::new(library.cublasLtDestroy, |new| (library.cublasLtCreate)(new)) }.map(Arc::new);
        let handle = self.handle.get_or_init(create).clone()?;
        let description = Arc::new(Description::new(library, &handle, problem)?);
        let indices = 0..description.suggestions.len();
        Ok(indices.map(move |index| Algorithm {
            library,
            handle: handle.clone(),
            description: description.clone(),
            index,
        }))
    }
}

impl Family<Backend, GemmProblem> for CublasLt {
    type Config = Algorithm;

    fn name(&self) -> &str {
        "cublaslt"
    }

    fn offers(&self, gpu: &Backend, problem: &GemmProblem) -> Vec<Offer<Algorithm>> {
        if !describe::is_expressible(problem) {
            return Vec::new();
        }
        let found = gpu.driver().context.setup(|| self.algorithms(problem));
        let algorithms =
            found.inspect_err(|error| log::debug!("cuBLASLt declines {problem}: {error}")).into_iter().flatten();
        algorithms
            .map(|config| Offer { rank: if config.index == 0 { rank::VENDOR } else { rank::ALTERNATIVE }, config })
            .collect()
    }

    fn prepare(
        &self,
        _: &Backend,
        _: &Request<'_, GemmProblem>,
        algorithm: Algorithm,
    ) -> Result<Box<dyn Kernel<Backend, GemmProblem>>> {
        Ok(Box::new(algorithm))
    }
}

impl Kernel<Backend, GemmProblem> for Algorithm {
    fn workspace(&self) -> usize {
        self.description.suggestions[self.index].workspaceSize
    }

    unsafe fn launch(&self, gpu: &Backend, stream: Handle, args: &ProductArgs) -> Result<()> {
        let Description { operation, layouts, scalar, suggestions } = &*self.description;
        // Little-endian, so the narrower types are read from the start of the word.
        let scalars = [args.alpha, args.beta].map(|value| match scalar {
            DType::F64 => value.to_bits(),
            DType::I32 => (value as i32 as u32).into(),
            _ => (value as f32).to_bits().into(),
        });
        let [alpha, beta] = scalars.each_ref().map(|word| ptr::from_ref(word).cast::<c_void>());
        let [b, a, input, out] = [0, 1, 2, 3].map(|index| layouts[index].handle);
        let (addend, bytes) = (if args.input.is_null() { args.out } else { args.input }, self.workspace());
        let multiply = |workspace: u64| {
            gpu.driver().context.setup(|| {
                // SAFETY: the descriptors fit the operands, the algorithm was suggested for them, and the workspace is its size.
                check("cublasLtMatmul", unsafe {
                    (self.library.cublasLtMatmul)(
                        self.handle.handle,
                        operation.handle,
                        alpha,
                        args.b,
                        b,
                        args.a,
                        a,
                        beta,
                        addend,
                        input,
                        args.out,
                        out,
                        &raw const suggestions[self.index].algo,
                        workspace as *mut c_void,
                        bytes,
                        stream,
                    )
                })
            })
        };
        if bytes == 0 {
            multiply(0)
        } else {
            // SAFETY: the stream is live, and the library gets only the workspace's data.
            unsafe { gpu.with_workspace(stream, bytes, |workspace| multiply(workspace.data)) }
        }
    }
}
