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

use std::cell::RefCell;

use bytemuck::Pod;
use directory::Cache;
use polygemm_core::{
    Error, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::cache::{CacheArgs, CacheProblem, CacheStep},
    rank,
};

use crate::Cpu;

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
