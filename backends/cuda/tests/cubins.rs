//! Every kernel compiles with NVRTC, which needs no GPU.
//!
//! `POLYGEMM_CUBIN_FILTER` keeps only programs whose name holds that text, `POLYGEMM_CUBIN_TARGETS` is a comma list of
//! targets, and `POLYGEMM_CUBIN_DIR` is a folder that receives the cubins.

use std::{env, fs, path::Path};

use polygemm_cuda::{Nvrtc, programs};
use polygemm_gpu::Caps;

#[test]
#[ignore = "needs NVRTC"]
fn every_kernel_compiles_to_a_cubin() {
    let nvrtc = Nvrtc::load(&[13, 12]).unwrap();
    let filter = env::var("POLYGEMM_CUBIN_FILTER").unwrap_or_default();
    let (mut compiled, mut failures) = (0, Vec::new());
    for target in env::var("POLYGEMM_CUBIN_TARGETS").unwrap_or("sm_80,sm_90a".into()).split(',') {
        let shared_bytes = if target == "sm_90a" { 227 << 10 } else { 99 << 10 };
        let caps = Caps {
            architecture: target.into(),
            units: 132,
            shared_bytes,
            cache_bytes: 50 << 20,
            memory_bytes: 80 << 30,
            f64: true,
        };
        for program in programs(&caps).iter().filter(|program| program.to_string().contains(&filter)) {
            match nvrtc.compile(program, target) {
                Ok(output) => {
                    assert!(output.binary.starts_with(b"\x7fELF"), "{program} gave no cubin");
                    println!("{compiled}: {target} {program}\n{}", output.log);
                    if let Some(folder) = env::var_os("POLYGEMM_CUBIN_DIR") {
                        // A program's whole name can be too long for a file's.
                        let name = format!("{compiled}-{target}-{}.cubin", program.entry);
                        fs::write(Path::new(&folder).join(name), output.binary).unwrap();
                    }
                    compiled += 1;
                }
                Err(error) => failures.push(error.to_string()),
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(compiled > 0, "no program matches {filter:?}");
}
