// NVIDIA's driver and NVRTC, as far as opening a device takes them. It has an sm_70 and an sm_90 card, and rejects
// every module. The test adds the driver's other functions, which only succeed.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NO_DEVICE = 100, UNSUPPORTED_PTX_VERSION = 222, COMPUTE_CAPABILITY_MAJOR = 75 };

#define ANSWER(name, value, ...) \
  int name(__VA_ARGS__) {        \
    *answer = value;             \
    return 0;                    \
  }

int cuInit(unsigned flags) { return getenv("MOCK_NO_DEVICE") ? NO_DEVICE : 0; }
ANSWER(cuDriverGetVersion, 12020, int *answer)
ANSWER(cuGetErrorName, code == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", int code,
       const char **answer)
ANSWER(cuDeviceGetCount, 2, int *answer)
ANSWER(cuDeviceGet, ordinal, int *answer, int ordinal)
ANSWER(cuDeviceTotalMem_v2, 1 << 30, size_t *answer, int device)
ANSWER(cuDevicePrimaryCtxRetain, device == 0 ? (abort(), 0) : 1, uintptr_t *answer, int device)
ANSWER(cuStreamCreate, (uintptr_t)malloc(1), uintptr_t *answer, unsigned flags)
ANSWER(cuMemAlloc_v2, (uintptr_t)aligned_alloc(256, (bytes + 255) / 256 * 256), uintptr_t *answer, size_t bytes)

int cuDeviceGetName(char *name, int room, int device) { return snprintf(name, room, "Card %d", device) < 0; }

int cuDeviceGetAttribute(int *answer, int attribute, int device) {
  enum { MULTIPROCESSOR_COUNT = 16, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97 };
  *answer = attribute == COMPUTE_CAPABILITY_MAJOR            ? 7 + 2 * device
            : attribute == MULTIPROCESSOR_COUNT              ? 132
            : attribute == MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? 227 << 10
                                                             : 0;
  return 0;
}

int cuMemcpyAsync(void *to, const void *from, size_t bytes, void *stream) { return !memcpy(to, from, bytes); }
int cuModuleLoadData(void **module, const void *image) { return UNSUPPORTED_PTX_VERSION; }

ANSWER(nvrtcGetNumSupportedArchs, 1, int *answer)
ANSWER(nvrtcGetSupportedArchs, 90, int *answer)
ANSWER(nvrtcGetProgramLogSize, 1, void *program, size_t *answer)
ANSWER(nvrtcGetCUBINSize, 1, void *program, size_t *answer)

int nvrtcVersion(int *major, int *minor) {
  *major = 12, *minor = 9;
  return 0;
}
