// polygemm's plug-in interface. Generated from crates/core: run polygemm-capi's `header` test with POLYGEMM_BLESS=1.
//
// A plug-in is a shared library that exports `const PgTable *polygemm_backend_v1(void)`. Structs start with their size
// and grow only at the end, where zero means "as before". docs/writing-a-backend.md explains the rest.

#ifndef POLYGEMM_BACKEND_H
#define POLYGEMM_BACKEND_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The major version, which is also the suffix of the entry symbol.
#define PG_ABI_MAJOR 1

// A flag of the table: the device's memory is the host's, so calls take plain host pointers.
#define PG_FLAG_HOST_MEMORY 1

// A flag of `prepare`: hand the kernel over without any check of the back end's own.
#define PG_PREPARE_UNCHECKED 1

// The size of a failure's text, with its terminating zero.
#define PG_FAILURE_BYTES 2048

// The most ways that a set can have.
#define PG_MAX_WAYS 128

// The largest alignment, in bytes, that a problem records.
#define PG_MAX_ALIGN 16

// The type of a matrix element, key or index.
enum PgDtype
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // IEEE binary32.
  PG_DTYPE_F32 = 0,
  // IEEE binary64.
  PG_DTYPE_F64 = 1,
  // IEEE binary16.
  PG_DTYPE_F16 = 2,
  // The upper half of a binary32.
  PG_DTYPE_BF16 = 3,
  // Signed 8-bit integer.
  PG_DTYPE_I8 = 4,
  // Signed 32-bit integer.
  PG_DTYPE_I32 = 5,
  // Signed 64-bit integer, for keys, tags and counters.
  PG_DTYPE_I64 = 6,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgDtype PgDtype;
#else
typedef uint32_t PgDtype;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The function that the epilogue applies last.
enum PgActivation
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The identity.
  PG_ACTIVATION_NONE = 0,
  // `max(x, 0)`, and NaN for NaN.
  PG_ACTIVATION_RELU = 1,
  // `x / 2 * (1 + erf(x / sqrt(2)))`.
  PG_ACTIVATION_GELU = 2,
  // `x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x^3)))`.
  PG_ACTIVATION_GELU_TANH = 3,
  // `x / (1 + exp(-x))`.
  PG_ACTIVATION_SILU = 4,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgActivation PgActivation;
#else
typedef uint32_t PgActivation;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// The kind of an [`Error`], as an integer.
enum PgStatus
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Success.
  PG_STATUS_OK = 0,
  // An operand's shape does not fit.
  PG_STATUS_SHAPE = 1,
  // An operand's type does not fit.
  PG_STATUS_TYPE = 2,
  // An operand is on another device.
  PG_STATUS_DEVICE = 3,
  // An output overlaps itself or an operand.
  PG_STATUS_OVERLAP = 4,
  // An index or key is out of range or out of order.
  PG_STATUS_INDEX = 5,
  // Any other bad argument.
  PG_STATUS_INVALID = 6,
  // An allocation was refused.
  PG_STATUS_OUT_OF_MEMORY = 7,
  // This device or kernel does not serve the request.
  PG_STATUS_UNSUPPORTED = 8,
  // A driver, device, library or compiled kernel cannot be had.
  PG_STATUS_UNAVAILABLE = 9,
  // A plug-in cannot be loaded.
  PG_STATUS_PLUGIN = 10,
  // The driver or the back end failed.
  PG_STATUS_BACKEND = 11,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgStatus PgStatus;
#else
typedef uint32_t PgStatus;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Where an allocation lives.
enum PgMemoryKind
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The device's own memory.
  PG_MEMORY_KIND_DEVICE = 0,
  // Host memory that the device can address too, through the same pointer.
  PG_MEMORY_KIND_PINNED = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgMemoryKind PgMemoryKind;
#else
typedef uint32_t PgMemoryKind;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Which sides of a copy are ordinary host memory.
enum PgDirection
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // From the host to the device.
  PG_DIRECTION_UPLOAD = 0,
  // From the device to the host.
  PG_DIRECTION_DOWNLOAD = 1,
  // Between two allocations that the device can address.
  PG_DIRECTION_WITHIN = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgDirection PgDirection;
#else
typedef uint32_t PgDirection;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// One step, whose code is its [`OpId`]. Each names the [`CacheArgs`] that it uses.
enum PgCacheStep
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // Turns the indices in `keys` into i64 keys in `data`, by `offsets` and `features`.
  PG_CACHE_STEP_MAP_KEYS = 5,
  // Makes `keys` resident, as far as their sets have unprotected ways.
  PG_CACHE_STEP_PREFETCH = 6,
  // Writes the i32 slot of each of `keys` to `data`, or -1.
  PG_CACHE_STEP_FIND = 7,
  // Writes the row of each of `keys` to `data`.
  PG_CACHE_STEP_GATHER = 8,
  // Writes one pooled row to `data` for each bag of `keys` that `offsets` marks.
  PG_CACHE_STEP_POOL = 9,
  // Overwrites the row of each of `keys` with its row of `data`. Of repeated keys the last wins.
  PG_CACHE_STEP_UPDATE = 10,
  // Writes every dirty row to the table.
  PG_CACHE_STEP_FLUSH = 11,
  // As `Find`, and adds a pin to each slot that is found.
  PG_CACHE_STEP_PIN = 12,
  // Takes a pin from each slot in `keys` that has one.
  PG_CACHE_STEP_UNPIN = 13,
  // Fills an empty cache with the rows that the i64 `[sets, ways]` tags in `data` name.
  PG_CACHE_STEP_IMPORT = 14,
  // Writes the i64 `[sets, ways]` tags to `data`.
  PG_CACHE_STEP_EXPORT = 15,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgCacheStep PgCacheStep;
#else
typedef uint32_t PgCacheStep;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// How exactly f32 operands are multiplied.
enum PgMath
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // With all their bits.
  PG_MATH_FULL = 0,
  // A kernel may first round them to TF32, which keeps 10 bits of the fraction.
  PG_MATH_TF32 = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgMath PgMath;
#else
typedef uint32_t PgMath;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Whether the `beta * input` term is there.
enum PgInput
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // No: beta is zero, and neither the input nor the old output may be read.
  PG_INPUT_NONE = 0,
  // The input is disjoint from the output. A zero stride makes it a bias.
  PG_INPUT_SEPARATE = 1,
  // The input is the output's old value. Its pointer and layout equal the output's.
  PG_INPUT_OUT = 2,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgInput PgInput;
#else
typedef uint32_t PgInput;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Which row a full set gives up.
enum PgPolicy
#if defined(__cplusplus) || __STDC_VERSION__ >= 202311L
  : uint32_t
#endif // defined(__cplusplus) || __STDC_VERSION__ >= 202311L
 {
  // The one whose last prefetch is longest ago.
  PG_POLICY_LRU = 0,
  // The one that prefetches have named least often, unless the newcomer is rarer still.
  PG_POLICY_LFU = 1,
};
#ifndef __cplusplus
#if __STDC_VERSION__ >= 202311L
typedef enum PgPolicy PgPolicy;
#else
typedef uint32_t PgPolicy;
#endif // __STDC_VERSION__ >= 202311L
#endif // __cplusplus

// Receives a list, one item a call. The strings need to live only during that call.
typedef struct PgSink {
  // The first argument of `emit`.
  void *context;
  // Takes an item: a name, and a detail that may be null.
  void (*emit)(void *context, const char *name, const char *detail);
} PgSink;

// The caller's buffer for the text of a failure. The callee writes a zero-terminated UTF-8 string into it.
typedef struct PgFailure {
  // The text.
  char text[PG_FAILURE_BYTES];
} PgFailure;

// A context, stream, event or graph. Its meaning is the back end's own.
typedef void *PgHandle;

// A back end. Entries that can fail return a status, and describe the failure in their last argument.
//
// The entries from `devices` to `release` are required. The rest may be null, or lie past `size`. A back end without
// `create_stream` finishes every call before it returns, and gets null streams; one with it needs every stream and
// event entry. Any entry may be called from any thread.
typedef struct PgTable {
  // This struct's size in bytes.
  uint32_t size;
  // The major version that the back end was built for.
  uint32_t abi_major;
  // Any of the `FLAG_` bits.
  uint32_t flags;
  // The name that `POLYGEMM_BACKEND` selects.
  const char *name;
  // Emits each device's name, with the reason as the detail if it is unusable.
  uint32_t (*devices)(const struct PgSink *sink, struct PgFailure *failure);
  // Opens a device, in the caller's context unless that is null.
  uint32_t (*open)(uint32_t ordinal, PgHandle context, PgHandle *device, struct PgFailure *failure);
  // Closes a device, after everything that came from it has been released.
  void (*close)(PgHandle device);
  // Allocates at least one byte of a `MemoryKind`, aligned to 64 or more, for use in the order of the stream.
  uint32_t (*allocate)(PgHandle device,
                       PgHandle stream,
                       uint32_t kind,
                       size_t bytes,
                       uint8_t **memory,
                       struct PgFailure *failure);
  // Frees an allocation once the work queued on the stream is done.
  uint32_t (*free)(PgHandle device,
                   PgHandle stream,
                   uint32_t kind,
                   uint8_t *memory,
                   size_t bytes,
                   struct PgFailure *failure);
  // Queues a copy in a `Direction`.
  uint32_t (*copy)(PgHandle device,
                   PgHandle stream,
                   uint32_t direction,
                   uint8_t *to,
                   const uint8_t *from,
                   size_t bytes,
                   struct PgFailure *failure);
  // Emits the name of every kernel family for an op: each candidate's name up to its colon.
  uint32_t (*families)(PgHandle device, uint32_t op, const struct PgSink *sink, struct PgFailure *failure);
  // Emits the names of the kernels that serve a problem, best guess first; none for an unknown op. The detail, if
  // there is one, is the kernel's [`rank`](crate::rank) in decimal.
  uint32_t (*candidates)(PgHandle device,
                         uint32_t op,
                         const void *problem,
                         const struct PgSink *sink,
                         struct PgFailure *failure);
  // Readies the named kernel for a problem, or answers "unsupported". `flags` holds `PREPARE_` bits.
  uint32_t (*prepare)(PgHandle device,
                      uint32_t op,
                      const void *problem,
                      const void *structure,
                      const char *name,
                      uint32_t flags,
                      PgHandle *kernel,
                      struct PgFailure *failure);
  // Runs or queues a prepared kernel.
  uint32_t (*launch)(PgHandle device, PgHandle stream, PgHandle kernel, const void *args, struct PgFailure *failure);
  // Releases a prepared kernel. Launches that are queued or captured must still work.
  void (*release)(PgHandle device, PgHandle kernel);
  // Emits facts about an open device, as names and details.
  uint32_t (*describe)(PgHandle device, const struct PgSink *sink, struct PgFailure *failure);
  // Bytes of workspace that a launch of a prepared kernel uses.
  size_t (*workspace)(PgHandle kernel);
  // Queues the setting of every byte of a range.
  uint32_t (*fill)(PgHandle device, PgHandle stream, uint8_t *to, uint8_t byte, size_t bytes, struct PgFailure *failure);
  // The vendor's context.
  PgHandle (*native_context)(PgHandle device);
  // Makes an in-order stream.
  uint32_t (*create_stream)(PgHandle device, PgHandle *stream, struct PgFailure *failure);
  // Adopts a vendor's stream without owning it.
  uint32_t (*import_stream)(PgHandle device, PgHandle native, PgHandle *stream, struct PgFailure *failure);
  // The vendor's stream behind a handle.
  PgHandle (*native_stream)(PgHandle device, PgHandle stream);
  // Lets go of a stream, which is `owned` if it was created and not imported. Queued work still completes.
  void (*destroy_stream)(PgHandle device, PgHandle stream, bool owned);
  // Waits for all that is queued on a stream.
  uint32_t (*synchronize)(PgHandle device, PgHandle stream, struct PgFailure *failure);
  // Makes an event that can be timed and recorded again.
  uint32_t (*create_event)(PgHandle device, PgHandle *event, struct PgFailure *failure);
  // Destroys an event. Waits that are already queued on it still hold.
  void (*destroy_event)(PgHandle device, PgHandle event);
  // Queues an event.
  uint32_t (*record_event)(PgHandle device, PgHandle stream, PgHandle event, struct PgFailure *failure);
  // Makes later work on the stream wait for the event's latest recording.
  uint32_t (*wait_event)(PgHandle device, PgHandle stream, PgHandle event, struct PgFailure *failure);
  // Tells whether the device has passed an event. With `block`, waits until it has.
  uint32_t (*poll_event)(PgHandle device, PgHandle event, bool block, bool *done, struct PgFailure *failure);
  // Gives the seconds between two events that the device has passed.
  uint32_t (*elapsed)(PgHandle device, PgHandle start, PgHandle end, double *seconds, struct PgFailure *failure);
  // Gives a number that no other capture has if the stream is being captured into a graph, else zero.
  uint32_t (*capture_id)(PgHandle device, PgHandle stream, uint64_t *id, struct PgFailure *failure);
  // Starts to record the stream's work instead of running it.
  uint32_t (*begin_capture)(PgHandle device, PgHandle stream, struct PgFailure *failure);
  // Ends a capture and gives a graph that is ready to launch.
  uint32_t (*end_capture)(PgHandle device, PgHandle stream, PgHandle *graph, struct PgFailure *failure);
  // Queues a graph. Launches of one graph run one after another.
  uint32_t (*launch_graph)(PgHandle device, PgHandle stream, PgHandle graph, struct PgFailure *failure);
  // Destroys a graph. Launches that are already queued still complete.
  void (*destroy_graph)(PgHandle device, PgHandle graph);
} PgTable;

// An op's number in the plug-in table.
typedef uint32_t PgOpId;
// One dense product: a [`GemmProblem`] without a batch.
#define PgOpId_GEMM 1
// Many dense products: a [`GemmProblem`] with batch axes or pointer arrays.
#define PgOpId_BATCHED_GEMM 2
// A block-sparse product: a [`BsrProblem`].
#define PgOpId_BSR_ADDMM 3
// A set-associative lookup: a [`LookupProblem`].
#define PgOpId_CACHE_LOOKUP 4

// Where a matrix operand's elements are. Strides count elements, and may be zero or negative.
//
// The stride of a row or column axis of length 1 is made up so that the matrix looks row-major or column-major with
// a leading dimension that is a multiple of 16. No memory need stand behind that padding.
typedef struct PgLayout {
  // From one row to the next.
  int64_t row;
  // From one column to the next.
  int64_t col;
  // Along the outer and the inner batch axis; zero for an axis of length 1.
  int64_t batch[2];
  // A power of two up to 16 that divides the address of the first element, or every address of a pointer array.
  uint32_t align;
  // If 1, the argument is a device array of one address for each entry of the inner batch axis.
  uint32_t indirect;
} PgLayout;

// An optional scale vector.
typedef struct PgScale {
  // 1 if the vector is there. If 0, so is every other field.
  uint32_t present;
  // f32 or the output's type.
  PgDtype dtype;
  // Elements from one scale to the next.
  int64_t stride;
  // Elements along the outer and the inner batch axis.
  int64_t batch[2];
} PgScale;

// The output and the epilogue.
typedef struct PgOutput {
  // The type of the output and of the input.
  PgDtype dtype;
  // Only none or ReLU for an i32 output, whose arithmetic wraps.
  PgActivation activation;
  // Whether there is an input.
  PgInput input;
  // Zero.
  uint32_t reserved;
  // The output's layout.
  struct PgLayout layout;
  // The input's layout; zeros without an input.
  struct PgLayout input_layout;
  // One scale for each row.
  struct PgScale left;
  // One scale for each column.
  struct PgScale right;
} PgOutput;

// A batch of products of an `m` x `k` and a `k` x `n` matrix. `m`, `n` and the batch lengths are at least 1.
typedef struct PgProduct {
  // The type of A and B.
  PgDtype dtype;
  // How exactly f32 is multiplied; full for every other type.
  PgMath math;
  // Rows of the output.
  uint64_t m;
  // Columns of the output.
  uint64_t n;
  // Terms of each sum. If it is zero, A and B may be null.
  uint64_t k;
  // Lengths of the outer and the inner batch axis. The outer is 1 unless both are needed.
  uint64_t batch[2];
  // The left operand.
  struct PgLayout a;
  // The right operand.
  struct PgLayout b;
  // The output and the epilogue.
  struct PgOutput out;
} PgProduct;

// A dense product or a batch of them.
//
// The host has normalised it. A column-major output is turned into a row-major one, and a single column into a
// single row, by transposing the product. Batch axes are merged, and folded into `m` where B is shared. An alpha of
// zero has become `k = 0`, which some kernel of a complete back end must serve.
typedef struct PgGemmProblem {
  // This struct's size in bytes.
  uint32_t size;
  // Zero.
  uint32_t reserved;
  // Shapes, layouts and the epilogue.
  struct PgProduct product;
} PgGemmProblem;

// An operand that has the same values at every launch, if there is one. A kernel may keep a packed copy of it.
typedef struct PgGemmStructure {
  // This struct's size in bytes.
  uint32_t size;
  // A number that no other such operand in this process has, under which kernels can share the copy; or zero.
  uint64_t id;
  // A's argument if it is that operand, else null.
  const void *a;
  // B's argument if it is that operand, else null.
  const void *b;
} PgGemmStructure;

// A product whose left operand is block-sparse, with at least one block.
//
// `product.a` is the layout of the values: `row` and `col` inside a block, and `batch[1]` from one block to the
// next. Every product of the batch uses the same values. The output may have either layout, and no operand is a
// pointer array.
typedef struct PgBsrProblem {
  // This struct's size in bytes.
  uint32_t size;
  // Rows of a block. It divides `m`.
  uint32_t block_m;
  // Columns of a block. It divides `k`.
  uint32_t block_k;
  // The number of blocks, below 2^31.
  uint32_t blocks;
  // The most blocks in one block row.
  uint32_t longest_row;
  // 1 if some block row names a column twice.
  uint32_t repeats;
  // Shapes, layouts and the epilogue.
  struct PgProduct product;
} PgBsrProblem;

// The validated indices of a block-sparse matrix. Columns may be unsorted, and repeated columns add.
typedef struct PgBsrStructure {
  // This struct's size in bytes.
  uint32_t size;
  // A number that no other set of indices in this process has, under which kernels can share a schedule.
  uint64_t id;
  // The first block of each block row, and then the number of blocks; in host memory, valid during `prepare`.
  const uint32_t *crow;
  // The block column of each block; in host memory, valid during `prepare`.
  const uint32_t *col;
} PgBsrStructure;

// The pointers and scalars of a product. Each pointer is to element (0, 0) of the first matrix, or to a pointer array.
typedef struct PgProductArgs {
  // This struct's size in bytes.
  uint32_t size;
  // The left operand; for BsrAddmm, the first block.
  const void *a;
  // The right operand.
  const void *b;
  // The input, or null.
  const void *input;
  // The row scales, or null.
  const void *left;
  // The column scales, or null.
  const void *right;
  // The output.
  void *out;
  // The product's factor. For an i32 output it is an integer that i32 holds.
  double alpha;
  // The input's factor; zero without an input. For an i32 output it is an integer that i32 holds.
  double beta;
} PgProductArgs;

// For each key, `set * ways + way` of the lowest way of its set that holds it, else -1.
//
// A key equal to the invalid index gives -1, reads no tags and is no miss. Otherwise a key of -1 is a miss.
typedef struct PgLookupProblem {
  // This struct's size in bytes.
  uint32_t size;
  // i32 or i64.
  PgDtype key_type;
  // At least 1. `sets * ways` is below 2^31.
  uint32_t sets;
  // From 1 to 128.
  uint32_t ways;
  // The number of keys, rounded up to a power of two. The exact number is an argument.
  uint64_t capacity;
  // Elements from one key to the next.
  int64_t key_stride;
  // Elements from one result to the next.
  int64_t out_stride;
  // The i64 tags, with one row for each set and -1 in an empty way.
  struct PgLayout tags;
} PgLookupProblem;

// The pointers and scalars of a lookup.
typedef struct PgLookupArgs {
  // This struct's size in bytes.
  uint32_t size;
  // The number of keys: at least 1, and at most the problem's capacity.
  uint64_t count;
  // The key to skip.
  int64_t invalid_index;
  // The keys.
  const void *keys;
  // The tags.
  const int64_t *tags;
  // The results.
  int32_t *out;
  // Null, or a counter on the device that the misses are added to.
  int64_t *misses;
  // Null, or a count on the device. Only that many leading keys are looked up, and later results stay untouched.
  const int32_t *limit;
} PgLookupArgs;

// One step of one kind of cache. Its kernels serve any strides and alignment, which are arguments.
typedef struct PgCacheProblem {
  // This struct's size in bytes.
  uint32_t size;
  // The step.
  PgCacheStep step;
  // The eviction policy.
  PgPolicy policy;
  // The type of the rows: f32, f16 or bf16.
  PgDtype dtype;
  // At least 1. `sets * ways` is below 2^31.
  uint32_t sets;
  // From 1 to 128.
  uint32_t ways;
  // Elements of a row, from 1 to [`MAX_CACHE_DIM`].
  uint32_t dim;
  // The number of keys, rounded up to a power of two. The exact number is an argument.
  uint32_t capacity;
} PgCacheProblem;

// The addresses of a cache's arrays, each aligned to 64 bytes. A slot is `set * ways + way`.
typedef struct PgCacheState {
  // The [`CacheHeader`].
  uint64_t header;
  // A u8 for each slot: its [`Tag::print`].
  uint64_t prints;
  // A u32 for each slot: its [`Tag::low`].
  uint64_t lows;
  // A u32 for each slot: the [stamp](stamp_after) of the last prefetch that named its key.
  uint64_t stamps;
  // A u32 for each slot: its pins.
  uint64_t pins;
  // A u8 for each slot: 1 if its row is newer than the table's.
  uint64_t dirty;
  // Under LFU, a u64 for each slot: how often prefetches have named its key.
  uint64_t slot_counts;
  // Under LFU, a u64 for each table row: the same count, while the row is not resident.
  uint64_t row_counts;
  // A packed row for each slot.
  uint64_t rows;
} PgCacheState;

// A matrix, or a vector of `len` rows. It is all zeros where a step does not use it.
typedef struct PgCacheOperand {
  // The address of the first element.
  uint64_t address;
  // The number of rows.
  uint64_t len;
  // Bytes from one row to the next.
  int64_t row;
  // Bytes from one column to the next.
  int64_t col;
  // Bytes of an element. Keys, indices and offsets are signed integers of 4 or 8.
  uint64_t bytes;
} PgCacheOperand;

// The pointers and scalars of one step.
typedef struct PgCacheArgs {
  // This struct's size in bytes.
  uint32_t size;
  // The code of a [`Pooling`].
  uint32_t pooling;
  // The address of an [`Alarm`] in memory that the host can read too.
  uint64_t alarm;
  // The cache.
  struct PgCacheState state;
  // The backing table, whose rows are contiguous.
  struct PgCacheOperand table;
  // The keys; a negative one is skipped.
  struct PgCacheOperand keys;
  // The step's output, or the rows or tags that it takes.
  struct PgCacheOperand data;
  // Where each bag starts among the keys, and then where the last one ends. Every feature has as many bags.
  struct PgCacheOperand offsets;
  // Two i64 for each feature: the table row of its index 0, negative if it is not cached, and its number of rows.
  struct PgCacheOperand features;
} PgCacheArgs;

#endif  /* POLYGEMM_BACKEND_H */
