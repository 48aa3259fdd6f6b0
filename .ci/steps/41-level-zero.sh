# Level Zero, without a GPU: the embedded SPIR-V is fresh, the real loader's answer reads well, and emulation passes.
backends/level-zero/rebuild-spirv --check

source conformance/emulators/level-zero/packages.sh
cargo build --quiet --workspace
if [ ! -e /dev/dri ]; then
    LD_LIBRARY_PATH=$LEVEL_ZERO_LOADER target/debug/polygemm devices | grep 'the Level Zero loader found no GPU'
fi

conformance/emulate level-zero cargo test --workspace --test level_zero -- --ignored --skip slow
