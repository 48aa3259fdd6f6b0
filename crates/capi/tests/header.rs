//! The committed headers are the ones that the source generates.

use std::{env, fs, path::Path};

use cbindgen::ir::{Constant, ItemContainer};

#[test]
fn the_header_is_current() {
    check("capi", "polygemm.h");
}

#[test]
fn the_plug_in_header_is_current() {
    check("core", "polygemm_backend.h");
}

fn check(folder: &str, header: &str) {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name(folder);
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let (excluded, mut generated) = (config.export.exclude.clone(), Vec::new());
    let mut bindings =
        cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate().unwrap();
    // cbindgen itself does not exclude associated constants. It appends their type's name to theirs.
    let kept = |constant: &Constant| !excluded.iter().any(|name| constant.path.name().starts_with(name));
    bindings.constants.retain(kept);
    for item in &mut bindings.items {
        if let ItemContainer::Struct(item) = item {
            item.associated_constants.retain(kept);
        }
    }
    bindings.write(&mut generated);
    let path = root.join("include").join(header);
    if env::var_os("POLYGEMM_BLESS").is_some() {
        fs::write(&path, &generated).unwrap();
    }
    assert!(fs::read(path).unwrap() == generated, "{header} is stale: run this test with POLYGEMM_BLESS=1");
}
