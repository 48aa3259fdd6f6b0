//! A recorded trace, on which the cache must hit nearly as often as the recording one did.

use polygemm::{CacheConfig, Call, EmbeddingCache, MatMut, MatRef, f16};

use super::model::Model;
use crate::{Check, Fault, Profile, Session, check::require};

/// The most ways of a trace's cache, in all.
pub(crate) const MOST_WAYS: usize = 1 << 24;
/// The most rows of its table.
pub(crate) const KEY_LIMIT: i64 = 1 << 28;
/// The percentage of the recorded hits that the cache must reach.
const ENOUGH: i128 = 99;

pub(crate) struct TraceCheck {
    pub(crate) config: CacheConfig,
    /// The keys of all steps, `count` to a step, each below [`KEY_LIMIT`].
    pub(crate) keys: Vec<i64>,
    pub(crate) count: usize,
    /// How many keys were resident before their step.
    pub(crate) hits: i128,
}

impl TraceCheck {
    fn rows(&self) -> usize {
        self.keys.iter().fold(0, |rows, &key| rows.max(key + 1)) as usize
    }
}

impl Check for TraceCheck {
    fn profile(&self) -> Profile {
        let (count, CacheConfig { sets, ways, .. }) = (self.keys.len(), self.config);
        // A row comes with its count of uses, a key with its result, and a way with its tag and state.
        let bytes = (10 * self.rows() + 12 * count + 32 * sets * ways) as u64;
        Profile { op: "cache_trace", work: (count * ways) as u64, bytes, ..Profile::default() }
    }

    fn run(&self, session: &mut Session<'_>) -> Result<(), Fault> {
        let (stream, count) = (session.stream, self.count);
        let table = stream.zeros::<f16>(self.rows()).map_err(Fault::from_allocating)?;
        let mut cache = EmbeddingCache::owning(stream, table, 1, self.config).map_err(Fault::from_allocating)?;
        let (keys, mut slots) = (stream.upload(&self.keys)?, stream.zeros::<i32>(self.keys.len())?);
        let (mut model, mut expected) = (Model::new(self.config), Vec::new());
        for first in (0..self.keys.len()).step_by(count.max(1)) {
            let (step, batch) = (MatRef::strided(&keys, first, [count], [1])?, &self.keys[first..][..count]);
            cache
                .lookup(step, MatMut::strided(&mut slots, first, [count], [1])?)
                .run(stream)
                .map_err(Fault::from_planning)?;
            cache.prefetch(step).run(stream).map_err(Fault::from_planning)?;
            expected.extend(model.lookup(batch));
            model.prefetch(batch);
        }
        let slots = stream.download(&slots)?;
        let (hits, recorded) = (slots.iter().filter(|&&slot| slot >= 0).count() as i128, self.hits);
        require!(100 * hits >= ENOUGH * recorded, "{hits} hits are under {ENOUGH}% of the recorded {recorded}");
        require!(
            slots.into_iter().map(i64::from).eq(expected),
            "it hits often enough, but puts keys in other slots than the rules say"
        );
        session.each_kernel(|_| Ok(()));
        Ok(())
    }
}
