//! The miniature of an embedding cache. Its steps mean little alone, so each is checked by a trace through all of them.

use std::cell::RefCell;

use bytemuck::Zeroable;
use polygemm_core::{
    DType, Error, Result,
    ops::{
        Layout, NoStructure,
        cache::{Alarm, CacheArgs, CacheOperand, CacheProblem, CacheState, CacheStep},
        hash_key, size_tag,
    },
};

use super::{
    Checkable, Mistake, Prepare,
    operand::{Operand, Uploaded, resize},
};
use crate::{Driver, Gpu};

const SETS: usize = 5;
/// Room for three mentions of a key for every slot.
const CAPACITY: u32 = 2048;
const BAG: usize = 3;

/// A packed matrix.
fn matrix(dtype: DType, rows: usize, cols: usize, value: impl Fn(usize, usize) -> i64) -> Operand {
    let layout = Layout { row: cols as i64, col: 1, ..Layout::default() };
    let shape = [1, 1, rows as u64, cols as u64];
    Operand::new(dtype, shape, &layout).filled(|[.., row, col]| value(row as usize, col as usize) as f64)
}

fn column(dtype: DType, values: &[i64]) -> Operand {
    matrix(dtype, values.len(), 1, |row, _| values[row])
}

/// What a step does with its `data`.
enum Data {
    None,
    Takes(Operand),
    Gives(Operand),
}

/// A cache on the device, and the first mistake of its steps.
struct Trace<'a, D: Driver> {
    gpu: &'a Gpu<D>,
    problem: &'a CacheProblem,
    prepare: Prepare<'a, D, CacheProblem>,
    args: CacheArgs,
    mistake: RefCell<Mistake>,
}

impl<D: Driver> Trace<'_, D> {
    /// Runs a step, unless an earlier one has left a state that no kernel can be trusted with.
    fn step(&self, step: CacheStep, keys: &[i64], data: Data) -> Result<()> {
        if self.mistake.borrow().is_some() {
            return Ok(());
        }
        let problem = CacheProblem { step, ..*self.problem };
        let kernel = (self.prepare)(&problem, &NoStructure::NEW)?;
        let kernel = kernel.ok_or_else(|| Error::Unsupported(format!("it cannot be checked without {problem}")))?;
        let upload = |operand: &Operand| operand.upload(self.gpu);
        let bags = matches!(step, CacheStep::Pool | CacheStep::MapKeys);
        let offsets: Vec<_> = (0..=keys.len() as i64).step_by(BAG).collect();
        let keys = (!keys.is_empty()).then(|| upload(&column(DType::I64, keys))).transpose()?;
        let offsets = bags.then(|| upload(&column(DType::I32, &offsets))).transpose()?;
        let on_device = match &data {
            Data::None => None,
            Data::Takes(given) => Some(upload(given)?),
            Data::Gives(expected) => Some(upload(&expected.clone().filled(|_| 99.0))?),
        };
        let described = |held: &Option<Uploaded<D>>| held.as_ref().map_or(CacheOperand::zeroed(), |it| it.as_rows);
        let args = CacheArgs {
            keys: described(&keys),
            offsets: described(&offsets),
            data: described(&on_device),
            ..self.args
        };
        // SAFETY: the operands are those that the step uses, and outlive the wait.
        self.gpu.on_private_stream(|stream| unsafe { kernel.launch(self.gpu, stream, &args) })?;
        if let (Data::Gives(expected), Some(found)) = (data, on_device) {
            *self.mistake.borrow_mut() = expected.compare(self.gpu, &found)?.map(|it| format!("for {problem}, {it}"));
        }
        Ok(())
    }
}

/// For each slot, a key of its set that fills it first and one that replaces that. Within a set they ascend.
fn generations(ways: usize) -> [Vec<i64>; 2] {
    let of_set = |set| (0..).filter(move |&key| hash_key(key) % SETS as u64 == set as u64);
    [0, ways].map(|skipped| (0..SETS).flat_map(|set| of_set(set).skip(skipped).take(ways)).collect())
}

impl Checkable for CacheProblem {
    fn miniature(&self, _: bool) -> Self {
        Self { sets: SETS as u32, dim: resize(self.dim.into(), 32, false) as u32, capacity: CAPACITY, ..*self }
    }

    fn variety(&self) -> String {
        self.to_string()
    }

    fn solve<D: Driver>(&self, gpu: &Gpu<D>, prepare: Prepare<'_, D, Self>) -> Result<Option<Mistake>> {
        use CacheStep::*;
        let (ways, dim) = (self.ways as usize, self.dim as usize);
        let [old, new] = generations(ways);
        let length = *new.iter().max().unwrap_or(&0) as usize + 1;
        // The update negates the rows of the old keys.
        let first = |key: i64, col: usize| (key * 7 + col as i64) % 61 + 1;
        let latest = |key: i64, col| if old.contains(&key) { -first(key, col) } else { first(key, col) };
        let rows = |keys: &[i64]| matrix(self.dtype, keys.len(), dim, |row, col| latest(keys[row], col));
        let tags = |keys: &[i64]| matrix(DType::I64, SETS, ways, |set, way| keys[set * ways + way]);

        let table = matrix(self.dtype, length, dim, |row, col| first(row as i64, col)).upload(gpu)?;
        let features = matrix(DType::I64, 1, 2, |_, col| [1, length as i64 - 1][col]).upload(gpu)?;
        let state_bytes = CacheState::lay_out(self, length as u64, 0, 0).1 as usize;
        let (state, alarm) = (gpu.upload(&vec![0u8; state_bytes])?, gpu.upload(&[Alarm::zeroed()])?);
        let resident_rows = gpu.resident(self.slots() * self.row_bytes())?;
        let args = CacheArgs {
            size: size_tag::<CacheArgs>(),
            alarm: alarm.address(),
            state: CacheState::lay_out(self, length as u64, state.address(), resident_rows.address()).0,
            table: table.as_rows,
            features: features.as_rows,
            ..CacheArgs::zeroed()
        };
        let trace = Trace { gpu, problem: self, prepare, args, mistake: RefCell::default() };
        let slots: Vec<_> = (0..self.slots() as i64).collect();

        // Half of the old keys come by import, and the others by a prefetch.
        let half: Vec<_> =
            old.iter().enumerate().map(|(slot, &key)| if slot % ways < ways / 2 { key } else { -1 }).collect();
        trace.step(Import, &[], Data::Takes(tags(&half)))?;
        trace.step(Prefetch, &old.repeat(2), Data::None)?;
        trace.step(Export, &[], Data::Gives(tags(&old)))?;
        let twice = old.repeat(2);
        let updates = |row, col| if row < old.len() { 0 } else { latest(twice[row], col) };
        trace.step(Update, &twice, Data::Takes(matrix(self.dtype, twice.len(), dim, updates)))?;

        // Only the first set stays pinned. Once the old keys' protection has run out, the new ones take the others.
        trace.step(Pin, &old, Data::Gives(column(DType::I32, &slots)))?;
        trace.step(Unpin, &slots[ways..], Data::None)?;
        for keys in [vec![-1], vec![-1], new.repeat(3)] {
            trace.step(Prefetch, &keys, Data::None)?;
        }
        let mut found = slots.clone();
        found[..ways].fill(-1);
        trace.step(Find, &new, Data::Gives(column(DType::I32, &found)))?;

        let mixed: Vec<_> = old.iter().zip(&new).flat_map(|(&old, &new)| [old, new, old]).collect();
        trace.step(Gather, &mixed, Data::Gives(rows(&mixed)))?;
        let pooled = |bag: usize, col| mixed[bag * BAG..][..BAG].iter().map(|&key| latest(key, col)).sum();
        trace.step(Pool, &mixed, Data::Gives(matrix(self.dtype, mixed.len() / BAG, dim, pooled)))?;
        let indices = old.repeat(BAG);
        trace.step(MapKeys, &indices, Data::Gives(matrix(DType::I64, indices.len(), 1, |row, _| indices[row] + 1)))?;
        trace.step(Flush, &[], Data::None)?;
        let flushed = rows(&Vec::from_iter(0..length as i64)).compare(gpu, &table)?;
        Ok(Some(trace.mistake.take().or(flushed.map(|mistake| format!("in the table after a flush, {mistake}")))))
    }
}
