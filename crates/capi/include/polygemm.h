// polygemm's C interface. Generated from crates/capi: run its `header` test with POLYGEMM_BLESS=1 to update it.
//
// A function that can fail returns POLYGEMM_OK or another status, and polygemm_last_error() then says why. A refused
// call leaves its output untouched. Handles may be shared by threads. Each pointer must be null or valid for what its
// parameter describes, and an operand's memory must stay valid until the stream has passed the call.

#ifndef POLYGEMM_H
#define POLYGEMM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// How a call ended.
enum polygemm_status
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Success.
  POLYGEMM_OK = 0,
  // An operand's shape does not fit.
  POLYGEMM_BAD_SHAPE = 1,
  // An operand's type does not fit.
  POLYGEMM_BAD_TYPE = 2,
  // An operand is on another device.
  POLYGEMM_BAD_DEVICE = 3,
  // An output overlaps itself or an operand.
  POLYGEMM_OVERLAP = 4,
  // An index or key is out of range or out of order.
  POLYGEMM_BAD_INDEX = 5,
  // Any other bad argument.
  POLYGEMM_INVALID = 6,
  // An allocation was refused.
  POLYGEMM_OUT_OF_MEMORY = 7,
  // This device does not serve the request.
  POLYGEMM_UNSUPPORTED = 8,
  // A driver, device or library cannot be had.
  POLYGEMM_UNAVAILABLE = 9,
  // A plug-in cannot be loaded.
  POLYGEMM_PLUGIN = 10,
  // The driver or the back end failed.
  POLYGEMM_BACKEND = 11,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum polygemm_status polygemm_status;
#else
typedef uint32_t polygemm_status;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The element types. Structs hold them as integers.
enum polygemm_dtype
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // IEEE binary32.
  POLYGEMM_F32 = 0,
  // IEEE binary64.
  POLYGEMM_F64 = 1,
  // IEEE binary16.
  POLYGEMM_F16 = 2,
  // The upper half of a binary32.
  POLYGEMM_BF16 = 3,
  // int8_t.
  POLYGEMM_I8 = 4,
  // int32_t.
  POLYGEMM_I32 = 5,
  // int64_t.
  POLYGEMM_I64 = 6,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum polygemm_dtype polygemm_dtype;
#else
typedef uint32_t polygemm_dtype;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The activations. Structs hold them as integers.
enum polygemm_activation
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The identity.
  POLYGEMM_IDENTITY = 0,
  // max(x, 0), and NaN for NaN.
  POLYGEMM_RELU = 1,
  // GELU by erf.
  POLYGEMM_GELU = 2,
  // GELU by tanh.
  POLYGEMM_GELU_TANH = 3,
  // x / (1 + exp(-x)).
  POLYGEMM_SILU = 4,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum polygemm_activation polygemm_activation;
#else
typedef uint32_t polygemm_activation;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Which row a full set gives up.
enum polygemm_policy
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The one whose last prefetch is longest ago.
  POLYGEMM_LRU = 0,
  // The one that prefetches have named least often, unless the newcomer is rarer still.
  POLYGEMM_LFU = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum polygemm_policy polygemm_policy;
#else
typedef uint32_t polygemm_policy;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// How the rows of a bag become one.
enum polygemm_pooling
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Their sum.
  POLYGEMM_SUM = 0,
  // Their mean. Skipped keys do not count.
  POLYGEMM_MEAN = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum polygemm_pooling polygemm_pooling;
#else
typedef uint32_t polygemm_pooling;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The validated indices of a block-sparse matrix, with the kernels prepared for them. It is immutable.
typedef struct polygemm_bsr polygemm_bsr;

// Memory that polygemm allocated. Ops take any memory of their device, so using this is optional.
typedef struct polygemm_buffer polygemm_buffer;

// A set-associative cache of the rows of a table.
//
// Keys are i32 or i64 vectors of row numbers, and a negative one is skipped. Steps take effect in the order of the
// calls, on whichever streams. A key past the table is POLYGEMM_BAD_INDEX: at once on the CPU, and on a GPU from the
// next call that waits for the stream. Its step changes nothing in the cache or the table.
typedef struct polygemm_cache polygemm_cache;

// An open CPU or GPU.
typedef struct polygemm_device polygemm_device;

// A queue of work on one device. On the CPU every call finishes before it returns.
typedef struct polygemm_stream polygemm_stream;

// A strided matrix or a batch of them. A vector is a matrix of one row or one column.
//
// Strides count elements, and those of an operand that is only read may be zero or negative.
typedef struct polygemm_matrix {
  // The first element, in memory that the stream's device can reach.
  void *data;
  // A polygemm_dtype.
  uint32_t dtype;
  // The number of rows.
  size_t rows;
  // The number of columns.
  size_t cols;
  // From one row to the next.
  ptrdiff_t row_stride;
  // From one column to the next.
  ptrdiff_t col_stride;
  // The lengths of the outer and the inner batch axis. An axis of length 1 is broadcast.
  size_t batch[2];
  // Along the outer and the inner batch axis.
  ptrdiff_t batch_stride[2];
} polygemm_matrix;

// What a cache has done since it was made or imported tags.
typedef struct polygemm_cache_counters {
  // Prefetches.
  uint64_t prefetches;
  // Prefetched keys that were resident already, repeats included.
  uint64_t hits;
  // Prefetched keys that were not, repeats included.
  uint64_t misses;
  // Distinct misses of a prefetch that got a way.
  uint64_t loads;
  // Distinct misses of a prefetch that got none.
  uint64_t conflicts;
  // Rows that gave up their way.
  uint64_t evictions;
  // Dirty rows that were written to the table.
  uint64_t write_backs;
  // Keys, slots, indices and offsets that were out of range.
  uint64_t out_of_range;
} polygemm_cache_counters;

// out[i,j] = activation(alpha * left_alpha[i] * right_alpha[j] * sum + beta * input[i,j])
//
// Start from polygemm_epilogue_default(). A null epilogue is the plain product.
typedef struct polygemm_epilogue {
  // If zero, the product's operands are not read.
  double alpha;
  // If zero, the input is not read.
  double beta;
  // Null for the output's old value, as in BLAS. Axes of length 1 are broadcast, so a single row is a bias.
  const struct polygemm_matrix *input;
  // Null, or a vector of one scale for each row, of f32 or the output's type.
  const struct polygemm_matrix *left_alpha;
  // Null, or a vector of one scale for each column.
  const struct polygemm_matrix *right_alpha;
  // A polygemm_activation.
  uint32_t activation;
  // Whether f32 operands may be rounded to TF32.
  bool tf32;
} polygemm_epilogue;

// Where the blocks of a matrix are, in PyTorch's BSR form. Columns may be unsorted, and repeated columns add.
typedef struct polygemm_bsr_indices {
  // The rows and columns of the matrix.
  size_t shape[2];
  // The rows and columns of a block.
  size_t block[2];
  // The number of blocks.
  size_t blocks;
  // POLYGEMM_I32 or POLYGEMM_I64.
  uint32_t index_dtype;
  // In host memory: the first block of each block row, and then the number of blocks.
  const void *crow;
  // In host memory: the block column of each block.
  const void *col;
} polygemm_bsr_indices;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Makes an empty cache of `sets * ways` rows, with 1 to 128 ways and a polygemm_policy.
//
// `table` is f32, f16 or bf16 with contiguous rows, in device or pinned memory that outlives the cache.
polygemm_status polygemm_cache_create(const struct polygemm_stream *stream,
                                      const struct polygemm_matrix *table,
                                      size_t sets,
                                      size_t ways,
                                      uint32_t policy,
                                      struct polygemm_cache **cache);

// Writes the dirty rows back, waits for that, and frees the cache.
void polygemm_cache_destroy(struct polygemm_cache *cache);

// Queues the mapping of the `indices` of several features to the i64 `keys` of the table that holds all their rows.
//
// `features` has two i64 for each feature: the table row of its index 0, negative if it is not cached, and its number
// of rows. `offsets` says where each bag starts, and then where the last one ends; the features own equally many bags,
// in order. A negative index and one of an uncached feature give -1.
polygemm_status polygemm_cache_map_keys(const struct polygemm_stream *stream,
                                        const struct polygemm_cache *cache,
                                        const struct polygemm_matrix *indices,
                                        const struct polygemm_matrix *offsets,
                                        const struct polygemm_matrix *features,
                                        const struct polygemm_matrix *keys);

// Queues the loading of the keys' rows, which are then protected until the second following prefetch.
polygemm_status polygemm_cache_prefetch(const struct polygemm_stream *stream,
                                        const struct polygemm_cache *cache,
                                        const struct polygemm_matrix *keys);

// Queues a lookup. `slots` gets an i32 for each key: set * ways + way, or -1.
polygemm_status polygemm_cache_find(const struct polygemm_stream *stream,
                                    const struct polygemm_cache *cache,
                                    const struct polygemm_matrix *keys,
                                    const struct polygemm_matrix *slots);

// Queues a copy of the latest value of each key's row to a row of `out`; zeros for a skipped key.
polygemm_status polygemm_cache_gather(const struct polygemm_stream *stream,
                                      const struct polygemm_cache *cache,
                                      const struct polygemm_matrix *keys,
                                      const struct polygemm_matrix *out);

// Queues a gather that pools each bag of keys by a polygemm_pooling into a row of `out`, which may be f32.
//
// `offsets` says where each bag starts, and then where the last one ends.
polygemm_status polygemm_cache_pool(const struct polygemm_stream *stream,
                                    const struct polygemm_cache *cache,
                                    const struct polygemm_matrix *keys,
                                    const struct polygemm_matrix *offsets,
                                    uint32_t pooling,
                                    const struct polygemm_matrix *out);

// Queues the overwriting of each key's row, resident or not. Of repeated keys the last wins.
polygemm_status polygemm_cache_update(const struct polygemm_stream *stream,
                                      const struct polygemm_cache *cache,
                                      const struct polygemm_matrix *keys,
                                      const struct polygemm_matrix *rows);

// Queues the writing of every dirty row to the table.
polygemm_status polygemm_cache_flush(const struct polygemm_stream *stream, const struct polygemm_cache *cache);

// As polygemm_cache_find, and keeps the rows that it finds from eviction until `slots` are unpinned.
polygemm_status polygemm_cache_pin(const struct polygemm_stream *stream,
                                   const struct polygemm_cache *cache,
                                   const struct polygemm_matrix *keys,
                                   const struct polygemm_matrix *slots);

// Queues the undoing of the pin that gave these slots. Pins nest.
polygemm_status polygemm_cache_unpin(const struct polygemm_stream *stream,
                                     const struct polygemm_cache *cache,
                                     const struct polygemm_matrix *slots);

// Queues the writing of the resident keys as FBGEMM's i64 tags: a row for each set, with -1 in an empty way.
polygemm_status polygemm_cache_export_tags(const struct polygemm_stream *stream,
                                           const struct polygemm_cache *cache,
                                           const struct polygemm_matrix *tags);

// Flushes the cache, starts it afresh with the table's rows that FBGEMM's tags name, and waits for that.
polygemm_status polygemm_cache_import_tags(const struct polygemm_stream *stream,
                                           const struct polygemm_cache *cache,
                                           const struct polygemm_matrix *tags);

// Waits for the steps that have been queued, and gives the counters.
polygemm_status polygemm_cache_stats(const struct polygemm_stream *stream,
                                     const struct polygemm_cache *cache,
                                     struct polygemm_cache_counters *counters);

// Queues a lookup of i32 or i64 `keys` in i64 `tags`, which has one row for each set and -1 in an empty way.
//
// `out` gets an i32 for each key: set * ways + way, or -1 for a miss or for `invalid_index`. Unless they are null, the
// misses are added to the one i64 of `misses`, and only as many leading keys as the one i32 of `limit` are looked up.
polygemm_status polygemm_cache_lookup(const struct polygemm_stream *stream,
                                      const struct polygemm_matrix *keys,
                                      const struct polygemm_matrix *tags,
                                      int64_t invalid_index,
                                      const struct polygemm_matrix *out,
                                      const struct polygemm_matrix *misses,
                                      const struct polygemm_matrix *limit);

// Describes one packed row-major matrix.
struct polygemm_matrix polygemm_matrix_of(const void *data, uint32_t dtype, size_t rows, size_t cols);

// Describes `count` packed row-major matrices that follow each other.
struct polygemm_matrix polygemm_batch_of(const void *data, uint32_t dtype, size_t count, size_t rows, size_t cols);

// Describes the same elements with rows and columns exchanged.
struct polygemm_matrix polygemm_transposed(struct polygemm_matrix matrix);

// Allocates zeroed device memory, aligned to 64 bytes or more, for use in the order of `stream`.
polygemm_status polygemm_buffer_create(const struct polygemm_stream *stream,
                                       size_t bytes,
                                       struct polygemm_buffer **buffer);

// Allocates zeroed host memory that the device can reach too, through the same pointer.
polygemm_status polygemm_buffer_create_pinned(const struct polygemm_stream *stream,
                                              size_t bytes,
                                              struct polygemm_buffer **buffer);

// The buffer's address.
void *polygemm_buffer_data(const struct polygemm_buffer *buffer);

// Frees a buffer after the work queued on the stream that made it. If other streams have used it, call
// polygemm_stream_wait first.
void polygemm_buffer_destroy(struct polygemm_buffer *buffer);

// Copies from the host to the device, after the stream's queued work, and waits for the copy.
polygemm_status polygemm_upload(const struct polygemm_stream *stream, void *to, const void *from, size_t bytes);

// Copies from the device to the host, after the stream's queued work, and waits for the copy.
polygemm_status polygemm_download(const struct polygemm_stream *stream, void *to, const void *from, size_t bytes);

// Queues a copy between two disjoint ranges of device or pinned memory.
polygemm_status polygemm_copy(const struct polygemm_stream *stream, void *to, const void *from, size_t bytes);

// The epilogue of the plain product: alpha is 1, and all else is zero.
struct polygemm_epilogue polygemm_epilogue_default(void);

// Queues out = a * b: a Gemm or, if the output has batch axes, a strided BatchedGemm.
polygemm_status polygemm_gemm(const struct polygemm_stream *stream,
                              const struct polygemm_matrix *a,
                              const struct polygemm_matrix *b,
                              const struct polygemm_matrix *out,
                              const struct polygemm_epilogue *epilogue);

// Queues a BatchedGemm of `count` products from pointer arrays.
//
// Each operand's `data` is an array of `count` addresses in device memory, and its batch fields are ignored. Every
// address is a multiple of `align` bytes; 16 allows the fastest kernels. No output may overlap another or an operand,
// which cannot be checked. The epilogue's operands are strided.
polygemm_status polygemm_gemm_pointers(const struct polygemm_stream *stream,
                                       size_t count,
                                       size_t align,
                                       const struct polygemm_matrix *a,
                                       const struct polygemm_matrix *b,
                                       const struct polygemm_matrix *out,
                                       const struct polygemm_epilogue *epilogue);

// Validates and copies the indices, for use on the stream's device.
polygemm_status polygemm_bsr_create(const struct polygemm_stream *stream,
                                    const struct polygemm_bsr_indices *indices,
                                    struct polygemm_bsr **bsr);

// Frees the indices. Work that is queued or captured still completes.
void polygemm_bsr_destroy(struct polygemm_bsr *bsr);

// Queues out = bsr * dense. `values` is a batch of one matrix for each block, as polygemm_batch_of describes.
polygemm_status polygemm_bsr_addmm(const struct polygemm_stream *stream,
                                   const struct polygemm_bsr *bsr,
                                   const struct polygemm_matrix *values,
                                   const struct polygemm_matrix *dense,
                                   const struct polygemm_matrix *out,
                                   const struct polygemm_epilogue *epilogue);

// Opens "auto", "cpu", "cuda:1" or any other value that POLYGEMM_BACKEND takes; with null, that variable's.
polygemm_status polygemm_device_open(const char *choice, struct polygemm_device **device);

// Lets go of a device. What was made from it stays usable.
void polygemm_device_close(struct polygemm_device *device);

// A text such as "cuda:0 (NVIDIA H200)", valid until the device is closed.
const char *polygemm_device_name(const struct polygemm_device *device);

// Whether the device works on ordinary host memory.
bool polygemm_device_has_host_memory(const struct polygemm_device *device);

// Makes a stream whose work may overlap that of others.
polygemm_status polygemm_stream_create(const struct polygemm_device *device, struct polygemm_stream **stream);

// Adopts a vendor's stream of this device, such as a cudaStream_t, which must outlive the result and its buffers.
polygemm_status polygemm_stream_import(const struct polygemm_device *device,
                                       void *native,
                                       struct polygemm_stream **stream);

// The vendor's stream, for queueing one's own kernels; null on the CPU.
void *polygemm_stream_native(const struct polygemm_stream *stream);

// Waits for all that is queued on a stream.
polygemm_status polygemm_stream_synchronize(const struct polygemm_stream *stream);

// Makes later work on `stream` wait for all that is now queued on `other`, of the same device.
polygemm_status polygemm_stream_wait(const struct polygemm_stream *stream, const struct polygemm_stream *other);

// Lets go of a stream. Queued work still completes.
void polygemm_stream_destroy(struct polygemm_stream *stream);

// Why this thread's latest failed call failed. The text is valid until its next failure.
const char *polygemm_last_error(void);

// The library's version, such as "0.1.0".
const char *polygemm_version(void);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* POLYGEMM_H */
