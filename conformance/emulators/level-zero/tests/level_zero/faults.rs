//! Faults that are planted in a kernel's source or in the driver. Each test runs itself again with its fault in place.

use std::{env, fs, path::Path, process::Command, thread};

use polygemm::{Device, Error};
use polygemm_level_zero::{Recipe, Units};

use crate::{NARROW, WIDE, kernels::THIN, stream};

const BACK_END: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../backends/level-zero");

/// Runs `body` in a process with the variable that `plant` makes in a folder, and gives its standard error.
fn with_fault(variable: &str, plant: impl FnOnce(&Path) -> String, body: impl FnOnce()) -> Option<String> {
    if env::var_os(variable).is_some() {
        body();
        return None;
    }
    let folder = tempfile::tempdir().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--ignored", "--nocapture", "--exact", thread::current().name().unwrap()])
        .env(variable, plant(folder.path()))
        .env("POLYGEMM_CACHE_DIR", folder.path())
        .output()
        .unwrap();
    let [report, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(report.contains("1 passed") && !errors.contains("LEAK"), "{report}{errors}");
    Some(errors)
}

/// The same, with one piece of the thin tile's source replaced.
fn with_edit(units: Units, entry: &str, [right, wrong]: [&str; 2], body: impl FnOnce()) -> Option<String> {
    let plant = |folder: &Path| {
        let mut programs = units.programs().into_iter();
        let recipe =
            Recipe::new(&programs.find(|it| it.entry == entry && it.defines.contains(&("PART_M", 8))).unwrap());
        assert!(recipe.text.contains(right), "the source no longer has {right:?}");
        let (source, binary) = (folder.join("faulty.cl"), folder.join("faulty.spv"));
        fs::write(&source, recipe.text.replace(right, wrong)).unwrap();
        let compiled = Command::new(format!("{BACK_END}/kernels/compile")).args([&source, &binary]).status();
        assert!(compiled.unwrap().success());
        format!("{BACK_END}/spirv/{}:{}", recipe.file, binary.display())
    };
    with_fault("POLYGEMM_EMULATOR_SWAP", plant, body)
}

/// The kernel is wrong when it is forced, and otherwise the first-use check puts another in its place.
fn is_wrong_and_replaced(ordinal: usize, kernel: &str) {
    let stream = stream(ordinal);
    assert!(!THIN.run(&stream, Some(kernel)).unwrap().0);
    let (right, chosen) = THIN.run(&stream, None).unwrap();
    assert!(right && chosen != kernel, "{chosen}");
}

#[test]
#[ignore = "needs conformance/emulate level-zero and clang-15"]
fn a_wrong_order_of_blocks_is_caught() {
    let edit = ["b[f] = loaded[f];", "b[f] = loaded[f % 2 * 2 + f / 2];"];
    let errors = with_edit(Units::Wide, "xmx_block", edit, || is_wrong_and_replaced(WIDE, "xmx-block:tile=8x32"));
    assert!(errors.is_none_or(|errors| errors.contains("failed its check")));
}

#[test]
#[ignore = "needs conformance/emulate level-zero and clang-15"]
fn a_wrong_order_of_terms_in_a_lane_is_caught() {
    let edit = [".s08192a3b4c5d6e7f", ".s8091a2b3c4d5e6f7"];
    let errors = with_edit(Units::Narrow, "xmx_staged", edit, || is_wrong_and_replaced(NARROW, "xmx-staged:tile=8x32"));
    assert!(errors.is_none_or(|errors| errors.contains("failed its check")));
}

/// A prefetch changes no result, so only the rule can catch this. The driver then reports a lost device.
#[test]
#[ignore = "needs conformance/emulate level-zero and clang-15"]
fn a_misaligned_block_is_caught() {
    let edit = ["const int pieces =", "from.base += 16; const int pieces ="];
    let errors = with_edit(Units::Wide, "xmx_block", edit, || {
        let error = THIN.run(&stream(WIDE), None).unwrap_err();
        assert!(matches!(&error, Error::Backend(text) if text.contains("DEVICE_LOST: the GPU hung")), "{error}");
    });
    assert!(errors.is_none_or(|errors| errors.contains("must be aligned to 64 bytes")));
}

#[test]
#[ignore = "needs conformance/emulate level-zero and clang-15"]
fn a_module_that_does_not_build_gives_its_log() {
    with_edit(Units::Wide, "xmx_block", ["prefetch_16b_8r16x2c", "prefetch_of_no_device"], || {
        let stream = stream(WIDE);
        let error = THIN.run(&stream, Some("xmx-block:tile=8x32")).unwrap_err().to_string();
        assert!(error.contains("refused xmx_block") && error.contains("prefetch_of_no_device"), "{error}");
        assert_eq!(THIN.run(&stream, None).unwrap(), (true, "xmx-staged:tile=8x32".into()));
    });
}

#[test]
#[ignore = "needs conformance/emulate level-zero"]
fn an_old_driver_is_refused() {
    let body = || {
        let error = Device::open("level-zero").unwrap_err().to_string();
        assert!(error.contains("build 26241, and 24.35.30872 or newer is needed"), "{error}");
    };
    with_fault("POLYGEMM_EMULATOR_BUILD", |_| "26241".into(), body);
}
