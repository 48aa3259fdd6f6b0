//! CacheLookup, one key after another.

use polygemm_core::{
    DType, Family, Handle, Kernel, Offer, Registry, Request, Result,
    ops::{LookupArgs, LookupProblem, hash_key},
    rank,
};

use crate::Cpu;

pub(crate) fn register(registry: &mut Registry<Cpu>) {
    registry.add(Reference);
}

struct Reference;

impl Family<Cpu, LookupProblem> for Reference {
    type Config = &'static str;

    fn name(&self) -> &str {
        "reference-lookup"
    }

    fn offers(&self, _: &Cpu, _: &LookupProblem) -> Vec<Offer<&'static str>> {
        vec![Offer { rank: rank::REFERENCE, config: "" }]
    }

    fn prepare(
        &self,
        _: &Cpu,
        request: &Request<'_, LookupProblem>,
        _: &str,
    ) -> Result<Box<dyn Kernel<Cpu, LookupProblem>>> {
        Ok(Box::new(Prepared(*request.problem)))
    }
}

struct Prepared(LookupProblem);

impl Kernel<Cpu, LookupProblem> for Prepared {
    unsafe fn launch(&self, _: &Cpu, _: Handle, args: &LookupArgs) -> Result<()> {
        let LookupProblem { key_type, sets, ways, key_stride, out_stride, tags, .. } = self.0;
        // SAFETY: every access is to an element of an operand that the problem and the count describe.
        unsafe {
            let count = args.limit.as_ref().map_or(i64::MAX, |&limit| limit.into()).min(args.count as i64);
            for index in 0..count {
                let at = (index * key_stride) as isize;
                let key = if key_type == DType::I64 {
                    *args.keys.cast::<i64>().offset(at)
                } else {
                    (*args.keys.cast::<i32>().offset(at)).into()
                };
                let set = (hash_key(key) % u64::from(sets)) as i64;
                let holds = |&way: &i64| *args.tags.offset((set * tags.row + way * tags.col) as isize) == key;
                let way = if key == args.invalid_index || key == -1 { None } else { (0..ways.into()).find(holds) };
                *args.out.offset((index * out_stride) as isize) =
                    way.map_or(-1, |way| (set * i64::from(ways) + way) as i32);
                if let Some(misses) = args.misses.as_mut() {
                    *misses = misses.wrapping_add((way.is_none() && key != args.invalid_index).into());
                }
            }
        }
        Ok(())
    }
}
