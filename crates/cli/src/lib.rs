//! The `polygemm` command, as a library so that the Python package can offer it too.

mod bench;
mod conform;
mod devices;
mod output;
mod tune;

use std::ffi::OsString;

use clap::Parser;

/// Gemm, BatchedGemm, block-sparse products and embedding caches on any device.
///
/// POLYGEMM_BACKEND picks the device: auto, cpu, cuda, rocm, level-zero or a plug-in's name, with :N for a device.
#[derive(Parser)]
#[command(name = "polygemm", version)]
enum Command {
    /// Lists the devices, and why each other back end is unusable.
    Devices(devices::Options),
    /// Checks and times problems beside the fastest other libraries that are installed.
    Bench(bench::Options),
    /// Checks every kernel of the device against the contract.
    Conform(conform::Options),
    /// Finds the fastest kernel for each problem, and saves the results for later runs.
    Tune(tune::Options),
}

/// How a command that could do its job ended. One that could not returns an error.
enum Outcome {
    Passed = 0,
    CheckFailed = 1,
}

/// Runs the command, and returns its exit status: 0 for success, 1 for a failed check, and 2 for bad usage, bad input
/// or an unusable back end.
///
/// `program` is the command line that starts this command again, for work that runs in a process of its own.
pub fn run(program: &[OsString], arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let outcome = match Command::try_parse_from(["polygemm".into()].into_iter().chain(arguments)) {
        Ok(Command::Devices(options)) => devices::run(&options),
        Ok(Command::Bench(options)) => bench::run(&options),
        Ok(Command::Conform(options)) => conform::run(options, program),
        Ok(Command::Tune(options)) => tune::run(&options),
        Err(usage) => {
            // There is nowhere else to report that the terminal is gone.
            let _ = usage.print();
            return usage.exit_code() as u8;
        }
    };
    outcome.map_or_else(|error| output::fail(&error), |outcome| outcome as u8)
}
