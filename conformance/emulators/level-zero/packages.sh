# Installs the real Level Zero loader and Intel's OpenCL runtime for CPUs. It follows .ci/common.sh.
conda_env level-zero level-zero=1.33.1 intel-opencl-rt=2026.2.0 ocl-icd
# A folder with only the loader, so that a command does not pick up the environment's other libraries.
LEVEL_ZERO_LOADER=$TOOLS/level-zero/loader
if [ ! -d "$LEVEL_ZERO_LOADER" ]; then
    mkdir "$LEVEL_ZERO_LOADER"
    ln --symbolic "$TOOLS"/level-zero/lib/lib{ze_loader.so.1,ze_validation_layer.so.1,stdc++.so.6} "$LEVEL_ZERO_LOADER"
fi
