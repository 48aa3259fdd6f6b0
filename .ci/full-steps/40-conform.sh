# The full tier on the CPU.
POLYGEMM_BACKEND=cpu cargo run --quiet --release -- conform --full
