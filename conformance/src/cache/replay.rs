//! One random life of a cache, step by step beside the model.

use fastrand::Rng;
use polygemm::{Call, DType, EmbeddingCache, Error, Pooling};

use super::{CacheCheck, model::Model, stage::Stage};
use crate::{
    Fault, Session,
    check::{plan, require},
    layout::Layout,
    number::{Format, encode, integer, noise},
    tensor::{CANARY, NAN, Tensor},
};

/// An element of a version of a row: a small integer, so that sums are exact.
pub(super) fn value(key: i64, version: u64, col: usize) -> f64 {
    (noise(version, (key as usize) << 20 | col) % 255) as f64 - 127.0
}

fn check_table(stage: &Stage<'_>, table: &Tensor, model: &Model) -> Result<(), Fault> {
    stage.expect_rows(table, 0.0, |row, col| value(row as i64, model.stored(row as i64), col))
}

pub(super) struct Replay<'a> {
    stage: Stage<'a>,
    table: &'a Tensor,
    cache: EmbeddingCache<'static>,
    model: Model,
    rng: Rng,
    versions: u64,
    dim: usize,
    table_rows: i64,
}

impl Replay<'_> {
    /// Takes a new cache through the case's rounds, with its lookups on `kernel`.
    pub(super) fn run(check: &CacheCheck, session: &Session<'_>, kernel: &str) -> Result<(), Fault> {
        let (stage, Layout { dtype, shape: [.., rows, dim], .. }) =
            (Stage { check, session, round: 0, ran: Default::default() }, check.table);
        let first = |[.., row, col]: [usize; 4]| encode(dtype, value(row as i64, 0, col));
        let table = &Tensor::new(session, "table", check.table, (NAN, false), &first)?;
        // SAFETY: the table outlives the cache.
        let cache = unsafe { EmbeddingCache::foreign(session.stream, stage.view(table)?, check.config) }?;
        let (model, rng) = (Model::new(check.config), Rng::with_seed(check.seed));
        let mut this = Replay { stage, table, cache, model, rng, versions: 0, dim, table_rows: rows as i64 };
        this.check_state().map_err(|fault| fault.during("a new cache"))?;
        let mut pinned = Vec::new();
        for round in 0..check.rounds {
            this.stage.round = round;
            this.round(kernel, &mut pinned).map_err(|fault| fault.during(format_args!("round {round}")))?;
        }
        let Replay { stage, cache, mut model, .. } = this;
        drop(cache);
        model.flush();
        check_table(&stage, table, &model).map_err(|fault| fault.during("after dropping the cache"))?;
        stage.finish();
        Ok(())
    }

    /// Every eight rounds take every step.
    fn round(&mut self, kernel: &str, pinned: &mut Vec<i64>) -> Result<(), Fault> {
        let keys = self.batch();
        self.stage.run(self.cache.prefetch(self.stage.view(&self.stage.integers("keys", &keys)?)?))?;
        self.model.prefetch(&keys);
        self.check_state().map_err(|fault| fault.during("prefetch"))?;
        // Half of these keys were not prefetched.
        let others = self.batch().into_iter().enumerate();
        let mixed: Vec<_> =
            others.map(|(at, key)| keys.get(at).filter(|_| at % 2 == 0).map_or(key, |&key| key)).collect();
        self.lookup(kernel, &mixed).map_err(|fault| fault.during("lookup"))?;
        self.update(&mixed).map_err(|fault| fault.during("update"))?;
        self.gather(&keys).map_err(|fault| fault.during("gather"))?;
        match self.stage.round % 8 {
            0 => *pinned = self.pin(&mixed[..mixed.len() / 4])?,
            1 => self.pool(&mixed, Pooling::Sum, self.cache.dtype()).map_err(|fault| fault.during("sum"))?,
            2 => self.map_keys().map_err(|fault| fault.during("mapping keys"))?,
            // Some pins stay, and other slots are released more often than they were pinned.
            3 => self.unpin(&pinned[pinned.len() / 3..].repeat(2))?,
            4 => self.bad_input(kernel)?,
            5 => {
                let dtype = [DType::F32, self.cache.dtype()][self.rng.usize(..2)];
                self.pool(&mixed, Pooling::Mean, dtype).map_err(|fault| fault.during("mean"))?;
                self.stage.run(self.cache.flush())?;
                self.model.flush();
            }
            6 => self.import()?,
            _ => self.pool(&keys, Pooling::Sum, DType::F32).map_err(|fault| fault.during("sum into f32"))?,
        }
        self.check_state()
    }

    /// Keys of which some are hot and some are skipped. Most batches are of the full length.
    fn batch(&mut self) -> Vec<i64> {
        let (count, Self { rng, table_rows, .. }) = (self.stage.check.count, self);
        let len = if rng.u8(..4) == 0 { rng.usize(..=count) * rng.usize(..3) / 2 } else { count };
        let key = |_| match rng.u8(..32) {
            0 => -1,
            1 => i32::MIN.into(),
            2 => *table_rows - 1,
            3..14 => (*table_rows as f64).powf(rng.f64()) as i64 - 1,
            _ => rng.i64(0..*table_rows),
        };
        (0..len).map(key).collect()
    }

    fn element(&self, key: i64, col: usize) -> f64 {
        if key < 0 { 0.0 } else { value(key, self.model.latest(key), col) }
    }

    fn check_state(&self) -> Result<(), Fault> {
        let (stage, config) = (&self.stage, self.cache.config());
        let tags = stage.matrix("tags", DType::I64, [config.sets, config.ways], |_, _| CANARY)?;
        stage.inspect(self.cache.export_tags(stage.view(&tags)?))?;
        stage.expect_integers(&tags, &self.model.tags())?;
        let stats = self.cache.stats(stage.session.stream)?;
        require!(stats == self.model.stats, "the counters are {stats:?}, expected {:?}", self.model.stats);
        check_table(stage, self.table, &self.model)
    }

    fn lookup(&self, kernel: &str, keys: &[i64]) -> Result<(), Fault> {
        let (stage, stream) = (&self.stage, self.stage.session.stream);
        let (given, slots) = (stage.integers("keys", keys)?, stage.vector_out("slots", DType::I32, keys.len())?);
        let mut call = self.cache.lookup(stage.view(&given)?, stage.view(&slots)?);
        stage.session.step(None);
        call.run_plan(&plan(&call, stream, kernel)?, stream)?;
        stage.expect_integers(&slots, &self.model.lookup(keys))
    }

    fn gather(&self, keys: &[i64]) -> Result<(), Fault> {
        let stage = &self.stage;
        let out = stage.matrix("out", self.cache.dtype(), [keys.len(), self.dim], |_, _| NAN)?;
        stage.run(self.cache.gather(stage.view(&stage.integers("keys", keys)?)?, stage.view(&out)?))?;
        stage.expect_rows(&out, 0.0, |row, col| self.element(keys[row], col))
    }

    /// Ascending offsets of `bags` bags, which may leave out keys at both ends.
    fn offsets(&mut self, bags: usize, keys: usize) -> Vec<i64> {
        let mut offsets: Vec<_> =
            (0..=bags).map(|_| self.rng.i64(-2..=keys as i64 + 2).clamp(0, keys as i64)).collect();
        offsets.sort_unstable();
        offsets
    }

    fn pool(&mut self, keys: &[i64], pooling: Pooling, dtype: DType) -> Result<(), Fault> {
        let bags = keys.len() / 6 + 1;
        let (offsets, stage) = (self.offsets(bags, keys.len()), &self.stage);
        let (given, bounds) = (stage.integers("keys", keys)?, stage.integers("offsets", &offsets)?);
        let out = stage.matrix("out", dtype, [bags, self.dim], |_, _| NAN)?;
        stage.run(self.cache.pool(stage.view(&given)?, stage.view(&bounds)?, pooling, stage.view(&out)?))?;
        // OpenCL's division may be off by a few units in the last place.
        let slack =
            if pooling == Pooling::Sum { 0.0 } else { Format::of(dtype).epsilon() + 3.0 * f64::from(f32::EPSILON) };
        stage.expect_rows(&out, slack, |bag, col| {
            let members = keys[offsets[bag] as usize..offsets[bag + 1] as usize].iter().filter(|&&key| key >= 0);
            let sum: f64 = members.clone().map(|&key| self.element(key, col)).sum();
            if pooling == Pooling::Sum { sum } else { sum / members.count().max(1) as f64 }
        })
    }

    fn update(&mut self, keys: &[i64]) -> Result<(), Fault> {
        let (stage, dtype, first) = (&self.stage, self.cache.dtype(), self.versions + 1);
        let new = |row: usize, col| encode(dtype, value(keys[row], first + row as u64, col));
        let rows = stage.matrix("rows", dtype, [keys.len(), self.dim], new)?;
        stage.run(self.cache.update(stage.view(&stage.integers("keys", keys)?)?, stage.view(&rows)?))?;
        keys.iter()
            .zip(first..)
            .filter(|&(&key, _)| key >= 0)
            .for_each(|(&key, version)| self.model.update(key, version));
        self.versions += keys.len() as u64;
        rows.check_unchanged(stage.session.stream)?;
        check_table(stage, self.table, &self.model)
    }

    fn pin(&mut self, keys: &[i64]) -> Result<Vec<i64>, Fault> {
        let (stage, expected) = (&self.stage, self.model.lookup(keys));
        let slots = stage.vector_out("slots", DType::I32, keys.len())?;
        stage.run(self.cache.pin(stage.view(&stage.integers("keys", keys)?)?, stage.view(&slots)?))?;
        expected.iter().filter(|&&slot| slot >= 0).for_each(|&slot| self.model.pin(slot as usize, 1));
        stage.expect_integers(&slots, &expected).map(|()| expected)
    }

    fn unpin(&mut self, slots: &[i64]) -> Result<(), Fault> {
        slots.iter().filter(|&&slot| slot >= 0).for_each(|&slot| self.model.pin(slot as usize, -1));
        self.stage.run(self.cache.unpin(self.stage.view(&self.stage.integers("slots", slots)?)?))
    }

    /// Imports the present keys in other ways, with holes. A repeated tag is refused first.
    fn import(&mut self) -> Result<(), Fault> {
        let (stage, config, mut tags) = (&self.stage, self.cache.config(), self.model.tags());
        tags.iter_mut().step_by(5).for_each(|tag| *tag = -1);
        tags.chunks_mut(config.ways).for_each(|set| self.rng.shuffle(set));
        let mut import = |tag: &dyn Fn(usize) -> i64| {
            let bits = |set, way| tag(set * config.ways + way) as u64;
            let tags = stage.matrix("tags", DType::I64, [config.sets, config.ways], bits)?;
            Ok::<_, Fault>(self.cache.import_tags(stage.session.stream, stage.view(&tags)?))
        };
        for bad in [-2, self.table_rows, 0].into_iter().filter(|&bad| bad != 0 || tags.len() > 1) {
            let refused = import(&|_| bad)?;
            require!(matches!(refused, Err(Error::Index { .. })), "tags that are all {bad} gave {refused:?}");
        }
        import(&|slot| tags[slot])??;
        self.model.import(&tags);
        Ok(())
    }

    fn map_keys(&mut self) -> Result<(), Fault> {
        let (count, rows) = (self.stage.check.count, (self.table_rows + 1) / 2);
        // Two features share a table, and one is not cached.
        let starts = [self.table_rows - rows, -1, 0, self.table_rows - rows, 0];
        let indices: Vec<_> = (0..count).map(|_| self.rng.i64(-2..rows)).collect();
        let (offsets, stage) = (self.offsets(3 * starts.len(), count), &self.stage);
        let features =
            stage.matrix("features", DType::I64, [starts.len(), 2], |at, col| [starts[at], rows][col] as u64)?;
        let mut expected = vec![-1; count];
        for (bag, ends) in offsets.windows(2).enumerate().filter(|(bag, _)| starts[bag / 3] >= 0) {
            for position in (ends[0] as usize..ends[1] as usize).filter(|&position| indices[position] >= 0) {
                expected[position] = starts[bag / 3] + indices[position];
            }
        }
        let (given, bounds) = (stage.integers("indices", &indices)?, stage.integers("offsets", &offsets)?);
        let keys = stage.vector_out("keys", DType::I64, count)?;
        let (bounds, features) = (stage.view(&bounds)?, stage.view(&features)?);
        stage.run(self.cache.map_keys(stage.view(&given)?, bounds, features, stage.view(&keys)?))?;
        stage.expect_integers(&keys, &expected)?;

        let Some(place) = expected.iter().position(|&key| key >= 0) else { return Ok(()) };
        let past = stage.integers("indices", &[&indices[..place], &[rows], &indices[place + 1..]].concat())?;
        let call = self.cache.map_keys(stage.view(&past)?, bounds, features, stage.view(&keys)?);
        self.model.stats.out_of_range += stage.refuse(call, "indices", place)?;
        Ok(())
    }

    /// Gives every step one bad element among good ones. The model stays as it is, but for its count of them.
    fn bad_input(&mut self, kernel: &str) -> Result<(), Fault> {
        let mut good = self.batch();
        good.push(0);
        let (len, dim, Self { stage, cache, model, rng, .. }) = (good.len(), self.dim, self);
        let (place, config) = (rng.usize(..len), cache.config());
        let far = integer(stage.check.key_type, u64::MAX >> (65 - 8 * stage.check.key_type.size()));
        let bad = [stage.check.table.shape[2] as i64, far][rng.usize(..2)];
        let with_bad =
            |good: &[i64], bad| stage.integers("keys", &[&good[..place], &[bad], &good[place + 1..]].concat());
        let (keys, past_slots) = (with_bad(&good, bad)?, with_bad(&vec![0; len], (config.sets * config.ways) as i64)?);
        let (slots, rows) =
            (stage.vector_out("slots", DType::I32, len)?, stage.matrix("out", cache.dtype(), [len, dim], |_, _| 0)?);
        let (good, pooled) = (stage.integers("keys", &good)?, stage.matrix("out", cache.dtype(), [1, dim], |_, _| 0)?);
        let [bounds, past_bounds] = [len, len + 1].map(|end| stage.integers("offsets", &[0, end as i64]));
        let (keys, bounds, past_bounds) = (stage.view(&keys)?, &bounds?, &past_bounds?);

        let counted = &mut model.stats.out_of_range;
        *counted += stage.refuse(cache.prefetch(keys), "keys", place)?;
        *counted += stage.refuse(cache.update(keys, stage.view(&rows)?), "keys", place)?;
        *counted += stage.refuse(cache.pin(keys, stage.view(&slots)?), "keys", place)?;
        slots.check_unchanged(stage.session.stream)?;
        *counted += stage.refuse(cache.unpin(stage.view(&past_slots)?), "slots", place)?;
        *counted += stage.refuse(cache.gather(keys, stage.view(&rows)?), "keys", place)?;
        *counted +=
            stage.refuse(cache.pool(keys, stage.view(bounds)?, Pooling::Sum, stage.view(&pooled)?), "keys", place)?;
        let call = cache.pool(stage.view(&good)?, stage.view(past_bounds)?, Pooling::Sum, stage.view(&pooled)?);
        *counted += stage.refuse(call, "offsets", 1)?;
        stage.session.step(None);
        stage.refuse_on(kernel, &mut cache.lookup(keys, stage.view(&slots)?), "keys", place)?;
        *counted += 1;
        Ok(())
    }
}
