//! `polygemm bench` and `polygemm tune`, run as a user runs them.
#![cfg(feature = "cpu")]

use std::{fs, process::Command};

use serde_json::Value;

const WORKLOAD: &str = "\
suite;m;n;k;layout;in;batch;form;block;sparsity;dense_layout;dtype;sets;queries;fill;hit_rate
<a & b>;24;17;33;nt;f32
<a & b>;5;6;7;tn;f64;9;pointers
sparse;32;5;48;;;;;16;0,5;t;f32
keys;;;;;;;;;;;;64;1000;1;90%
keys;;;;;;;;;;;;64;1000;1;10%
";

/// A folder with the workload in it, which is the working directory and the cache folder of each run.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("work.csv"), WORKLOAD).unwrap();
        Self(folder)
    }

    /// The exit status, and what went to standard error.
    fn run(&self, variables: &[(&str, &str)], arguments: &str) -> (i32, String) {
        let mut command = Command::new(env!("CARGO_BIN_EXE_polygemm"));
        command.current_dir(self.0.path()).env_clear().env("POLYGEMM_BACKEND", "cpu").env("POLYGEMM_CACHE_DIR", ".");
        let output = command.envs(variables.iter().copied()).args(arguments.split(' ')).output().unwrap();
        (output.status.code().unwrap(), String::from_utf8(output.stderr).unwrap())
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path().join(file)).unwrap()
    }

    fn rows(&self) -> Vec<Value> {
        serde_json::from_str::<Value>(&self.read("out.json")).unwrap()["rows"].as_array().unwrap().clone()
    }
}

#[test]
fn the_built_in_selection_checks_all_four_ops_beside_a_peer() {
    let desk = Desk::new();
    assert_eq!(desk.run(&[], "bench --quick --millis 0 --json out.json"), (0, String::new()));
    let rows = desk.rows();
    for op in ["gemm", "batched_gemm", "bsr_addmm", "cache_lookup"] {
        assert!(rows.iter().any(|row| row["op"] == op), "{op}");
    }
    for row in rows {
        assert!(row["verified"] == true && row["micros"].as_f64().unwrap() > 0.0, "{row}");
        let has_peer = cfg!(feature = "faer") || row["op"] == "cache_lookup";
        assert!(!has_peer || row["ratio"].as_f64().unwrap() > 0.0, "{row}");
    }
}

#[test]
fn a_suite_and_its_kernels_can_be_picked_and_labels_stay_text() {
    let desk = Desk::new();
    assert_eq!(desk.run(&[], "bench work.csv --quick --millis 0 --svg out.svg").0, 0);
    assert!(desk.read("out.svg").contains(">&lt;a &amp; b&gt; 24x17x33 nt f32<"));
    assert_eq!(
        desk.run(&[], "bench work.csv --quick --millis 0 --suite SPARSE --kernels reference --json out.json").0,
        0
    );
    let rows = desk.rows();
    assert_eq!((rows.len(), &rows[0]["candidates"][0]["kernel"]), (1, &"reference-bsr".into()));
}

#[test]
fn bad_input_is_named_and_gives_status_2() {
    let desk = Desk::new();
    fs::write(desk.0.path().join("bad.csv"), WORKLOAD.replace("nt", "tx")).unwrap();
    let cases = [
        ("use", "bench bad.csv", "bad.csv: line 2: `layout`"),
        ("use", "tune missing.csv", "missing.csv"),
        ("use", "tune work.csv --suite spares", "\"sparse\""),
        ("yes", "bench work.csv", "error: `POLYGEMM_TUNE`"),
    ];
    for (mode, arguments, cause) in cases {
        let (status, errors) = desk.run(&[("POLYGEMM_TUNE", mode)], arguments);
        assert!(status == 2 && errors.contains(cause), "{arguments}: {status} {errors}");
    }
}

#[test]
fn a_recording_is_tuned_and_then_used_and_damage_gives_one_warning() {
    let (desk, bench) = (Desk::new(), "bench work.csv --quick --millis 0");
    assert_eq!(desk.run(&[("POLYGEMM_TUNE_RECORD", "met.csv")], bench), (0, String::new()));
    assert_eq!(desk.run(&[], "tune met.csv --budget 100"), (0, String::new()));
    let (status, log) = desk.run(&[("POLYGEMM_LOG", "info")], bench);
    for op in [" gemm f32", " batched_gemm f64", " bsr_addmm ", " cache_lookup "] {
        let choices: Vec<_> = log.lines().filter(|line| line.contains(op)).collect();
        assert!(status == 0 && !choices.is_empty(), "{log}");
        assert!(choices.iter().all(|line| line.contains("tuned for this problem")), "{log}");
    }

    let stale = desk.read("tuning.tsv").replace("\tpolygemm ", "\tpolygemm 0.") + "half a line";
    fs::write(desk.0.path().join("tuning.tsv"), stale).unwrap();
    let (status, errors) = desk.run(&[], bench);
    assert_eq!((status, errors.lines().count()), (0, 1), "{errors}");
}
