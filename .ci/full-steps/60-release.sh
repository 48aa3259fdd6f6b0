# Each way to get polygemm, used from outside the checkout. Git sees only what is committed.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$PWD/target} POLYGEMM_BACKEND=cpu
source=(--git "file://$PWD" --rev "$(git rev-parse HEAD)")

mapfile -t private < <(git grep --files-with-matches '^publish = false' '*/Cargo.toml' ':!examples' | xargs sed -sn '2s/name = "\(.*\)"/--exclude=\1/p')
# In a used folder, Cargo would take an earlier package of the same version for the one that it has just made.
cargo package --quiet --workspace --allow-dirty --target-dir "$scratch/package" "${private[@]}"

cargo new --quiet "$scratch/project"
sed -n '/^```rust/,/^```$/{/^```/!p}' README.md >"$scratch/project/src/main.rs"
tar -C "$scratch" -xzf "$(scripts/archive)"

cd "$scratch/project"
cargo add --quiet polygemm "${source[@]}"
cargo run --quiet
cargo install --quiet --debug --locked --root "$scratch/installed" "${source[@]}" polygemm-cli
"$scratch/installed/bin/polygemm" bench --quick
"$scratch"/polygemm-*/bin/polygemm devices | grep 'libpolygemm_cpu_plugin'
"$scratch"/polygemm-*/bin/polygemm bench --quick
