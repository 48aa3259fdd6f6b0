//! What the CPU's peers share: their threads, walking a batch, and finding libraries.

use std::{
    env,
    ffi::c_void,
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use polygemm::{Handle, workload::Addresses};
use rayon::prelude::*;

use super::{Gemm, load};

/// The addresses of one product's A, B and output.
pub type Entry = [Handle; 3];

impl Gemm {
    /// The operands of each product of a batch in the host's memory.
    ///
    /// # Safety
    ///
    /// The addresses are this problem's.
    pub unsafe fn entries(&self, at: &Addresses) -> impl Fn(usize) -> Entry + Sync + use<> {
        let (starts, this) = ([at.a.cast_mut(), at.b.cast_mut(), at.out].map(Handle), *self);
        let sizes = [self.types.0.size(), self.types.0.size(), self.types.1.size()];
        move |entry| {
            assert!(entry < this.batch as usize);
            std::array::from_fn(|operand| match starts[operand].0 {
                // SAFETY: a pointer array has an address for each entry.
                array if this.pointers => Handle(unsafe { array.cast::<*mut c_void>().add(entry).read() }),
                start => {
                    Handle(start.wrapping_byte_add(entry * this.matrices[operand].stride as usize * sizes[operand]))
                }
            })
        }
    }

    /// Whether the batch is long enough to give each thread whole products, which beats threading each product.
    pub fn shares_out(&self) -> bool {
        self.batch as usize >= 2 * rayon::current_num_threads()
    }

    /// Calls `product` for each entry of the batch, on all threads if it [shares out](Self::shares_out).
    ///
    /// # Safety
    ///
    /// The addresses are this problem's.
    pub unsafe fn for_each(&self, at: &Addresses, product: impl Fn(Entry) + Sync) {
        // SAFETY: the contract is the caller's.
        let (entries, batch) = (unsafe { self.entries(at) }, 0..self.batch as usize);
        if self.shares_out() {
            batch.into_par_iter().for_each(|entry| product(entries(entry)));
        } else {
            batch.map(entries).for_each(product);
        }
    }
}

fn starting_with(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect()
}

/// The `lib` folders of the active conda and Python environments.
fn environments() -> Vec<PathBuf> {
    let named = ["CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let path = env::var_os("PATH").unwrap_or_default();
    let python = env::split_paths(&path).find(|bin| bin.join("python3").exists());
    let prefixes = named.chain(python.and_then(|bin| Some(bin.parent()?.to_owned())));
    prefixes.filter(|prefix| prefix.is_absolute()).map(|prefix| prefix.join("lib")).collect()
}

/// Opens the first of some files that the system's loader or an active environment has.
pub fn find(files: &[&str]) -> Option<&'static libloading::Library> {
    let folders = [PathBuf::new()].into_iter().chain(environments());
    folders.flat_map(|folder| files.iter().map(move |file| folder.join(file))).find_map(load)
}

/// Opens a library that a Python package carries in `folder`, by the start of its name.
pub fn find_in_wheel(folder: &str, prefix: &str) -> Option<&'static libloading::Library> {
    let pythons = environments().into_iter().flat_map(|lib| starting_with(&lib, "python3"));
    pythons.flat_map(|python| starting_with(&python.join("site-packages").join(folder), prefix)).find_map(load)
}

/// Waits until the process's threads are idle. Libraries keep theirs spinning after a call, some for a fifth of a
/// second, and they would take cores from the next contender.
pub fn wait_for_quiet() {
    // Some kernels count a process's time in ticks of 10 ms.
    const WINDOW: Duration = Duration::from_millis(11);
    for _ in 0..30 {
        let start = cpu_time::ProcessTime::now();
        thread::sleep(WINDOW);
        if start.elapsed() < WINDOW / 4 {
            break;
        }
    }
}
