# The CPU's thread pool under loom, and its kernels on an emulated Arm processor.
cargo test --quiet -p polygemm-cpu --features loom --test loom

apt_install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross
rustup target add aarch64-unknown-linux-gnu
CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc cargo build --quiet \
    -p polygemm-cli --no-default-features --features cpu --target aarch64-unknown-linux-gnu --target-dir target/arm
export POLYGEMM_BACKEND=cpu QEMU_LD_PREFIX=/usr/aarch64-linux-gnu
qemu-aarch64 target/arm/aarch64-unknown-linux-gnu/debug/polygemm conform --small --under qemu-aarch64
