// Element types and the parameters of a product. `params.rs` mirrors the structs.

// The codes of `DType`.
#define F32 0
#define F64 1
#define F16 2
#define BF16 3
#define I8 4
#define I32 5

#define TYPE_BYTES(type) ((type) == F64 ? 8 : (type) == I8 ? 1 : (type) == F16 || (type) == BF16 ? 2 : 4)

// Element `index` of the array of `type` at the integer `address`.
#define AT(type, address, index) (((GLOBAL type *)(address))[index])

typedef struct {
  u64 address;
  i64 row, col, batch[2];
  u32 align, indirect;
} Matrix;

typedef struct {
  u64 address;
  i64 stride, batch[2];
  u32 dtype, reserved;
} Scales;

typedef struct {
  Matrix out, input;
  Scales left, right;
  u64 wide[2];  // Alpha and beta as the bits of doubles, a type that some devices lack.
  float real[2];
  i32 whole[2];
  u32 dtype, activation;
} Epilogue;

typedef struct {
  Matrix a, b;
  Epilogue epilogue;
  i64 m, n, k, inner, count;
} ProductParams;

// The parameter of the kernels that `tiles.rs` launches.
typedef struct {
  ProductParams product;
  u64 crow, col;
  i64 block_m, block_k;
} TiledParams;

// A position on the two batch axes.
typedef struct {
  i64 outer, inner;
} Entry;

DEVICE Entry entry_at(const ProductParams *p, i64 index) {
  Entry entry = {0, index};
  if (index >= p->inner) {
    entry.outer = index / p->inner;
    entry.inner = index - entry.outer * p->inner;
  }
  return entry;
}

// The address of element (0, 0) of one matrix of a batch, whose elements have `bytes` bytes.
DEVICE u64 matrix_at(const Matrix *matrix, Entry entry, int bytes) {
  if (matrix->indirect) return AT(const u64, matrix->address, entry.inner);
  return matrix->address + (entry.outer * matrix->batch[0] + entry.inner * matrix->batch[1]) * bytes;
}

DEVICE float bf16_to_f32(u16 bits) { return bits_to_f32((u32)bits << 16); }

// An element of an f32, f16 or bf16 array.
DEVICE float load_f32(u64 address, i64 index, u32 type) {
  if (type == F32) return AT(const float, address, index);
  u16 bits = AT(const u16, address, index);
  return type == F16 ? f16_to_f32(bits) : bf16_to_f32(bits);
}

DEVICE void store_f32(u64 address, i64 index, u32 type, float value) {
  if (type == F32) AT(float, address, index) = value;
  else AT(u16, address, index) = type == F16 ? f32_to_f16(value) : f32_to_bf16(value);
}
