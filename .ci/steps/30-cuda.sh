# Cubins of every CUDA kernel.
pip_env nvrtc nvidia-cuda-nvrtc==13.5.79
VIRTUAL_ENV=$TOOLS/nvrtc cargo test --workspace --test cubins -- --ignored
