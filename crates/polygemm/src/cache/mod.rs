//! The embedding cache: its state and its life. Its steps are in `steps`.

mod alarm;
mod call;
mod steps;

use std::{any::Any, fmt, mem::offset_of, sync::Arc};

pub(crate) use alarm::Alarms;
use alarm::Watch;
pub use call::CacheCall;
use polygemm_core::{
    DType, Element, Error, Result, environment,
    ops::{
        MAX_WAYS,
        cache::{CacheHeader, CacheProblem, CacheState, CacheStats, CacheStep, MAX_CACHE_DIM, MAX_TABLE_ROWS, Policy},
        size_tag,
    },
};

use crate::{
    Buffer, Call, Device, MatMut, MatRef, Stream,
    runtime::usage::Allocation,
    view::raw::{COLS, Origin, ROWS, Raw},
};

/// The geometry and the policy of an [`EmbeddingCache`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheConfig {
    /// At least 1. `sets * ways` is the number of rows that the cache holds, and is below 2^31.
    pub sets: usize,
    /// From 1 to 128.
    pub ways: usize,
    /// Which row a full set gives up.
    pub policy: Policy,
}

impl CacheConfig {
    /// That many sets of 32 ways, under LRU.
    pub const fn new(sets: usize) -> Self {
        Self { sets, ways: 32, policy: Policy::Lru }
    }

    /// The same with another number of ways.
    pub const fn ways(self, ways: usize) -> Self {
        Self { ways, ..self }
    }

    /// The same with another policy.
    pub const fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }
}

/// A buffer of any element type.
trait AnyBuffer: Any + Send + Sync {
    fn allocation(&self) -> &Arc<Allocation>;
}

impl<T: Element> AnyBuffer for Buffer<T> {
    fn allocation(&self) -> &Arc<Allocation> {
        &self.allocation
    }
}

/// What keeps the table alive.
enum Holder<'t> {
    Lender(Option<&'t Arc<Allocation>>),
    Cache(Box<dyn AnyBuffer>),
}

/// A set-associative cache of the rows of a table, with FBGEMM's sets and slots.
///
/// A key is a row number of the table, and a negative key is skipped. Each step gives a [`CacheCall`] to run on a
/// stream. None waits for the device, and all can be captured in a graph. Steps take effect in the order in which they
/// are run, on whichever streams, while those streams' other work overlaps them.
///
/// A key past the table is an [`Error::Index`]: at once on the CPU, and on a GPU from the next
/// [`Stream::synchronize`], [`Stream::download`] or [`stats`](Self::stats). Its call changes nothing in the cache or
/// the table. Dropping the cache writes its dirty rows back.
///
/// ```
/// use polygemm::{CacheConfig, Call, Device, EmbeddingCache, MatMut, MatRef};
///
/// let stream = Device::from_env()?.stream();
/// let mut table = stream.pinned::<f32>(1000 * 2)?;
/// let (keys, mut rows) = (stream.upload(&[7i64, 900])?, stream.upload(&[1.0f32, 2.0, 3.0, 4.0])?);
/// let keys = MatRef::new(&keys, [2])?;
///
/// let mut cache = EmbeddingCache::new(&stream, MatMut::new(&mut table, [1000, 2])?, CacheConfig::new(4))?;
/// cache.prefetch(keys).run(&stream)?;
/// cache.update(keys, MatRef::new(&rows, [2, 2])?).run(&stream)?;
/// cache.gather(keys, MatMut::new(&mut rows, [2, 2])?).run(&stream)?;
/// assert_eq!(cache.stats(&stream)?.loads, 2);
/// drop(cache);
/// assert_eq!(table.host()?[14..16], [1.0, 2.0]);
/// # Ok::<(), polygemm::Error>(())
/// ```
pub struct EmbeddingCache<'t> {
    /// What all steps' problems have in common.
    problem: CacheProblem,
    addresses: CacheState,
    state: Buffer<u8>,
    rows: Buffer<u8>,
    watch: Arc<Watch>,
    /// The table's layout. Its origin means nothing, since `holder` stands for that.
    table: Raw<'static>,
    holder: Holder<'t>,
    /// Whether an update has ever been run or recorded, so that there may be something to write back.
    written: bool,
}

impl EmbeddingCache<'static> {
    /// An empty cache that owns its table: a buffer, pinned or not, of rows of `dim` elements.
    pub fn owning<T: Element>(stream: &Stream, mut table: Buffer<T>, dim: usize, config: CacheConfig) -> Result<Self> {
        let rows = table.len() / dim.max(1);
        let layout = checked_table(stream, &MatMut::new(&mut table, [rows, dim])?.raw)?;
        Self::over(stream, layout, Holder::Cache(Box::new(table)), config)
    }

    /// As [`new`](Self::new), for a table that something else owns and that no lifetime describes.
    ///
    /// # Safety
    ///
    /// The table outlives the cache and the graphs that hold its steps. Nothing else uses it while a step runs.
    pub unsafe fn foreign(stream: &Stream, table: MatMut<'_>, config: CacheConfig) -> Result<Self> {
        Self::over(stream, checked_table(stream, &table.raw)?, Holder::Lender(None), config)
    }
}

/// The layout of a table that a cache on `stream` can serve.
fn checked_table(stream: &Stream, table: &Raw<'_>) -> Result<Raw<'static>> {
    table.check_type("table", &[DType::F32, DType::F16, DType::Bf16])?;
    table.check_device("table", stream.device())?;
    let Raw { dtype, pointer, shape: shape @ [outer, inner, rows, dim], strides, .. } = *table;
    if [outer, inner] != [1, 1] || rows as u64 > MAX_TABLE_ROWS || !(1..=MAX_CACHE_DIM as usize).contains(&dim) {
        let rule = format!("[rows, dim] with at most {MAX_TABLE_ROWS} rows of 1 to {MAX_CACHE_DIM} elements");
        return Err(Error::invalid("table", format!("shape {:?} is not {rule}", table.trimmed_shape())));
    }
    if rows > 0 && dim > 1 && strides[COLS] != 1 {
        return Err(Error::invalid("table", format!("its rows must be contiguous, but have stride {}", strides[COLS])));
    }
    Ok(Raw { origin: Origin::Host, dtype, pointer, shape, strides })
}

impl<'t> EmbeddingCache<'t> {
    /// An empty cache of a `[rows, dim]` table of f32, f16 or bf16 whose rows are contiguous.
    ///
    /// The table may be in a buffer, pinned or not, or on the CPU in any slice.
    pub fn new<T>(stream: &Stream, table: MatMut<'t, T>, config: CacheConfig) -> Result<Self> {
        Self::over(stream, checked_table(stream, &table.raw)?, Holder::Lender(table.raw.allocation()), config)
    }

    fn over(stream: &Stream, table: Raw<'static>, holder: Holder<'t>, config: CacheConfig) -> Result<Self> {
        let CacheConfig { sets, ways, policy } = config;
        if !(1..=MAX_WAYS as usize).contains(&ways) {
            return Err(Error::invalid("ways", format!("{ways} is not from 1 to {MAX_WAYS}")));
        }
        if !(1..1 << 31).contains(&sets.saturating_mul(ways)) {
            return Err(Error::invalid("sets", format!("{sets} sets of {ways} ways are not from 1 to 2^31 - 1 ways")));
        }
        let problem = CacheProblem {
            size: size_tag::<CacheProblem>(),
            step: CacheStep::Flush,
            policy,
            dtype: table.dtype,
            sets: sets as u32,
            ways: ways as u32,
            dim: table.shape[COLS] as u32,
            capacity: 1,
        };
        let table_rows = table.shape[ROWS];
        let rows = stream.zeros::<u8>(problem.slots() * problem.row_bytes())?;
        let lay_out =
            |start: *mut u8| CacheState::lay_out(&problem, table_rows as u64, start as u64, rows.as_ptr() as u64);
        let state = stream.zeros(lay_out(std::ptr::null_mut()).1 as usize)?;
        let (addresses, watch) = (lay_out(state.as_ptr()).0, Watch::new(stream, table_rows, problem.slots())?);
        Ok(Self { problem, addresses, state, rows, watch, table, holder, written: false })
    }

    /// The device.
    pub fn device(&self) -> &Device {
        self.state.device()
    }

    /// The geometry and the policy.
    pub fn config(&self) -> CacheConfig {
        CacheConfig { sets: self.problem.sets as usize, ways: self.problem.ways as usize, policy: self.problem.policy }
    }

    /// The type of the rows.
    pub fn dtype(&self) -> DType {
        self.problem.dtype
    }

    /// The elements of a row.
    pub fn dim(&self) -> usize {
        self.problem.dim as usize
    }

    /// The bytes that the cache keeps beside its rows: 14 a way, and under LFU 8 more a way and a table row.
    pub fn state_bytes(&self) -> usize {
        self.state.len()
    }

    /// The table of a cache that [owns](Self::owning) one of `T`. It holds every update after a [`flush`](Self::flush).
    pub fn table<T: Element>(&self) -> Option<&Buffer<T>> {
        let Holder::Cache(table) = &self.holder else { return None };
        (&**table as &dyn Any).downcast_ref()
    }

    /// The cached rows, as `[sets * ways, dim]`, for kernels of one's own that take slots from [`lookup`](Self::lookup).
    pub fn rows(&self) -> MatRef<'_> {
        let (shape, strides) = ([self.problem.slots(), self.dim()], [self.dim() as isize, 1]);
        MatRef::typed(self.dtype(), &self.rows, 0, shape, strides).expect("the buffer was sized for this shape")
    }

    /// Waits for the steps that have been run, and gives the counters.
    pub fn stats(&self, stream: &Stream) -> Result<CacheStats> {
        let mut stats = CacheStats::default();
        stream.read(&self.state, offset_of!(CacheHeader, stats), bytemuck::bytes_of_mut(&mut stats))?;
        self.watch.take().map(|()| stats)
    }

    /// Flushes the cache, and starts it afresh with the rows that FBGEMM's i64 `[sets, ways]` tags name.
    ///
    /// The rows come from the table; pins, counts and counters are reset. This waits for the device. If a tag is
    /// outside the table, in a wrong set or repeated, that is the error, and the cache is left empty.
    pub fn import_tags<T>(&mut self, stream: &Stream, tags: MatRef<'_, T>) -> Result<()> {
        self.call(CacheStep::Import).data(tags.raw).plan(stream)?;
        self.flush().run(stream)?;
        stream.synchronize()?;
        stream.fill(&mut self.state, 0)?;
        let imported = self.call(CacheStep::Import).data(tags.raw).run(stream).and_then(|()| stream.synchronize());
        imported.or_else(|error| stream.fill(&mut self.state, 0).and(Err(error)))
    }

    fn table_allocation(&self) -> Option<&Arc<Allocation>> {
        match &self.holder {
            Holder::Lender(allocation) => *allocation,
            Holder::Cache(table) => Some(table.allocation()),
        }
    }

    fn close(&mut self) -> Result<()> {
        let stream = self.device().stream();
        if self.written {
            self.flush().run(&stream)?;
        }
        // A graph can replay steps after this. With no row resident, its updates go straight to the table.
        if Arc::strong_count(&self.state.allocation) > 1 {
            stream.fill(&mut self.state, 0)?;
            stream.write(&mut self.state, offset_of!(CacheHeader, closed), &1u32.to_ne_bytes())?;
        }
        // The table may be memory that is freed as soon as this returns.
        self.state.allocation.settle()?;
        self.watch.take()
    }
}

impl Drop for EmbeddingCache<'_> {
    fn drop(&mut self) {
        self.close().unwrap_or_else(|error| environment::warn(format_args!("while dropping a cache: {error}")));
    }
}

impl fmt::Debug for EmbeddingCache<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let CacheProblem { sets, ways, policy, dtype, .. } = self.problem;
        write!(
            f,
            "{policy:?} cache of {sets} x {ways} rows of {dtype} {:?} on {}",
            self.table.trimmed_shape(),
            self.device()
        )
    }
}
