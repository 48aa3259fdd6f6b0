//! Discovery, loading and the life of a process. Each test starts processes of its own, since all that happens once.

#![cfg(target_os = "linux")]

mod allocation;
mod conform;
mod cuda;
mod life;
mod plugins;

use std::{
    env,
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Command,
};

/// How a process ended.
#[derive(Debug)]
struct Ended {
    status: Option<i32>,
    /// Its standard output, and then its standard error.
    text: String,
}

impl Ended {
    #[track_caller]
    fn expect(&self, status: i32, texts: &[&str]) -> &Self {
        // The hook prints even a panic that is caught, and which would end a program built with `panic=abort`.
        let fine = self.status == Some(status) && !self.text.contains("panicked");
        assert!(
            fine && texts.iter().all(|text| self.text.contains(text)),
            "expected {status} and {texts:?}, found {:?}:\n{}",
            self.status,
            self.text
        );
        self
    }
}

fn finish(command: &mut Command) -> Ended {
    let output = command.output().unwrap();
    Ended {
        status: output.status.code(),
        text: String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into(),
    }
}

/// Runs the command in a folder, with these variables and no others.
fn polygemm(folder: &Path, variables: &[(&str, &dyn AsRef<OsStr>)], arguments: &[&str]) -> Ended {
    let mut command = Command::new(env!("CARGO_BIN_EXE_polygemm"));
    command.env_clear().env("POLYGEMM_CACHE_DIR", folder.join("cache")).envs(variables.iter().copied());
    finish(command.current_dir(folder).args(arguments))
}

/// The arguments that check `[[1, 2], [3, 4]] * [[5, 6], [7, 8]]`.
const MULTIPLY: &[&str] = &["conform", "--case", "pitfall/a zero beta ignores NaN"];

/// Runs `body` in a process that runs nothing else, on the device of `POLYGEMM_BACKEND`.
fn in_own_process(test: &str, body: fn()) {
    const INSIDE: &str = "POLYGEMM_TEST_PROCESS";
    if env::var_os(INSIDE).is_some() {
        return body();
    }
    let arguments = ["--exact", test, "--nocapture", "--test-threads=1"];
    finish(Command::new(env::current_exe().unwrap()).args(arguments).env(INSIDE, "1")).expect(0, &["running 1 test"]);
}

/// Compiles a C file of this folder into a shared library.
fn compile(source: &str, library: PathBuf, flags: &[&str]) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut command = Command::new("cc");
    command.args(["-std=c11", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-I"]).arg(root.join("../core/include"));
    finish(command.arg(root.join("tests/process").join(source)).args(flags).arg("-o").arg(&library)).expect(0, &[]);
    library
}
