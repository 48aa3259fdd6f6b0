//! The `conform` command's exit statuses and report files.

use std::fs;

use serde_json::Value;
use tempfile::tempdir;

use crate::polygemm;

#[test]
fn the_cpu_passes_the_pitfalls_and_reaches_every_kernel() {
    let (folder, cpu) = (tempdir().unwrap(), ("POLYGEMM_BACKEND", &"cpu" as _));
    let filters = ["--filter", "pitfall/", "--filter", "refusal/", "--filter", "runtime/"];
    let arguments = [&["conform", "--json", "report.json", "--junit", "report.xml"], &filters[..]].concat();
    polygemm(folder.path(), &[cpu], &arguments).expect(0, &[" 0 failed"]);
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let report: Value = serde_json::from_str(&read("report.json")).unwrap();
    assert!(report["passed"].as_u64() > Some(100) && report["failed"] == 0 && report["unsupported"].is_u64());
    assert_eq!((&report["device"]["backend"], &report["device"]["emulated"]), (&"cpu".into(), &false.into()));
    assert_eq!(read("report.xml").matches("<testcase ").count(), report["cases"].as_array().unwrap().len());

    polygemm(folder.path(), &[cpu], &["conform", "--small"]).expect(0, &[" 0 failed"]);
}

#[test]
fn running_nothing_is_a_failure_and_bad_input_is_an_error() {
    let folder = tempdir().unwrap();
    fs::write(folder.path().join("cases.csv"), "m,n,k\n1,2,3\n").unwrap();
    let conform = |arguments: &[&str]| {
        polygemm(folder.path(), &[("POLYGEMM_BACKEND", &"cpu")], &[&["conform"], arguments].concat())
    };
    conform(&["--filter", "no such case"]).expect(1, &["no case ran"]);
    conform(&["--cases", "cases.csv"]).expect(2, &["cases.csv", "no safetensors file"]);
    conform(&["--cases", "missing"]).expect(2, &["missing", "No such file"]);
    conform(&["--cases", "."]).expect(2, &["not a regular file"]);
    conform(&["--known-failures", "missing"]).expect(2, &["missing", "No such file"]);
    conform(&["--case", "gemm", "--json", "no/such/folder"]).expect(2, &["cannot write no/such/folder"]);
    for bad in [["--shard", "0/2"], ["--shard", "2"], ["--jobs", "0"], ["--timeout", "inf"]] {
        conform(&bad).expect(2, &[bad[0].trim_start_matches('-')]);
    }
}
