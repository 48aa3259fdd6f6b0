# The same binary on processors without AVX-512 and without AVX, and when it may use only one core.
[ "$(uname --machine)" = x86_64 ] || return 0
apt_install qemu-user
build
export POLYGEMM_BACKEND=cpu
for model in Nehalem:'portable' Haswell:'portable avx2'; do
    emulated=(qemu-x86_64 -cpu "${model%:*}" "$polygemm")
    "${emulated[@]}" devices 2>/dev/null | grep --line-regexp " *instruction_sets: ${model#*:}"
    "${emulated[@]}" bench benches/workloads/tour-emulated.csv --quick --millis 1 --kernels '' 2>&1 | tail --lines=1
done

core=$(taskset --cpu-list --pid $$ | grep --only-matching '[0-9]*$')
taskset --cpu-list "$core" "$polygemm" devices | grep --line-regexp ' *threads: 1'
POLYGEMM_THREADS=3 taskset --cpu-list "$core" "$polygemm" devices | grep --line-regexp ' *threads: 3'
