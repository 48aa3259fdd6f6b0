# Cubins from CUDA 12's compiler, for the newer cards too.
pip_env nvrtc12 nvidia-cuda-nvrtc-cu12==12.9.86
VIRTUAL_ENV=$TOOLS/nvrtc12 POLYGEMM_CUBIN_TARGETS=sm_90a,sm_120 cargo test --workspace --test cubins -- --ignored
