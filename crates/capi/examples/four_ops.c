// Runs Gemm, both forms of BatchedGemm, BsrAddmm and CacheLookup on the device that POLYGEMM_BACKEND names, and checks
// each result.
//
//     cc four_ops.c $(pkg-config --cflags --libs polygemm)

#include <polygemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static polygemm_stream *stream;
static polygemm_buffer *buffers[16];
static int buffer_count;

static void require(bool holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "failed: %s (%s)\n", what, polygemm_last_error());
  exit(1);
}

#define CHECK(call) require((call) == POLYGEMM_OK, #call)

// A device copy of some host memory, or zeros if that is null.
static void *on_device(const void *data, size_t bytes) {
  polygemm_buffer **buffer = &buffers[buffer_count++];
  CHECK(polygemm_buffer_create(stream, bytes, buffer));
  if (data) CHECK(polygemm_upload(stream, polygemm_buffer_data(*buffer), data, bytes));
  return polygemm_buffer_data(*buffer);
}

static void expect(const char *what, const void *result, const void *expected, size_t bytes) {
  char found[64];
  CHECK(polygemm_download(stream, found, result, bytes));
  require(memcmp(found, expected, bytes) == 0, what);
  printf("%s: ok\n", what);
}

static void products(void) {
  const float values[8] = {1, 2, 3, 4, 5, 6, 7, 8};
  float *pair = on_device(values, sizeof values), *result = on_device(NULL, sizeof values);
  const polygemm_matrix a = polygemm_matrix_of(pair, POLYGEMM_F32, 2, 2), b = polygemm_matrix_of(pair + 4, POLYGEMM_F32, 2, 2);
  const polygemm_matrix out = polygemm_matrix_of(result, POLYGEMM_F32, 2, 2);
  CHECK(polygemm_gemm(stream, &a, &b, &out, NULL));
  expect("gemm", result, (float[]){19, 22, 43, 50}, 16);

  // relu(a * b^T - 20 * bias), where the bias is the first row of a.
  const polygemm_matrix weights = polygemm_transposed(b), bias = polygemm_matrix_of(pair, POLYGEMM_F32, 1, 2);
  polygemm_epilogue epilogue = polygemm_epilogue_default();
  epilogue.input = &bias;
  epilogue.beta = -20;
  epilogue.activation = POLYGEMM_RELU;
  CHECK(polygemm_gemm(stream, &a, &weights, &out, &epilogue));
  expect("linear layer", result, (float[]){0, 0, 19, 13}, 16);

  const polygemm_matrix both = polygemm_batch_of(pair, POLYGEMM_F32, 2, 2, 2), outs = polygemm_batch_of(result, POLYGEMM_F32, 2, 2, 2);
  CHECK(polygemm_gemm(stream, &a, &both, &outs, NULL));
  expect("strided batch", result, (float[]){7, 10, 15, 22, 19, 22, 43, 50}, 32);

  const void *addresses[6] = {pair, pair, pair + 4, pair, result, result + 4};
  void **arrays = on_device(addresses, sizeof addresses);
  polygemm_matrix lists[3];
  for (int i = 0; i < 3; i++) lists[i] = polygemm_matrix_of(arrays + 2 * i, POLYGEMM_F32, 2, 2);
  CHECK(polygemm_gemm_pointers(stream, 2, 16, &lists[0], &lists[1], &lists[2], NULL));
  expect("pointer arrays", result, (float[]){19, 22, 43, 50, 7, 10, 15, 22}, 32);

  int32_t crow[] = {0, 0, 2}, col[] = {0, 2};
  const polygemm_bsr_indices indices = {{4, 4}, {2, 2}, 2, POLYGEMM_I32, crow, col};
  polygemm_bsr *bsr;
  require(polygemm_bsr_create(stream, &indices, &bsr) == POLYGEMM_BAD_INDEX && strstr(polygemm_last_error(), "col[1]"), "a bad column is named");
  col[1] = 1;
  CHECK(polygemm_bsr_create(stream, &indices, &bsr));
  const polygemm_matrix x = polygemm_matrix_of(pair, POLYGEMM_F32, 4, 1), y = polygemm_matrix_of(result, POLYGEMM_F32, 4, 1);
  CHECK(polygemm_bsr_addmm(stream, bsr, &both, &x, &y, NULL));
  polygemm_bsr_destroy(bsr);

  require(polygemm_gemm(stream, &a, &b, &a, NULL) == POLYGEMM_OVERLAP, "an output that is an operand is refused");
  require(polygemm_gemm(stream, &a, &x, &out, NULL) == POLYGEMM_BAD_SHAPE, "a wrong shape is refused");
  require(polygemm_gemm(stream, NULL, &b, &out, NULL) == POLYGEMM_INVALID, "a null operand is refused");
  expect("bsr_addmm", result, (float[]){0, 0, 44, 64}, 16);
}

static void lookup(void) {
  const polygemm_matrix keys = polygemm_matrix_of(on_device((int64_t[]){5, 7, 2}, 24), POLYGEMM_I64, 1, 3);
  const polygemm_matrix tags = polygemm_matrix_of(on_device((int64_t[]){1, 5, 3, 2}, 32), POLYGEMM_I64, 4, 1);
  const polygemm_matrix slots = polygemm_matrix_of(on_device(NULL, 12), POLYGEMM_I32, 1, 3);
  CHECK(polygemm_cache_lookup(stream, &keys, &tags, -1, &slots, NULL, NULL));
  expect("cache_lookup", slots.data, (int32_t[]){1, -1, 3}, 12);
}

int main(void) {
  polygemm_device *device;
  CHECK(polygemm_device_open(NULL, &device));
  CHECK(polygemm_stream_create(device, &stream));
  printf("polygemm %s on %s\n", polygemm_version(), polygemm_device_name(device));
  products();
  lookup();
  while (buffer_count > 0) polygemm_buffer_destroy(buffers[--buffer_count]);
  polygemm_stream_destroy(stream);
  polygemm_device_close(device);
  return 0;
}
