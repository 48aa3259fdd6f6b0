// The epilogue's operands from element (i, j) on. Stores near it then have small constant coordinates, which spares
// each of them the 64-bit arithmetic.
DEVICE Targets targets_from(const Epilogue *e, Targets at, i64 i, i64 j) {
  at.out += (i * e->out.row + j * e->out.col) * TYPE_BYTES(OUT_TYPE);
  at.input += (i * e->input.row + j * e->input.col) * TYPE_BYTES(OUT_TYPE);
  at.left += i * e->left.stride * TYPE_BYTES(e->left.dtype);
  at.right += j * e->right.stride * TYPE_BYTES(e->right.dtype);
  return at;
}

// The two halves of `store_result`. The compiler moves no load past a store, so kernels finish several sums before they
// put the first. Between the two, the f32 result of an integer sum is held as its bits.
DEVICE Sum result_of(const Epilogue *e, const Targets &at, i64 i, i64 j, Sum sum) {
#if OUT_TYPE == I32
  return finish_whole(e, &at, i, j, sum);
#else
  const Real result = finish(e, (Real)sum, row_factor(e, &at, i) * col_factor(e, &at, j), input_at(e, &at, i, j));
  return IN_TYPE == I8 ? (Sum)f32_to_bits(result) : (Sum)result;
#endif
}

DEVICE void put_result(const Epilogue *e, const Targets &at, i64 i, i64 j, Sum result) {
  const i64 index = i * e->out.row + j * e->out.col;
  if (TYPE_BYTES(OUT_TYPE) > 2) AT(Sum, at.out, index) = result;
  else store_f32(at.out, index, OUT_TYPE, IN_TYPE == I8 ? bits_to_f32(result) : (float)result);
}
