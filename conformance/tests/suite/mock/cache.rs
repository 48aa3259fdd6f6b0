//! As much of a cache as it takes to see who is blamed: it stays empty, whatever is prefetched.

use std::sync::Arc;

use polygemm::backend::{
    Request,
    ops::cache::{CacheProblem, CacheStep},
};

use super::{Compute, Computed, Flaw, flaw};

impl Computed for CacheProblem {
    fn belongs_to(&self, family: &str) -> bool {
        family == format!("{:?}", self.step).to_lowercase()
    }

    fn prepare(request: &Request<'_, Self>, own_flaw: Flaw) -> Compute<Self> {
        let problem = *request.problem;
        Arc::new(move |args| match problem.step {
            CacheStep::Export => {
                let (tag, ways) = (if own_flaw == Flaw::ExportsZeros { 0 } else { -1 }, problem.ways as usize);
                for slot in 0..problem.slots() {
                    // SAFETY: the host passes an i64 for each way of each set.
                    unsafe { args.data.at(slot / ways, slot % ways).cast::<i64>().write(tag) }
                }
            }
            CacheStep::Prefetch if flaw() == Flaw::CrashesInPrefetch => std::process::abort(),
            _ => {}
        })
    }
}
