//! The check of a CacheLookup.

use std::sync::Arc;

use fastrand::Rng;
use polygemm::{CacheLookup, Call, DType, OpId, Result, Stream};

use crate::{
    Check, Fault, Profile, Session,
    check::plan,
    layout::Layout,
    number::integer,
    placement::Placement,
    tensor::{CANARY, Tensor},
    words::{Words, invalid},
};

/// What the miss counter holds before a call. It has to be added to, and in 64 bits.
const MISSES_BEFORE: i64 = (1 << 32) - 1;
/// The most keys, and the most tags.
const MOST_ELEMENTS: usize = 1 << 28;

/// The set of a key: MurmurHash3's 64-bit finaliser, modulo the number of sets.
pub(crate) fn set_of(key: i64, sets: usize) -> usize {
    let mut bits = key as u64;
    for multiplier in [0xff51_afd7_ed55_8ccd, 0xc4ce_b9fe_1a85_ec53, 1] {
        bits = (bits ^ (bits >> 33)).wrapping_mul(multiplier);
    }
    (bits % sets as u64) as usize
}

/// Keys, tags in row-major order, and the right results.
pub(crate) struct Table {
    pub(crate) keys: Vec<i64>,
    pub(crate) tags: Vec<i64>,
    pub(crate) expected: Vec<i64>,
}

pub(crate) struct LookupCheck {
    seed: u64,
    keys: Layout,
    tags: Layout,
    out: Layout,
    invalid_index: i64,
    /// The percentages of occupied ways, of keys that are taken from the tags, and of leading keys that are skipped.
    fill: u32,
    hits: u32,
    skipped: usize,
    counts_misses: bool,
    limit: Option<i32>,
    pub(crate) recorded: Option<Arc<Table>>,
}

impl LookupCheck {
    pub(crate) fn parse(mut words: Words<'_>) -> Result<Self> {
        let (sets, ways, count): (usize, usize, _) = (words.or("sets", 1)?, words.or("ways", 32)?, words.or("n", 1)?);
        if !(1..=MOST_ELEMENTS).contains(&sets.saturating_mul(ways)) || ways > 128 || count > MOST_ELEMENTS {
            return Err(invalid(format!(
                "a lookup has 1 to 128 ways, 1 to {MOST_ELEMENTS} tags and at most as many keys"
            )));
        }
        let key_type = words.choice("type", &[("i64", DType::I64), ("i32", DType::I32)])?;
        let tags = Placement::take(&mut words, "tags")?;
        if tags.repeated.contains(&true) {
            return Err(invalid("the tags take no zero stride here"));
        }
        let this = Self {
            keys: Placement::take(&mut words, "keys")?.vector(key_type, count)?,
            out: Placement::take(&mut words, "out")?.vector(DType::I32, count)?,
            tags: tags.of(DType::I64, [1, 1, sets, ways])?,
            seed: words.seed,
            invalid_index: words.or("invalid", -1)?,
            fill: words.or("fill", 75)?,
            hits: words.or("hits", 60)?,
            skipped: words.or::<u8>("skipped", 0)?.into(),
            counts_misses: words.take("misses").is_some(),
            limit: words.optional("limit")?,
            recorded: None,
        };
        words.finish().map(|()| this)
    }

    /// A table with what trips kernels up: a key in two ways, a key in the wrong set, keys that differ only in one
    /// half, and the keys -1 and `invalid_index`.
    fn random(&self) -> Table {
        let (mut rng, [.., sets, ways]) = (Rng::with_seed(self.seed), self.tags.shape);
        let narrow = |key: i64| integer(self.keys.dtype, key as u64);
        let fresh = |rng: &mut Rng| narrow(if rng.bool() { rng.i64(..) } else { rng.i64(0..8 * (sets * ways) as i64) });
        let (mut tags, mut placed) = (vec![-1; sets * ways], vec![fresh(&mut rng)]);
        let attempts = (sets * ways).min(4 * self.keys.shape[3] + 4096) * self.fill as usize / 50;
        for attempt in 0..attempts {
            let key = if attempt == 0 { self.invalid_index } else { fresh(&mut rng) };
            let (set, kind) = (set_of(key, sets), rng.u8(..16));
            let (home, tag) = match kind {
                0 => ((set + 1) % sets, key),
                1 => (set, key ^ (1 << rng.u32(32..64))),
                2 => (set, key ^ (1 << rng.u32(..32))),
                _ => (set, key),
            };
            for _ in 0..if kind == 3 { 2 } else { 1 } {
                tags[home * ways + rng.usize(..ways)] = tag;
            }
            placed.push(key);
        }
        let count = self.keys.stored()[3];
        let mut key = |index: usize| match rng.u32(..1000) {
            _ if index < count * self.skipped / 100 => narrow(self.invalid_index),
            0..20 => narrow([-1, self.invalid_index, 0, i64::MIN, i64::MAX, STRAY_KEY][rng.usize(..6)]),
            draw if draw % 100 < self.hits => narrow(placed[rng.usize(..placed.len())]),
            _ => fresh(&mut rng),
        };
        let keys: Vec<_> =
            (0..count).map(&mut key).collect::<Vec<_>>().into_iter().cycle().take(self.keys.shape[3]).collect();
        let find = |&key: &i64| {
            let start = set_of(key, sets) * ways;
            let way =
                tags[start..start + ways].iter().position(|&tag| tag == key && key != -1 && key != self.invalid_index);
            way.map_or(-1, |way| (start + way) as i64)
        };
        Table { expected: keys.iter().map(find).collect(), keys, tags }
    }

    /// The keys, the tags, the results, the miss counter and the limit.
    fn layouts(&self) -> Result<[Layout; 5]> {
        let scalar = |dtype| Placement::default().vector(dtype, 1);
        Ok([self.keys, self.tags, self.out, scalar(DType::I64)?, scalar(DType::I32)?])
    }

    /// # Safety
    ///
    /// The operands are at these addresses on the stream's device, unless the call is never run.
    unsafe fn call<'a>(&self, stream: &'a Stream, at: [*mut u8; 5]) -> Result<CacheLookup<'a>> {
        let ([keys, tags, out, misses, limit], device) = (self.layouts()?, stream.device());
        // SAFETY: the contract is the caller's.
        unsafe {
            let mut call =
                CacheLookup::new(keys.view(device, at[0])?, tags.view(device, at[1])?, out.view(device, at[2])?);
            if self.counts_misses {
                call = call.count_misses(misses.view(device, at[3])?);
            }
            if self.limit.is_some() {
                call = call.limit(limit.view(device, at[4])?);
            }
            Ok(call.invalid_index(self.invalid_index))
        }
    }
}

/// The key that lies around the keys and the tags, so that reading past either gives a false hit or a miss too many.
const STRAY_KEY: i64 = 7;

impl Check for LookupCheck {
    fn profile(&self) -> Profile {
        let ([.., sets, ways], count) = (self.tags.shape, self.keys.shape[3]);
        Profile {
            op: OpId::CACHE_LOOKUP.name(),
            types: format!("{} keys", self.keys.dtype),
            work: (count * ways + sets * ways) as u64,
            bytes: self.keys.bytes() + self.tags.bytes() + self.out.bytes(),
            variant: vec![format!("ways={ways}")],
            features: vec![
                format!("tags={}", self.tags.kind()),
                format!("strides={:?}", [self.keys.strides[3] == 1, self.out.strides[3] == 1]),
                format!("options={:?}", [self.counts_misses, self.limit.is_some()]),
            ],
        }
    }

    fn outline(&self, stream: &Stream, visit: &mut dyn FnMut(&dyn Call) -> Result<()>) -> Result<()> {
        if self.keys.shape[3] == 0 {
            return Ok(());
        }
        let layouts = self.layouts()?;
        // SAFETY: a shared reference to a call cannot run it.
        visit(&unsafe { self.call(stream, std::array::from_fn(|slot| layouts[slot].imaginary(slot))) }?)
    }

    fn run(&self, session: &mut Session<'_>) -> Result<(), Fault> {
        let (table, stream) = (self.recorded.clone().unwrap_or_else(|| self.random().into()), session.stream);
        let ([keys, tags, out, misses, limit], ways) = (self.layouts()?, self.tags.shape[3]);
        let (stray, canary) = ((STRAY_KEY as u64, self.seed.is_multiple_of(5)), (CANARY, false));
        let tensors @ [keys, tags, out, misses, limit] = &[
            Tensor::new(session, "keys", keys, stray, &|index| table.keys[index[3]] as u64)?,
            Tensor::new(session, "tags", tags, stray, &|index| table.tags[index[2] * ways + index[3]] as u64)?,
            Tensor::new(session, "out", out, canary, &|_| CANARY)?,
            Tensor::new(session, "misses", misses, canary, &|_| MISSES_BEFORE as u64)?,
            Tensor::new(session, "limit", limit, canary, &|_| self.limit.unwrap_or_default() as u64)?,
        ];
        let looked_up = self.limit.map_or(usize::MAX, |limit| limit.max(0) as usize);
        let results = table.keys.iter().zip(&table.expected).take(if self.counts_misses { looked_up } else { 0 });
        let missed = results.filter(|&(&key, &result)| result == -1 && key != self.invalid_index).count() as i64;
        let compare =
            |found: i64, expected: i64| (found != expected).then(|| [found.to_string(), expected.to_string()]);

        // SAFETY: the tensors are on this device, and are freed in the order of its stream.
        let mut call = unsafe { self.call(stream, tensors.each_ref().map(Tensor::first)) }?;
        session.each_kernel(|kernel| {
            let plan = plan(&call, stream, kernel)?;
            // The second call finds whatever state the first left behind.
            for _ in 0..2 {
                out.reset(stream).and(misses.reset(stream))?;
                call.run_plan(&plan, stream)?;
                out.check_output(&out.download(stream)?, &mut |[.., index], bits| {
                    let expected = if index < looked_up { table.expected[index] } else { integer(DType::I32, CANARY) };
                    let values = compare(integer(DType::I32, bits), expected);
                    values.map(|[found, expected]| [found, format!("{expected} for key {}", table.keys[index])])
                })?;
                misses.check_output(&misses.download(stream)?, &mut |_, bits| {
                    compare((bits as i64).wrapping_sub(MISSES_BEFORE), missed)
                })?;
            }
            keys.check_unchanged(stream).and(tags.check_unchanged(stream)).and(limit.check_unchanged(stream))
        });
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn sets_are_those_of_fbgemm() {
        assert_eq!([1, 42, 5, 7, -1, 3, (1 << 32) + 5, 2].map(|key| super::set_of(key, 4)), [0, 0, 1, 1, 1, 2, 2, 3]);
    }
}
