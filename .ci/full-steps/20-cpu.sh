# The CPU's thread pool under loom, and its kernels on emulated processors: one without AVX, one without AVX2, and Arm.
cargo test --quiet -p polygemm-cpu --features loom --test loom
apt_install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
export POLYGEMM_BACKEND=cpu
cli=(--quiet -p polygemm-cli --no-default-features --features cpu)
cargo build "${cli[@]}"
for processor in Nehalem SandyBridge; do
    qemu-x86_64 -cpu $processor target/debug/polygemm conform --small
done
conda_env rust-arm rust=1.94.0 rust-std-aarch64-unknown-linux-gnu=1.94.0
RUSTC=$TOOLS/rust-arm/bin/rustc CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc \
    cargo build "${cli[@]}" --target aarch64-unknown-linux-gnu --target-dir target/arm
qemu-aarch64 -L /usr/aarch64-linux-gnu target/arm/aarch64-unknown-linux-gnu/debug/polygemm conform --small
