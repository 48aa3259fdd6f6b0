//! Choosing a back end, and loading plug-ins that are written in C.

use std::{
    fs,
    path::{Path, PathBuf},
};

use tempfile::tempdir;

use crate::{Ended, MULTIPLY, compile, polygemm};

/// The example back end, after a statement has changed its table.
fn plugin(folder: &Path, change: &str, flags: &[&str]) -> PathBuf {
    compile("plugin.c", folder.join("libexample.so"), &[&[&*format!("-DCHANGE={change}")], flags].concat())
}

fn multiply(folder: &Path, backend: &str) -> Ended {
    polygemm(folder, &[("POLYGEMM_PLUGIN_PATH", &folder), ("POLYGEMM_BACKEND", &backend)], MULTIPLY)
}

#[test]
fn a_misspelt_back_end_is_an_error_even_in_a_list() {
    let folder = tempdir().unwrap();
    for backend in ["cdua", "cdua,cpu", "cpu,cdua"] {
        multiply(folder.path(), backend).expect(2, &["\"cdua\" is not one of auto", "cpu"]);
    }
    multiply(folder.path(), "cpu:7").expect(2, &["there is no device 7"]);
    multiply(folder.path(), " CPU : 0 ").expect(0, &["cpu:0", "1 passed"]);
}

#[test]
#[ignore = "needs a C compiler"]
fn the_example_passes_the_suite() {
    let folder = tempdir().unwrap();
    let library = compile("../../../core/examples/backend.c", folder.path().join("example.so"), &["-pedantic"]);
    let ended =
        polygemm(folder.path(), &[("POLYGEMM_PLUGIN_PATH", &library), ("POLYGEMM_BACKEND", &"example")], &["conform"]);
    let summary = ended.expect(0, &["example:0 (Example device)", " 0 failed"]).text.lines().last().unwrap().to_owned();
    assert!(summary.split(' ').next().unwrap().parse::<usize>().unwrap() > 500, "{summary}");
}

#[test]
#[ignore = "needs a C compiler"]
fn shorter_and_longer_tables_work() {
    // The example itself has null for every optional entry.
    for change in ["", "table.size = offsetof(PgTable, describe)", "table.size += 64"] {
        let folder = tempdir().unwrap();
        plugin(folder.path(), change, &[]);
        multiply(folder.path(), "example").expect(0, &["1 passed"]);
    }
}

#[test]
#[ignore = "needs a C compiler"]
fn a_table_that_cannot_work_is_refused_with_the_reason() {
    let refusals = [
        ("table.abi_major = 2", "-DENTRY=polygemm_backend_v1", "version 2"),
        ("", "-DENTRY=polygemm_backend_v2", "version 2"),
        ("table.launch = NULL", "-O2", "`launch`"),
        ("table.size = offsetof(PgTable, release)", "-O2", "`release`"),
        ("table.name = NULL", "-O2", "no name"),
        ("return NULL", "-O2", "no table"),
    ];
    for (change, flag, reason) in refusals {
        let folder = tempdir().unwrap();
        plugin(folder.path(), change, &[flag]);
        multiply(folder.path(), "example").expect(2, &["libexample.so", reason]);
        multiply(folder.path(), "cpu").expect(0, &["1 passed"]);
    }
}

#[test]
#[ignore = "needs a C compiler"]
fn only_auto_and_a_list_fall_back_and_they_say_why() {
    let folder = tempdir().unwrap();
    let path = folder.path();
    plugin(path, "table.devices = no_driver", &[]);
    multiply(path, "example").expect(2, &["its driver is asleep"]);
    let variables: [(_, &dyn AsRef<_>); 3] =
        [("POLYGEMM_PLUGIN_PATH", &path), ("POLYGEMM_BACKEND", &"example, cpu"), ("POLYGEMM_LOG", &"info")];
    polygemm(path, &variables, MULTIPLY).expect(0, &["its driver is asleep", "cpu:0", "1 passed"]);
    polygemm(path, &variables[..1], &["devices"]).expect(0, &["unusable: its driver is asleep"]);
}

#[test]
#[ignore = "needs a C compiler"]
fn a_plug_in_is_found_from_anywhere_and_never_in_the_working_directory() {
    let (installed, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    let (installed, elsewhere, example) = (installed.path(), elsewhere.path(), ("POLYGEMM_BACKEND", &"example" as _));
    let library = plugin(installed, "", &[]);
    fs::write(installed.join("notes.txt"), "not a library").unwrap();
    for path in [installed, &library] {
        polygemm(elsewhere, &[("POLYGEMM_PLUGIN_PATH", &path), example], MULTIPLY).expect(0, &["1 passed"]);
    }
    polygemm(installed, &[example], MULTIPLY).expect(2, &["is not one of"]);
    for path in ["", ":"] {
        polygemm(installed, &[("POLYGEMM_PLUGIN_PATH", &path), example], MULTIPLY).expect(2, &["is not one of"]);
    }
}

#[test]
#[ignore = "needs a C compiler"]
fn a_plug_in_overrides_the_linked_back_end_of_its_name() {
    let folder = tempdir().unwrap();
    plugin(folder.path(), "table.name = \"CPU\"", &[]);
    multiply(folder.path(), "cpu").expect(0, &["cpu:0 (Example device)"]);
}

#[test]
#[ignore = "needs a C compiler"]
fn a_missing_dependency_shows_the_loaders_text() {
    let folder = tempdir().unwrap();
    let dependency = compile("plugin.c", folder.path().join("libgone.so"), &["-DCHANGE=", "-Wl,-soname,libgone.so.7"]);
    plugin(folder.path(), "", &["-Wl,--no-as-needed", dependency.to_str().unwrap()]);
    fs::remove_file(dependency).unwrap();
    multiply(folder.path(), "example").expect(2, &["libexample.so", "libgone.so.7"]);
}

#[test]
#[ignore = "needs a C compiler"]
fn a_back_end_that_declines_everything_does_not_pass() {
    let folder = tempdir().unwrap();
    plugin(folder.path(), "table.candidates = no_candidates", &[]);
    multiply(folder.path(), "example").expect(1, &["no case ran", "1 unsupported"]);
}

#[test]
fn a_bad_setting_is_the_only_thing_reported() {
    let folder = tempdir().unwrap();
    let variables: [(_, &dyn AsRef<_>); 2] = [("POLYGEMM_BACKEND", &"rocm:99,cpu"), ("POLYGEMM_THREADS", &"0")];
    let ended = polygemm(folder.path(), &variables, MULTIPLY);
    assert!(!ended.expect(2, &["POLYGEMM_THREADS"]).text.contains("rocm"), "{ended:?}");
}
