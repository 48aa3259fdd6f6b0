# What the ROCm steps share.
conda_env hip hip-runtime-amd=6.3.3 rocm-device-libs=6.4.3 llvm-tools=19.1.7
build

# code_objects TARGETS...: compiles with the real hiprtc. It does one thing at a time, so each list gets a process.
code_objects() {
    cargo test --quiet --workspace --test code_objects --no-run
    printf '%s\n' "$@" | ROCM_PATH=$TOOLS/hip PATH=$TOOLS/hip/bin:$PATH xargs --max-procs=2 -I TARGETS \
        env POLYGEMM_HIP_TARGETS=TARGETS cargo test --quiet --workspace --test code_objects -- --ignored
}

# conform_as TARGET OPTION...
conform_as() {
    POLYGEMM_EMULATOR_DEVICE=$1 POLYGEMM_BACKEND=rocm conformance/emulate rocm "$polygemm" conform "${@:2}"
}
