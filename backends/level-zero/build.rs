//! Lists the files in `spirv` for embedding. Whatever is there builds, so a kernel can change before its binary does.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=spirv");
    let mut names = Vec::new();
    for entry in fs::read_dir("spirv")? {
        names.extend(entry?.file_name().into_string().ok().filter(|name| name.ends_with(".spv")));
    }
    names.sort();
    let entry =
        |name| format!(r#"({name:?}, include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/spirv/", {name:?}))),"#);
    let entries: String = names.iter().map(entry).collect();
    Ok(fs::write(Path::new(&env::var("OUT_DIR")?).join("spirv.rs"), format!("&[{entries}]"))?)
}
