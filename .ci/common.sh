# What the CI scripts share. Tools that they install go in TOOLS, and are reused when they are there already.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export TOOLS=${POLYGEMM_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/polygemm-tools}
mkdir -p "$TOOLS"
polygemm=${CARGO_TARGET_DIR:-target}/debug/polygemm
# The recorded cases are too large for the repository. Steps use them where they exist.
export CASES=${POLYGEMM_CASES:-$PWD/../shared/cases/peers.safetensors}

# pip_env NAME PACKAGE==VERSION...: a virtual environment in $TOOLS/NAME.
pip_env() {
    local folder=$TOOLS/$1
    shift
    [ "$(cat "$folder/.pins" 2>/dev/null)" = "$*" ] && return
    python3 -m venv --clear "$folder"
    "$folder/bin/pip" install --quiet --disable-pip-version-check --no-compile "$@"
    echo "$*" >"$folder/.pins"
}

# conda_env NAME PACKAGE=VERSION...: an environment from conda-forge in $TOOLS/NAME. It needs micromamba.
conda_env() {
    local folder=$TOOLS/$1
    shift
    [ "$(cat "$folder/.pins" 2>/dev/null)" = "$*" ] && return
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "$@"
    echo "$*" >"$folder/.pins"
}

# apt_install PACKAGE...: Debian's packages, whose names pin their major versions.
apt_install() {
    dpkg --status "$@" >/dev/null 2>&1 && return
    apt-get -o DPkg::Lock::Timeout=600 update --quiet=2
    DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install --quiet=2 --yes --no-install-recommends "$@"
}

# testing_env NAME PACKAGE...: packages of Debian's testing suite and all that they need, unpacked in $TOOLS/NAME and not
# installed. That suite moves, so it serves for generating bindings and for audits, and never for CI.
testing_env() {
    local folder=$TOOLS/$1 state package
    shift
    [ "$(cat "$folder/.pins" 2>/dev/null)" = "$*" ] && return
    state=$(mktemp --directory)
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    touch "$state/status"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] http://deb.debian.org/debian testing main" \
        >"$state/sources.list"
    local apt=(apt-get --quiet=2 -o Dir::Etc::SourceList="$state/sources.list" -o Dir::Etc::SourceParts=-
        -o Dir::State::Lists="$state/lists" -o Dir::State::status="$state/status" -o Dir::Cache="$state")
    chmod a+rx "$state"
    "${apt[@]}" update
    "${apt[@]}" install --yes --download-only --no-install-recommends "$@"
    rm -rf "$folder"
    for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$folder"; done
    rm -rf "$state"
    echo "$*" >"$folder/.pins"
}

# testing_run NAME PROGRAM ARGUMENT...: runs a program of such a folder, with that suite's C library.
testing_run() {
    local root=$TOOLS/$1/usr
    "$root"/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 --library-path "$root/lib/x86_64-linux-gnu" "$root/bin/$2" "${@:3}"
}

# Builds all programs as `cargo test --workspace` does, so that no crate is compiled again for other features.
build() {
    cargo build --quiet --workspace --all-targets
}

# run_steps FOLDER [NAME]...: the folder's scripts in order, or only those whose file name holds a NAME.
run_steps() {
    local folder=$1 step ran= TIMEFORMAT
    shift
    for step in "$folder"/*.sh; do
        [ $# -eq 0 ] || grep --quiet --fixed-strings "$(printf '%s\n' "$@")" <<<"${step##*/}" || continue
        echo "== $step"
        TIMEFORMAT="== $step took %0R s, and of the processors %0U s in programs and %0S s in the system"
        time (source "$step")
        ran=yes
    done
    [ -n "$ran" ] || { echo "no step in $folder has a name that holds: $*" >&2; return 2; }
}
