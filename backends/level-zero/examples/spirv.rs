//! Compiles every program into `spirv`, and removes the files that no program has. `--check` only compares.

mod tools;

use std::{collections::BTreeMap, env, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use polygemm_core::DType;
use polygemm_gpu::Program;
use polygemm_level_zero::{Recipe, programs};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn compile(program: &Program) -> Result<Vec<u8>> {
    let scratch = tempfile::tempdir()?;
    let (source, output) = (scratch.path().join("kernel.cl"), scratch.path().join("kernel.spv"));
    fs::write(&source, Recipe::new(program).text)?;
    tools::run(Command::new(format!("{ROOT}/kernels/compile")).args([&source, &output]))?;
    // A device without f64 refuses a module that so much as names the type, as a literal without its `f` does.
    let has_doubles = tools::run(Command::new("spirv-dis").arg(&output))?.contains("OpTypeFloat 64");
    ensure!(!has_doubles || program.defines.contains(&("IN_TYPE", DType::F64 as i64)), "it uses f64");
    Ok(fs::read(output)?)
}

fn main() -> Result<()> {
    let (folder, checking) = (Path::new(ROOT).join("spirv"), env::args().any(|argument| argument == "--check"));
    let wanted: BTreeMap<_, _> = programs().into_iter().map(|it| (folder.join(Recipe::new(&it).file), it)).collect();
    let stale = |path: &Path| format!("{} is stale: run backends/level-zero/rebuild-spirv", path.display());
    tools::for_each(&Vec::from_iter(&wanted), |(path, program)| {
        let binary = compile(program).with_context(|| program.to_string())?;
        if fs::read(path).ok().as_ref() != Some(&binary) {
            ensure!(!checking, stale(path));
            fs::write(path, binary)?;
        }
        Ok(())
    })?;
    for entry in fs::read_dir(&folder)? {
        let path = entry?.path();
        if !wanted.contains_key(&path) {
            ensure!(!checking, stale(&path));
            fs::remove_file(path)?;
        }
    }
    Ok(())
}
