# The same binary on processors without AVX or AVX2, and when it may use only one core.
[ "$(uname --machine)" = x86_64 ] || return 0
apt_install qemu-user
build
export POLYGEMM_BACKEND=cpu
# AVX2 is not emulated: QEMU 7.2 faults on the lanes that a masked load leaves out, which processors do not.
for model in Nehalem 'Sandy Bridge'; do
    report=$("$polygemm" conform --small --under "qemu-x86_64 -cpu ${model// /},check=off")
    grep "^cpu:0 .*$model" <<<"$report"
    tail --lines=1 <<<"$report"
done

core=$(taskset --cpu-list --pid $$ | grep --only-matching '[0-9]*$')
taskset --cpu-list "$core" "$polygemm" devices | grep --line-regexp ' *threads: 1'
POLYGEMM_THREADS=3 taskset --cpu-list "$core" "$polygemm" devices | grep --line-regexp ' *threads: 3'
