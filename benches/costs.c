// Times what surrounds the kernels, through the C library, on the device that POLYGEMM_BACKEND names: opening it, a
// first call, a warm call, transfers and building a sparse matrix. Run it twice for a cold and a warm kernel cache.
//
//     cc -O2 costs.c $(pkg-config --cflags --libs polygemm)

#define _POSIX_C_SOURCE 199309L
#include <polygemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define CHECK(call) ((call) == POLYGEMM_OK ? (void)0 : (fprintf(stderr, "%s: %s\n", #call, polygemm_last_error()), exit(1)))

// The least seconds that some statements take in `rounds` runs.
#define TIME(seconds, rounds, ...)                  \
  double seconds = 1e9;                             \
  for (int round = 0; round < (rounds); round++) {  \
    const double start = now();                     \
    __VA_ARGS__;                                    \
    const double taken = now() - start;             \
    if (taken < seconds) seconds = taken;           \
  }

enum { BYTES = 256 << 20, BURST = 200 };
static polygemm_stream *stream;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec / 1e9;
}

// A batch of square f32 products of ones.
static void product(float *ones, float *out, size_t batch, size_t side) {
  const polygemm_matrix a = polygemm_batch_of(ones, POLYGEMM_F32, batch, side, side);
  const polygemm_matrix result = polygemm_batch_of(out, POLYGEMM_F32, batch, side, side);
  float corner;
  TIME(first, 1, CHECK(polygemm_gemm(stream, &a, &a, &result, NULL)); CHECK(polygemm_download(stream, &corner, out, 4)));
  if (corner != side) fprintf(stderr, "a sum of %zu ones gave %g\n", side, corner), exit(1);
  const int calls = side > 64 ? 4 : BURST;
  TIME(warm, 20, for (int call = 0; call < calls; call++) CHECK(polygemm_gemm(stream, &a, &a, &result, NULL));
       CHECK(polygemm_stream_synchronize(stream)));
  printf("%zu products of side %zu: first %.2f ms, warm %.3f us\n", batch, side, first * 1e3, warm / calls * 1e6);
}

static void transfers(const char *kind, void *device, void *host) {
  TIME(up, 3, CHECK(polygemm_upload(stream, device, host, BYTES)));
  TIME(down, 3, CHECK(polygemm_download(stream, host, device, BYTES)));
  printf("%s memory: upload %.1f GB/s, download %.1f GB/s\n", kind, BYTES / up / 1e9, BYTES / down / 1e9);
}

static void build_sparse(int32_t rows) {
  enum { EACH = 100, BLOCK = 16 };
  int32_t *crow = malloc((rows + 1) * sizeof *crow), *col = malloc(rows * EACH * sizeof *col);
  for (int32_t row = 0; row <= rows; row++) crow[row] = row * EACH;
  for (int32_t block = 0; block < rows * EACH; block++) col[block] = block % EACH * 10 + rand() % 10;
  const polygemm_bsr_indices indices = {{rows * BLOCK, EACH * 10 * BLOCK}, {BLOCK, BLOCK}, rows * EACH, POLYGEMM_I32, crow, col};
  polygemm_bsr *bsr;
  TIME(build, 5, CHECK(polygemm_bsr_create(stream, &indices, &bsr)); polygemm_bsr_destroy(bsr));
  printf("a sparse matrix of %d blocks: %.3f ms\n", rows * EACH, build * 1e3);
  free(crow), free(col);
}

int main(void) {
  polygemm_device *device;
  TIME(open, 1, CHECK(polygemm_device_open(NULL, &device)); CHECK(polygemm_stream_create(device, &stream)));
  printf("%s: opened in %.2f ms\n", polygemm_device_name(device), open * 1e3);

  polygemm_buffer *ones, *out, *pinned;
  CHECK(polygemm_buffer_create(stream, BYTES, &ones));
  CHECK(polygemm_buffer_create(stream, BYTES, &out));
  CHECK(polygemm_buffer_create_pinned(stream, BYTES, &pinned));
  float *pageable = malloc(BYTES);
  for (size_t i = 0; i < BYTES / sizeof(float); i++) pageable[i] = 1;
  TIME(copy, 3, memcpy(polygemm_buffer_data(pinned), pageable, BYTES));
  printf("memcpy: %.1f GB/s\n", BYTES / copy / 1e9);
  transfers("pageable", polygemm_buffer_data(ones), pageable);
  transfers("pinned", polygemm_buffer_data(ones), polygemm_buffer_data(pinned));

  product(polygemm_buffer_data(ones), polygemm_buffer_data(out), polygemm_device_has_host_memory(device) ? 1 : 1024, 4);
  product(polygemm_buffer_data(ones), polygemm_buffer_data(out), 1, 2048);
  for (int32_t rows = 100; rows <= 10000; rows *= 10) build_sparse(rows);
  return 0;
}
