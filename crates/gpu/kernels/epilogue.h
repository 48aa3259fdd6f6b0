// out[i,j] = activation(alpha * left[i] * right[j] * sum + beta * input[i,j]), for every product kernel.
//
// `store_result` does it all for one element. A kernel that stores vectors calls the parts: `row_factor`,
// `col_factor`, `input_at` and `finish`. IN_TYPE must be defined. `Epilogue::defines` fixes the other choices at
// compile time; without those macros they are read from the parameters.

#define RELU 1
#define GELU 2
#define GELU_TANH 3
#define SILU 4

#ifdef OUT_TYPE
#define CHOICE(fixed, read) (fixed)
#else
#define CHOICE(fixed, read) (read)
#endif

// `Sum` is what products are added in, and `Real` what the epilogue computes in.
#if IN_TYPE == F64
typedef double Sum;
typedef double Real;
#define REAL(literal) literal
#define SCALAR(e, index) (((const double *)(e)->wide)[index])
#else
#if IN_TYPE == I8
typedef i32 Sum;
#else
typedef float Sum;
#endif
typedef float Real;
#define REAL(literal) literal##f
#define SCALAR(e, index) ((e)->real[index])
#endif

// a * b + sum, which wraps for integers.
DEVICE Sum add_product(Sum a, Sum b, Sum sum) {
#if IN_TYPE == I8
  return (i32)((u32)(a * b) + (u32)sum);
#else
  return fma(a, b, sum);
#endif
}

// The addresses of the epilogue's operands for one entry of the batch.
typedef struct {
  u64 out, input, left, right;
} Targets;

DEVICE u32 out_type(const Epilogue *e) { return CHOICE(OUT_TYPE, e->dtype); }
DEVICE bool has_input(const Epilogue *e) { return CHOICE(HAS_INPUT, e->input.address != 0); }

DEVICE u64 scales_at(const Scales *scales, Entry entry) {
  return scales->address + (entry.outer * scales->batch[0] + entry.inner * scales->batch[1]) * TYPE_BYTES(scales->dtype);
}

DEVICE Targets targets_at(const Epilogue *e, Entry entry) {
  int bytes = TYPE_BYTES(out_type(e));
  Targets at = {matrix_at(&e->out, entry, bytes), matrix_at(&e->input, entry, bytes), scales_at(&e->left, entry),
                scales_at(&e->right, entry)};
  return at;
}

DEVICE Real load_real(u64 address, i64 index, u32 type) {
#if IN_TYPE == F64
  return type == F64 ? AT(const double, address, index) : (double)AT(const float, address, index);
#else
  return load_f32(address, index, type);
#endif
}

// An element of A or B.
DEVICE Sum load_operand(u64 address, i64 index) {
#if IN_TYPE == I8
  return AT(const i8, address, index);
#else
  return load_real(address, index, IN_TYPE);
#endif
}

// alpha * left[i]
DEVICE Real row_factor(const Epilogue *e, const Targets *at, i64 i) {
  if (!CHOICE(HAS_LEFT, e->left.address != 0)) return SCALAR(e, 0);
  return SCALAR(e, 0) * load_real(at->left, i * e->left.stride, e->left.dtype);
}

// right[j]
DEVICE Real col_factor(const Epilogue *e, const Targets *at, i64 j) {
  if (!CHOICE(HAS_RIGHT, e->right.address != 0)) return 1;
  return load_real(at->right, j * e->right.stride, e->right.dtype);
}

// input[i,j], or zero without an input.
DEVICE Real input_at(const Epilogue *e, const Targets *at, i64 i, i64 j) {
  if (!has_input(e)) return 0;
  return load_real(at->input, i * e->input.row + j * e->input.col, out_type(e));
}

// x times the normal distribution at x, and x times the logistic function of t.
#if defined(HAS_QUICK_MATH) && IN_TYPE != F64
DEVICE float times_normal(float x) {
  // A minimax fit to the logarithm of the tail, which it gives to within 6e-8. It falls all the way to infinity.
  const float terms[] = {2.13710828e-5f, -1.07366133e-4f, -3.07982729e-4f, 7.25831324e-3f,
                         -5.26094027e-2f, -0.459178537f, -1.15110767f, -1};
  float logarithm = -1.23944665e-6f;
  UNROLL for (int i = 0; i < 8; i++) logarithm = fma(logarithm, fabs(x), terms[i]);
  const float tail = quick_exp2(logarithm);
  return x * (x < 0 ? tail : 1 - tail);
}

DEVICE float times_logistic(float x, float t) { return x * quick_reciprocal(1 + quick_exp2(t * -1.44269504f)); }
#else
DEVICE Real times_normal(Real x) { return REAL(0.5) * x * (1 + erf(x * REAL(0.70710678118654752))); }
DEVICE Real times_logistic(Real x, Real t) { return x / (1 + exp(-t)); }
#endif

DEVICE Real activate(u32 activation, Real x) {
  if (activation == RELU) return x < 0 ? 0 : x;  // NaN fails the comparison, and so stays.
  if (activation == GELU) return times_normal(x);
  if (activation == 0) return x;
  // (1 + tanh(u)) / 2 is the logistic function of 2u, so both remaining activations are x times a logistic function.
  Real t = activation == SILU ? x : x * (REAL(1.5957691216057308) + REAL(0.071354816272600250) * x * x);
  return times_logistic(x, t);
}

// The value to round and store, from a sum, the product of its row and column factors, and its input.
DEVICE Real finish(const Epilogue *e, Real sum, Real factor, Real input) {
  Real x = factor * sum;
  if (has_input(e)) x = fma(SCALAR(e, 1), input, x);
  return activate(CHOICE(ACTIVATION, e->activation), x);
}

#if IN_TYPE == I8
// The value to store in an i32 output, whose arithmetic wraps.
DEVICE i32 finish_whole(const Epilogue *e, const Targets *at, i64 i, i64 j, i32 sum) {
  u32 x = (u32)e->whole[0] * (u32)sum;
  if (has_input(e)) x += (u32)e->whole[1] * AT(const u32, at->input, i * e->input.row + j * e->input.col);
  return CHOICE(ACTIVATION, e->activation) == RELU && (i32)x < 0 ? 0 : (i32)x;
}
#endif

// The two halves of `store_result`. The compiler moves no load past a store, so some kernels finish several sums before
// they put the first. Between the two, the f32 result of an integer sum is held as its bits.
DEVICE Sum result_of(const Epilogue *e, const Targets *at, i64 i, i64 j, Sum sum) {
#if IN_TYPE == I8
  if (out_type(e) == I32) return finish_whole(e, at, i, j, sum);
#endif
  const Real result = finish(e, (Real)sum, row_factor(e, at, i) * col_factor(e, at, j), input_at(e, at, i, j));
  return IN_TYPE == I8 ? (Sum)f32_to_bits((float)result) : (Sum)result;
}

DEVICE void put_result(const Epilogue *e, const Targets *at, i64 i, i64 j, Sum result) {
  const i64 index = i * e->out.row + j * e->out.col;
  if (IN_TYPE == F64 || TYPE_BYTES(out_type(e)) > 2) AT(Sum, at->out, index) = result;
  else store_f32(at->out, index, out_type(e), IN_TYPE == I8 ? bits_to_f32((u32)result) : (float)result);
}

DEVICE void store_result(const Epilogue *e, const Targets *at, i64 i, i64 j, Sum sum) {
  put_result(e, at, i, j, result_of(e, at, i, j, sum));
}
