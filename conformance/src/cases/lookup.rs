//! CacheLookup.

use super::{Suite, edges};

pub(super) fn add(suite: &mut Suite) {
    for keys in ["i64", "i32"] {
        for ways in [32, 1, 4, 64, 7] {
            suite.describe("reach", format!("lookup type={keys} sets=37 ways={ways} n=1100 misses"));
        }
        for n in [0].into_iter().chain(edges(1024)) {
            suite.describe("sweep", format!("lookup type={keys} sets=64 n={n} keys=end tags=end out=end misses"));
        }
        for sets in [1, 2, 3, 255, 256, 257, 65537] {
            for ways in [1, 32] {
                suite.describe("sweep", format!("lookup type={keys} sets={sets} ways={ways} n=3000"));
            }
        }
        for ways in [32, 1] {
            let table = format!("lookup type={keys} sets=101 ways={ways} n=700");
            let layouts = [
                "tags=off1",
                "tags=t",
                "tags=pad1",
                "tags=pad2",
                "tags=fliprows,flipcols",
                "keys=off1 out=off1",
                "keys=skip1 out=skip2",
                "keys=flipcols",
                "out=flipcols",
                "keys=samecol",
            ];
            layouts.iter().for_each(|layout| suite.describe("strides", format!("{table} {layout} misses")));
            let options = [
                "fill=0",
                "fill=10",
                "fill=400",
                "hits=0",
                "hits=100",
                "skipped=50",
                "skipped=100",
                "invalid=1000",
                "invalid=0 skipped=9",
                "invalid=4294967303 skipped=9",
            ];
            options.iter().for_each(|option| suite.describe("values", format!("{table} {option} misses")));
            for limit in [-1, 0, 1, 33, 699, 700, 701, i32::MAX] {
                suite.describe("values", format!("{table} limit={limit} {}", if limit == 33 { "" } else { "misses" }));
            }
        }
        // More keys than one wave of a GPU's threads takes.
        suite.describe("tiles", format!("lookup type={keys} sets=1009 n=600001 skipped=10 invalid=5 misses"));
    }
    for ways in 1..=128 {
        suite.describe(
            "sweep",
            format!("lookup type={} sets=5 ways={ways} n=400 tags=end misses", ["i64", "i32"][ways / 3 % 2]),
        );
    }
}
