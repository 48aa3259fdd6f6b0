# A host that has only plug-in files.
build
plugins=$(mktemp -d)
trap 'rm -rf "$plugins"' EXIT
cp "${polygemm%/*}"/libpolygemm_*_plugin.so "$plugins"
cargo build --quiet --package polygemm-cli --no-default-features
export POLYGEMM_BACKEND=cpu
if "$polygemm" devices; then
    echo "a host without back ends found a device" >&2
    exit 1
fi
POLYGEMM_PLUGIN_PATH=$plugins "$polygemm" conform --small
