//! rocBLAS's `gemm_ex` functions, with the rules of its documentation and its argument checks.

use std::{
    ffi::{c_char, c_void},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use half::{bf16, f16};
use polygemm_hip_sys::{rocblas::*, rocblas_beta::RocblasBeta};

use crate::{
    machine::{CURRENT_DEVICE, MACHINE},
    memory::Memory,
    refuse, require,
    settings::{DEVICES, FAULT, Fault},
};

/// The targets that the script `run` gives a file of kernels.
const SUPPORTED: [&str; 4] = ["gfx90a", "gfx942", "gfx1100", "gfx1201"];
const SOLUTIONS: [i32; 2] = [1041, 1042];
const MOST_PRODUCTS: i32 = 65535;
/// The types of A and B, of C and D, and of the sums. The sums in f16 that rocBLAS also has would break the contract.
const TYPES: [[rocblas_datatype; 3]; 7] = [
    [rocblas_datatype_f64_r, rocblas_datatype_f64_r, rocblas_datatype_f64_r],
    [rocblas_datatype_f32_r, rocblas_datatype_f32_r, rocblas_datatype_f32_r],
    [rocblas_datatype_f16_r, rocblas_datatype_f16_r, rocblas_datatype_f32_r],
    [rocblas_datatype_f16_r, rocblas_datatype_f32_r, rocblas_datatype_f32_r],
    [rocblas_datatype_bf16_r, rocblas_datatype_bf16_r, rocblas_datatype_f32_r],
    [rocblas_datatype_bf16_r, rocblas_datatype_f32_r, rocblas_datatype_f32_r],
    [rocblas_datatype_i8_r, rocblas_datatype_i32_r, rocblas_datatype_i32_r],
];

struct Handle {
    device: usize,
    stream: usize,
    atomics: rocblas_atomics_mode,
    workspace: (usize, usize),
}

unsafe fn state<'a>(handle: rocblas_handle) -> Result<&'a mut Handle, rocblas_status> {
    // SAFETY: a handle that is not null came from `rocblas_create_handle`.
    unsafe { handle.cast::<Handle>().as_mut() }.ok_or(rocblas_status_invalid_handle)
}

fn size(datatype: rocblas_datatype) -> usize {
    match datatype {
        rocblas_datatype_i8_r => 1,
        rocblas_datatype_f16_r | rocblas_datatype_bf16_r => 2,
        rocblas_datatype_f64_r => 8,
        _ => 4,
    }
}

unsafe fn read(datatype: rocblas_datatype, at: usize) -> f64 {
    // SAFETY: the caller has an element of this type there.
    unsafe {
        match datatype {
            rocblas_datatype_i8_r => (*(at as *const i8)).into(),
            rocblas_datatype_i32_r => (*(at as *const i32)).into(),
            rocblas_datatype_f16_r => (*(at as *const f16)).into(),
            rocblas_datatype_bf16_r => (*(at as *const bf16)).into(),
            rocblas_datatype_f32_r => (*(at as *const f32)).into(),
            _ => *(at as *const f64),
        }
    }
}

/// Stores `alpha * sum + beta * input`.
unsafe fn write(datatype: rocblas_datatype, at: usize, [alpha, sum, beta, input]: [f64; 4]) {
    let (value, whole) = (alpha * sum + beta * input, |x: f64| std::num::Wrapping(x as i64 as i32));
    // SAFETY: the caller has an element of this type there.
    unsafe {
        match datatype {
            rocblas_datatype_i32_r => *(at as *mut i32) = (whole(alpha) * whole(sum) + whole(beta) * whole(input)).0,
            rocblas_datatype_f16_r => *(at as *mut f16) = f16::from_f32(value as f32),
            rocblas_datatype_bf16_r => *(at as *mut bf16) = bf16::from_f32(value as f32),
            rocblas_datatype_f32_r => *(at as *mut f32) = value as f32,
            _ => *(at as *mut f64) = value,
        }
    }
}

/// A batch of column-major matrices. Without a stride, the address is that of a pointer array on the device.
#[derive(Clone, Copy, PartialEq)]
struct Matrix {
    address: usize,
    datatype: rocblas_datatype,
    leading: i32,
    stride: Option<i64>,
    operation: rocblas_operation,
}

impl Matrix {
    /// The rows and columns that are stored, for an operand with these after its operation.
    fn stored(&self, [rows, cols]: [usize; 2]) -> [usize; 2] {
        if self.operation == rocblas_operation_none { [rows, cols] } else { [cols, rows] }
    }

    /// The addresses of one matrix's elements, by row and column.
    fn of(
        self,
        memory: &Memory,
        entry: usize,
        shape: [usize; 2],
    ) -> Result<impl Fn(usize, usize) -> usize, &'static str> {
        let (bytes, leading, [rows, cols]) = (size(self.datatype), self.leading as usize, self.stored(shape));
        let start = match self.stride {
            Some(stride) => self.address.wrapping_add_signed(entry as isize * stride as isize * bytes as isize),
            // SAFETY: the entry is inside an allocation.
            None if memory.holds(self.address + 8 * entry, 8) => unsafe { *(self.address as *const usize).add(entry) },
            None => return Err("a pointer array must be in device memory"),
        };
        if rows * cols > 0
            && !(memory.holds(start, ((cols - 1) * leading + rows) * bytes) && start.is_multiple_of(bytes))
        {
            return Err("a matrix must be aligned, and inside one allocation of device memory");
        }
        Ok(move |i, j| {
            let [row, col] = self.stored([i, j]);
            start + (row + col * leading) * bytes
        })
    }
}

/// The arguments that all four functions share.
struct Gemm {
    sizes: [i32; 4],
    /// A, B, C and D.
    matrices: [Matrix; 4],
    scalars: [*const c_void; 2],
    compute: rocblas_datatype,
    flags: u32,
}

impl Gemm {
    /// The sizes, if the arguments keep every rule.
    fn check(&self, handle: &Handle) -> Result<[usize; 4], rocblas_status> {
        let target = &DEVICES[handle.device];
        assert!(SUPPORTED.contains(&target.as_str()), "rocBLAS has no kernels for {target}, and aborts");
        let ([a, b, c, d], [m, n, k, count]) = (self.matrices, self.sizes.map(|size| size as usize));
        let operations = [rocblas_operation_none, rocblas_operation_transpose, rocblas_operation_conjugate_transpose];
        let tall = |(matrix, shape): (Matrix, _)| matrix.leading as i64 >= matrix.stored(shape)[0] as i64;
        let typed = TYPES.contains(&[a.datatype, d.datatype, self.compute])
            && [a.datatype, c.datatype] == [b.datatype, d.datatype];
        let (value, size) = (rocblas_status_invalid_value, rocblas_status_invalid_size);
        require(handle.device == CURRENT_DEVICE.get(), value, "a handle belongs to the device that it was made on")?;
        require(
            operations.contains(&a.operation) && operations.contains(&b.operation),
            value,
            "an operation is unknown",
        )?;
        require(
            self.sizes.iter().all(|&size| size >= 0) && self.sizes[3] <= MOST_PRODUCTS,
            size,
            "a size is out of range",
        )?;
        require(
            [(a, [m, k]), (b, [k, n]), (c, [m, n]), (d, [m, n])].into_iter().all(tall),
            size,
            "a leading dimension is short",
        )?;
        let present = self.matrices.iter().all(|matrix| matrix.address != 0) && !self.scalars.contains(&ptr::null());
        require(present, rocblas_status_invalid_pointer, "a pointer is null")?;
        require(c.address != d.address || c == d, size, "C may be D only with the same parameters")?;
        require(typed, rocblas_status_not_implemented, "the types do not go together")?;
        require(self.flags == rocblas_gemm_flags_none, value, "flags are not modelled")?;
        Ok([m, n, k, count])
    }

    unsafe fn queue(self, handle: &Handle, algorithm: rocblas_gemm_algo, solution: i32) -> Result<(), rocblas_status> {
        let [m, n, k, count] = self.check(handle)?;
        let known = algorithm == rocblas_gemm_algo_standard || solution == 0 || SOLUTIONS.contains(&solution);
        require(known, rocblas_status_invalid_value, "a solution is unknown")?;
        let k = k.saturating_sub(usize::from(*FAULT == Fault::Rocblas));
        // SAFETY: the scalars are on the host, in the type of the sums.
        let [alpha, beta] = self.scalars.map(|scalar| unsafe { read(self.compute, scalar as usize) });
        let ([a, b, c, d], (workspace, workspace_bytes)) = (self.matrices, handle.workspace);
        let atomics = handle.atomics == rocblas_atomics_allowed && self.compute == rocblas_datatype_f32_r;
        // SAFETY: every address is checked to be inside an allocation.
        let work = move |memory: &Memory, _: &mut _| unsafe {
            if !memory.holds(workspace, workspace_bytes) {
                return Err("the workspace must be device memory that lives until the product is done");
            }
            ptr::write_bytes(workspace as *mut u8, 0xff, workspace_bytes.min(4096));
            // Atomics change the last bit of a sum from one run to the next.
            static ODD_RUN: AtomicBool = AtomicBool::new(false);
            let noise = if atomics && ODD_RUN.fetch_not(Ordering::Relaxed) { f32::EPSILON.into() } else { 0.0 };
            for entry in 0..count {
                let (in_a, in_b) = (a.of(memory, entry, [m, k])?, b.of(memory, entry, [k, n])?);
                let (in_c, in_d) = (c.of(memory, entry, [m, n])?, d.of(memory, entry, [m, n])?);
                let columns: Vec<_> = (0..m * k).map(|at| read(a.datatype, in_a(at % m, at / m))).collect();
                for j in 0..n {
                    let mut sums = vec![0.0; m];
                    for (term, column) in columns.chunks(m.max(1)).enumerate().filter(|_| alpha != 0.0) {
                        let factor = read(b.datatype, in_b(term, j));
                        sums.iter_mut().zip(column).for_each(|(sum, value)| *sum += value * factor);
                    }
                    for (i, sum) in sums.into_iter().enumerate() {
                        let input = if beta == 0.0 { 0.0 } else { read(c.datatype, in_c(i, j)) };
                        write(d.datatype, in_d(i, j), [alpha, sum * (1.0 + noise), beta, input]);
                    }
                }
            }
            Ok(())
        };
        let queued = MACHINE.lock().submit(handle.stream, Arc::new(work));
        queued.or_else(|_| refuse(rocblas_status_internal_error, "the product cannot be queued"))
    }

    unsafe fn list(
        self,
        handle: &Handle,
        _: rocblas_gemm_algo,
        list: *mut i32,
        length: *mut i32,
    ) -> Result<(), rocblas_status> {
        self.check(handle)?;
        // SAFETY: a list that is not null has room for `length` indices.
        unsafe {
            match list.is_null() {
                true => *length = SOLUTIONS.len() as i32,
                false => ptr::copy(SOLUTIONS.as_ptr(), list, SOLUTIONS.len().min(*length as usize)),
            }
        }
        Ok(())
    }
}

/// Exports a `gemm_ex` function. The strided forms name their four strides; `[..]` is what follows the algorithm.
macro_rules! gemm {
    ($table:ty, $name:ident, $($a_stride:ident $b_stride:ident $c_stride:ident $d_stride:ident)?;
     [$($before:ident: $before_type:ty)?], [$($after:ident: $after_type:ty),*] => $method:ident) => {
        exports! { $table => rocblas_status;
            fn $name(
                handle: rocblas_handle, a_operation: rocblas_operation, b_operation: rocblas_operation,
                m: i32, n: i32, k: i32, alpha: *const c_void,
                a: *const c_void, a_type: rocblas_datatype, a_leading: i32, $($a_stride: i64,)?
                b: *const c_void, b_type: rocblas_datatype, b_leading: i32, $($b_stride: i64,)? beta: *const c_void,
                c: *const c_void, c_type: rocblas_datatype, c_leading: i32, $($c_stride: i64,)?
                d: *mut c_void, d_type: rocblas_datatype, d_leading: i32, $($d_stride: i64,)?
                count: i32, compute: rocblas_datatype, algorithm: rocblas_gemm_algo,
                $($before: $before_type,)? flags: u32, $($after: $after_type),*
            ) {
                let matrix = |address: *const c_void, datatype, leading, stride: &[i64], operation| {
                    Matrix { address: address as usize, datatype, leading, stride: stride.first().copied(), operation }
                };
                let matrices = [
                    matrix(a, a_type, a_leading, &[$($a_stride)?], a_operation),
                    matrix(b, b_type, b_leading, &[$($b_stride)?], b_operation),
                    matrix(c, c_type, c_leading, &[$($c_stride)?], rocblas_operation_none),
                    matrix(d, d_type, d_leading, &[$($d_stride)?], rocblas_operation_none),
                ];
                let gemm = Gemm { sizes: [m, n, k, count], matrices, scalars: [alpha, beta], compute, flags };
                gemm.$method(state(handle)?, algorithm, $($before,)? $($after),*)?
            }
        }
    };
}

gemm!(Rocblas, rocblas_gemm_batched_ex, ; [solution: i32], [] => queue);
gemm!(Rocblas, rocblas_gemm_strided_batched_ex, sa sb sc sd; [solution: i32], [] => queue);
gemm!(RocblasBeta, rocblas_gemm_batched_ex_get_solutions, ; [], [list: *mut i32, length: *mut i32] => list);
gemm!(RocblasBeta, rocblas_gemm_strided_batched_ex_get_solutions, sa sb sc sd;
      [], [list: *mut i32, length: *mut i32] => list);

#[unsafe(no_mangle)]
extern "C" fn rocblas_status_to_string(_: rocblas_status) -> *const c_char {
    c"an error that the emulator has explained".as_ptr()
}

exports! { Rocblas => rocblas_status;
    fn rocblas_get_version_string(to: *mut c_char, room: usize) {
        let version = c"5.0.0-emulated".to_bytes_with_nul();
        require(room >= version.len(), rocblas_status_invalid_size, "the version needs more room")?;
        ptr::copy(version.as_ptr(), to.cast(), version.len())
    }
    fn rocblas_create_handle(handle: *mut rocblas_handle) {
        // The real one allocates its workspace here.
        MACHINE.lock().guard_captures().map_err(|_| rocblas_status_internal_error)?;
        let (device, atomics) = (CURRENT_DEVICE.get(), rocblas_atomics_allowed);
        let new = Handle { device, stream: 0, atomics, workspace: (0, 0) };
        *handle = Box::into_raw(Box::new(new)).cast();
    }
    fn rocblas_destroy_handle(handle: rocblas_handle) { drop(Box::from_raw(state(handle)?)) }
    fn rocblas_set_stream(handle: rocblas_handle, stream: hipStream_t) { state(handle)?.stream = stream as usize }
    fn rocblas_set_atomics_mode(handle: rocblas_handle, mode: rocblas_atomics_mode) { state(handle)?.atomics = mode }
    fn rocblas_set_workspace(handle: rocblas_handle, memory: *mut c_void, bytes: usize) {
        state(handle)?.workspace = (memory as usize, bytes)
    }
}
