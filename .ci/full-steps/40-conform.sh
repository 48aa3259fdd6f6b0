# The full tier on the CPU.
build
POLYGEMM_BACKEND=cpu "$polygemm" conform --full --json "$REPORTS/cpu.json"
