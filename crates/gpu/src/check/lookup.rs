//! The miniature of a lookup.

use std::ptr;

use polygemm_core::{
    DType, Result,
    ops::{LookupArgs, LookupProblem, NoStructure, hash_key, size_tag},
};

use super::{
    Checkable, Mistake, Prepare,
    operand::{Operand, resize, restride, restride_matrix},
};
use crate::{Driver, Gpu};

const KEYS: u64 = 2048;
const INVALID: i64 = 7;

impl Checkable for LookupProblem {
    fn miniature(&self, stretched: bool) -> Self {
        let capacity = if stretched { KEYS } else { self.capacity.min(KEYS) };
        let mut new = Self { sets: resize(self.sets.into(), 32, false) as u32, capacity, ..*self };
        // A single result may have no stride to the next.
        new.out_stride += i64::from(self.out_stride == 0);
        restride([(&mut new.key_stride, capacity)]);
        restride([(&mut new.out_stride, capacity)]);
        restride_matrix(&mut new.tags, [1, 1, new.sets.into(), new.ways.into()]);
        new
    }

    fn variety(&self) -> String {
        format!("{} {} {} {}", self.key_type, self.ways, self.sets == 1, self.is_packed())
    }

    fn solve<D: Driver>(&self, gpu: &Gpu<D>, prepare: Prepare<'_, D, Self>) -> Result<Option<Mistake>> {
        let Some(kernel) = prepare(self, &NoStructure::NEW)? else { return Ok(None) };
        let (sets, ways) = (u64::from(self.sets), u64::from(self.ways));
        let count = self.capacity - self.capacity / 50;
        let keys = Operand::vector(self.key_type, count, self.key_stride).filled(|[.., i]| i as f64 - 3.0);
        let key = |i| keys.get([0, 0, 0, i]) as i64;
        let set_of = |key| hash_key(key) % sets;
        let mut tags = Operand::new(DType::I64, [1, 1, sets, ways], &self.tags).filled(|_| -1.0);
        for i in (0..count).step_by(2) {
            tags.set([0, 0, set_of(key(i)), i / 2 % ways], key(i) as f64);
        }

        let (before, mut misses) = (Operand::vector(DType::I32, count, self.out_stride), 0.0);
        let expected = before.clone().filled(|[.., i]| {
            let (key, set) = (key(i), set_of(key(i)));
            let way = (0..ways).find(|&way| key != INVALID && key != -1 && tags.get([0, 0, set, way]) == key as f64);
            misses += f64::from(way.is_none() && key != INVALID);
            way.map_or(-1.0, |way| (set * ways + way) as f64)
        });
        let counter = |value| Operand::vector(DType::I64, 1, 1).filled(|_| value);

        let (keys, tags, out) = (keys.upload(gpu)?, tags.upload(gpu)?, before.upload(gpu)?);
        let counted = counter(0.0).upload(gpu)?;
        let args = LookupArgs {
            size: size_tag::<LookupArgs>(),
            count,
            invalid_index: INVALID,
            keys: keys.argument,
            tags: tags.argument.cast(),
            out: out.argument.cast(),
            misses: counted.argument.cast(),
            limit: ptr::null(),
        };
        // SAFETY: the operands fit the problem, and outlive the wait.
        gpu.on_private_stream(|stream| unsafe { kernel.launch(gpu, stream, &args) })?;
        let mistake = expected.compare(gpu, &out)?.or(counter(misses).compare(gpu, &counted)?);
        Ok(Some(mistake.map(|mistake| format!("for {self}, {mistake}"))))
    }
}
