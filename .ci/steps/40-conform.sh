# The suite on the CPU, the loading tests with their mocks in C, and a host that has only plug-in files.
build
export POLYGEMM_BACKEND=cpu
"$polygemm" conform
[ ! -e "$CASES" ] || "$polygemm" conform --cases "$CASES"
cargo test --workspace --test process -- --ignored

plugins=$(mktemp -d)
trap 'rm -rf "$plugins"' EXIT
cp target/debug/libpolygemm_*_plugin.so "$plugins"
POLYGEMM_PLUGIN_PATH=$plugins cargo test --workspace --test process life::
cargo build --quiet --package polygemm-cli --no-default-features
if "$polygemm" devices; then
    echo "a host without back ends found a device" >&2
    exit 1
fi
POLYGEMM_PLUGIN_PATH=$plugins "$polygemm" conform --small
