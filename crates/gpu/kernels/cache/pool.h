// The second half of pooling. One thread sums one piece of a bag's rows, in the order of the keys.

// The codes of `DType` and `Pooling`.
#define ROWS_F32 0
#define ROWS_F16 2
#define ROWS_BF16 3
#define MEAN 1

DEVICE void add_word(float *sums, u32 word, u32 dtype) {
  if (dtype == ROWS_F32) {
    sums[0] += bits_to_f32(word);
  } else {
    sums[0] += dtype == ROWS_F16 ? f16_to_f32((u16)word) : bits_to_f32(word << 16);
    sums[1] += dtype == ROWS_F16 ? f16_to_f32((u16)(word >> 16)) : bits_to_f32(word & 0xffff0000u);
  }
}

DEVICE u32 word_of(const float *sums, u32 dtype) {
  if (dtype == ROWS_F32) return f32_to_bits(sums[0]);
  if (dtype == ROWS_F16) return f32_to_f16(sums[0]) | (u32)f32_to_f16(sums[1]) << 16;
  return f32_to_bf16(sums[0]) | (u32)f32_to_bf16(sums[1]) << 16;
}

DEVICE u64 located_row(const CacheParams *p, u32 position, u32 end) {
  return position < end ? ARRAY(u64, p->workspace)[position] : 0;
}

// Adds a piece of each row from `start` to `end` to two sums for each of its words. Gives the number of rows.
DEVICE u32 sum_pieces(const CacheParams *p, float *sums, u32 start, u32 end, u32 piece, u32 unit, u32 dtype) {
  u32 rows = 0;
  u64 row[IN_FLIGHT];
  UNROLL
  for (u32 turn = 0; turn < IN_FLIGHT; turn++) row[turn] = located_row(p, start + turn, end);
  for (u32 first = start; first < end; first += IN_FLIGHT) {
    uint4 held[IN_FLIGHT];
    UNROLL
    for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
      held[turn] = load_piece(row[turn], piece * unit, unit);
      rows += row[turn] != 0;
      // The next addresses arrive together with these rows.
      row[turn] = located_row(p, first + IN_FLIGHT + turn, end);
    }
    UNROLL
    for (u32 turn = 0; turn < IN_FLIGHT; turn++) {
      add_word(sums, held[turn].x, dtype);
      add_word(sums + 2, held[turn].y, dtype);
      add_word(sums + 4, held[turn].z, dtype);
      add_word(sums + 6, held[turn].w, dtype);
    }
  }
  return rows;
}

DEVICE void pool_bags(const CacheParams *p, u32 unit, u32 dtype) {
  const u32 pieces = p->row_bytes / unit;
  FOR_EACH(task, p->data.len * pieces) {
    const u64 bag = task / pieces;
    const u32 piece = (u32)(task - bag * pieces);
    // A bag with a bad offset is empty.
    const u64 start = (u64)integer(&p->offsets, bag), end = (u64)integer(&p->offsets, bag + 1);
    const bool sound = start <= end && end <= p->keys.len;
    float sums[8] = {0, 0, 0, 0, 0, 0, 0, 0};
    const u32 rows = sum_pieces(p, sums, (u32)start, sound ? (u32)end : 0, piece, unit, dtype);
    UNROLL
    for (u32 j = 0; j < 8; j++) sums[j] = p->pooling == MEAN && rows ? sums[j] / (float)rows : sums[j];

    if (dtype != ROWS_F32 && p->data.bytes == 4) {
      UNROLL
      for (u32 j = 0; j < 8; j++) {
        if (j < unit / 2) *ARRAY(float, element(&p->data, bag, piece * (unit / 2) + j)) = sums[j];
      }
    } else {
      uint4 words;
      words.x = word_of(sums, dtype);
      words.y = word_of(sums + 2, dtype);
      words.z = word_of(sums + 4, dtype);
      words.w = word_of(sums + 6, dtype);
      store_piece(element(&p->data, bag, 0) + piece * data_step(p), unit, words);
    }
  }
}

KERNEL(cache_pool, CacheParams) {
  take_turn();
  // Constants leave no branch between the loads.
  if (p.unit != 16) {
    pool_bags(&p, p.unit, p.dtype);
  } else if (p.dtype == ROWS_F32) {
    pool_bags(&p, 16, ROWS_F32);
  } else if (p.dtype == ROWS_F16) {
    pool_bags(&p, 16, ROWS_F16);
  } else {
    pool_bags(&p, 16, ROWS_BF16);
  }
}
