// Takes an embedding cache through a training step on the device that POLYGEMM_BACKEND names, and checks each result.
//
//     cc embedding_cache.c $(pkg-config --cflags --libs polygemm)

#include <polygemm.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void require(bool holds, const char *what) {
  if (holds) return;
  fprintf(stderr, "failed: %s (%s)\n", what, polygemm_last_error());
  exit(1);
}

#define CHECK(call) require((call) == POLYGEMM_OK, #call)
#define VECTOR(array, dtype) polygemm_matrix_of(array, dtype, 1, sizeof(array) / sizeof *(array))

// All operands are in pinned memory, which both sides can read and write.
typedef struct {
  float table[100][2], rows[3][2], pooled[2];
  int64_t indices[3], offsets[2], features[2], keys[3], tags[4];
  int32_t slots[3];
} Memory;

int main(void) {
  polygemm_device *device;
  polygemm_stream *stream;
  polygemm_buffer *buffer;
  CHECK(polygemm_device_open(NULL, &device));
  CHECK(polygemm_stream_create(device, &stream));
  CHECK(polygemm_buffer_create_pinned(stream, sizeof(Memory), &buffer));
  Memory *m = polygemm_buffer_data(buffer);
  // One bag of one feature, whose 50 rows start at row 40. Its second index is pruned.
  *m = (Memory){.rows = {{1, 2}, {0, 0}, {3, 4}}, .indices = {7, -1, 2}, .offsets = {0, 3}, .features = {40, 50}};
  const polygemm_matrix table = polygemm_matrix_of(m->table, POLYGEMM_F32, 100, 2);
  const polygemm_matrix rows = polygemm_matrix_of(m->rows, POLYGEMM_F32, 3, 2), pooled = VECTOR(m->pooled, POLYGEMM_F32);
  const polygemm_matrix indices = VECTOR(m->indices, POLYGEMM_I64), offsets = VECTOR(m->offsets, POLYGEMM_I64);
  const polygemm_matrix features = VECTOR(m->features, POLYGEMM_I64), keys = VECTOR(m->keys, POLYGEMM_I64);
  const polygemm_matrix tags = VECTOR(m->tags, POLYGEMM_I64), slots = VECTOR(m->slots, POLYGEMM_I32);

  polygemm_cache *cache;
  CHECK(polygemm_cache_create(stream, &table, 1, 4, POLYGEMM_LRU, &cache));
  CHECK(polygemm_cache_map_keys(stream, cache, &indices, &offsets, &features, &keys));
  CHECK(polygemm_cache_prefetch(stream, cache, &keys));
  CHECK(polygemm_cache_pin(stream, cache, &keys, &slots));
  CHECK(polygemm_cache_update(stream, cache, &keys, &rows));
  CHECK(polygemm_cache_pool(stream, cache, &keys, &offsets, POLYGEMM_MEAN, &pooled));
  CHECK(polygemm_cache_unpin(stream, cache, &slots));
  CHECK(polygemm_cache_export_tags(stream, cache, &tags));
  polygemm_cache_counters counters;
  CHECK(polygemm_cache_stats(stream, cache, &counters));
  require(counters.misses == 2 && counters.loads == 2 && counters.write_backs == 0, "the counters");
  require(memcmp(m->tags, (int64_t[]){42, 47, -1, -1}, sizeof m->tags) == 0, "the tags");
  require(m->pooled[0] == 2 && m->pooled[1] == 3, "the mean");

  CHECK(polygemm_cache_flush(stream, cache));
  CHECK(polygemm_stream_synchronize(stream));
  require(m->table[47][1] == 2 && m->table[42][0] == 3, "the flushed table");

  // A cache can start from FBGEMM's state.
  memcpy(m->tags, (int64_t[]){-1, -1, -1, 47}, sizeof m->tags);
  memset(m->rows, 0, sizeof m->rows);
  CHECK(polygemm_cache_import_tags(stream, cache, &tags));
  CHECK(polygemm_cache_find(stream, cache, &keys, &slots));
  CHECK(polygemm_cache_gather(stream, cache, &keys, &rows));
  CHECK(polygemm_stream_synchronize(stream));
  require(m->slots[0] == 3 && m->slots[2] == -1 && m->rows[0][0] == 1 && m->rows[2][1] == 4, "the imported cache");

  // A key past the table is reported at once on the CPU, and at the next wait on a GPU.
  m->keys[1] = 100;
  polygemm_status status = polygemm_cache_prefetch(stream, cache, &keys);
  if (status == POLYGEMM_OK) status = polygemm_stream_synchronize(stream);
  require(status == POLYGEMM_BAD_INDEX, "a bad key");
  printf("embedding cache: ok\n");

  polygemm_cache_destroy(cache);
  polygemm_buffer_destroy(buffer);
  polygemm_stream_destroy(stream);
  polygemm_device_close(device);
  return 0;
}
