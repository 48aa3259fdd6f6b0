//! What can be done with a cache.

use polygemm_core::ops::cache::{CacheStep, Pooling};

use super::{CacheCall, EmbeddingCache};
use crate::{MatMut, MatRef};

/// Keys, indices, slots and offsets that go in are vectors of i32 or i64, of up to 2^30 elements.
impl EmbeddingCache<'_> {
    /// Turns the indices of a batch of several features into the i64 `keys` of the table that holds all their rows.
    ///
    /// `features` is i64 `[count, 2]`: the table row of a feature's index 0, negative if the feature is not cached, and
    /// its number of rows. `offsets` says where each bag starts among the indices, and then where the last one ends;
    /// the features own equally many bags, in order. A negative index, one of an uncached feature and one that is in
    /// no bag give -1.
    pub fn map_keys<'a, I, O, F, K>(
        &'a self,
        indices: MatRef<'a, I>,
        offsets: MatRef<'a, O>,
        features: MatRef<'a, F>,
        keys: MatMut<'a, K>,
    ) -> CacheCall<'a> {
        let call = self.call(CacheStep::MapKeys).keys(indices.raw).data(keys.raw);
        CacheCall { offsets: Some(offsets.raw), features: Some(features.raw), ..call }
    }

    /// Makes the keys resident, and protects their rows until the second following prefetch.
    ///
    /// A set takes its misses in ascending order, under LFU the most frequent first, while it has ways that are
    /// neither protected nor pinned. Ties go to the lowest way. A key that gets no way is served from the table.
    pub fn prefetch<'a, K>(&'a mut self, keys: MatRef<'a, K>) -> CacheCall<'a> {
        self.call(CacheStep::Prefetch).keys(keys.raw)
    }

    /// Writes each key's slot, `set * ways + way`, to a vector of i32; -1 if the key is skipped or not resident.
    pub fn lookup<'a, K, S>(&'a self, keys: MatRef<'a, K>, slots: MatMut<'a, S>) -> CacheCall<'a> {
        self.call(CacheStep::Find).keys(keys.raw).data(slots.raw)
    }

    /// Writes the latest value of each key's row, resident or not, to `[keys, dim]`; zeros for a skipped key.
    pub fn gather<'a, K, T>(&'a self, keys: MatRef<'a, K>, out: MatMut<'a, T>) -> CacheCall<'a> {
        self.call(CacheStep::Gather).keys(keys.raw).data(out.raw)
    }

    /// Gathers and pools each bag of keys into a row of `[bags, dim]`, which is f32 or of the table's type.
    ///
    /// `offsets` says where each bag starts among the keys, and then where the last one ends.
    pub fn pool<'a, K, O, T>(
        &'a self,
        keys: MatRef<'a, K>,
        offsets: MatRef<'a, O>,
        pooling: Pooling,
        out: MatMut<'a, T>,
    ) -> CacheCall<'a> {
        CacheCall { offsets: Some(offsets.raw), pooling, ..self.call(CacheStep::Pool).keys(keys.raw).data(out.raw) }
    }

    /// Overwrites each key's row, resident or not, with its row of `[keys, dim]`. Of repeated keys the last wins.
    pub fn update<'a, K, T>(&'a mut self, keys: MatRef<'a, K>, rows: MatRef<'a, T>) -> CacheCall<'a> {
        self.written = true;
        self.call(CacheStep::Update).keys(keys.raw).data(rows.raw)
    }

    /// Writes every dirty row to the table. The rows stay resident.
    pub fn flush(&mut self) -> CacheCall<'_> {
        self.call(CacheStep::Flush)
    }

    /// As [`lookup`](Self::lookup), and keeps the rows that it finds from eviction until `slots` are unpinned.
    pub fn pin<'a, K, S>(&'a mut self, keys: MatRef<'a, K>, slots: MatMut<'a, S>) -> CacheCall<'a> {
        self.call(CacheStep::Pin).keys(keys.raw).data(slots.raw)
    }

    /// Undoes the [`pin`](Self::pin) that gave these slots. Pins nest, and a slot without one stays as it is.
    pub fn unpin<'a, S>(&'a mut self, slots: MatRef<'a, S>) -> CacheCall<'a> {
        self.call(CacheStep::Unpin).keys(slots.raw)
    }

    /// Writes the resident keys as FBGEMM's i64 `[sets, ways]` tags, with -1 in an empty way.
    pub fn export_tags<'a, T>(&'a self, tags: MatMut<'a, T>) -> CacheCall<'a> {
        self.call(CacheStep::Export).data(tags.raw)
    }
}
