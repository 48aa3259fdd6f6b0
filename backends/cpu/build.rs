//! Sets `cfg(optimised)`, under which the kernels' parts are always inlined.
//!
//! Without optimisation each inlined part keeps stack slots of its own, and one kernel would take 2 MiB of stack.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(optimised)");
    if std::env::var("OPT_LEVEL").is_ok_and(|level| level != "0") {
        println!("cargo::rustc-cfg=optimised");
    }
}
