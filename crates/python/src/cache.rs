//! `EmbeddingCache`.

use parking_lot::RwLock;
use polygemm::{CacheConfig, CacheStats, Call, DType, Pooling};
use pyo3::{
    prelude::*,
    types::{IntoPyDict, PyCapsule, PyDict},
};

use crate::{
    array::Array,
    error::{Raise, bad_value},
    kind::Kind,
    target::Operands,
};

type Object<'py> = Bound<'py, PyAny>;

/// A set-associative cache of the rows of a float32, float16 or bfloat16 `table` of shape `[rows, dim]`.
///
/// It holds `sets * ways` rows, and evicts by the `policy` "lru" or "lfu". It lives on the table's device; for a pinned
/// PyTorch tensor on `device`, which is the current GPU by default. Keys are int32 or int64 vectors of row numbers, and
/// a negative one is skipped. A key past the table is a `ValueError`: at once on the CPU, and on a GPU from the next
/// `flush`, `stats` or `synchronize`. Deleting the cache writes its dirty rows back.
#[pyclass(frozen, module = "polygemm")]
pub(crate) struct EmbeddingCache {
    /// Declared first, because dropping it writes to the table. It is locked only without the GIL.
    cache: RwLock<polygemm::EmbeddingCache<'static>>,
    dtype: DType,
    dim: usize,
    config: CacheConfig,
    /// An array on the cache's device, which leads the calls that have no operand.
    anchor: Py<PyAny>,
    _table: (Py<PyAny>, Option<Py<PyCapsule>>),
}

impl EmbeddingCache {
    fn own_operands<'py>(&self, py: Python<'py>) -> PyResult<Operands<'py>> {
        Operands::led_by("cache", self.anchor.bind(py))
    }
}

/// The number of elements of a vector.
fn len(vector: &Array<'_>) -> PyResult<usize> {
    match *vector.axes() {
        [len] => Ok(len),
        ref axes => Err(bad_value(vector.name, format_args!("has shape {axes:?}, but must be a vector"))),
    }
}

#[pymethods]
impl EmbeddingCache {
    #[new]
    #[pyo3(signature = (table, sets, ways=32, policy="lru", *, device=None))]
    fn new(table: &Object<'_>, sets: i64, ways: i64, policy: &str, device: Option<&Object<'_>>) -> PyResult<Self> {
        let size = |name, size: i64| size.try_into().map_err(|_| bad_value(name, format_args!("is negative: {size}")));
        let config = CacheConfig::new(size("sets", sets)?).ways(size("ways", ways)?).policy(policy.parse().raise()?);
        let library = Kind::of("table", table)?.library.bind(table.py());
        let (table, anchor): (Object<'_>, Object<'_>) = library.call_method1("cached", (table, device))?.extract()?;
        let (operands, table) =
            (Operands::led_by("table", &anchor)?, Operands::led_by("table", &table)?.lead.writable()?);
        table.check_axes(2)?;
        let view = table.view(&operands.target)?;
        // SAFETY: the table is held for as long as the cache, and is on its device or pinned.
        let cache =
            operands.finish(&[], None, |stream| unsafe { polygemm::EmbeddingCache::foreign(stream, view, config) })?;
        Ok(Self {
            dtype: cache.dtype(),
            dim: cache.dim(),
            config,
            cache: RwLock::new(cache),
            anchor: anchor.unbind(),
            _table: (table.object.unbind(), table.capsule.map(Bound::unbind)),
        })
    }

    /// Turns the `indices` of a batch of several features into the int64 keys of the table that holds all their rows.
    ///
    /// `features` is int64 `[count, 2]`: the table row of a feature's index 0, negative if the feature is not cached,
    /// and its number of rows. `offsets` says where each bag starts, and then where the last one ends; the features own
    /// equally many bags, in order. A negative index and one of an uncached feature give -1.
    #[pyo3(signature = (indices, offsets, features, *, out=None))]
    fn map_keys<'py>(
        &self,
        indices: &Object<'py>,
        offsets: &Object<'py>,
        features: &Object<'py>,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let operands = Operands::led_by("indices", indices)?;
        let (offsets, features) = (operands.array("offsets", offsets)?, operands.array("features", features)?);
        let (target, out) = (&*operands.target, operands.output(out, &[len(&operands.lead)?], DType::I64)?);
        let views = (operands.lead.view(target)?, offsets.view(target)?, features.view(target)?, out.view(target)?);
        operands.finish(&[Some(&offsets), Some(&features)], Some(&out), |stream| {
            self.cache.read().map_keys(views.0, views.1, views.2, views.3).run(stream)
        })?;
        Ok(out.object)
    }

    /// Makes the keys resident as far as their sets have room, and protects them until the second following prefetch.
    fn prefetch(&self, keys: &Object<'_>) -> PyResult<()> {
        let operands = Operands::led_by("keys", keys)?;
        let keys = operands.lead.view(&operands.target)?;
        operands.finish(&[], None, |stream| self.cache.write().prefetch(keys).run(stream))
    }

    /// Each key's slot, `set * ways + way`, as int32; -1 if the key is skipped or not resident.
    #[pyo3(signature = (keys, out=None))]
    fn lookup<'py>(&self, keys: &Object<'py>, out: Option<&Object<'py>>) -> PyResult<Object<'py>> {
        let operands = Operands::led_by("keys", keys)?;
        let out = operands.output(out, operands.lead.axes(), DType::I32)?;
        let (keys, slots) = (operands.lead.view(&operands.target)?, out.view(&operands.target)?);
        operands.finish(&[], Some(&out), |stream| self.cache.read().lookup(keys, slots).run(stream))?;
        Ok(out.object)
    }

    /// The latest value of each key's row, resident or not; zeros for a skipped key.
    #[pyo3(signature = (keys, out=None))]
    fn gather<'py>(&self, keys: &Object<'py>, out: Option<&Object<'py>>) -> PyResult<Object<'py>> {
        let operands = Operands::led_by("keys", keys)?;
        let out = operands.output(out, &[len(&operands.lead)?, self.dim], self.dtype)?;
        let (keys, rows) = (operands.lead.view(&operands.target)?, out.view(&operands.target)?);
        operands.finish(&[], Some(&out), |stream| self.cache.read().gather(keys, rows).run(stream))?;
        Ok(out.object)
    }

    /// Gathers each bag of keys, and pools it into one row by the `mode` "sum" or "mean". Skipped keys do not count.
    ///
    /// `offsets` says where each bag starts, and then where the last one ends. `out` may be float32.
    #[pyo3(signature = (keys, offsets, mode="sum", *, out=None))]
    fn pool<'py>(
        &self,
        keys: &Object<'py>,
        offsets: &Object<'py>,
        mode: &str,
        out: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let pooling = match mode {
            "sum" => Pooling::Sum,
            "mean" => Pooling::Mean,
            _ => return Err(bad_value("mode", format_args!("is {mode:?}, not \"sum\" or \"mean\""))),
        };
        let operands = Operands::led_by("keys", keys)?;
        let (target, offsets) = (&*operands.target, operands.array("offsets", offsets)?);
        let out = operands.output(out, &[len(&offsets)?.saturating_sub(1), self.dim], self.dtype)?;
        let (keys, bounds, rows) = (operands.lead.view(target)?, offsets.view(target)?, out.view(target)?);
        operands.finish(&[Some(&offsets)], Some(&out), |stream| {
            self.cache.read().pool(keys, bounds, pooling, rows).run(stream)
        })?;
        Ok(out.object)
    }

    /// Overwrites each key's row, resident or not. Of repeated keys the last wins.
    fn update(&self, keys: &Object<'_>, rows: &Object<'_>) -> PyResult<()> {
        let operands = Operands::led_by("keys", keys)?;
        let rows = operands.array("rows", rows)?;
        let (keys, values) = (operands.lead.view(&operands.target)?, rows.view(&operands.target)?);
        operands.finish(&[Some(&rows)], None, |stream| self.cache.write().update(keys, values).run(stream))
    }

    /// Writes every dirty row to the table, and waits for that unless a graph is being captured.
    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.own_operands(py)?.finish(&[], None, |stream| {
            self.cache.write().flush().run(stream)?;
            if stream.is_capturing()? { Ok(()) } else { stream.synchronize() }
        })
    }

    /// As `lookup`, and keeps the rows that it finds from eviction until the result is passed to `unpin`.
    fn pin<'py>(&self, keys: &Object<'py>) -> PyResult<Object<'py>> {
        let operands = Operands::led_by("keys", keys)?;
        let out = operands.output(None, operands.lead.axes(), DType::I32)?;
        let (keys, slots) = (operands.lead.view(&operands.target)?, out.view(&operands.target)?);
        operands.finish(&[], Some(&out), |stream| self.cache.write().pin(keys, slots).run(stream))?;
        Ok(out.object)
    }

    /// Undoes the `pin` that gave these slots. Pins nest.
    fn unpin(&self, slots: &Object<'_>) -> PyResult<()> {
        let operands = Operands::led_by("slots", slots)?;
        let slots = operands.lead.view(&operands.target)?;
        operands.finish(&[], None, |stream| self.cache.write().unpin(slots).run(stream))
    }

    /// The resident keys, as FBGEMM's int64 `[sets, ways]` state with -1 in an empty way.
    fn export_tags<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let operands = self.own_operands(py)?;
        let out = operands.output(None, &[self.config.sets, self.config.ways], DType::I64)?;
        let tags = out.view(&operands.target)?;
        operands.finish(&[], Some(&out), |stream| self.cache.read().export_tags(tags).run(stream))?;
        Ok(out.object)
    }

    /// Flushes the cache, and starts it afresh with the table's rows that FBGEMM's state names.
    fn import_tags(&self, tags: &Object<'_>) -> PyResult<()> {
        let operands = Operands::led_by("tags", tags)?;
        let tags = operands.lead.view(&operands.target)?;
        operands.finish(&[], None, |stream| self.cache.write().import_tags(stream, tags))
    }

    /// Waits for the steps that have been queued, and raises the error of a bad key among them.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        self.stats(py).map(drop)
    }

    /// Waits as `synchronize` does, and gives the counters by name. Only a prefetch counts hits and misses.
    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let stats = self.own_operands(py)?.finish(&[], None, |stream| self.cache.read().stats(stream))?;
        macro_rules! by_name {
            ($($field:ident),*) => {{
                let CacheStats { $($field),* } = stats;
                [$((stringify!($field), $field)),*]
            }};
        }
        by_name!(prefetches, hits, misses, loads, conflicts, evictions, write_backs, out_of_range).into_py_dict(py)
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        py.detach(|| format!("<{:?}>", self.cache.read()))
    }
}

impl Drop for EmbeddingCache {
    /// The library cannot see the replays of a graph that the caller captured, so their stream is waited for first.
    fn drop(&mut self) {
        Python::try_attach(|py| {
            // An exception may be on its way up, and calling into Python would lose it.
            let pending = PyErr::take(py);
            // Whatever fails here, the cache's own drop still writes back and warns.
            let _ = self.own_operands(py).map(|operands| operands.target.stream.record()?.synchronize());
            pending.into_iter().for_each(|error| error.restore(py));
        });
    }
}
