//! The `polygemm` command.

use std::{env, process::ExitCode};

fn main() -> ExitCode {
    let program = env::current_exe().map_or_else(|_| "polygemm".into(), Into::into);
    polygemm_cli::run(&[program], env::args_os().skip(1)).into()
}
