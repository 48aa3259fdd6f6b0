//! The CUDA back end on drivers that are missing, incomplete or too old.

use std::{collections::BTreeSet, fs, os::unix::fs::symlink, path::Path};

use tempfile::{TempDir, tempdir};

use crate::{Ended, MULTIPLY, compile, polygemm};

/// A folder with the mock as the driver and as NVRTC. It has each function that the back end's source names, but one.
fn mock(lacking: &str) -> TempDir {
    let (folder, source) = (tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("../../backends/cuda/src"));
    let text = ["api.rs", "nvrtc.rs"].map(|file| fs::read_to_string(source.join(file)).unwrap()).concat();
    let is_function = |word: &&str| {
        let rest = word.strip_prefix("cu").or(word.strip_prefix("nvrtc"));
        rest.is_some_and(|rest| rest.starts_with(char::is_uppercase)) && *word != lacking
    };
    let names: BTreeSet<_> = text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(is_function).collect();
    let others = folder.path().join("others.c");
    fs::write(
        &others,
        names
            .iter()
            .map(|name| format!("__attribute__((weak)) int {name}(void) {{ return 0; }}\n"))
            .collect::<String>(),
    )
    .unwrap();
    let library = compile("driver.c", folder.path().join("libcuda.so.1"), &[others.to_str().unwrap()]);
    for alias in ["libcuda.so", "libnvrtc.so.12"] {
        symlink(&library, folder.path().join(alias)).unwrap();
    }
    folder
}

fn with(folder: &TempDir, backend: &str, arguments: &[&str]) -> Ended {
    polygemm(folder.path(), &[("LD_LIBRARY_PATH", &folder.path()), ("POLYGEMM_BACKEND", &backend)], arguments)
}

#[test]
fn without_a_driver_cuda_is_an_error_and_never_a_cpu_run() {
    let folder = tempdir().unwrap();
    // A machine that has the driver gives another reason, once its devices are hidden.
    let variables: [(_, &dyn AsRef<_>); 2] = [("POLYGEMM_BACKEND", &"cuda"), ("CUDA_VISIBLE_DEVICES", &"")];
    for command in [MULTIPLY, &["devices"], &["bench"]] {
        let ended = polygemm(folder.path(), &variables, command);
        assert!(!ended.expect(2, &["the cuda back end is unusable"]).text.contains("passed"));
    }
}

#[test]
#[ignore = "needs a C compiler"]
fn a_missing_function_is_named_and_a_list_goes_on_to_the_cpu() {
    for function in ["cuLaunchKernelEx", "cuEventElapsedTime", "nvrtcGetCUBIN"] {
        let folder = mock(function);
        with(&folder, "cuda:1", MULTIPLY).expect(2, &[&format!("lacks {function}")]);
        with(&folder, "cuda,cpu", MULTIPLY).expect(0, &["cpu:0", "1 passed"]);
    }
}

#[test]
#[ignore = "needs a C compiler"]
fn a_driver_without_a_device_gives_its_own_reason() {
    let folder = mock("");
    let variables: [(_, &dyn AsRef<_>); 2] = [("LD_LIBRARY_PATH", &folder.path()), ("MOCK_NO_DEVICE", &"1")];
    polygemm(folder.path(), &variables, &["devices"]).expect(0, &["CUDA_ERROR_NO_DEVICE"]);
}

#[test]
#[ignore = "needs a C compiler"]
fn a_card_that_is_too_old_is_passed_over_before_it_is_touched() {
    let folder = mock("");
    with(&folder, "auto", &["devices"])
        .expect(0, &["0: Card 0, unusable: its compute capability is 7.0", "selected: cuda:1"]);
    with(&folder, "cuda:0", MULTIPLY).expect(2, &["compute capability is 7.0"]);
}

#[test]
#[ignore = "needs a C compiler"]
fn a_module_that_the_driver_rejects_gives_both_versions() {
    let arguments = [MULTIPLY, &["--kernel", "default"]].concat();
    with(&mock(""), "cuda", &arguments).expect(1, &["CUDA 12.2", "NVRTC 12.9", "CUDA_ERROR_UNSUPPORTED_PTX_VERSION"]);
}

#[test]
#[ignore = "needs a C compiler, and a machine without CUDA 12"]
fn without_nvrtc_the_error_says_how_to_install_it() {
    let folder = mock("");
    fs::remove_file(folder.path().join("libnvrtc.so.12")).unwrap();
    with(&folder, "cuda:1", MULTIPLY).expect(2, &["pip install nvidia-cuda-nvrtc-cu12"]);
}
