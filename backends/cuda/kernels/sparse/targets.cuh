// The epilogue's operands from element (i, j) on. Stores near it then have small constant coordinates, which spares
// each of them the 64-bit arithmetic.
DEVICE Targets targets_from(const Epilogue *e, Targets at, i64 i, i64 j) {
  at.out += (i * e->out.row + j * e->out.col) * TYPE_BYTES(OUT_TYPE);
  at.input += (i * e->input.row + j * e->input.col) * TYPE_BYTES(OUT_TYPE);
  at.left += i * e->left.stride * TYPE_BYTES(e->left.dtype);
  at.right += j * e->right.stride * TYPE_BYTES(e->right.dtype);
  return at;
}
