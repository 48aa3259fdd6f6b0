//! Validating a step of a cache, and lowering it.

use bytemuck::Zeroable;
use polygemm_core::{
    DType, Error, Result,
    ops::{
        NoStructure,
        cache::{Alarm, CacheArgs, CacheOperand, CacheProblem, CacheStep, MAX_CACHE_KEYS, Pooling},
        size_tag,
    },
};

use super::EmbeddingCache;
use crate::{
    Stream,
    call::{Lower, Step, Visitor},
    ops::{check_apart, lookup::single_vector},
    runtime::usage::Access,
    view::raw::{COLS, Origin, ROWS, Raw},
};

const INTEGERS: &[DType] = &[DType::I32, DType::I64];

/// One step of an [`EmbeddingCache`] with its operands. Run it through [`Call`](crate::Call).
#[must_use = "a step does nothing until it is run"]
pub struct CacheCall<'a> {
    pub(super) cache: &'a EmbeddingCache<'a>,
    pub(super) step: CacheStep,
    pub(super) pooling: Pooling,
    pub(super) keys: Option<Raw<'a>>,
    pub(super) data: Option<Raw<'a>>,
    pub(super) offsets: Option<Raw<'a>>,
    pub(super) features: Option<Raw<'a>>,
}

impl EmbeddingCache<'_> {
    pub(super) fn call(&self, step: CacheStep) -> CacheCall<'_> {
        CacheCall { cache: self, step, pooling: Pooling::Sum, keys: None, data: None, offsets: None, features: None }
    }
}

/// A view as it is, with a single column counted as contiguous.
fn operand(view: &Raw<'_>) -> CacheOperand {
    let (bytes, col) = (view.dtype.size() as i64, if view.shape[COLS] == 1 { 1 } else { view.strides[COLS] as i64 });
    CacheOperand {
        address: view.pointer as u64,
        len: view.shape[ROWS] as u64,
        row: view.strides[ROWS] as i64 * bytes,
        col: col * bytes,
        bytes: bytes as u64,
    }
}

/// A view that is a vector of `len` elements, or of any number up to the limit.
fn vector(name: &'static str, view: &Raw<'_>, types: &[DType], len: Option<u64>) -> Result<CacheOperand> {
    view.check_type(name, types)?;
    let len = len.unwrap_or((view.shape[ROWS] * view.shape[COLS]) as u64);
    let stride = single_vector(name, view, len as usize)?;
    if len > MAX_CACHE_KEYS {
        return Err(Error::invalid(name, format!("it has {len} elements, and a step takes at most {MAX_CACHE_KEYS}")));
    }
    Ok(CacheOperand { len, row: stride * view.dtype.size() as i64, ..operand(view) })
}

/// A view that is one matrix of the given shape.
fn matrix(name: &'static str, view: &Raw<'_>, types: &[DType], rows: u64, cols: u32) -> Result<CacheOperand> {
    view.check_type(name, types)?;
    let shape = [1, 1, rows as usize, cols as usize];
    if view.shape == shape { Ok(operand(view)) } else { Err(view.wrong_shape(name, shape)) }
}

impl<'a> CacheCall<'a> {
    pub(super) fn keys(self, keys: Raw<'a>) -> Self {
        Self { keys: Some(keys), ..self }
    }

    pub(super) fn data(self, data: Raw<'a>) -> Self {
        Self { data: Some(data), ..self }
    }

    /// What the step calls its keys and its data, and how it uses the data, the cache and the table.
    const fn roles(&self) -> (&'static str, &'static str, [Access; 3]) {
        use Access::{Read, Write};
        match self.step {
            CacheStep::MapKeys => ("indices", "keys", [Write, Read, Read]),
            CacheStep::Prefetch | CacheStep::Update | CacheStep::Flush => ("keys", "rows", [Read, Write, Write]),
            CacheStep::Find => ("keys", "slots", [Write, Read, Read]),
            CacheStep::Gather | CacheStep::Pool => ("keys", "out", [Write, Read, Read]),
            CacheStep::Pin => ("keys", "slots", [Write, Write, Read]),
            CacheStep::Unpin => ("slots", "", [Read, Write, Read]),
            CacheStep::Import => ("", "tags", [Read, Write, Read]),
            CacheStep::Export => ("", "tags", [Write, Read, Read]),
        }
    }

    /// Refuses operands on other devices, and a written one that overlaps another.
    fn check_places(&self, stream: &Stream) -> Result<()> {
        let (keys_name, data_name, [data_access, _, table_access]) = self.roles();
        let table = Raw { origin: Origin::Foreign(self.cache.device()), ..self.cache.table };
        table.check_device("cache", stream.device())?;
        let views = [
            (keys_name, &self.keys),
            (data_name, &self.data),
            ("offsets", &self.offsets),
            ("features", &self.features),
        ];
        for (name, view) in views.into_iter().filter_map(|(name, view)| Some((name, view.as_ref()?))) {
            view.check_device(name, stream.device())?;
            let is_output = name == data_name && data_access == Access::Write;
            if is_output || table_access == Access::Write {
                check_apart((name, view), ("table", &table))?;
            }
            if let Some(data) = self.data.as_ref().filter(|_| !is_output && data_access == Access::Write) {
                check_apart((data_name, data), (name, view))?;
            }
        }
        Ok(())
    }

    /// The arguments, once types and shapes are checked.
    fn args(&self) -> Result<CacheArgs> {
        let (keys_name, data_name, _) = self.roles();
        let CacheProblem { dtype, sets, ways, dim, .. } = self.cache.problem;
        let mut args = CacheArgs {
            size: size_tag::<CacheArgs>(),
            pooling: self.pooling as u32,
            alarm: self.cache.watch.alarm.as_ptr() as u64,
            state: self.cache.addresses,
            table: operand(&self.cache.table),
            ..CacheArgs::zeroed()
        };
        if let Some(keys) = &self.keys {
            args.keys = vector(keys_name, keys, INTEGERS, None)?;
        }
        if let Some(offsets) = &self.offsets {
            args.offsets = vector("offsets", offsets, INTEGERS, None)?;
            if args.offsets.len == 0 {
                return Err(Error::invalid("offsets", "it is empty, but needs one element more than there are bags"));
            }
        }
        let (count, bags) = (args.keys.len, args.offsets.len.saturating_sub(1));
        if let Some(features) = &self.features {
            let rows = features.shape[ROWS] as u64;
            args.features = matrix("features", features, &[DType::I64], rows, 2)?;
            if !(1..=MAX_CACHE_KEYS).contains(&rows) || bags % rows != 0 {
                return Err(Error::invalid("offsets", format!("{bags} bags do not divide among {rows} features")));
            }
        }
        if let Some(data) = &self.data {
            args.data = match self.step {
                CacheStep::MapKeys => vector(data_name, data, &[DType::I64], Some(count)),
                CacheStep::Find | CacheStep::Pin => vector(data_name, data, &[DType::I32], Some(count)),
                CacheStep::Pool => matrix(data_name, data, &[dtype, DType::F32], bags, dim),
                CacheStep::Import | CacheStep::Export => matrix(data_name, data, &[DType::I64], sets.into(), ways),
                _ => matrix(data_name, data, &[dtype], count, dim),
            }?;
        }
        Ok(args)
    }
}

impl Lower for CacheCall<'_> {
    fn lower<V: Visitor>(&self, stream: &Stream, visitor: V) -> Result<V::Output> {
        let Self { cache, step, .. } = *self;
        let mut args = self.args()?;
        self.check_places(stream)?;
        // An empty prefetch still ends the protection of an earlier one.
        if self.data.is_some() && args.data.len == 0 {
            return visitor.nothing();
        }
        // A device that finishes before it returns gets an alarm of the call's own, which no other thread can take.
        let mut alarm = Alarm::zeroed();
        if !stream.queue.link.is_asynchronous() && stream.device().has_host_memory() {
            args.alarm = &raw mut alarm as u64;
        }

        let [data_access, cache_access, table_access] = self.roles().2;

        let uses = &[
            (self.keys.as_ref().and_then(Raw::allocation), Access::Read),
            (self.offsets.as_ref().and_then(Raw::allocation), Access::Read),
            (self.features.as_ref().and_then(Raw::allocation), Access::Read),
            (self.data.as_ref().and_then(Raw::allocation), data_access),
            (Some(&cache.state.allocation), cache_access),
            (Some(&cache.rows.allocation), cache_access),
            (cache.table_allocation(), table_access),
            (Some(&cache.watch.alarm.allocation), Access::Read),
        ];
        let problem = &CacheProblem { step, capacity: (args.keys.len as u32).next_power_of_two(), ..cache.problem };
        let (structure, plans) = (&NoStructure::NEW, &stream.device.0.plans);
        let step = Step { problem, structure, structure_id: 0, args: &args, uses, more_uses: &[], plans };
        let output = visitor.step(stream, &step)?;
        cache.watch.report(alarm).map(|()| output)
    }
}
