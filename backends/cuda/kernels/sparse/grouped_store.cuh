// The epilogue of grouped.cuh: a warpgroup writes SPANS spans of 64 columns of its STRIPS strips.
//
// A slice is 16 rows. Lane l of warp w holds in `[4 * j + 2 * h + c]` of its eight sums the element of row
// 8 * j + 2 * (l % 4) + c and column 16 * w + 8 * h + l / 4. With STAGED the output has 16 bits and goes out by TMA,
// four slices at a time; OUT_ROWS then says whether its rows are contiguous. With STREAMED the input is a matrix of the
// same kind, and each round's part of it comes through a stage.

constexpr int SLICES = STRIPS * STRIP / 16;
// Four slices fill a staging buffer.
constexpr int ROUNDS = (SLICES + 3) / 4;
// From one of a warpgroup's spans to the next.
constexpr int SPAN_STEP = HELD ? 64 * WARPGROUPS : 64;
// Rows of the output's box, which may not span two strips.
constexpr int BOX_ROWS = STRIP % 64 == 0 ? 64 : STRIP % 32 == 0 ? 32 : 16;
constexpr int STAGING_BYTES = 64 * 64 * 2;
// The mark of a schedule's unused words.
constexpr u32 NONE = ~0u;

// Registers cannot be indexed at run time, so this searches for the slice.
template <int FIRST, int END>
DEVICE void pick_slice(Sum (&slice)[8], const Sum (&sums)[SPANS][SLICES * 8], int index) {
  if constexpr (END - FIRST == 1) {
    UNROLL for (int i = 0; i < 8; i++) {
      slice[i] = sums[FIRST / SLICES][FIRST % SLICES * 8 + i];
      asm volatile("" : SUM_CONSTRAINT(slice[i]));
    }
  } else if (index < (FIRST + END) / 2) {
    pick_slice<FIRST, (FIRST + END) / 2>(slice, sums, index);
  } else {
    pick_slice<(FIRST + END) / 2, END>(slice, sums, index);
  }
}

// Turns a lane's columns 2g and 2g + 1 into g and g + 8.
DEVICE void unpair_columns(Sum (&slice)[8]) {
  const u32 lane = lane_index(), odd = lane & 4, source = lane / 8 * 4 + lane % 4 + odd * 4;
  UNROLL for (int i = 0; i < 4; i++) {
    Sum &low = slice[i / 2 * 4 + i % 2], &high = slice[i / 2 * 4 + i % 2 + 2];
    const Sum first = __shfl_sync(~0u, lane < 16 ? low : high, source);
    const Sum second = __shfl_sync(~0u, lane < 16 ? high : low, source ^ 16);
    low = odd ? second : first;
    high = odd ? first : second;
  }
}

DEVICE float unpack_input(u32 pair, int half) {
  return OUT_TYPE == F16 ? f16_to_f32(pair >> 16 * half) : bf16_to_f32(pair >> 16 * half);
}

// The scales and the bias of one round. Lane l has those of rows 2l and 2l + 1, and of its own two columns.
struct Margins {
  float row_factors[2], row_inputs[2], column_factors[2], column_inputs[2];
  i64 columns[2];

  // TMA leaves out what is past the end, but the epilogue's operands must not be read there.
  DEVICE Margins(const ProductParams *q, const Targets &at, u32 first_row, i64 first_column) {
    const Epilogue *const e = &q->epilogue;
    UNROLL for (int i = 0; i < 2; i++) {
      const i64 row = min(first_row + i, (u32)q->m - 1);
      columns[i] = min(first_column + 8 * i, q->n - 1);
      row_factors[i] = row_factor(e, &at, row), column_factors[i] = col_factor(e, &at, columns[i]);
      row_inputs[i] = INPUT_ROWS && !INPUT_COLUMNS ? input_at(e, &at, row, 0) : 0;
      column_inputs[i] = INPUT_ROWS ? 0 : input_at(e, &at, 0, columns[i]);
    }
  }
};

// Finishes the `index`th slice of a staging buffer. `row` is that of this lane's first sum. With STREAMED, `inputs` is
// laid out as the buffer is.
DEVICE void stage_slice(const Epilogue *e, const Targets &at, const Margins &margins, const Sum (&slice)[8], i64 row,
                        u32 inputs, u32 buffer, int index) {
  const u32 lane = lane_index(), top = index * 16 + lane / 16 * 8, left = threadIdx.x / 32 % 4 * 16 + (lane & 8);
  const u32 offset = OUT_ROWS ? swizzled<128>((top + lane % 8) * 128 + left * 2)
                              : index * 16 / BOX_ROWS * BOX_ROWS * 128 +
                                    swizzled<2 * BOX_ROWS>(((left + lane % 8) * BOX_ROWS + top % BOX_ROWS) * 2);
  u32 pairs[4];
  if (STREAMED) load_matrices<OUT_ROWS>(pairs, inputs + offset);
  float values[8];
  UNROLL for (int i = 0; i < 8; i++) {
    const int c = i % 2, h = i / 2 % 2, holder = index * 8 + i / 4 * 4 + lane % 4;
    const float factor = HAS_LEFT ? __shfl_sync(~0u, margins.row_factors[c], holder) : margins.row_factors[c];
    const float input = STREAMED        ? unpack_input(pairs[i / 2], c)
                        : !INPUT_ROWS   ? margins.column_inputs[h]
                        : INPUT_COLUMNS ? input_at(e, &at, row + i / 4 * 8 + c, margins.columns[h])
                                        : __shfl_sync(~0u, margins.row_inputs[c], holder);
    values[i] = finish(e, (float)slice[i], factor * margins.column_factors[h], input);
  }
  UNROLL for (int i = 0; i < 4; i++) pairs[i] = round_pair<OUT_TYPE>(values[2 * i], values[2 * i + 1]);
  store_matrices<OUT_ROWS>(buffer + offset, pairs[0], pairs[1], pairs[2], pairs[3]);
}

// Where a warpgroup's sums belong. Lane s has the first row of strip s in `tops`, and unused strips come last.
struct Destination {
  u32 tops;
  Entry entry;
  i32 left;

  DEVICE int slices() const { return __popc(__ballot_sync(~0u, tops != NONE)) * (STRIP / 16); }
  // The row of the output for one of the warpgroup's rows.
  DEVICE i32 row(int inside) const { return __shfl_sync(~0u, tops, inside / STRIP) + inside % STRIP; }
  // The corner of a box of the output.
  DEVICE Corner corner(int inside, int span) const {
    const i32 top = row(inside), column = left + span * SPAN_STEP;
    return {OUT_ROWS ? column : top, OUT_ROWS ? top : column, (i32)entry.inner, (i32)entry.outer};
  }
  // The row and the column of this lane's first sum of a slice.
  DEVICE i64 lane_row(int slice) const { return row(slice * 16) + lane_index() % 4 * 2; }
  DEVICE i64 lane_column(int span) const { return left + span * SPAN_STEP + threadIdx.x / 32 % 4 * 16 + lane_index() / 4; }
};

DEVICE void take_slice(Sum (&slice)[8], const Sum (&sums)[SPANS][SLICES * 8], int span, int index) {
  pick_slice<0, SPANS * SLICES>(slice, sums, span * SLICES + index);
  // With PAIRED_ROWS two short rows of a unit load as one line, whose wider swizzle exchanges rows 8 and 9, 10 and 11, ...
  UNROLL for (int i = 4; PAIRED_ROWS && i < 8; i += 2) {
    const Sum odd = slice[i];
    slice[i] = slice[i + 1], slice[i + 1] = odd;
  }
  if (PAIRED_COLUMNS) unpair_columns(slice);
}

// Writes the sums by TMA. `staging` is the warpgroup's BUFFERS buffers, and `turn` the offset of the next.
DEVICE void store_staged(const ProductParams *q, const TensorMap *map, const Sum (&sums)[SPANS][SLICES * 8],
                         const Destination &to, Cursor &cursor, u32 staging, u32 &turn) {
  const Targets at = targets_at(&q->epilogue, to.entry);
  const u32 warp = uniform_warp();
  const int slices = to.slices();
  UNROLL for (int span = 0; span < SPANS; span++) {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      if (STREAMED) cursor.wait_until_full();
      if (to.left + span * SPAN_STEP < q->n && 4 * round < slices) {
        const u32 inputs = cursor.start() + (warp / 4 - 1) * STAGING_BYTES;
        const Margins margins(q, at, to.row(64 * round + 2 * lane_index()), to.lane_column(span));
        tma_wait_read<BUFFERS - 1>();
        sync_threads(warp / 4, 128);
        UNROLL for (int place = 0; place < 4; place++) {
          const int index = 4 * round + place;
          if (index >= SLICES || (place > 0 && index % (STRIP / 16) == 0 && index >= slices)) break;
          Sum slice[8];
          take_slice(slice, sums, span, index);
          stage_slice(&q->epilogue, at, margins, slice, to.lane_row(index), inputs, staging + turn, place);
        }
        fence_async_shared();
        sync_threads(warp / 4, 128);
        const int box = warp % 4 * BOX_ROWS;
        const Corner corner = to.corner(64 * round + box, span);
        if (box < 64 && 64 * round + box < 16 * slices && elect_one()) tma_store(map, corner, staging + turn + box * 128);
        tma_commit();
        turn = turn == (BUFFERS - 1) * STAGING_BYTES ? 0 : turn + STAGING_BYTES;
      }
      if (STREAMED) cursor.release();
    }
  }
}

// Writes the sums element by element.
DEVICE void store_directly(const ProductParams *q, u64 crow, u64 col, const Sum (&sums)[SPANS][SLICES * 8], const Destination &to) {
  const Targets at = targets_at(&q->epilogue, to.entry);
  const int slices = to.slices();
  _Pragma("unroll 1") for (int span = 0; span < SPANS; span++) {
    _Pragma("unroll 1") for (int index = 0; index < slices; index++) {
      Sum slice[8];
      take_slice(slice, sums, span, index);
      const i64 row = to.lane_row(index), column = to.lane_column(span);
      const Targets near = targets_from(&q->epilogue, at, row, column);
#if THREE_TERMS
      u32 doubtful = 0;
      UNROLL for (int i = 0; i < 8; i++) doubtful |= (!isfinite(slice[i] *= UNSCALE) && column + (i & 2) * 4 < q->n) << i;
      for (; doubtful; doubtful &= doubtful - 1) {
        const int wanted = trailing_zeros(doubtful);
        const float sum = plain_sum(*q, crow, col, to.entry, row + wanted / 4 * 8 + wanted % 2, column + (wanted & 2) * 4);
        UNROLL for (int i = 0; i < 8; i++) slice[i] = i == wanted ? sum : slice[i];
      }
#endif
      // Columns past the end read the last one's operands, since a branch would make each load wait for the one before.
      UNROLL for (int i = 0; i < 8; i++) {
        slice[i] = result_of(&q->epilogue, &near, i / 4 * 8 + i % 2, min((i & 2) * 4ll, q->n - 1 - column), slice[i]);
      }
      UNROLL for (int i = 0; i < 8; i++) {
        if (column + (i & 2) * 4 < q->n) put_result(&q->epilogue, &near, i / 4 * 8 + i % 2, (i & 2) * 4, slice[i]);
      }
      if (THREE_TERMS) __syncwarp();
    }
  }
}
