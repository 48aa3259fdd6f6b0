# Every variant of the ROCm kernels, for two cards without matrix units too, and the whole suite under emulation.
source .ci/rocm.sh
code_objects gfx90a gfx942 gfx1100 gfx1201 gfx906 gfx1030
for target in gfx942 gfx1100 gfx1201; do
    conform_as $target --variants 100000 --json "$REPORTS/rocm-$target.json"
done
