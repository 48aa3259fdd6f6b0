// From a warp's sums to the output: the epilogue in registers, and stores that suit any alignment.
//
// A strip is 16 rows, held as the matrix instructions leave them: lane l has in `sums[4 * j + 2 * h + c]` the element
// of row 8 * h + l / 4 and column 8 * j + 2 * (l % 4) + c. The output's rows are contiguous.

// The values of INPUT_FORM: the input is the same in each row, the same in each column, readable in pairs, or none of
// those. Or it is rows of whole vectors of a 16-bit type, and there are registers to hold a tile of it.
#define BY_COLUMN 1
#define BY_ROW 2
#define IN_PAIRS 3
#define STRIDED 4
#define IN_REGISTERS 5

constexpr int OUT_BYTES = TYPE_BYTES(OUT_TYPE);

DEVICE u32 round_results(const u32 *words) { return round_pair<OUT_TYPE>(bits_to_f32(words[0]), bits_to_f32(words[1])); }

// The epilogue of STRIPS strips of COLS columns, GAP rows apart. Making it starts the loads of the scales and the bias,
// so that they are there when the sums are.
template <int STRIPS, int COLS, int GAP> struct Finisher {
  static constexpr int HELD = (COLS + 31) / 32;
  const Epilogue *e;
  Targets at;
  i32 m, n, top, left;
  // Lane l keeps the values of columns l, l + 32 and so on for the whole warp.
  float col_factors[HELD], col_inputs[HELD], row_factors[STRIPS][2], row_inputs[STRIPS][2];
  // Lane l loads vector l % 4 of each 32 columns of its rows.
  u32 inputs[STRIPS][2][HELD][4];

  DEVICE Finisher(const ProductParams &p, Entry entry, i32 top, i32 left)
      : e(&p.epilogue), at(targets_at(e, entry)), m(p.m), n(p.n), top(top), left(left) {
    UNROLL for (int i = 0; i < HELD; i++) {
      const i32 col = min(left + 32 * i + (i32)lane_index(), n - 1);
      col_factors[i] = col_factor(e, &at, col);
      if (INPUT_FORM == BY_COLUMN) col_inputs[i] = input_at(e, &at, 0, col);
      if (INPUT_FORM == IN_PAIRS) prefetch_input(left + 32 * i);
      if (INPUT_FORM == IN_REGISTERS) hold_input(i);
    }
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
      const i32 row = min(row_of(i / 2, i % 2), m - 1);
      row_factors[i / 2][i % 2] = row_factor(e, &at, row);
      if (INPUT_FORM == BY_ROW) row_inputs[i / 2][i % 2] = input_at(e, &at, row, 0);
    }
  }

  DEVICE i32 row_of(int strip, int half) const { return top + strip * GAP + 8 * half + lane_index() / 4; }
  DEVICE u64 input_address(i32 row, i32 col) const { return at.input + (row * e->input.row + col) * OUT_BYTES; }

  DEVICE void prefetch_input(i32 first) const {
    UNROLL for (int strip = 0; strip < STRIPS; strip++) {
      const i32 row = top + strip * GAP + lane_index() / 2, col = first + lane_index() % 2 * 16;
      if (row < m && col < n) asm volatile("prefetch.global.L2 [%0];" ::"l"(input_address(row, col)));
    }
  }

  // Past the edges, loads repeat the last row and columns. Branches around them would make each wait for the last.
  DEVICE void hold_input(int part) {
    const i32 col = min(left + 32 * part + (i32)lane_index() % 4 * 8, n - 8);
    UNROLL for (int i = 0; i < 2 * STRIPS; i++) {
      const uint4 vector = global_at<uint4>(input_address(min(row_of(i / 2, i % 2), m - 1), col));
      u32 *words = inputs[i / 2][i % 2][part];
      words[0] = vector.x, words[1] = vector.y, words[2] = vector.z, words[3] = vector.w;
    }
  }

  // Transposes the held inputs among each four lanes, so that each has the pairs of its own sums. It waits for them.
  DEVICE void deal_inputs() {
    if (INPUT_FORM != IN_REGISTERS) return;
    UNROLL for (int i = 0; i < 2 * STRIPS * HELD; i++) {
      u32 *words = inputs[i / HELD / 2][i / HELD % 2][i % HELD];
      UNROLL for (int turn = 0; turn < 4; turn++) {
        const int bit = turn / 2 + 1, low = turn % 2 * (3 - bit);
        const bool is_high = lane_index() & bit;
        const u32 received = __shfl_xor_sync(~0u, is_high ? words[low] : words[low + bit], bit);
        words[low] = is_high ? received : words[low];
        words[low + bit] = is_high ? words[low + bit] : received;
      }
    }
  }

  static DEVICE float2 widen_pair(u32 pair) {
    if (OUT_TYPE == F16) return {f16_to_f32(pair), f16_to_f32(pair >> 16)};
    return {bf16_to_f32(pair), bf16_to_f32(pair >> 16)};
  }

  // The two inputs from an even column on, where the input is a matrix.
  DEVICE float2 input_pair(i32 row, i32 col) const {
    if (INPUT_FORM == STRIDED) {
      const bool exists = row < m && col < n;
      return {exists ? input_at(e, &at, row, col) : 0, exists && col + 1 < n ? input_at(e, &at, row, col + 1) : 0};
    }
    const u64 address = input_address(min(row, m - 1), min(col, n - 2));
    return OUT_BYTES == 4 ? global_at<float2>(address) : widen_pair(global_at<u32>(address));
  }

  // The bits of the four results, not yet rounded, of the eight columns of a strip that begin with `first`.
  DEVICE void run(u32 *words, const Sum *strip_sums, int strip, int first) const {
    const Sum *sums = strip_sums + first / 2;
    const int inside = first + lane_index() % 4 * 2;
#if OUT_TYPE == I32
    UNROLL for (int i = 0; i < 4; i++) {
      const i32 row = row_of(strip, i / 2), col = left + inside + i % 2;
      words[i] = !HAS_INPUT || (row < m && col < n) ? finish_whole(e, &at, row, col, sums[i]) : 0;
    }
#else
    float factors[2] = {1, 1}, biases[2] = {0, 0};
    UNROLL for (int c = 0; c < 2; c++) {
      if (HAS_RIGHT) factors[c] = __shfl_sync(~0u, col_factors[first / 32], inside + c);
      if (INPUT_FORM == BY_COLUMN) biases[c] = __shfl_sync(~0u, col_inputs[first / 32], inside + c);
    }
    UNROLL for (int h = 0; h < 2; h++) {
      float2 input = {biases[0], biases[1]};
      if (INPUT_FORM == BY_ROW) input = {row_inputs[strip][h], row_inputs[strip][h]};
      if (INPUT_FORM == IN_PAIRS || INPUT_FORM == STRIDED) input = input_pair(row_of(strip, h), left + inside);
      if (INPUT_FORM == IN_REGISTERS) input = widen_pair(inputs[strip][h][first / 32][first / 8 % 4]);
      words[2 * h] = f32_to_bits(finish(e, sums[2 * h], row_factors[strip][h] * factors[0], input.x));
      words[2 * h + 1] = f32_to_bits(finish(e, sums[2 * h + 1], row_factors[strip][h] * factors[1], input.y));
    }
#endif
  }
};

// Copies `rows` rows (at most ROWS) of `bytes` bytes (at most VECTORS * 16) out of shared memory. Each lies there at the
// same offset from a multiple of 16 as in the output, so all but its ends moves in aligned vectors.
template <int ROWS, int VECTORS> DEVICE void drain_rows(u64 to, i64 stride, u32 from, u32 pitch, int rows, int bytes) {
  typedef typename Bits<OUT_BYTES>::Type Element;
  constexpr int PER_VECTOR = 16 / OUT_BYTES;
  _Pragma("unroll 4") for (int first = 0; first < ROWS * VECTORS; first += 32) {
    const u32 index = first + lane_index(), row = index / VECTORS, line = from + row * pitch;
    const u32 offset = (-line & 15) + index % VECTORS * 16;
    if (row < rows && offset + 16 <= bytes) global_at<uint4>(to + row * stride + offset) = shared_at<uint4>(line + offset);
  }
  if (OUT_ALIGNED && bytes % 16 == 0) return;
  UNROLL for (int first = 0; first < ROWS; first += 32 / PER_VECTOR) {
    const u32 row = first + lane_index() / PER_VECTOR, inside = lane_index() % PER_VECTOR * OUT_BYTES;
    const u32 line = from + row * pitch, head = min(-line & 15, (u32)bytes), tail = head + (bytes - head & ~15) + inside;
    if (row < rows && inside < head) global_at<Element>(to + row * stride + inside) = shared_at<Element>(line + inside);
    if (row < rows && tail < bytes) global_at<Element>(to + row * stride + tail) = shared_at<Element>(line + tail);
  }
}

// Rounds two neighbouring results and puts them, or only the first, into shared memory.
DEVICE void stage_pair(u32 place, const u32 *pair, bool both) {
  if (OUT_BYTES == 4 && OUT_ALIGNED) {
    shared_at<uint2>(place) = {pair[0], pair[1]};
  } else if (OUT_BYTES == 4) {
    shared_at<u32>(place) = pair[0];
    if (both) shared_at<u32>(place + 4) = pair[1];
  } else if (OUT_ALIGNED) {
    shared_at<u32>(place) = round_results(pair);
  } else {
    const u32 rounded = round_results(pair);
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(place), "r"(rounded));
    if (both) asm volatile("st.shared.u16 [%0+2], %1;" ::"r"(place), "r"(rounded >> 16));
  }
}

// Finishes and stores one strip with ordinary stores, through STAGING bytes of shared memory that are the warp's own.
//
// With ONE_RUN, the strip has room there, its rows follow each other in the output without a gap, and they end within
// its last 16 columns.
template <int STRIPS, int COLS, int GAP>
DEVICE void store_strip(const Finisher<STRIPS, COLS, GAP> &finisher, const Sum *sums, int strip, u32 staging) {
  constexpr int MOST = (STAGING / 16 - 32) / OUT_BYTES / 16 * 16, PASSES = (COLS + MOST - 1) / MOST;
  constexpr int SPAN = ((COLS + PASSES - 1) / PASSES + 15) / 16 * 16;
  const i32 top = finisher.top + strip * GAP;
  const i64 stride = finisher.e->out.row * OUT_BYTES;
  // An odd number of vectors spreads the rows over the banks.
  const u32 pitch = ONE_RUN ? stride : SPAN * OUT_BYTES + 16 + (OUT_ALIGNED ? 0 : stride & 15);
  UNROLL for (int first = 0; first < COLS; first += SPAN) {
    const i32 left = finisher.left + first, span = min(SPAN, COLS - first);
    if (top >= finisher.m || left >= finisher.n) break;
    const u64 to = finisher.at.out + top * stride + (i64)left * OUT_BYTES;
    const u32 from = staging + (OUT_ALIGNED ? 0 : to & 15);
    const u32 mine = from + lane_index() / 4 * pitch + lane_index() % 4 * 2 * OUT_BYTES;
    __syncwarp();
    UNROLL for (int col = 0; col < SPAN; col += 8) {
      if (first + col >= COLS) break;
      u32 words[4];
      finisher.run(words, sums, strip, first + col);
      UNROLL for (int h = 0; h < 2; h++) {
        const u32 place = mine + 8 * h * pitch + col * OUT_BYTES, *pair = words + 2 * h;
        const i32 room = ONE_RUN && col >= COLS - 16 ? finisher.n - col - lane_index() % 4 * 2 : 2;
        if (room > 0) stage_pair(place, pair, room > 1);
      }
    }
    __syncwarp();
    const i32 rows = min(finisher.m - top, 16), bytes = min(span, finisher.n - left) * OUT_BYTES;
    if (ONE_RUN) drain_rows<1, SPAN * OUT_BYTES>(to, 0, from, 0, 1, rows * bytes);
    else drain_rows<16, SPAN * OUT_BYTES / 16>(to, stride, from, pitch, rows, bytes);
  }
}
