//! The rules of an embedding cache, written as plainly as they can be.

use std::{
    cmp::Reverse,
    collections::{BTreeSet, HashMap},
};

use polygemm::{CacheConfig, CacheStats, Policy};

use crate::lookup::set_of;

#[derive(Clone, Copy)]
struct Occupant {
    key: i64,
    /// The number of the last prefetch that named it, from 1; or -1 if it was imported and never named.
    named: i64,
    pins: u32,
    dirty: bool,
}

/// A cache whose rows are version numbers. Every row of the table starts as version 0.
pub(super) struct Model {
    config: CacheConfig,
    slots: Vec<Option<Occupant>>,
    counts: HashMap<i64, u64>,
    latest: HashMap<i64, u64>,
    stored: HashMap<i64, u64>,
    pub(super) stats: CacheStats,
}

impl Model {
    pub(super) fn new(config: CacheConfig) -> Self {
        let [counts, latest, stored] = Default::default();
        Self {
            config,
            slots: vec![None; config.sets * config.ways],
            counts,
            latest,
            stored,
            stats: CacheStats::default(),
        }
    }

    fn set(&self, key: i64) -> std::ops::Range<usize> {
        let first = set_of(key, self.config.sets) * self.config.ways;
        first..first + self.config.ways
    }

    fn slot(&self, key: i64) -> Option<usize> {
        self.set(key).find(|&slot| self.slots[slot].is_some_and(|occupant| occupant.key == key))
    }

    /// The slot of each key, or -1.
    pub(super) fn lookup(&self, keys: &[i64]) -> Vec<i64> {
        keys.iter().map(|&key| self.slot(key).map_or(-1, |slot| slot as i64)).collect()
    }

    fn occupant(&mut self, key: i64) -> Option<&mut Occupant> {
        self.slot(key).and_then(|slot| self.slots[slot].as_mut())
    }

    pub(super) fn tags(&self) -> Vec<i64> {
        self.slots.iter().map(|slot| slot.map_or(-1, |occupant| occupant.key)).collect()
    }

    /// The version that a gather must give.
    pub(super) fn latest(&self, key: i64) -> u64 {
        self.latest.get(&key).copied().unwrap_or(0)
    }

    /// The version that the table must hold.
    pub(super) fn stored(&self, key: i64) -> u64 {
        self.stored.get(&key).copied().unwrap_or(0)
    }

    fn write_back(&mut self, slot: usize) {
        if let Some(Occupant { key, dirty: dirty @ true, .. }) = &mut self.slots[slot] {
            *dirty = false;
            self.stored.insert(*key, self.latest[key]);
            self.stats.write_backs += 1;
        }
    }

    /// How often prefetches have named a key. LRU does not care.
    fn count(&self, key: i64) -> i64 {
        if self.config.policy == Policy::Lfu { self.counts.get(&key).map_or(0, |&count| count as i64) } else { 0 }
    }

    pub(super) fn prefetch(&mut self, keys: &[i64]) {
        self.stats.prefetches += 1;
        let (now, mut misses) = (self.stats.prefetches as i64, BTreeSet::new());
        for &key in keys.iter().filter(|&&key| key >= 0) {
            *self.counts.entry(key).or_default() += 1;
            if let Some(occupant) = self.occupant(key) {
                occupant.named = now;
                self.stats.hits += 1;
            } else {
                misses.insert(key);
                self.stats.misses += 1;
            }
        }
        let mut misses = Vec::from_iter(misses);
        misses.sort_by_key(|&key| Reverse(self.count(key)));
        for key in misses {
            let is_free =
                |held: Occupant| held.pins == 0 && held.named < now - 1 && self.count(held.key) <= self.count(key);
            let merit =
                |held: Occupant| if self.config.policy == Policy::Lfu { self.count(held.key) } else { held.named };
            let free = self.set(key).filter(|&slot| self.slots[slot].is_none_or(is_free));
            let Some(slot) = free.min_by_key(|&slot| self.slots[slot].map(merit)) else {
                self.stats.conflicts += 1;
                continue;
            };
            self.write_back(slot);
            let victim = self.slots[slot].replace(Occupant { key, named: now, pins: 0, dirty: false });
            self.stats.evictions += u64::from(victim.is_some());
            self.stats.loads += 1;
        }
    }

    pub(super) fn update(&mut self, key: i64, version: u64) {
        self.latest.insert(key, version);
        match self.occupant(key) {
            Some(occupant) => occupant.dirty = true,
            None => _ = self.stored.insert(key, version),
        }
    }

    pub(super) fn flush(&mut self) {
        (0..self.slots.len()).for_each(|slot| self.write_back(slot));
    }

    /// Adds a pin to a slot, or takes one away.
    pub(super) fn pin(&mut self, slot: usize, change: i32) {
        self.slots[slot].iter_mut().for_each(|occupant| occupant.pins = occupant.pins.saturating_add_signed(change));
    }

    pub(super) fn import(&mut self, tags: &[i64]) {
        self.flush();
        self.slots =
            tags.iter().map(|&key| (key >= 0).then_some(Occupant { key, named: -1, pins: 0, dirty: false })).collect();
        self.counts.clear();
        self.stats = CacheStats::default();
    }
}
