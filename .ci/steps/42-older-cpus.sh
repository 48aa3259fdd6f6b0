# The same binary on processors without AVX, AVX2 or AVX-512, and when it may use only one core.
[ "$(uname --machine)" = x86_64 ] || return 0
apt_install qemu-user
build
export POLYGEMM_BACKEND=cpu
for model in Nehalem 'Sandy Bridge' Haswell; do
    report=$("$polygemm" conform --small --under "qemu-x86_64 -cpu ${model// /},check=off")
    grep "^cpu:0 .*$model" <<<"$report"
    tail --lines=1 <<<"$report"
done

core=$(taskset --cpu-list --pid $$ | grep --only-matching '[0-9]*$')
taskset --cpu-list "$core" "$polygemm" devices | grep --line-regexp ' *threads: 1'
POLYGEMM_THREADS=3 taskset --cpu-list "$core" "$polygemm" devices | grep --line-regexp ' *threads: 3'
