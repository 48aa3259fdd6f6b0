# Level Zero under emulation: every tile in every layout, and the whole suite for both sizes of sub-group.
conformance/emulate level-zero cargo test --workspace --test level_zero -- --ignored slow
build
for device in 0 1; do
    export POLYGEMM_BACKEND=level-zero:$device
    conformance/emulate level-zero "$polygemm" conform --json "$REPORTS/level-zero-$device.json"
    [ ! -f "$CASES" ] || conformance/emulate level-zero "$polygemm" conform --cases "$CASES"
done
