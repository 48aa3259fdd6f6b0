//! EmbeddingCache.

use polygemm::OpId;

use super::Suite;
use crate::{Fault, Session, cache::scenarios};

type Body = fn(&Session<'_>) -> Result<(), Fault>;

pub(super) fn add(suite: &mut Suite) {
    let types = ["f32", "f16", "bf16"];
    suite.describe("reach", "cache sets=3 type=f16");
    suite.describe("reach", "cache sets=5 ways=7 dim=3 policy=lfu keytype=i32");
    for (index, ways) in [1, 2, 3, 4, 8, 15, 16, 31, 32, 33, 48, 64, 100, 128].into_iter().enumerate() {
        for policy in ["lru", "lfu"] {
            let (dtype, keys) = (types[index % 3], ["i64", "i32"][index % 2]);
            suite.describe(
                "sweep",
                format!("cache sets=7 ways={ways} policy={policy} type={dtype} keytype={keys} rounds=14"),
            );
        }
    }
    for dtype in types {
        for dim in [1, 2, 4, 6, 7, 64, 100, 257, 4104] {
            suite.describe("sweep", format!("cache sets=2 ways=8 dim={dim} type={dtype} table=end keys=end out=end"));
        }
        let tables = ["table=off1", "table=pad1", "table=pad4", "table=aligned", "table=fliprows"];
        let others =
            ["out=t", "out=off2", "out=pad1", "out=skip1", "out=fliprows,flipcols", "keys=skip1", "keys=flipcols"];
        for layout in tables.iter().chain(&others) {
            suite.describe("strides", format!("cache sets=3 dim=16 type={dtype} {layout}"));
        }
    }
    for policy in ["lru", "lfu"] {
        // Far more misses than ways, far more sets than keys, a table that fits, and a table of one row.
        for shape in
            ["sets=1 n=1500 rows=4000", "sets=1500 ways=2 n=40", "sets=9 rows=100 n=500", "sets=2 rows=1 n=700"]
        {
            suite.describe("values", format!("cache {shape} dim=4 policy={policy}"));
        }
        // Many blocks of a GPU, and many tasks of the CPU.
        suite.describe("tiles", format!("cache sets=1009 n=15001 rows=90000 type=f16 policy={policy}"));
        if suite.full {
            suite.describe("tiles", format!("cache sets=20011 n=300001 rows=1500000 dim=2 policy={policy}"));
        }
    }
    let full = suite.full;
    let mut add =
        |name, bytes, body: Body| suite.scenario(format!("cache/{name}"), OpId::CACHE_PREFETCH, 1 << 18, bytes, body);
    add("a set with more misses than ways", 0, scenarios::overfull_set);
    add("long stretches of skipped keys", 0, scenarios::skipped_stretches);
    add("prefetches on a second stream", 0, scenarios::two_streams);
    add("a graph that outlives its cache", 0, scenarios::graph);
    if full {
        add("keys above 32 bits", 8 << 30, scenarios::long_keys);
    }
}
