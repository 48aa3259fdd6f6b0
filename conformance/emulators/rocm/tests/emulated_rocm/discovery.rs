//! Cards and installations that cannot be used say why, before anything can abort.

use std::process::Command;

use polygemm::{Device, f16};

use crate::{DEVICE, passes, square};

fn refusal(choice: &str) -> String {
    Device::open(choice).unwrap_err().to_string()
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn unusable_cards_are_passed_over() {
    passes(&[(DEVICE, "gfx803,gfx950,gfx942")], || {
        assert!(refusal("rocm:0").contains("it is a gfx803, and gfx900 or newer is needed"));
        assert!(refusal("rocm:1").contains("does not know gfx950: install a newer ROCm"));
        let device = Device::open("rocm")?;
        assert_eq!(device.ordinal(), 2);
        assert_eq!(square::<f32>(&device.stream(), 256)?, "rocblas");
        assert!(square::<f16>(&device.stream(), 40)?.starts_with("mfma:"));
        Ok(())
    });
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn a_card_without_rocblas_or_matrix_units_runs_the_portable_kernels() {
    let said = passes(&[(DEVICE, "gfx1030")], || {
        assert!(square::<f16>(&Device::open("rocm")?.stream(), 256)?.starts_with("portable:"));
        Ok(())
    });
    assert!(said.contains("has no kernels for gfx1030"), "{said}");
}

#[test]
#[ignore = "needs the ROCm emulator"]
fn a_runtime_without_a_function_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let (path, empty) = (folder.path(), ["-shared", "-xc", "/dev/null", "-o"]);
    assert!(Command::new("cc").args(empty).arg(path.join("libamdhip64.so.7")).status().unwrap().success());
    passes(&[("LD_LIBRARY_PATH", path.to_str().unwrap())], || {
        assert!(refusal("rocm").contains("libamdhip64.so.7: undefined symbol: hip"), "{}", refusal("rocm"));
        Ok(())
    });
}
