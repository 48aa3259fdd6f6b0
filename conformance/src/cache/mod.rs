//! The check of an embedding cache: random steps, each compared with a model.

mod model;
mod replay;
pub(crate) mod scenarios;
mod stage;
pub(crate) mod trace;

use polygemm::{CacheConfig, Call, DType, EmbeddingCache, Policy, Result, Stream};
use replay::Replay;

use crate::{
    Check, Fault, Profile, Session,
    layout::Layout,
    placement::Placement,
    words::{Words, invalid},
};

/// The op's name in reports.
const OP: &str = "embedding_cache";
/// The most elements of the table, of the cache and of a batch.
const MOST_ELEMENTS: usize = 1 << 26;

pub(crate) struct CacheCheck {
    seed: u64,
    config: CacheConfig,
    table: Layout,
    key_type: DType,
    /// The most keys of a step.
    count: usize,
    rounds: usize,
    /// Where vectors of keys and slots lie, and where matrices of rows and tags do.
    vectors: Placement,
    matrices: Placement,
}

impl CacheCheck {
    pub(crate) fn parse(mut words: Words<'_>) -> Result<Self> {
        let policy = words.choice("policy", &[("lru", Policy::Lru), ("lfu", Policy::Lfu)])?;
        let config = CacheConfig::new(words.or("sets", 1)?).ways(words.or("ways", 32)?).policy(policy);
        let slots = config.sets.saturating_mul(config.ways);
        let (rows, dim): (usize, usize) = (words.or("rows", slots.saturating_mul(5))?, words.or("dim", 8)?);
        let count = words.or("n", slots / 2 + 1)?;
        let sizes = [slots, rows, count].map(|len| len.saturating_mul(dim));
        if config.ways > 128 || sizes.iter().any(|size| !(1..=MOST_ELEMENTS).contains(size)) {
            return Err(invalid(format!("a cache has 1 to 128 ways, and operands of 1 to {MOST_ELEMENTS} elements")));
        }
        let dtype = words.choice("type", &[("f32", DType::F32), ("f16", DType::F16), ("bf16", DType::Bf16)])?;
        let mut placement = |key| Placement::take(&mut words, key);
        let (table, vectors, matrices) = (placement("table")?, placement("keys")?, placement("out")?);
        let table_layout = table.of(dtype, [1, 1, rows, dim])?;
        if [table, vectors, matrices].iter().any(|it| it.repeated.contains(&true))
            || (dim > 1 && table_layout.strides[3] != 1)
        {
            return Err(invalid("a cache's operands take no zero stride here, and its table has contiguous rows"));
        }
        let key_type = words.choice("keytype", &[("i64", DType::I64), ("i32", DType::I32)])?;
        let rounds = words.or::<u8>("rounds", 8)?.into();
        let this = Self { seed: words.seed, config, table: table_layout, key_type, count, rounds, vectors, matrices };
        words.finish().map(|()| this)
    }
}

impl Check for CacheCheck {
    fn profile(&self) -> Profile {
        let (CacheConfig { sets, ways, policy, .. }, [.., rows, dim]) = (self.config, self.table.shape);
        Profile {
            op: OP,
            types: format!("{} rows", self.table.dtype),
            work: (self.rounds * 8 * (self.count * (ways + dim) + sets * ways + rows * dim / 8)) as u64,
            bytes: 2 * self.table.bytes(),
            variant: vec![format!("ways={ways}")],
            features: vec![format!("{policy:?}"), format!("{} keys", self.key_type)],
        }
    }

    /// The kernels that the run forces are the lookup's. The other steps go through all of theirs in turn.
    fn outline(&self, stream: &Stream, visit: &mut dyn FnMut(&dyn Call) -> Result<()>) -> Result<()> {
        let vector = |dtype| self.vectors.vector(dtype, self.count);
        let (keys, slots, device) = (vector(self.key_type)?, vector(DType::I32)?, stream.device());
        // SAFETY: a shared reference to a call cannot run it, and a cache without updates writes nothing back.
        unsafe {
            let cache =
                EmbeddingCache::foreign(stream, self.table.view(device, self.table.imaginary(0))?, self.config)?;
            visit(&cache.lookup(keys.view(device, keys.imaginary(1))?, slots.view(device, slots.imaginary(2))?))
        }
    }

    fn run(&self, session: &mut Session<'_>) -> Result<(), Fault> {
        let inner = Session { kernels: &[], ..*session };
        session.each_kernel(|kernel| Replay::run(self, &inner, kernel));
        Ok(())
    }
}
