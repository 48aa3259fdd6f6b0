# The suite on the CPU, the loading tests with their mocks in C, and the back ends as plug-in files.
build
export POLYGEMM_BACKEND=cpu
"$polygemm" conform
[ ! -e "$CASES" ] || "$polygemm" conform --cases "$CASES"
cargo test --workspace --test process -- --ignored

plugins=$(mktemp -d)
trap 'rm -rf "$plugins"' EXIT
cp "${polygemm%/*}"/libpolygemm_*_plugin.so "$plugins"
export POLYGEMM_PLUGIN_PATH=$plugins
"$polygemm" devices | grep --fixed-strings "cpu ($plugins/libpolygemm_cpu_plugin.so)"
"$polygemm" conform --small
cargo test --workspace --test process life::
