#include <level_zero/ze_intel_gpu.h>

// bindgen does not evaluate macros that hold a cast.
const uint32_t INTEL_DP_PROPERTIES = ZE_STRUCTURE_INTEL_DEVICE_MODULE_DP_EXP_PROPERTIES;
const uint32_t INTEL_BLOCK_ARRAY_PROPERTIES = ZE_INTEL_DEVICE_BLOCK_ARRAY_EXP_PROPERTIES;
