// Batches of small products, at the speed of memory.
//
// Each warp works alone on a few tiles of TILE_M x TILE_N: it copies TILE_K terms of their operands to its own part of
// shared memory, adds their products, and at the end passes the sums through that memory, so that stores coalesce.
// Other warps hide its waits. Tile sides are powers of two, so one compiled kernel serves a range of shapes.

constexpr int WARPS = THREADS / 32;
// Without tensor cores a lane sums ROWS x 4 elements, and the warp works on ABREAST tiles at once, ROUNDS times.
constexpr int LANES = TILE_M * TILE_N >= 128 ? 32 : TILE_M * TILE_N / 4;
constexpr int ROWS = TILE_M * TILE_N / 4 / LANES, ABREAST = 32 / LANES, ROUNDS = GROUP / ABREAST;
constexpr int SUM_PITCH = TILE_N + (TENSOR ? 8 : 0);

template <typename T, int COUNT> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Run {
  T at[COUNT];
};

// A tile's place in the batch, and how many of its rows and columns exist.
struct Place {
  Entry entry;
  int top, left, rows, cols;
};

DEVICE Place place_of(const ProductParams &p, u64 tile) {
  const i64 index = tile / (TILES_M * TILES_N);
  Place place;
  place.entry.outer = 0, place.entry.inner = index;
  // A pointer array must not be read past its end.
  if (!PLAIN_BATCH) place.entry = entry_at(&p, min(index, p.count - 1));
  place.top = tile / TILES_N % TILES_M * TILE_M, place.left = tile % TILES_N * TILE_N;
  const bool exists = GROUP == 1 || index < p.count;
  place.rows = exists ? p.m - place.top : 0, place.cols = exists ? p.n - place.left : 0;
  return place;
}

// How the lanes share the group's tiles, if each has LINES lines of PIECES pieces. A lane takes STEPS pieces of each of
// TURNS tiles. Every count is a power of two, so a piece's position is the lane's own plus a constant for the step.
template <u32 LINES, u32 PIECES> struct Walk {
  static constexpr u32 EACH = LINES * PIECES, STEPS = (EACH + 31) / 32, TURNS = (GROUP * EACH / STEPS + 31) / 32;
  static DEVICE u32 tile(u32 turn) { return EACH < 32 ? (turn * 32 + lane_index()) / EACH : turn; }
  static DEVICE u32 lane_line() { return lane_index() / PIECES % LINES; }
  static DEVICE u32 lane_piece() { return lane_index() % PIECES; }
  static DEVICE u32 step_line(u32 step) { return step * 32 / PIECES; }
  static DEVICE u32 step_piece(u32 step) { return step * 32 % PIECES; }
};

// One operand's tiles in shared memory. A line runs along the contiguous axis, and comes in pieces of VECTOR bytes.
template <int SIDE, bool K_MAJOR, int VECTOR> struct Staged {
  static constexpr int LINES = K_MAJOR ? SIDE : TILE_K, WIDTH = (K_MAJOR ? TILE_K : SIDE) * IN_BYTES;
  static constexpr int BYTES = GROUP * LINES * WIDTH, LENGTH = VECTOR / IN_BYTES;
  typedef Walk<LINES, WIDTH / VECTOR> Pieces;

  // The 16-byte parts of each 128 bytes are permuted, so that the lines that lanes read together fall in different
  // banks: neighbouring lines for tensor cores, and every fourth without.
  static DEVICE u32 offset(u32 tile, u32 line, u32 byte) {
    constexpr u32 SPAN = WIDTH * (TENSOR ? 1 : 4) > 128 ? WIDTH * (TENSOR ? 1 : 4) : 128;
    const u32 start = (tile * LINES + line) * WIDTH;
    return (start + byte) ^ start / SPAN % 8 * 16;
  }

  // For each of the lane's tiles: the address of its first piece, and the rows or columns that exist from there on.
  u64 address[Pieces::TURNS];
  int sides[Pieces::TURNS];
  const i64 line_stride, element_stride;

  // `start(tile, sides)` gives a tile's address, and how many of its rows or columns exist.
  template <typename Start> DEVICE Staged(i64 side_stride, i64 term_stride, Start start)
      : line_stride((K_MAJOR ? side_stride : term_stride) * IN_BYTES),
        element_stride(LENGTH > 1 ? IN_BYTES : (K_MAJOR ? term_stride : side_stride) * IN_BYTES) {
    const u32 line = Pieces::lane_line(), along = Pieces::lane_piece() * LENGTH;
    UNROLL for (u32 turn = 0; turn < Pieces::TURNS; turn++) {
      address[turn] = start(Pieces::tile(turn), sides[turn]) + line * line_stride + along * element_stride;
      sides[turn] -= K_MAJOR ? line : along;
    }
  }

  // Starts to copy the next TILE_K terms, of which the first `terms` exist.
  DEVICE void copy(u8 *memory, int terms) {
    terms -= K_MAJOR ? Pieces::lane_piece() * LENGTH : Pieces::lane_line();
    UNROLL for (u32 turn = 0; turn < Pieces::TURNS; turn++) {
      const u32 tile = Pieces::tile(turn);
      copy_pieces<VECTOR, Pieces::STEPS>([&](int step) {
        const int line = Pieces::step_line(step), along = Pieces::step_piece(step) * LENGTH;
        const bool exists = line < (K_MAJOR ? sides[turn] : terms);
        const int valid = exists ? min((K_MAJOR ? terms : sides[turn]) - along, LENGTH) * IN_BYTES : 0;
        const u32 at = offset(tile, Pieces::lane_line() + line, Pieces::lane_piece() * VECTOR + along * IN_BYTES);
        return Piece{tile < GROUP ? memory + at : nullptr, address[turn] + line * line_stride + along * element_stride, valid};
      });
      address[turn] += TILE_K * (K_MAJOR ? element_stride : line_stride);
    }
  }

  static DEVICE void fragment(u32 (&r)[4], const u8 *memory, int tile, int side, int term) {
    load_fragment<K_MAJOR>(r, side, term, [&](int line, int byte) { return shared_offset(memory) + offset(tile, line, byte); });
  }

  // COUNT rows or columns from `side` by four terms from `term`.
  template <int COUNT> static DEVICE void read(Sum (&values)[COUNT][4], const u8 *memory, int tile, int side, int term) {
    typedef Bits<IN_BYTES>::Type Word;
    // A run must not cross one of the permuted parts.
    constexpr int RUNS = K_MAJOR ? COUNT : 4, WHOLE = K_MAJOR ? 4 : COUNT, PART = WHOLE * IN_BYTES < 16 ? WHOLE : 16 / IN_BYTES;
    UNROLL for (int i = 0; i < RUNS; i++) {
      UNROLL for (int first = 0; first < WHOLE; first += PART) {
        const u32 at = offset(tile, (K_MAJOR ? side : term) + i, ((K_MAJOR ? term : side) + first) * IN_BYTES);
        const Run<Word, PART> run = *(const Run<Word, PART> *)(memory + at);
        UNROLL for (int j = first; j < first + PART; j++) values[K_MAJOR ? i : j][K_MAJOR ? j : i] = widen(run.at[j - first]);
      }
    }
  }

  static DEVICE Sum widen(u8 bits) { return (i8)bits; }
  static DEVICE Sum widen(u16 bits) { return IN_TYPE == F16 ? f16_to_f32(bits) : bf16_to_f32(bits); }
  static DEVICE Sum widen(u32 bits) { return bits_to_f32(bits); }
  static DEVICE Sum widen(u64 bits) { return __longlong_as_double(bits); }
};

typedef Staged<TILE_M, A_K_MAJOR, A_VECTOR> A;
typedef Staged<TILE_N, B_K_MAJOR, B_VECTOR> B;
constexpr int STAGE_BYTES = A::BYTES + B::BYTES;
static_assert(STAGES * STAGE_BYTES <= WARP_BYTES && GROUP * TILE_M * SUM_PITCH * sizeof(Sum) <= WARP_BYTES);

#if TENSOR
struct Sums {
  Sum at[GROUP][TILE_M / 16][TILE_N / 8][4] = {};

  DEVICE void add(const u8 *a_memory, const u8 *b_memory) {
    UNROLL for (int tile = 0; tile < GROUP; tile++) {
      UNROLL for (int term = 0; term < TILE_K; term += MMA_K) {
        u32 a[TILE_M / 16][4], b[4];
        UNROLL for (int i = 0; i < TILE_M / 16; i++) A::fragment(a[i], a_memory, tile, 16 * i, term);
        UNROLL for (int j = 0; j < TILE_N / 16; j++) {
          B::fragment(b, b_memory, tile, 16 * j, term);
          UNROLL for (int i = 0; i < TILE_M / 16; i++) {
            mma(at[tile][i][2 * j], a[i], b[0], b[2]);
            mma(at[tile][i][2 * j + 1], a[i], b[1], b[3]);
          }
        }
      }
    }
  }

  DEVICE void park(Sum *memory) {
    memory += lane_index() / 4 * SUM_PITCH + lane_index() % 4 * 2;
    UNROLL for (int tile = 0; tile < GROUP; tile++) {
      UNROLL for (int i = 0; i < TILE_M / 8; i++) {
        UNROLL for (int j = 0; j < TILE_N / 8; j++) {
          const Sum *pair = at[tile][i / 2][j] + i % 2 * 2;
          *(Run<Sum, 2> *)(memory + (tile * TILE_M + 8 * i) * SUM_PITCH + 8 * j) = {{pair[0], pair[1]}};
        }
      }
    }
  }
};
#else
struct Sums {
  Run<Sum, 4> at[ROUNDS][ROWS] = {};
  const int first = lane_index() / LANES, row = lane_index() % LANES / (TILE_N / 4) * ROWS, col = lane_index() % (TILE_N / 4) * 4;

  DEVICE void add(const u8 *a_memory, const u8 *b_memory) {
    _Pragma("unroll 2") for (int term = 0; term < TILE_K; term += 4) {
      UNROLL for (int round = 0; round < ROUNDS; round++) {
        Sum a[ROWS][4], b[4][4];
        A::read(a, a_memory, round * ABREAST + first, row, term);
        B::read(b, b_memory, round * ABREAST + first, col, term);
        UNROLL for (int t = 0; t < 4; t++) {
          UNROLL for (int i = 0; i < ROWS; i++) {
            UNROLL for (int j = 0; j < 4; j++) at[round][i].at[j] = add_product(a[i][t], b[j][t], at[round][i].at[j]);
          }
        }
      }
    }
  }

  DEVICE void park(Sum *memory) {
    UNROLL for (int round = 0; round < ROUNDS; round++) {
      UNROLL for (int i = 0; i < ROWS; i++) {
        *(Run<Sum, 4> *)(memory + ((round * ABREAST + first) * TILE_M + row + i) * SUM_PITCH + col) = at[round][i];
      }
    }
  }
};
#endif

// Finishes and stores OUT_RUN neighbouring sums of a row.
DEVICE void store_run(const Epilogue *e, const Targets &at, int i, int j, const Run<Sum, OUT_RUN> sums) {
#if OUT_RUN == 1
  store_result(e, &at, i, j, sums.at[0]);
#else
  typedef Run<Bits<TYPE_BYTES(OUT_TYPE)>::Type, OUT_RUN> Packed;
  Packed packed;
  const float factor = row_factor(e, &at, i);
  UNROLL for (int c = 0; c < OUT_RUN; c++) {
    const float value = finish(e, sums.at[c], factor * col_factor(e, &at, j + c), input_at(e, &at, i, j + c));
    packed.at[c] = OUT_TYPE == F32 ? f32_to_bits(value) : OUT_TYPE == F16 ? f32_to_f16(value) : f32_to_bf16(value);
  }
  *(Packed *)(at.out + (i * e->out.row + j) * TYPE_BYTES(OUT_TYPE)) = packed;
#endif
}

KERNEL(small, ProductParams) {
  extern __shared__ __align__(128) u8 shared[];
  u8 *const memory = shared + thread_index() / 32 * WARP_BYTES;
  if (PLAIN_BATCH) __builtin_assume(!p.a.indirect && !p.b.indirect && !p.epilogue.out.indirect && !p.epilogue.input.indirect);
  wait_for_predecessor();
  release_successor();
  const i64 first = ((i64)block_index() * WARPS + thread_index() / 32) * GROUP;
  if (first >= p.count * (TILES_M * TILES_N)) return;

  A a(p.a.row, p.a.col, [&](int tile, int &rows) {
    const Place place = place_of(p, first + tile);
    rows = place.rows;
    return matrix_at(&p.a, place.entry, IN_BYTES) + place.top * p.a.row * IN_BYTES;
  });
  B b(p.b.col, p.b.row, [&](int tile, int &cols) {
    const Place place = place_of(p, first + tile);
    cols = place.cols;
    return matrix_at(&p.b, place.entry, IN_BYTES) + place.left * p.b.col * IN_BYTES;
  });
  typedef Walk<TILE_M, TILE_N / OUT_RUN> Runs;
  // Asked for now, so that reading a pointer array overlaps the copies.
  const Targets first_targets = targets_at(&p.epilogue, place_of(p, first + Runs::tile(0)).entry);

  // Each turn starts the copy of one stage, and adds the one whose copy was started STAGES - 1 turns before.
  Sums sums;
  const int steps = ((int)p.k + TILE_K - 1) / TILE_K;
  _Pragma("unroll 1") for (int turn = 0; turn < steps + STAGES - 1; turn++) {
    if (turn < steps) {
      u8 *const stage = memory + turn % STAGES * STAGE_BYTES;
      a.copy(stage, (int)p.k - turn * TILE_K);
      b.copy(stage + A::BYTES, (int)p.k - turn * TILE_K);
    }
    commit_copies();
    if (turn < STAGES - 1) continue;
    wait_copies<STAGES - 1>();
    __syncwarp();
    const u8 *const stage = memory + (turn + 1) % STAGES * STAGE_BYTES;
    sums.add(stage, stage + A::BYTES);
    __syncwarp();
  }

  sums.park((Sum *)memory);
  __syncwarp();
  UNROLL for (u32 turn = 0; turn < Runs::TURNS; turn++) {
    const Place place = place_of(p, first + Runs::tile(turn));
    const Targets at = turn == 0 ? first_targets : targets_at(&p.epilogue, place.entry);
    const int j = Runs::lane_piece() * OUT_RUN, rows = j < place.cols ? place.rows : 0;
    const Sum *const parked = (const Sum *)memory + Runs::tile(turn) * TILE_M * SUM_PITCH + j;
    _Pragma("unroll 8") for (u32 step = 0; step < Runs::STEPS; step++) {
      const int i = Runs::lane_line() + Runs::step_line(step);
      if (i < rows) store_run(&p.epilogue, at, place.top + i, place.left + j, *(const Run<Sum, OUT_RUN> *)(parked + i * SUM_PITCH));
    }
  }
}
