// The product for sm_80 and newer: four warps multiply one tile, which all of them load with cp.async.
//
// Lines run along k and are aligned to 16 bytes. Those of a 16-bit type or f64 may also run along m or n (A_MN, B_MN),
// and may start anywhere (A_SHIFTED, B_SHIFTED).

constexpr int COLS = IN_TYPE == F64 ? 32 : 64, WARPS_N = TILE_N / COLS, STRIPS = TILE_M * WARPS_N / 64;

struct MmaParams {
  ProductParams product;
  Schedule schedule;
};

// A thread's place in an operand: its next piece of 16 bytes, and how many lines and bytes exist from there on.
struct Cursor {
  u64 from;
  i32 lines, bytes;
};

// One operand: EXTENT of its rows of A or columns of B, and TILE_K terms at a time.
//
// SHIFTED lines are copied from the multiple of 16 bytes before their start, and the fragments are picked out of them
// element by element. Lines that are eight apart have the same shift.
template <int MN, int EXTENT, int SHIFTED> struct Operand {
  // The padding spreads the lines over the banks, and takes the end of a shifted line.
  static constexpr int LINES = MN ? TILE_K : EXTENT, LINE = (MN ? EXTENT : TILE_K) * IN_BYTES;
  static constexpr int PITCH = LINE + (IN_TYPE == F64 ? 32 : 16), BYTES = LINES * PITCH, PIECES = LINE / 16;
  i64 stride;
  Cursor body, end;
  // Where a tile has this lane's first two terms of a fragment.
  u32 picks[2];

  DEVICE Operand(u64 matrix, i64 leading, i32 first, i32 extent, i32 term, i32 k) : stride(leading * IN_BYTES) {
    const i32 first_line = MN ? term : first, element = MN ? first : term;
    const u64 corner = matrix + first_line * stride + (i64)element * IN_BYTES;
    const auto shift = [&](i32 line) { return SHIFTED ? (i32)(corner + line * stride) & 15 : 0; };
    const auto cursor = [&](i32 line, i32 piece) {
      const i32 offset = 16 * piece - shift(line), bytes = ((MN ? extent : k) - element) * IN_BYTES - offset;
      return Cursor{corner + line * stride + offset, (MN ? k : extent) - first_line - line, bytes};
    };
    body = cursor(thread_index() / PIECES, thread_index() % PIECES);
    end = cursor(thread_index(), PIECES);
    UNROLL for (int c = 0; c < 2; c++) {
      const i32 row = lane_index() / 4, own_term = IN_TYPE == F64 ? lane_index() % 4 : lane_index() % 4 * 2 + c;
      const i32 line = MN ? own_term : row;
      picks[c] = line * PITCH + shift(line) + (MN ? row : own_term) * IN_BYTES;
    }
  }

  template <int COUNT, int GAP> DEVICE void load(Cursor &cursor, u32 to) const {
    const u32 valid = max(0, min(cursor.bytes, 16));
    const auto bytes_left = [&](int line) { return (cursor.lines - 1 - line) * stride + cursor.bytes; };
    if (valid % 16 == 0 || bytes_left((COUNT - 1) * GAP) >= 16) {
      UNROLL for (int line = 0; line < COUNT * GAP; line += GAP) {
        copy_async<16>(to + line * PITCH, cursor.from + line * stride, line < cursor.lines ? valid : 0);
      }
    } else {
      _Pragma("unroll 1") for (int line = 0; line < COUNT * GAP; line += GAP) {
        copy_before_end(to + line * PITCH, cursor.from + line * stride, line < cursor.lines ? valid : 0, bytes_left(line));
      }
    }
    cursor.from += MN ? TILE_K * stride : LINE;
    if (MN) cursor.lines -= TILE_K;
    else cursor.bytes -= LINE;
  }

  DEVICE void load_next(u32 tile) {
    const u32 thread = thread_index();
    load<LINES * PIECES / THREADS, THREADS / PIECES>(body, tile + thread / PIECES * PITCH + thread % PIECES * 16);
    if (SHIFTED && thread < LINES) load<1, 1>(end, tile + thread * PITCH + LINE);
  }

  // What `load_fragment` gives.
  DEVICE void read(u32 (&fragment)[4], u32 tile, int first, int term) const {
#if IN_TYPE == F64
    UNROLL for (int h = 0; h < 2; h++) {
      const int row = first + 8 * h;
      const uint2 words = shared_at<uint2>(tile + picks[0] + (MN ? term * PITCH + 8 * row : row * PITCH + 8 * term));
      fragment[h] = words.x, fragment[h + 2] = words.y;
    }
#else
    if (!SHIFTED) load_fragment<!MN>(fragment, tile, PITCH, first, term);
    UNROLL for (int i = 0; i < 4; i++) {
      const int row = first + i % 2 * 8, from = term + i / 2 * 8;
      const u32 block = tile + (MN ? from * PITCH + 2 * row : row * PITCH + 2 * from);
      if (SHIFTED) fragment[i] = __byte_perm(shared_at<u16>(block + picks[0]), shared_at<u16>(block + picks[1]), 0x5410);
      if (IN_TYPE == F32) fragment[i] = round_to_tf32(fragment[i]);
    }
#endif
  }
};

typedef Operand<A_MN, TILE_M, A_SHIFTED> A;
typedef Operand<B_MN, TILE_N, B_SHIFTED> B;
constexpr int STAGE_BYTES = A::BYTES + B::BYTES;

KERNEL(mma_product, MmaParams) {
  extern __shared__ uint4 dynamic_shared[];
  const ProductParams &q = p.product;
  const u32 shared = shared_offset(dynamic_shared), warp = thread_index() / 32;
  const i32 first_row = warp / WARPS_N * 16 * STRIPS, first_col = warp % WARPS_N * COLS;
  const Work work = work_at(p.schedule, block_index(), 0);
  wait_for_predecessor();
  release_successor();

  A a(matrix_at(&q.a, work.entry, IN_BYTES), A_MN ? q.a.col : q.a.row, work.top, q.m, work.first_term, q.k);
  B b(matrix_at(&q.b, work.entry, IN_BYTES), B_MN ? q.b.row : q.b.col, work.left, q.n, work.first_term, q.k);
  const auto load = [&](u32 step) {
    if (step < work.steps) {
      a.load_next(shared + step % STAGES * STAGE_BYTES);
      b.load_next(shared + step % STAGES * STAGE_BYTES + A::BYTES);
    }
    commit_copies();
  };
  _Pragma("unroll 1") for (u32 step = 0; step < STAGES - 1; step++) load(step);

  Sum sums[STRIPS][COLS / 8][4] = {};
  _Pragma("unroll 1") for (u32 step = 0; step < work.steps; step++) {
    const u32 stage = shared + step % STAGES * STAGE_BYTES;
    wait_copies<STAGES - 2>();
    sync_block();
    UNROLL for (int term = 0; term < TILE_K; term += MMA_K) {
      u32 rows[STRIPS][4], cols[COLS / 16][4];
      UNROLL for (int i = 0; i < STRIPS; i++) a.read(rows[i], stage, first_row + 16 * i, term);
      UNROLL for (int j = 0; j < COLS / 16; j++) b.read(cols[j], stage + A::BYTES, first_col + 16 * j, term);
      if (term == 0) load(step + STAGES - 1);
      UNROLL for (int i = 0; i < STRIPS; i++) {
        UNROLL for (int j = 0; j < COLS / 8; j++) mma(sums[i][j], rows[i], cols[j / 2][j % 2], cols[j / 2][j % 2 + 2]);
      }
    }
  }

#if IN_TYPE == F64
  sync_block();
  store_doubles(q, work.out, sums, work.top + first_row, work.left + first_col, shared);
#else
  const Finisher<STRIPS, COLS, 16> finisher(q, work.out, work.top + first_row, work.left + first_col);
  sync_block();
  UNROLL for (int i = 0; i < STRIPS; i++) store_strip(finisher, sums[i][0], i, shared + warp * STAGING);
#endif
}
