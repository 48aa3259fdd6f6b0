# Level Zero, without a GPU: the embedded SPIR-V is fresh, the real loader's answer reads well, and emulation passes.
backends/level-zero/rebuild-spirv --check

source conformance/emulators/level-zero/packages.sh
build
if [ ! -e /dev/dri ]; then
    LD_LIBRARY_PATH=$LEVEL_ZERO_LOADER "$polygemm" devices | grep 'the Level Zero loader found no GPU'
fi

emulate() { conformance/emulate level-zero "$@"; }
emulate cargo test --workspace --test level_zero -- --ignored --skip slow
for device in 0 1; do
    export POLYGEMM_BACKEND=level-zero:$device
    emulate "$polygemm" conform --small
    # Building a kernel takes seconds, so only one tile of each family replays the recorded cases here.
    [ ! -f "$CASES" ] || emulate "$polygemm" conform --cases "$CASES" --kernel portable \
        --kernel=xmx-{block,staged}{,-bsr}:tile=16x128
done
emulate "$polygemm" bench --quick
