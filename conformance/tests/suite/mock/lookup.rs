//! The mock's lookup.

use std::sync::Arc;

use polygemm::{
    DType,
    backend::{
        Request,
        ops::{LookupArgs, LookupProblem, hash_key},
    },
};

use super::{Compute, Computed, Flaw};

impl Computed for LookupProblem {
    fn prepare(request: &Request<'_, Self>, flaw: Flaw) -> Compute<Self> {
        let problem = *request.problem;
        // SAFETY: the host passes operands that fit the problem.
        Arc::new(move |args| unsafe { look_up(&problem, args, flaw) })
    }
}

unsafe fn look_up(problem: &LookupProblem, args: &LookupArgs, flaw: Flaw) {
    // SAFETY: every access is inside an operand, or inside its guard band.
    unsafe {
        let limit = if args.limit.is_null() || flaw == Flaw::IgnoresLimit { i32::MAX } else { *args.limit };
        for index in 0..(args.count as isize).min(limit as isize) {
            let key = match (problem.key_type, index * problem.key_stride as isize) {
                (DType::I32, at) => args.keys.cast::<i32>().offset(at).read().into(),
                (_, at) => args.keys.cast::<i64>().offset(at).read(),
            };
            let (set, ways) = ((hash_key(key) % u64::from(problem.sets)) as i64, i64::from(problem.ways));
            let (searched, to_way) =
                if flaw == Flaw::ReadsWholeWarp { (ways.max(32), 1) } else { (ways, problem.tags.col) };
            let mut matches = (0..searched).filter(|way| {
                let tag = args.tags.offset((set * problem.tags.row + way * to_way) as isize).read();
                let same = if flaw == Flaw::ComparesHalfKeys { tag as i32 == key as i32 } else { tag == key };
                same && key != args.invalid_index && (tag != -1 || flaw == Flaw::MatchesEmptyWay)
            });
            let way = if flaw == Flaw::TakesLastWay { matches.next_back() } else { matches.next() };
            args.out.offset(index * problem.out_stride as isize).write(way.map_or(-1, |way| set * ways + way) as i32);
            if way.is_none() && key != args.invalid_index && !args.misses.is_null() {
                *args.misses += 1;
            }
        }
    }
}
