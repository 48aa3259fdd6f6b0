//! The real HIP runtime and hiprtc, which need no GPU. LLVM's `llvm-objdump` and `llvm-readelf` must be on the path.
//!
//! `POLYGEMM_HIP_TARGETS` is a comma list of targets, and `POLYGEMM_HIP_VARIANTS` the most variants of the matrix kernel.

use std::{collections::HashSet, env, fs, path::Path, process::Command};

use polygemm_core::DType;
use polygemm_gpu::{Program, Source, portable};
use polygemm_rocm::{Compiler, Unit};

const SHARED_BYTES: u64 = 64 << 10;

fn tool(name: &str, option: &str, file: &Path) -> String {
    let output = Command::new(name).arg(option).arg(file).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// The largest value of a key in the metadata of a code object's kernels.
fn note(notes: &str, key: &str) -> u64 {
    let value = |rest: &str| rest.split_whitespace().next().unwrap().parse().unwrap();
    notes.split(&format!(".{key}:")).skip(1).map(value).max().unwrap()
}

/// The mnemonic that a matrix program must multiply with.
fn instruction(target: &str, program: &Program) -> &'static str {
    match (target, program.defines.contains(&("IN_TYPE", DType::F16 as i64))) {
        ("gfx90a", true) => "v_mfma_f32_16x16x16f16",
        ("gfx90a", false) => "v_mfma_f32_16x16x16bf16_1k",
        ("gfx942", true) => "v_mfma_f32_16x16x16_f16",
        ("gfx942", false) => "v_mfma_f32_16x16x16_bf16",
        (_, true) => "v_wmma_f32_16x16x16_f16",
        (_, false) => "v_wmma_f32_16x16x16_bf16",
    }
}

/// What is wrong with a program's code object.
fn faults(target: &str, program: &Program, file: &Path) -> Vec<String> {
    let notes = tool("llvm-readelf", "--notes", file);
    let facts = ["vgpr_count", "sgpr_spill_count", "group_segment_fixed_size"].map(|key| note(&notes, key));
    println!("{target} {program}: registers, parked scalars and shared bytes {facts:?}");
    let mut rules = vec![
        (note(&notes, "vgpr_spill_count") + note(&notes, "private_segment_fixed_size") == 0, "spills to memory"),
        (note(&notes, "group_segment_fixed_size") <= SHARED_BYTES, "has too much shared memory"),
        (note(&notes, "max_flat_workgroup_size") == program.threads.into(), "has another launch bound"),
        (note(&notes, "wavefront_size") == if target.starts_with("gfx9") { 64 } else { 32 }, "has another wave"),
    ];
    if program.entry == "matrix" {
        let code = tool("llvm-objdump", "--disassemble", file);
        rules.extend([
            (code.contains(instruction(target, program)), "lacks its matrix instruction"),
            (!code.contains("flat_load"), "has flat loads"),
            (note(&notes, "sgpr_spill_count") == 0, "spills scalar registers"),
        ]);
    }
    rules.into_iter().filter(|(kept, _)| !kept).map(|(_, fault)| format!("{target} {program} {fault}")).collect()
}

#[test]
#[ignore = "needs hiprtc"]
fn every_kernel_compiles_without_spills() {
    let (compiler, file) = (Compiler::get().unwrap(), tempfile::NamedTempFile::new().unwrap());
    let variants = env::var("POLYGEMM_HIP_VARIANTS").map_or(usize::MAX, |most| most.parse().unwrap());
    let mut failures = Vec::new();
    for target in env::var("POLYGEMM_HIP_TARGETS").unwrap_or("gfx90a,gfx942,gfx1100,gfx1201".into()).split(',') {
        let matrix = Unit::of(target).into_iter().flat_map(Unit::programs).take(variants);
        // Kernels that share their source are in one code object.
        let mut seen = HashSet::new();
        let source = |program: &Program| program.text(Source { name: "", text: "" });
        for program in matrix.chain(portable::programs()).filter(|program| seen.insert(source(program))) {
            fs::write(&file, compiler.compile(&program, target).unwrap_or_else(|error| panic!("{error}"))).unwrap();
            failures.extend(faults(target, &program, file.path()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
#[ignore = "needs hiprtc"]
fn a_target_that_is_too_new_is_an_error_and_no_crash() {
    let error = Compiler::get().unwrap().compile(&portable::programs()[0], "gfx1999").unwrap_err().to_string();
    assert!(error.contains("does not know gfx1999"), "{error}");
}
