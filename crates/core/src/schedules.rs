//! Sharing what is derived from a sparse matrix's indices among the kernels that are prepared for it.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;

use crate::Result;

type Key = (TypeId, u64, u64);

/// Schedules by structure. Each lives only as long as a prepared kernel holds it.
#[derive(Default)]
pub struct Schedules(Mutex<HashMap<Key, Weak<dyn Any + Send + Sync>>>);

impl Schedules {
    /// The `T` for a structure's id and a `variant` of the caller's choosing, built now if no kernel holds it.
    pub fn get<T: Any + Send + Sync>(
        &self,
        id: u64,
        variant: u64,
        build: impl FnOnce() -> Result<T>,
    ) -> Result<Arc<T>> {
        let key = (TypeId::of::<T>(), id, variant);
        let held = self.0.lock().get(&key).and_then(Weak::upgrade);
        if let Some(schedule) = held.and_then(|any| any.downcast().ok()) {
            return Ok(schedule);
        }
        let schedule = Arc::new(build()?);
        let mut all = self.0.lock();
        if all.len() == all.capacity() {
            all.retain(|_, weak| weak.strong_count() > 0);
        }
        all.insert(key, Arc::downgrade(&schedule) as _);
        Ok(schedule)
    }
}
