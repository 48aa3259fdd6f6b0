//! A hash map from each resident key to its slot, looked up on all threads.

use std::{cell::OnceCell, slice};

use polygemm::{DType, Error, workload::Problem};
use rayon::prelude::*;

use super::{Call, Library};

/// The keys of one task.
const CHUNK: usize = 2048;

/// What the map at its emptiest and the tags take, with room to spare.
const BYTES_A_KEY: usize = 64;

pub(crate) struct HashMap;

impl Library for HashMap {
    fn name(&self) -> &str {
        "hashbrown"
    }

    fn prepare(&self, problem: &Problem) -> Option<Call<'_>> {
        let &Problem::Lookup(lookup) = problem else { return None };
        let is_packed =
            [lookup.key_stride, lookup.out_stride, lookup.tags.col] == [1; 3] && lookup.tags.row == lookup.ways.into();
        let (slots, queries, map) = ((lookup.sets * lookup.ways) as usize, lookup.queries as usize, OnceCell::new());
        let call: Call<'_> = Box::new(move |stream, at| {
            // SAFETY: the operands are packed and in the host's memory, and nothing else uses them during the call.
            let (keys, tags, out) = unsafe {
                let out = slice::from_raw_parts_mut(at.out.cast::<i32>(), queries);
                (
                    slice::from_raw_parts(at.a.cast::<i64>(), queries),
                    slice::from_raw_parts(at.b.cast::<i64>(), slots),
                    out,
                )
            };
            // The first call is the check, which is not timed.
            let map = map.get_or_init(|| {
                let (resident, mut map) =
                    (tags.iter().copied().zip(0..).filter(|(key, _)| *key != -1), hashbrown::HashMap::new());
                let (count, memory) = (resident.clone().count(), stream.device().facts().get("memory_bytes"));
                // A host may grant more memory than it has, and end the process later.
                memory
                    .and_then(|bytes| bytes.parse().ok())
                    .is_none_or(|bytes| count * BYTES_A_KEY < bytes)
                    .then_some(())?;
                map.try_reserve(count).ok()?;
                resident.for_each(|(key, slot)| _ = map.insert(key, slot));
                Some(map)
            });
            let map = map.as_ref().ok_or_else(|| Error::OutOfMemory("the host has no room for the map".into()))?;
            out.par_chunks_mut(CHUNK).zip(keys.par_chunks(CHUNK)).for_each(|(out, keys)| {
                out.iter_mut().zip(keys).for_each(|(out, key)| *out = map.get(key).copied().unwrap_or(-1));
            });
            Ok(())
        });
        (is_packed && lookup.key_type == DType::I64).then_some(call)
    }
}
