//! What random steps on one stream do not reach.

use fastrand::Rng;
use polygemm::{Buffer, CacheConfig, Call, DType, EmbeddingCache, MatMut, MatRef, Stream, f16};

use super::{model::Model, replay::value};
use crate::{Fault, Session, check::require, lookup::set_of, memory::Memory};

const ROWS: usize = 4000;
const DIM: usize = 16;
const COUNT: usize = 300;
const CONFIG: CacheConfig = CacheConfig::new(24);

/// A version of each of some rows.
fn rows(versions: impl Iterator<Item = (i64, u64)>) -> Vec<f32> {
    versions.flat_map(|(key, version)| (0..DIM).map(move |col| value(key, version, col) as f32)).collect()
}

fn pinned_table(stream: &Stream) -> Result<Buffer<f32>, Fault> {
    let mut table = stream.pinned(ROWS * DIM)?;
    table.host_mut()?.copy_from_slice(&rows((0..ROWS as i64).map(|key| (key, 0))));
    Ok(table)
}

fn batch(seed: u64) -> Vec<i64> {
    let mut rng = Rng::with_seed(seed);
    (0..COUNT).map(|_| rng.i64(0..ROWS as i64)).collect()
}

fn check_table(table: &[f32], model: &Model) -> Result<(), Fault> {
    let expected = rows((0..ROWS as i64).map(|key| (key, model.latest(key))));
    let wrong = table.iter().zip(&expected).position(|(found, expected)| found != expected);
    require!(wrong.is_none(), "row {} of the table is not its last update", wrong.unwrap_or_default() / DIM);
    Ok(())
}

/// Each next batch is prefetched from pinned memory on a second stream, and nothing waits until the end.
pub(crate) fn two_streams(session: &Session<'_>) -> Result<(), Fault> {
    let (main, side) = (session.stream, &session.stream.device().new_stream()?);
    let (mut cache, mut model) = (EmbeddingCache::owning(main, pinned_table(main)?, DIM, CONFIG)?, Model::new(CONFIG));
    let mut steps = Vec::new();
    for version in 1..=8 {
        let keys = batch(version);
        let new = main.upload(&rows(keys.iter().map(|&key| (key, version))))?;
        steps.push((version, main.upload(&keys)?, new, main.zeros::<f32>(COUNT * DIM)?));
    }
    for index in 0..steps.len() {
        let (_, keys, _, seen) = &mut steps[index];
        cache.gather(MatRef::new(keys, [COUNT])?, MatMut::new(seen, [COUNT, DIM])?).run(main)?;
        cache.prefetch(MatRef::new(&steps[(index + 1) % steps.len()].1, [COUNT])?).run(side)?;
        let (_, keys, new, _) = &steps[index];
        cache.update(MatRef::new(keys, [COUNT])?, MatRef::new(new, [COUNT, DIM])?).run(main)?;
    }
    cache.flush().run(side)?;
    for &(version, _, _, ref seen) in &steps {
        let expected = rows(batch(version).into_iter().map(|key| (key, model.latest(key))));
        require!(main.download(seen)? == expected, "gather {version} gave stale rows");
        batch(version).into_iter().for_each(|key| model.update(key, version));
    }
    check_table(cache.table().expect("the cache owns a table of f32").host()?, &model)
}

/// A graph replays a prefetch and an update, also after the cache has been dropped.
pub(crate) fn graph(session: &Session<'_>) -> Result<(), Fault> {
    session.require_graphs()?;
    let stream = session.stream;
    let (mut table, mut model) = (pinned_table(stream)?, Model::new(CONFIG));
    let (mut keys, mut new) = (stream.zeros::<i64>(COUNT)?, stream.zeros::<f32>(COUNT * DIM)?);
    let mut cache = EmbeddingCache::new(stream, MatMut::new(&mut table, [ROWS, DIM])?, CONFIG)?;
    let graph = stream.device().capture(|stream| {
        cache.prefetch(MatRef::new(&keys, [COUNT])?).run(stream)?;
        cache.update(MatRef::new(&keys, [COUNT])?, MatRef::new(&new, [COUNT, DIM])?).run(stream)
    })?;
    let mut replay = |model: &mut Model, version| {
        let batch = batch(version);
        stream.write(&mut keys, 0, &batch)?;
        stream.write(&mut new, 0, &rows(batch.iter().map(|&key| (key, version))))?;
        model.prefetch(&batch);
        batch.into_iter().for_each(|key| model.update(key, version));
        graph.launch(stream)
    };
    (1..=6).try_for_each(|version| replay(&mut model, version))?;
    let stats = cache.stats(stream)?;
    require!(stats == model.stats, "the counters are {stats:?}, expected {:?}", model.stats);
    drop(cache);
    replay(&mut model, 7)?;
    check_table(&stream.download(&table)?, &model)
}

/// One batch has one key more for a set than it has ways: the largest stays in the table, and is served from there.
pub(crate) fn overfull_set(session: &Session<'_>) -> Result<(), Fault> {
    let stream = session.stream;
    let mut cache = EmbeddingCache::owning(stream, pinned_table(stream)?, DIM, CacheConfig::new(4))?;
    let mut keys: Vec<_> = (0..).filter(|&key| set_of(key, 4) == 0).take(33).collect();
    keys.reverse();
    let (given, mut slots, mut out) = (stream.upload(&keys)?, stream.zeros::<i32>(33)?, stream.zeros::<f32>(33 * DIM)?);
    let given = MatRef::new(&given, [33])?;
    cache.prefetch(given).run(stream)?;
    cache.lookup(given, MatMut::new(&mut slots, [33])?).run(stream)?;
    cache.gather(given, MatMut::new(&mut out, [33, DIM])?).run(stream)?;
    let slots = stream.download(&slots)?;
    require!(slots[0] == -1 && slots[1..].iter().copied().eq((0..32).rev()), "the slots of {keys:?} are {slots:?}");
    require!(stream.download(&out)? == rows(keys.iter().map(|&key| (key, 0))), "the gather gave wrong rows");
    Ok(())
}

/// A lookup finds the few keys among long stretches of skipped ones, as tables that are not cached give.
pub(crate) fn skipped_stretches(session: &Session<'_>) -> Result<(), Fault> {
    const LEN: usize = 100_001;
    let stream = session.stream;
    let (mut cache, mut model) =
        (EmbeddingCache::owning(stream, pinned_table(stream)?, DIM, CONFIG)?, Model::new(CONFIG));
    let mut keys = vec![-1; LEN];
    [(1 << 15) - 1, 1 << 16, LEN - 1].into_iter().zip(7..).for_each(|(place, key)| keys[place] = key);
    let (uploaded, mut slots) = (stream.upload(&keys)?, stream.zeros::<i32>(LEN)?);
    let given = MatRef::new(&uploaded, [LEN])?;
    cache.prefetch(given).run(stream)?;
    model.prefetch(&keys);
    cache.lookup(given, MatMut::new(&mut slots, [LEN])?).run(stream)?;
    let expected = model.lookup(&keys);
    let wrong =
        stream.download(&slots)?.into_iter().zip(expected).position(|(found, expected)| i64::from(found) != expected);
    require!(wrong.is_none(), "the slot at position {} is wrong", wrong.unwrap_or_default());
    Ok(())
}

/// Keys that differ only above 32 bits are told apart, and written back to their own rows.
pub(crate) fn long_keys(session: &Session<'_>) -> Result<(), Fault> {
    const KEYS: [i64; 2] = [5, (1 << 32) + 5];
    let (stream, table_rows) = (session.stream, KEYS[1] as usize + 1);
    let table = Memory::new(stream, 2 * table_rows)?;
    let (start, new) = (table.extent().0, [1.0, 2.0].map(f16::from_f32));
    let (keys, values, mut slots) = (stream.upload(&KEYS)?, stream.upload(&new)?, stream.zeros::<i32>(2)?);
    let keys = MatRef::new(&keys, [2])?;
    // SAFETY: the table outlives the cache, and its rows are read only after they have been written.
    unsafe {
        KEYS.iter().try_for_each(|&key| stream.write_raw(start.add(2 * key as usize), &[0; 2]))?;
        let view = MatMut::from_raw(stream.device(), DType::F16, start.cast(), [table_rows, 1], [1, 1])?;
        let mut cache = EmbeddingCache::foreign(stream, view, CacheConfig::new(1).ways(2))?;
        for (prefetched, expected) in [(1..2, [-1, 0]), (0..2, [1, 0])] {
            cache.prefetch(keys.slice(0..1, prefetched)?).run(stream)?;
            cache.lookup(keys, MatMut::new(&mut slots, [2])?).run(stream)?;
            let slots = stream.download(&slots)?;
            require!(slots == expected, "the slots of {KEYS:?} are {slots:?}, expected {expected:?}");
        }
        cache.update(keys, MatRef::new(&values, [2, 1])?).run(stream)?;
        drop(cache);
        for (key, new) in KEYS.into_iter().zip(new) {
            let mut found = [0; 2];
            stream.read_raw(start.add(2 * key as usize), &mut found)?;
            require!(found == new.to_ne_bytes(), "row {key} was not written back");
        }
    }
    Ok(())
}
