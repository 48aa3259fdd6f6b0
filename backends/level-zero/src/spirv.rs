//! The embedded SPIR-V, and how a program becomes a module.

use std::ffi::CStr;

use polygemm_core::{Error, Result};
use polygemm_gpu::{Program, Source, source};
use twox_hash::XxHash3_128;

const PRELUDE: Source = source!("prelude.cl");
/// The files in `spirv`, by name.
static EMBEDDED: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/spirv.rs"));

/// The settings that are specialisation constants and not macros, in the order of their ids.
pub(crate) const CONSTANTS: [&str; 4] = ["OPERAND_TYPE", "SPARSE_A", "A_K_MAJOR", "B_K_MAJOR"];
/// The setting that gives a thread 256 registers, at the price of half as many threads. Without it, the compiler chooses.
pub(crate) const LARGE_REGISTERS: &str = "LARGE_REGISTERS";

/// A program, divided into what is compiled ahead of time and what the driver is told when it builds the module.
#[derive(Debug)]
pub struct Recipe {
    /// The OpenCL C source.
    pub text: String,
    /// The name of its SPIR-V. It holds a hash of the source, so a binary of other source is never run.
    pub file: String,
    /// The specialisation constants, by id.
    pub constants: Vec<u32>,
    /// The options of the driver's compiler.
    pub flags: &'static CStr,
}

impl Recipe {
    /// The recipe of a program.
    pub fn new(program: &Program) -> Self {
        let setting = |wanted| program.defines.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value as u32);
        let mut compiled = program.clone();
        compiled.defines.retain(|(name, _)| !CONSTANTS.contains(name));
        let text = compiled.text(PRELUDE);
        Self {
            file: format!("{}-{:016x}.spv", program.entry, XxHash3_128::oneshot(text.as_bytes()) as u64),
            text,
            constants: CONSTANTS.into_iter().map_while(setting).collect(),
            flags: match setting(LARGE_REGISTERS) {
                Some(1) => c"-ze-opt-greater-than-4GB-buffer-required -ze-opt-large-register-file",
                Some(_) => c"-ze-opt-greater-than-4GB-buffer-required",
                None => c"-ze-opt-greater-than-4GB-buffer-required -ze-intel-enable-auto-large-GRF-mode",
            },
        }
    }

    /// The SPIR-V that this build holds.
    pub fn binary(&self) -> Result<&'static [u8]> {
        EMBEDDED.iter().find(|(name, _)| *name == self.file).map(|(_, binary)| *binary).ok_or_else(|| {
            let advice = "its source has changed, so run backends/level-zero/rebuild-spirv";
            Error::Unavailable(format!("this build lacks the kernel {}: {advice}", self.file))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_program_has_its_binary() {
        for program in crate::programs() {
            assert_eq!(Recipe::new(&program).binary().err(), None);
        }
    }

    #[test]
    fn changed_source_has_none() {
        let mut program = crate::programs().remove(0);
        program.defines.push(("ANOTHER", 1));
        assert!(matches!(Recipe::new(&program).binary(), Err(Error::Unavailable(text)) if text.contains("rebuild")));
    }
}
