//! The steps of an embedding cache.
//!
//! They wait on memory far more than they compute, so each takes its keys in blocks, and asks for all that a block
//! will need before it reads any of it.

mod check;
mod directory;
mod pool;
mod prefetch;
mod rows;
mod search;

use std::{cell::RefCell, ops::Range, slice};

use bytemuck::Pod;
use directory::Cache;
use polygemm_core::{
    Error, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::cache::{CacheArgs, CacheOperand, CacheProblem, CacheStep},
    rank,
};
use search::BLOCK;

use crate::{Cpu, threads};

pub(crate) fn register(registry: &mut Registry<Cpu>) {
    registry.add(Steps);
}

struct Steps;

impl Family<Cpu, CacheProblem> for Steps {
    type Config = &'static str;

    fn name(&self) -> &str {
        "cache"
    }

    fn offers(&self, _: &Cpu, _: &CacheProblem) -> Vec<Offer<&'static str>> {
        vec![Offer { rank: rank::NATIVE, config: "" }]
    }

    fn prepare(
        &self,
        _: &Cpu,
        request: &Request<'_, CacheProblem>,
        _: &str,
    ) -> Result<Box<dyn Kernel<Cpu, CacheProblem>>> {
        Ok(Box::new(Prepared(*request.problem)))
    }
}

struct Prepared(CacheProblem);

impl Kernel<Cpu, CacheProblem> for Prepared {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &CacheArgs) -> Result<()> {
        // SAFETY: the caller passes the arguments of this problem.
        let cache = unsafe { Cache::new(&self.0, args) };
        if !cache.check() {
            return Ok(());
        }
        match self.0.step {
            CacheStep::MapKeys => cache.map_keys(),
            CacheStep::Prefetch => cache.prefetch()?,
            CacheStep::Find => cache.find(),
            CacheStep::Gather => cache.gather(),
            CacheStep::Pool => cache.pool()?,
            CacheStep::Update => cache.update(),
            CacheStep::Flush => cache.flush(),
            CacheStep::Pin => cache.pin(),
            CacheStep::Unpin => cache.unpin(),
            CacheStep::Import => cache.import(),
            CacheStep::Export => cache.export(),
        }
        Ok(())
    }
}

/// An element of a vector of i32 or i64.
///
/// # Safety
///
/// The element exists.
#[inline]
unsafe fn integer(vector: &CacheOperand, index: usize) -> i64 {
    let address = vector.at(index, 0);
    // SAFETY: the caller vouches for the element, and the operand tells its size.
    unsafe { if vector.bytes == 8 { *address.cast() } else { (*address.cast::<i32>()).into() } }
}

/// Calls `visit` with the first position and the elements of each [`BLOCK`] of a range of such a vector.
///
/// # Safety
///
/// The elements exist.
#[inline]
unsafe fn for_blocks_of(vector: &CacheOperand, range: Range<usize>, mut visit: impl FnMut(usize, &[i64])) {
    let mut copy = None;
    for first in range.clone().step_by(BLOCK) {
        let (start, len) = (vector.at(first, 0), BLOCK.min(range.end - first));
        // SAFETY: the caller vouches for the elements.
        let block = unsafe {
            match (vector.bytes, vector.row) {
                (8, 8) => slice::from_raw_parts(start.cast(), len),
                layout => {
                    let copy = &mut copy.get_or_insert([0; BLOCK])[..len];
                    for (index, to) in copy.iter_mut().enumerate() {
                        *to = if layout == (4, 4) {
                            (*start.cast::<i32>().add(index)).into()
                        } else {
                            integer(vector, first + index)
                        };
                    }
                    copy
                }
            }
        };
        visit(first, block);
    }
}

/// Divides `0..count` among the threads, in ranges of `grain`.
fn for_ranges(count: usize, grain: usize, task: impl Fn(Range<usize>) + Sync) {
    threads::parallel_for(threads::count(), count.div_ceil(grain), |index| {
        task(index * grain..count.min((index + 1) * grain));
    });
}

/// Lends `len` elements of arbitrary values from memory that this thread keeps, so that a warm step allocates nothing.
fn with_scratch<T: Pod>(len: usize, work: impl FnOnce(&mut [T])) -> Result<()> {
    thread_local!(static WORDS: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) });
    WORDS.with_borrow_mut(|words| {
        let needed = len * size_of::<T>() / 8;
        if words.len() < needed {
            let refused = |()| Error::OutOfMemory(format!("the host refused {} bytes of scratch memory", 8 * needed));
            *words = bytemuck::try_zeroed_vec(needed.next_power_of_two()).map_err(refused)?;
        }
        work(bytemuck::cast_slice_mut(&mut words[..needed]));
        Ok(())
    })
}
