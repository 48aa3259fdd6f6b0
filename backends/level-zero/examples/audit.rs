//! Checks what Intel's offline compiler, whose command is in `OCLOC`, makes of the embedded SPIR-V.
//!
//! A build that succeeds proves little: for the wrong sub-group size, the matrix instruction is dropped in silence.

mod tools;

use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use polygemm_core::DType;
use polygemm_gpu::{Program, portable};
use polygemm_level_zero::{Recipe, Units};

/// Each device's name, its matrix units, and whether it has f64.
const DEVICES: [(&str, Units, bool); 3] =
    [("pvc", Units::Wide, true), ("bmg-g21", Units::Wide, true), ("dg2", Units::Narrow, false)];

fn setting(program: &Program, wanted: &str) -> Option<usize> {
    program.defines.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value as usize)
}

fn label(device: &str, program: &Program) -> String {
    let Some(dtype) = setting(program, "OPERAND_TYPE") else { return format!("{device} {program}") };
    let get = |name| setting(program, name).unwrap_or_default();
    let (rows, cols) = (get("PART_M") * get("GROUPS_M"), get("PART_N") * get("GROUPS_N"));
    let (kind, a, b) =
        (["dense", "sparse"][get("SPARSE_A")], ["t", "n"][get("A_K_MAJOR")], ["n", "t"][get("B_K_MAJOR")]);
    format!("{device} {} {rows}x{cols} {kind} type={} layout={a}{b}", program.entry, DType::ALL[dtype])
}

fn ocloc(folder: &Path, arguments: &[&str]) -> Result<String> {
    tools::run(Command::new("bash").args(["-c", r#"$OCLOC "$@""#, "ocloc"]).args(arguments).current_dir(folder))
}

/// The compiler's facts about a program, and its assembly.
fn build(device: &str, program: &Program) -> Result<[String; 2]> {
    let (recipe, scratch) = (Recipe::new(program), tempfile::tempdir()?);
    let folder = scratch.path();
    fs::write(folder.join("in.spv"), recipe.binary()?)?;
    let mut compile = vec!["compile", "-spirv_input", "-file", "in.spv", "-output", "out", "-output_no_suffix"];
    compile.extend(["-device", device, "-options", recipe.flags.to_str()?]);
    if !recipe.constants.is_empty() {
        let lines = recipe.constants.iter().enumerate().map(|(id, value)| format!("{id}: {value}\n"));
        fs::write(folder.join("constants"), lines.collect::<String>())?;
        compile.extend(["-spec_const", "constants"]);
    }
    ocloc(folder, &compile)?;
    ocloc(folder, &["disasm", "-file", "out.bin", "-dump", "dump", "-device", device])?;
    let read = |name: &str| fs::read_to_string(folder.join("dump").join(name));
    Ok([read(".ze_info")?, read(&format!(".text.{}.asm", program.entry))?])
}

/// The instructions of the first loop that multiplies.
fn inner_loop(assembly: &str) -> Option<Vec<&str>> {
    let lines: Vec<_> = assembly.lines().map(str::trim).collect();
    let first = lines.iter().position(|line| line.contains("dpas"))?;
    let (start, end) = (first..lines.len()).find_map(|end| {
        let target = format!("{}:", lines[end].split_whitespace().last()?);
        Some((lines[..first].iter().position(|line| *line == target)?, end))
    })?;
    Some(lines[start..=end].iter().copied().filter(|line| !line.ends_with(':')).collect())
}

fn audit(device: &str, program: &Program) -> Result<String> {
    let [facts, assembly] = build(device, program)?;
    ensure!(!facts.contains("spill_size"), "it spills");
    // The driver keeps allocations resident only for a kernel that follows a loaded address or has one in its parameter.
    let noticed = ["indirect_stateless_count", "is_ptr"].iter().any(|fact| facts.contains(fact));
    ensure!(noticed, "the compiler did not notice the addresses in its parameter");
    let Some(lanes) = setting(program, "SUB_GROUP") else { return Ok("no spills".into()) };
    ensure!(!facts.contains("private_size"), "it keeps an array in memory");

    let body = inner_loop(&assembly).context("no loop has dpas")?;
    let count = |text: &str| body.iter().filter(|line| line.contains(text)).count();
    let get = |name| setting(program, name).unwrap_or_default();
    // On dg2 the compiler adds a dpas without an accumulator to some sequences, to avoid a fault of the hardware.
    let dpas = body.iter().filter(|line| line.contains("dpas.8x8") && !line.contains("null:f")).count();
    let (down, across) = (get("PART_M") / 8, get("PART_N") / lanes);
    ensure!(dpas == 2 * down * across, "the loop has {dpas} dpas");
    ensure!(count(if get("OPERAND_TYPE") == DType::Bf16 as usize { ":bf" } else { ":hf" }) >= dpas, "wrong type");

    let loads = if program.entry == "xmx_block" {
        let prefetches = count("rd:0; load_block2d");
        let found = [count("load_block2d.ugm.d16.") - prefetches, count("ugm.d16v."), count("ugm.d32t.")];
        let (a, b) = (get("A_K_MAJOR"), get("B_K_MAJOR"));
        let expected = [a, (1 - b) * across / 2, (1 - a) * 2 * down.div_ceil(2) + b * 2 * across];
        ensure!(found == expected, "the plain, pairing and transposing loads are {found:?}, and not {expected:?}");
        ensure!(prefetches >= 2, "the loop has {prefetches} prefetches");
        format!("{} block loads, {prefetches} prefetches", found.iter().sum::<usize>())
    } else {
        let [global, stores, local] = ["load.ugm.d32x4", "store.slm", "load.slm"].map(count);
        ensure!(global >= 4 && stores >= 2 && local >= 2 * (down + across), "the loop lacks loads or stores");
        format!("{global} global loads, {stores} local stores, {local} local loads")
    };
    Ok(format!("{} instructions, {dpas} dpas, {loads}", body.len()))
}

fn main() -> Result<()> {
    let (filters, mut jobs) = (Vec::from_iter(env::args().skip(1)), Vec::new());
    for (device, units, has_f64) in DEVICES {
        let programs = portable::programs().into_iter().chain(units.programs());
        let served = programs.filter(|program| has_f64 || setting(program, "IN_TYPE") != Some(DType::F64 as usize));
        jobs.extend(served.map(|program| (label(device, &program), device, program)));
    }
    jobs.retain(|(label, ..)| filters.iter().all(|filter| label.contains(filter)));
    ensure!(!jobs.is_empty(), "no row holds {filters:?}");
    tools::for_each(&jobs, |(label, device, program)| {
        println!("{label}: {}", audit(device, program).with_context(|| label.clone())?);
        Ok(())
    })
}
