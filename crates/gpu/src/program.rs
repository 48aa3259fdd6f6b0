//! A kernel's source and compile-time settings.

use std::fmt::{self, Write};

/// One file of kernel source, embedded with [`source!`](crate::source).
#[derive(Clone, Copy, Debug)]
pub struct Source {
    /// The name that compiler messages show.
    pub name: &'static str,
    /// The text.
    pub text: &'static str,
}

/// Embeds a file from the calling crate's `kernels` folder.
#[macro_export]
macro_rules! source {
    ($name:literal) => {
        $crate::Source { name: $name, text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $name)) }
    };
}

/// One kernel with its settings. It prints as a name that tells it from every other.
///
/// Settings are integers, so no text of a user's can reach kernel source.
#[derive(Clone, Debug)]
pub struct Program {
    /// The kernel's function name, which no other source file uses.
    pub entry: &'static str,
    /// The files, joined in this order after the vendor's prelude. They include nothing.
    pub sources: &'static [Source],
    /// Threads of a block, along one axis; the source sees it as `THREADS`.
    pub threads: u32,
    /// Macros that are defined before all source.
    pub defines: Vec<(&'static str, i64)>,
}

impl Program {
    /// The whole translation unit.
    pub fn text(&self, prelude: Source) -> String {
        let mut text = format!("#define THREADS {}\n", self.threads);
        // Writing to a string cannot fail.
        for (name, value) in &self.defines {
            let _ = writeln!(text, "#define {name} {value}");
        }
        for source in [&prelude].into_iter().chain(self.sources) {
            let _ = writeln!(text, "#line 1 {:?}\n{}", source.name, source.text);
        }
        text
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.entry, self.threads)?;
        self.defines.iter().try_for_each(|(name, value)| write!(f, "-{name}={value}"))
    }
}
