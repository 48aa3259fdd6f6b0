//! oneDNN's matmul primitive, which PyTorch uses for 16-bit types on the CPU.

use std::{ffi::c_void, ptr};

use polygemm::{
    DType, Error, Result,
    workload::{Addresses, Problem},
};

use super::{Call, Gemm, Library, host};

type Object = *mut c_void;
/// A `dnnl_dims_t`.
type Dims = [i64; 12];

// From `dnnl_types.h` and `dnnl_common_types.h`.
const CPU: i32 = 1;
const IN_ORDER: u32 = 1;
/// The source, the weights and the destination.
const ARGUMENTS: [i32; 3] = [1, 33, 17];

fn type_code(dtype: DType) -> Option<i32> {
    [DType::F16, DType::Bf16, DType::F32, DType::I32, DType::I8]
        .into_iter()
        .zip(1..)
        .find(|it| it.0 == dtype)
        .map(|it| it.1)
}

/// A `dnnl_exec_arg_t`.
#[repr(C)]
struct Argument(i32, Object);

super::functions! {
    struct Functions {
        dnnl_version() -> *const [i32; 3];
        dnnl_engine_create(&mut Object, i32, usize) -> i32;
        dnnl_stream_create(&mut Object, Object, u32) -> i32;
        dnnl_stream_wait(Object) -> i32;
        dnnl_memory_desc_create_with_strides(&mut Object, i32, &Dims, i32, &Dims) -> i32;
        dnnl_memory_create(&mut Object, Object, Object, Object) -> i32;
        dnnl_memory_set_data_handle(Object, Object) -> i32;
        dnnl_matmul_primitive_desc_create(&mut Object, Object, Object, Object, Object, Object, Object) -> i32;
        dnnl_primitive_create(&mut Object, Object) -> i32;
        dnnl_primitive_execute(Object, Object, i32, *const Argument) -> i32;
        dnnl_engine_destroy(Object) -> i32;
        dnnl_stream_destroy(Object) -> i32;
        dnnl_memory_desc_destroy(Object) -> i32;
        dnnl_memory_destroy(Object) -> i32;
        dnnl_primitive_desc_destroy(Object) -> i32;
        dnnl_primitive_destroy(Object) -> i32;
    }
}

super::functions! {
    struct OpenMp {
        omp_set_num_threads(i32) -> ();
    }
}

/// An object, and the function that destroys it.
struct Owned(Object, unsafe extern "C" fn(Object) -> i32);

impl Owned {
    fn new(destroy: unsafe extern "C" fn(Object) -> i32, create: impl FnOnce(&mut Object) -> i32) -> Option<Self> {
        let mut object = ptr::null_mut();
        (create(&mut object) == 0).then(|| Self(object, destroy))
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the object is live, and is not used again.
        unsafe { self.1(self.0) };
    }
}

pub(super) struct OneDnn {
    api: Functions,
    stream: Owned,
    engine: Owned,
}

impl OneDnn {
    pub(super) fn open() -> Option<Self> {
        let library = host::find(&["libdnnl.so.3", "libdnnl.dylib"])?;
        let api = Functions::find(library)?;
        // SAFETY: the engine outlives the stream.
        unsafe {
            OpenMp::find(library).inspect(|it| (it.omp_set_num_threads)(rayon::current_num_threads() as i32));
            let engine = Owned::new(api.dnnl_engine_destroy, |it| (api.dnnl_engine_create)(it, CPU, 0))?;
            let stream = Owned::new(api.dnnl_stream_destroy, |it| (api.dnnl_stream_create)(it, engine.0, IN_ORDER))?;
            Some(Self { api, stream, engine })
        }
    }

    /// An operand's description and its memory object.
    fn operand(&self, gemm: &Gemm, operand: usize) -> Option<(Owned, Owned)> {
        let (api, [m, n, k], matrix) = (&self.api, gemm.shape.map(i64::from), gemm.matrices[operand]);
        let ([rows, cols], leading) = ([[m, k], [k, n], [m, n]][operand], matrix.leading.into());
        let (row, col) = if matrix.transposed { (1, leading) } else { (leading, 1) };
        let batch = if matrix.stride == 0 { 1 } else { gemm.batch.into() };
        // A single product has two axes, as PyTorch gives it.
        let axes = if gemm.batch > 1 { 3 } else { 2 };
        let dims = |all: [i64; 3]| std::array::from_fn(|axis| all.get(axis + 3 - axes).copied().unwrap_or(0));
        let (shape, strides) = (dims([batch, rows, cols]), dims([matrix.stride.max(rows * cols), row, col]));
        let dtype = type_code(if operand == 2 { gemm.types.1 } else { gemm.types.0 })?;
        // SAFETY: the description and the engine are live, and a memory object may start with no address.
        unsafe {
            let describe =
                |it: &mut _| (api.dnnl_memory_desc_create_with_strides)(it, axes as i32, &shape, dtype, &strides);
            let description = Owned::new(api.dnnl_memory_desc_destroy, describe)?;
            let create = |it: &mut _| (api.dnnl_memory_create)(it, description.0, self.engine.0, ptr::null_mut());
            let memory = Owned::new(api.dnnl_memory_destroy, create)?;
            Some((description, memory))
        }
    }

    fn run(&self, primitive: &Owned, memories: &[Owned; 3], at: &Addresses) -> Result<()> {
        let arguments: [_; 3] = std::array::from_fn(|operand| Argument(ARGUMENTS[operand], memories[operand].0));
        // SAFETY: the objects are live, and the operands fit their descriptions.
        let status = unsafe {
            for (memory, address) in memories.iter().zip([at.a.cast_mut(), at.b.cast_mut(), at.out]) {
                (self.api.dnnl_memory_set_data_handle)(memory.0, address);
            }
            let executed = (self.api.dnnl_primitive_execute)(primitive.0, self.stream.0, 3, arguments.as_ptr());
            executed.max((self.api.dnnl_stream_wait)(self.stream.0))
        };
        if status == 0 { Ok(()) } else { Err(Error::Backend(format!("oneDNN returned status {status}"))) }
    }
}

impl Library for OneDnn {
    fn name(&self) -> &str {
        "onednn"
    }

    fn version(&self) -> String {
        // SAFETY: the version is a static struct that starts with three integers.
        unsafe { *(self.api.dnnl_version)() }.map(|part| part.to_string()).join(".")
    }

    fn prepare(&self, problem: &Problem) -> Option<Call<'_>> {
        let (api, gemm) = (&self.api, Gemm::of(problem).filter(|gemm| !gemm.pointers && !gemm.accumulates)?);
        let (a, b, out, none) =
            (self.operand(&gemm, 0)?, self.operand(&gemm, 1)?, self.operand(&gemm, 2)?, ptr::null_mut());
        // SAFETY: the engine and the descriptions are live, and the bias and the attributes are optional.
        let primitive = unsafe {
            let plan = Owned::new(api.dnnl_primitive_desc_destroy, |it| {
                (api.dnnl_matmul_primitive_desc_create)(it, self.engine.0, a.0.0, b.0.0, none, out.0.0, none)
            })?;
            Owned::new(api.dnnl_primitive_destroy, |it| (api.dnnl_primitive_create)(it, plan.0))?
        };
        let memories = [a.1, b.1, out.1];
        Some(Box::new(move |_, at| self.run(&primitive, &memories, at)))
    }
}
