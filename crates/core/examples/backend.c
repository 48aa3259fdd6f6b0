// The least that a back end needs: memory, and one f32 Gemm kernel. It finishes every call before it returns.
//
//   cc -shared -fPIC -I crates/core/include crates/core/examples/backend.c -o libexample.so
//   POLYGEMM_PLUGIN_PATH=$PWD/libexample.so POLYGEMM_BACKEND=example polygemm conform

#include <polygemm_backend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define KERNEL "loops"

// Describes a failure, and is its status.
#define FAIL(status, ...) (snprintf(failure->text, sizeof failure->text, __VA_ARGS__), status)

static uint32_t devices(const PgSink *sink, PgFailure *failure) {
  sink->emit(sink->context, "Example device", NULL);
  return PG_STATUS_OK;
}

// A real back end would keep its driver's state behind the handle.
static uint32_t open_device(uint32_t ordinal, PgHandle context, PgHandle *device, PgFailure *failure) {
  *device = NULL;
  return PG_STATUS_OK;
}

static void close_device(PgHandle device) {}

static uint32_t allocate(PgHandle device, PgHandle stream, uint32_t kind, size_t bytes, uint8_t **memory,
                         PgFailure *failure) {
  *memory = aligned_alloc(64, (bytes + 63) / 64 * 64);
  return *memory ? PG_STATUS_OK : FAIL(PG_STATUS_OUT_OF_MEMORY, "cannot allocate %zu bytes", bytes);
}

static uint32_t free_memory(PgHandle device, PgHandle stream, uint32_t kind, uint8_t *memory, size_t bytes,
                            PgFailure *failure) {
  free(memory);
  return PG_STATUS_OK;
}

static uint32_t copy(PgHandle device, PgHandle stream, uint32_t direction, uint8_t *to, const uint8_t *from,
                     size_t bytes, PgFailure *failure) {
  memcpy(to, from, bytes);
  return PG_STATUS_OK;
}

static uint32_t families(PgHandle device, uint32_t op, const PgSink *sink, PgFailure *failure) {
  if (op == PgOpId_GEMM) sink->emit(sink->context, KERNEL, NULL);
  return PG_STATUS_OK;
}

// Whatever the kernel does not compute has to be declined, and so has a problem that uses a newer host's fields.
static bool serves(uint32_t op, const PgGemmProblem *problem) {
  if (op != PgOpId_GEMM) return false;
  for (size_t at = sizeof *problem; at < problem->size; at++)
    if (((const uint8_t *)problem)[at]) return false;
  const PgOutput *out = &problem->product.out;
  return problem->product.dtype == PG_DTYPE_F32 && out->activation == PG_ACTIVATION_NONE && !out->left.present &&
         !out->right.present;
}

static uint32_t candidates(PgHandle device, uint32_t op, const void *problem, const PgSink *sink, PgFailure *failure) {
  if (serves(op, problem)) sink->emit(sink->context, KERNEL, NULL);
  return PG_STATUS_OK;
}

// The name may come from a tuning file, so it is checked like the problem. The prepared kernel is the problem's copy.
static uint32_t prepare(PgHandle device, uint32_t op, const void *problem, const void *structure, const char *name,
                        uint32_t flags, PgHandle *kernel, PgFailure *failure) {
  if (strcmp(name, KERNEL) != 0 || !serves(op, problem))
    return FAIL(PG_STATUS_UNSUPPORTED, "kernel %s does not serve this problem", name);
  PgProduct *product = malloc(sizeof *product);
  if (!product) return FAIL(PG_STATUS_OUT_OF_MEMORY, "cannot prepare a kernel");
  *product = ((const PgGemmProblem *)problem)->product;
  *kernel = product;
  return PG_STATUS_OK;
}

static int64_t at(const PgLayout *layout, int64_t row, int64_t col) { return row * layout->row + col * layout->col; }

static uint32_t launch(PgHandle device, PgHandle stream, PgHandle kernel, const void *arguments, PgFailure *failure) {
  const PgProduct *p = kernel;
  const PgProductArgs *args = arguments;
  const float *a = args->a, *b = args->b, *input = args->input;
  float *out = args->out;
  for (int64_t i = 0; i < (int64_t)p->m; i++) {
    for (int64_t j = 0; j < (int64_t)p->n; j++) {
      double sum = 0;
      for (int64_t k = 0; k < (int64_t)p->k; k++) sum += (double)a[at(&p->a, i, k)] * b[at(&p->b, k, j)];
      sum *= args->alpha;
      // Without an input the old output must not be read: it may hold NaN.
      if (p->out.input != PG_INPUT_NONE) sum += args->beta * input[at(&p->out.input_layout, i, j)];
      out[at(&p->out.layout, i, j)] = (float)sum;
    }
  }
  return PG_STATUS_OK;
}

static void release(PgHandle device, PgHandle kernel) { free(kernel); }

const PgTable *polygemm_backend_v1(void) {
  static const PgTable table = {
      .size = sizeof table,
      .abi_major = PG_ABI_MAJOR,
      .flags = PG_FLAG_HOST_MEMORY,
      .name = "example",
      .devices = devices,
      .open = open_device,
      .close = close_device,
      .allocate = allocate,
      .free = free_memory,
      .copy = copy,
      .families = families,
      .candidates = candidates,
      .prepare = prepare,
      .launch = launch,
      .release = release,
  };
  return &table;
}
