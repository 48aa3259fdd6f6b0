# The CPU back end as a dependent's `cargo run` builds it, on an eighth of a thread's usual stack.
target=${CARGO_TARGET_DIR:-target}/unoptimised
cargo build --quiet --package polygemm-cli --no-default-features --features cpu --target-dir "$target" \
    --config=profile.dev.opt-level=0 \
    --config=profile.dev.package.polygemm-cpu.{opt-level=0,debug-assertions=true,overflow-checks=true}
RUST_MIN_STACK=$((256 << 10)) POLYGEMM_BACKEND=cpu "$target/debug/polygemm" conform --small
