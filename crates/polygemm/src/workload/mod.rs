//! Workloads: problems without operands, their CSV files, and checking and timing kernels on made-up operands.
//!
//! The tuner and the benchmarks are both built on this.
//!
//! ```
//! use polygemm::{Device, workload::{self, Case, Contender, Effort, Trial}};
//!
//! let rows = workload::parse(b"m,n,k,layout,in\n8,8,8,nt,f32")?;
//! let case = Case::new(&Device::open("cpu")?.stream(), rows[0].problem)?;
//! let mut trial = Trial::new(&case)?;
//! assert_eq!(trial.check(Contender::OneShot)?, None);
//! println!("{} us", trial.time(&[Contender::OneShot], &Effort::millis(1.0))?[0].micros());
//! # Ok::<(), polygemm::Error>(())
//! ```

mod case;
mod columns;
mod keys;
mod operand;
mod oracle;
mod parallel;
mod table;
mod timing;
mod trial;

use std::{fmt, fs::File, io::Read, path::Path};

pub use case::Case;
pub(crate) use columns::ALL as COLUMNS;
pub use parallel::on_all_cores;
use polygemm_core::{
    DType, Error, Result,
    ops::{Layout, OpId, Product},
};
pub use timing::{Effort, Timing};
pub use trial::{Addresses, Contender, Peer, Trial};

/// The most bytes of a workload file.
pub const MAX_FILE_BYTES: usize = 16 << 20;
/// The most problems of a workload file.
pub const MAX_ROWS: usize = 100_000;

/// One row of a workload file.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// A free label.
    pub suite: String,
    /// The problem.
    pub problem: Problem,
}

/// All of a call but its operands' contents.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Problem {
    /// A Gemm or a BatchedGemm.
    Dense(Product),
    /// A BsrAddmm. The product's `a` is the layout of the values, with `batch[1]` from one block to the next.
    Sparse(Product, Blocks),
    /// A CacheLookup.
    Lookup(Lookup),
}

/// The blocks of a sparse matrix. They are placed at random.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Blocks {
    /// The rows and columns of a block.
    pub shape: [u32; 2],
    /// How many are present.
    pub count: u32,
    /// The most in one block row, unless chance decides.
    pub longest_row: Option<u32>,
    /// Whether some block row names a column twice.
    pub repeats: bool,
}

/// A cache and the keys that are looked up in it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lookup {
    /// The number of sets.
    pub sets: u32,
    /// The ways of each.
    pub ways: u32,
    /// The number of keys.
    pub queries: u64,
    /// i32 or i64.
    pub key_type: DType,
    /// Elements from one key to the next.
    pub key_stride: i64,
    /// Elements from one result to the next.
    pub out_stride: i64,
    /// The tags' layout.
    pub tags: Layout,
    /// The share of ways that are occupied.
    pub fill: f64,
    /// The share of keys that are resident.
    pub hit_rate: f64,
    /// The leading share of keys that are skipped.
    pub invalid_rate: f64,
    /// Whether keys follow Zipf's law with exponent 1. If not, they are uniform.
    pub zipf: bool,
}

impl Lookup {
    /// The key that is skipped. It is negative, so that an embedding cache skips it too.
    pub const INVALID_INDEX: i64 = -2;

    /// A number that every key is below.
    pub fn key_limit(&self) -> usize {
        // Sets fill unevenly, so a full cache needs more keys than it has ways. Only even keys are resident.
        let offered = f64::from(self.sets * self.ways) * if self.fill < 1.0 { self.fill } else { 1.5 };
        2 * (offered as usize).clamp(1, i32::MAX as usize / 2)
    }
}

impl Problem {
    /// The op that a user would call.
    pub fn op(&self) -> OpId {
        match self {
            Self::Dense(product) if product.count() > 1 || product.is_indirect() => OpId::BATCHED_GEMM,
            Self::Dense(_) => OpId::GEMM,
            Self::Sparse(..) => OpId::BSR_ADDMM,
            Self::Lookup(_) => OpId::CACHE_LOOKUP,
        }
    }

    /// The columns that a workload file needs for this problem, with their values.
    pub fn columns(&self) -> Vec<(&'static str, String)> {
        columns::write(self)
    }
}

/// The columns, as `name=value`.
impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns: Vec<_> = self.columns().iter().map(|(name, value)| format!("{name}={value}")).collect();
        f.pad(&columns.join(" "))
    }
}

/// The rows of a workload file, as a program or a spreadsheet saved it. An error names the line and the cause.
pub fn parse(bytes: &[u8]) -> Result<Vec<Row>> {
    rows(bytes).map_err(|reason| Error::invalid("workload", reason))
}

/// Reads a file and [`parse`]s it.
pub fn read(path: &Path) -> Result<Vec<Row>> {
    let bytes = read_limited(path, MAX_FILE_BYTES).map_err(|error| error.to_string());
    let rows = bytes.and_then(|bytes| rows(&bytes));
    rows.map_err(|reason| Error::invalid("workload", format!("{}: {reason}", path.display())))
}

fn rows(bytes: &[u8]) -> Result<Vec<Row>, String> {
    if bytes.len() > MAX_FILE_BYTES {
        return Err(format!("it is larger than the limit of {} MiB", MAX_FILE_BYTES >> 20));
    }
    table::read(&encoding_rs::UTF_8.decode(bytes).0.replace("\r\n", "\n").replace('\r', "\n"))
}

/// A file's bytes, up to one more than `limit`.
pub(crate) fn read_limited(path: &Path, limit: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
