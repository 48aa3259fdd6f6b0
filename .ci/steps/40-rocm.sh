# ROCm, without a GPU: the real runtime's answer reads well, the real compiler takes every kernel, and emulation passes.
source .ci/rocm.sh

if [ ! -e /dev/kfd ]; then
    ROCM_PATH=$TOOLS/hip POLYGEMM_BACKEND=cpu "$polygemm" devices | grep 'HIP 6.3.* finds no AMD GPU'
fi
POLYGEMM_HIP_VARIANTS=12 code_objects gfx90a,gfx1100 gfx942,gfx1201

conformance/emulate rocm cargo test --quiet --workspace --test emulated_rocm -- --ignored
for target in gfx942 gfx1100 gfx1201; do
    conform_as $target --small
    [ ! -e "$CASES" ] || conform_as $target --cases "$CASES"
done
report=$(POLYGEMM_BACKEND=rocm conformance/emulate rocm "$polygemm" bench --quick)
grep 'peers: rocblas' <<<"$report"
if grep 'left out' <<<"$report"; then exit 1; fi

# The suite must blame the family that each planted fault is in.
for planted in lanes:mfma barrier:mfma rocblas:rocblas; do
    report=$(POLYGEMM_EMULATOR_FAULT=${planted%:*} conform_as gfx942 --small --kernel "${planted#*:}") && exit 1
    grep --max-count=1 "^FAILED ${planted#*:}" <<<"$report"
done
