// What hiprtc builds in, for compiling kernels for the host. `lanes.rs` has the other side of the structs.

#define __global__ __attribute__((visibility("default")))
#define __device__
// All shared memory is in one section, which the emulator measures, and spoils before each block.
#define __shared__ static __attribute__((section("shared")))
#define __launch_bounds__(threads, waves)
// Unrolling only slows the compiler down here.
#define _Pragma(text)

#define __HIP_MEMORY_SCOPE_WORKGROUP 3
#define __HIP_MEMORY_SCOPE_AGENT 4

struct EmulatedMeeting {
  unsigned kind;
  const void *first, *second;
  void *sums;
};

struct EmulatedLane {
  struct { unsigned x; } thread, block, blocks;
  void *fibre;
  void (*meet)(void *fibre, const EmulatedMeeting *);
};

extern "C" {
// The lane that is running.
__global__ EmulatedLane emulated_lane;
// The values of the macros that the emulator sets when it loads the kernel.
__global__ int emulated_settings[8];
extern char __start_shared[] __attribute__((weak, visibility("hidden")));
extern char __stop_shared[] __attribute__((weak, visibility("hidden")));
}

#define threadIdx emulated_lane.thread
#define blockIdx emulated_lane.block
#define gridDim emulated_lane.blocks

// Lets other lanes run, until all whom the meeting concerns have come to it.
static inline void emulated_meet(EmulatedMeeting meeting) {
  const EmulatedLane lane = emulated_lane;
  lane.meet(lane.fibre, &meeting);
  emulated_lane = lane;
}

static inline void __syncthreads() { emulated_meet({0}); }

#define MATH(name) \
  static inline float name(float x) { return __builtin_##name##f(x); } \
  static inline double name(double x) { return __builtin_##name(x); }
MATH(exp)
MATH(erf)
static inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
static inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }

// A target has only its own matrix instructions, with the real builtins' types. Kind 1 takes f16, and kind 2 bf16.
#define INSTRUCTION(name, kind, Term, terms, sums, ...) \
  typedef Term name##_terms __attribute__((ext_vector_type(terms))); \
  typedef float name##_sums __attribute__((ext_vector_type(sums))); \
  static inline name##_sums __builtin_amdgcn_##name(name##_terms a, name##_terms b, name##_sums c, ##__VA_ARGS__) { \
    emulated_meet({kind, &a, &b, &c}); \
    return c; \
  }

#if EMULATED_UNIT == 1
// The last three arguments would move operands between lanes. Only zeros are modelled, and convert to these pointers.
INSTRUCTION(mfma_f32_16x16x16f16, 1, _Float16, 4, 4, void *, void *, void *)
INSTRUCTION(mfma_f32_16x16x16bf16_1k, 2, short, 4, 4, void *, void *, void *)
#elif EMULATED_UNIT == 2
INSTRUCTION(wmma_f32_16x16x16_f16_w32, 1, _Float16, 16, 8)
INSTRUCTION(wmma_f32_16x16x16_bf16_w32, 2, short, 16, 8)
#elif EMULATED_UNIT == 3
INSTRUCTION(wmma_f32_16x16x16_f16_w32_gfx12, 1, _Float16, 8, 8)
INSTRUCTION(wmma_f32_16x16x16_bf16_w32_gfx12, 2, short, 8, 8)
#endif

struct EmulatedEntry {
  unsigned long threads, parameter_bytes;
  char *shared, *shared_end;
  void (*run)(const void *parameter);
};

template <typename EmulatedParameter> EmulatedParameter emulated_parameter(void (*)(EmulatedParameter));

// The emulator puts this after the source, whose `THREADS` is the kernel's launch bound.
#define DESCRIBE(kernel) \
  typedef decltype(emulated_parameter(kernel)) EmulatedParameter; \
  extern "C" __global__ const EmulatedEntry emulated_##kernel = { \
      THREADS, sizeof(EmulatedParameter), __start_shared, __stop_shared, \
      [](const void *parameter) { kernel(*(const EmulatedParameter *)parameter); }};
