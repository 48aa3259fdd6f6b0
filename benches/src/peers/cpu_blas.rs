//! OpenBLAS and MKL, whether the system, conda, NumPy or PyTorch brought them.
//!
//! Fortran's interface takes integers by address. On a little-endian machine an i64 serves both its widths.

use std::{
    cell::OnceCell,
    ffi::{CStr, c_char, c_void},
    ptr,
};

use polygemm::{
    DType, bf16,
    workload::{Addresses, Problem},
};
use rayon::prelude::*;

use super::{
    Call, Gemm, Library,
    host::{self, Entry},
};

type Int<'a> = &'a i64;
type Const = *const c_void;
type Mut = *mut c_void;
/// `?gemm_`. The last two arguments are the lengths of the first two.
type Product = unsafe extern "C" fn(&u8, &u8, Int, Int, Int, Const, Mut, Int, Mut, Int, Const, Mut, Int, usize, usize);
/// `cblas_?gemm_batch`, with one group.
type Batch =
    unsafe extern "C" fn(i32, &i32, &i32, Int, Int, Int, Const, Const, Int, Const, Int, Const, Const, Int, i64, Int);

// From `cblas.h`.
const ROW_MAJOR: i32 = 101;
const NO_TRANSPOSE: i32 = 111;

pub(super) struct Blas {
    name: &'static str,
    version: String,
    library: &'static libloading::Library,
    /// What stands before and after a function's usual name.
    affixes: (&'static str, &'static str),
    set_threads: unsafe extern "C" fn(i32),
}

/// # Safety
///
/// `T` is the type of the library's function of that name.
unsafe fn symbol<T: Copy>(library: &'static libloading::Library, name: &str) -> Option<T> {
    // SAFETY: the caller vouches for the type, and the library is never unloaded.
    unsafe { library.get(name) }.ok().map(|symbol| *symbol)
}

impl Blas {
    pub(super) fn open_blas() -> Option<Self> {
        let system = || host::find(&["libopenblas.so.0", "libopenblas.dylib"]).map(|library| (library, ("", "")));
        let numpy = || host::find_in_wheel("numpy.libs", "libscipy_openblas64_").map(|it| (it, ("scipy_", "64_")));
        let (library, affixes @ (before, after)) = system().or_else(numpy)?;
        // SAFETY: these are the types of `cblas.h`, and the configuration is a static string.
        unsafe {
            let config: unsafe extern "C" fn() -> *const c_char =
                symbol(library, &format!("{before}openblas_get_config{after}"))?;
            let version = CStr::from_ptr(config()).to_string_lossy().split(' ').nth(1)?.to_owned();
            let set_threads = symbol(library, &format!("{before}openblas_set_num_threads{after}"))?;
            Some(Self { name: "openblas", version, library, affixes, set_threads })
        }
    }

    pub(super) fn mkl() -> Option<Self> {
        let library = host::find(&["libmkl_rt.so.3", "libmkl_rt.so.2", "libmkl_rt.so"])
            .or_else(|| host::find_in_wheel("torch/lib", "libtorch_cpu.so"))?;
        let mut text = [0u8; 256];
        // SAFETY: these are the types of `mkl_service.h`, and the text has more room than is stated.
        let set_threads = unsafe {
            let describe = symbol::<unsafe extern "C" fn(*mut u8, i32)>(library, "MKL_Get_Version_String");
            describe.into_iter().for_each(|describe| describe(text.as_mut_ptr(), 255));
            symbol(library, "MKL_Set_Num_Threads_Local")?
        };
        let text = String::from_utf8_lossy(&text);
        let version = text.split(' ').skip_while(|word| *word != "Version").nth(1).unwrap_or_default();
        let version = version.split('-').next().unwrap_or_default().to_owned();
        Some(Self { name: "mkl", version, library, affixes: ("", ""), set_threads })
    }

    /// Each product by itself. BLAS is column-major, so this asks for the transposed ones.
    fn one_by_one(&self, gemm: &Gemm, product: Product, at: &Addresses) {
        let ([m, n, k], [a, b, c]) = (gemm.shape.map(i64::from), gemm.matrices.map(|it| i64::from(it.leading)));
        let [op_a, op_b, _] = gemm.matrices.map(|matrix| if matrix.transposed { b'T' } else { b'N' });
        let (scalars, set_threads) = (gemm.scalars(at.beta), self.set_threads);
        // MKL's count belongs to the calling thread, and OpenBLAS's to the process.
        let (threads, is_local) =
            (if gemm.shares_out() { 1 } else { rayon::current_num_threads() as i32 }, self.name == "mkl");
        // SAFETY: the operands fit the problem, and the scalars have its type.
        unsafe {
            set_threads(threads);
            gemm.for_each(at, |[a_at, b_at, c_at]| {
                if is_local {
                    set_threads(threads);
                }
                let [alpha, beta] = scalars.each_ref().map(|scalar| ptr::from_ref(scalar).cast());
                product(&op_b, &op_a, &n, &m, &k, alpha, b_at.0, &b, a_at.0, &a, beta, c_at.0, &c, 1, 1);
            });
        }
    }

    /// The whole batch in one call, as PyTorch does it. The pointer arrays are made only once.
    fn batched(&self, gemm: Gemm, batch: Batch) -> Call<'_> {
        let ([m, n, k], [a, b, c]) = (gemm.shape.map(i64::from), gemm.matrices.map(|it| i64::from(it.leading)));
        let [op_a, op_b, _] = gemm.matrices.map(|matrix| NO_TRANSPOSE + i32::from(matrix.transposed));
        let arrays = OnceCell::new();
        // SAFETY: the operands fit the problem, the scalars have its type, and on the CPU a trial has one copy of each.
        Box::new(move |_, at| unsafe {
            let arrays: &[Vec<_>; 3] = arrays.get_or_init(|| {
                let entries: Vec<Entry> = (0..gemm.batch as usize).map(gemm.entries(at)).collect();
                std::array::from_fn(|operand| entries.iter().map(|entry| entry[operand]).collect())
            });
            let ([a_at, b_at, c_at], scalars) = (arrays.each_ref().map(|it| it.as_ptr().cast()), gemm.scalars(at.beta));
            let [alpha, beta] = scalars.each_ref().map(|scalar| ptr::from_ref(scalar).cast());
            (self.set_threads)(rayon::current_num_threads() as i32);
            batch(
                ROW_MAJOR,
                &op_a,
                &op_b,
                &m,
                &n,
                &k,
                alpha,
                a_at,
                &a,
                b_at,
                &b,
                beta,
                c_at,
                &c,
                1,
                &gemm.batch.into(),
            );
            Ok(())
        })
    }

    /// MKL's bf16 product gives only f32, so the result goes through a buffer, as it does in PyTorch.
    fn narrowed(&self, gemm: Gemm, product: Product) -> Option<Call<'_>> {
        let ([m, n, _], out) = (gemm.shape.map(|len| len as usize), gemm.matrices[2]);
        let is_packed = out.leading as usize == n && (gemm.batch == 1 || out.stride as usize == m * n);
        let wide =
            std::cell::RefCell::new(vec![0f32; (is_packed && !gemm.pointers).then_some(gemm.batch as usize * m * n)?]);
        Some(Box::new(move |_, at| {
            let (mut wide, mut to_wide) = (wide.borrow_mut(), *at);
            to_wide.out = wide.as_mut_ptr().cast();
            self.one_by_one(&Gemm { types: (DType::Bf16, DType::F32), ..gemm }, product, &to_wide);
            // SAFETY: the output is packed, and nothing else uses it during the call.
            let out = unsafe { std::slice::from_raw_parts_mut(at.out.cast::<bf16>(), wide.len()) };
            out.par_chunks_mut(1 << 15).zip(wide.par_chunks(1 << 15)).for_each(|(out, wide)| {
                out.iter_mut().zip(wide).for_each(|(out, wide)| *out = bf16::from_f32(*wide));
            });
            Ok(())
        }))
    }
}

impl Library for Blas {
    fn name(&self) -> &str {
        self.name
    }

    fn version(&self) -> String {
        self.version.clone()
    }

    fn prepare(&self, problem: &Problem) -> Option<Call<'_>> {
        let (gemm, (before, after)) = (Gemm::of(problem)?, self.affixes);
        let name = match gemm.types.0 {
            DType::F32 => "sgemm",
            DType::F64 => "dgemm",
            DType::Bf16 => "gemm_bf16bf16f32",
            _ => return None,
        };
        // SAFETY: these are the types of `mkl_blas.h` and `mkl_cblas.h`.
        let (product, batch) = unsafe {
            (
                symbol(self.library, &format!("{before}{name}_{after}"))?,
                symbol(self.library, &format!("cblas_{name}_batch")),
            )
        };
        match batch.filter(|_| self.name == "mkl" && gemm.batch > 1) {
            Some(batch) => Some(self.batched(gemm, batch)),
            None if gemm.types.1 == DType::Bf16 => self.narrowed(gemm, product).filter(|_| !gemm.accumulates),
            None => Some(Box::new(move |_, at| {
                self.one_by_one(&gemm, product, at);
                Ok(())
            })),
        }
    }
}
