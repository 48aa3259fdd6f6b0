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

// One operand's tiles in shared memory. A line runs along the contiguous axis, and comes in pieces of VECTOR bytes.
template <int SIDE, bool K_MAJOR, int VECTOR> struct Staged {
  static constexpr int LINES = K_MAJOR ? SIDE : TILE_K, WIDTH = (K_MAJOR ? TILE_K : SIDE) * IN_BYTES;
  // 16 bytes of padding after every SKEW lines spread the lines that lanes read together over the banks.
  static constexpr int SKEW = TENSOR ? 1 : WIDTH >= 16 ? 4 : 64 / WIDTH;
  static constexpr int PITCH = WIDTH + 16, BYTES = (GROUP * LINES * WIDTH + GROUP * LINES / SKEW * 16 + 15) / 16 * 16;

  static DEVICE int offset(int tile, int line) {
    const u32 index = tile * LINES + line;
    return index * WIDTH + index / SKEW * 16;
  }

  // `start(tile)` gives a tile's address at the first term, and how many of its SIDE rows or columns exist.
  template <typename Start> static DEVICE void copy(u8 *memory, i64 side_stride, i64 term_stride, i64 terms, Start start) {
    constexpr u32 PIECES = WIDTH / VECTOR, TOTAL = GROUP * LINES * PIECES;
    copy_pieces<VECTOR, (TOTAL + 31) / 32>([&](int step) {
      const u32 slot = step * 32 + lane_index(), tile = GROUP > 1 ? slot / PIECES / LINES : 0;
      const u32 line = slot / PIECES % LINES, along = slot % PIECES * (VECTOR / IN_BYTES);
      const u32 side = K_MAJOR ? line : along, term = K_MAJOR ? along : line;
      int sides;
      const u64 address = start(tile, sides) + (side * side_stride + term * term_stride) * IN_BYTES;
      const int spare_sides = sides - (int)side, spare_terms = (int)min(terms, (i64)TILE_K) - (int)term;
      const int valid = spare_sides > 0 && spare_terms > 0 ? (K_MAJOR ? spare_terms : spare_sides) * IN_BYTES : 0;
      return Piece{TOTAL >= 32 || slot < TOTAL ? memory + offset(tile, line) + along * IN_BYTES : nullptr, address, valid};
    });
  }

  // COUNT rows or columns from `side` by four terms from `term`.
  template <int COUNT> static DEVICE void read(Sum (&values)[COUNT][4], const u8 *memory, int tile, int side, int term) {
    typedef Bits<IN_BYTES>::Type Word;
    constexpr int RUNS = K_MAJOR ? COUNT : 4, LENGTH = K_MAJOR ? 4 : COUNT;
    UNROLL for (int i = 0; i < RUNS; i++) {
      const int at = offset(tile, (K_MAJOR ? side : term) + i) + (K_MAJOR ? term : side) * IN_BYTES;
      const Run<Word, LENGTH> run = *(const Run<Word, LENGTH> *)(memory + at);
      UNROLL for (int j = 0; j < LENGTH; j++) values[K_MAJOR ? i : j][K_MAJOR ? j : i] = widen(run.at[j]);
    }
  }

  static DEVICE Sum widen(u8 bits) { return (i8)bits; }
  static DEVICE Sum widen(u16 bits) { return IN_TYPE == F16 ? f16_to_f32(bits) : bf16_to_f32(bits); }
  static DEVICE Sum widen(u32 bits) { return bits_to_f32(bits); }
  static DEVICE Sum widen(u64 bits) { return __longlong_as_double(bits); }
};

typedef Staged<TILE_M, A_K_MAJOR, A_VECTOR> A;
typedef Staged<TILE_N, B_K_MAJOR, B_VECTOR> B;
static_assert(A::BYTES + B::BYTES <= WARP_BYTES && GROUP * TILE_M * SUM_PITCH * sizeof(Sum) <= WARP_BYTES);

#if TENSOR
struct Sums {
  Sum at[GROUP][TILE_M / 16][TILE_N / 8][4] = {};

  DEVICE void add(const u8 *a_memory, const u8 *b_memory) {
    UNROLL for (int tile = 0; tile < GROUP; tile++) {
      UNROLL for (int term = 0; term < TILE_K; term += MMA_K) {
        u32 a[TILE_M / 16][4], b[4];
        UNROLL for (int i = 0; i < TILE_M / 16; i++) {
          load_fragment<A_K_MAJOR>(a[i], shared_offset(a_memory) + A::offset(tile, 0), A::PITCH, 16 * i, term);
        }
        UNROLL for (int j = 0; j < TILE_N / 16; j++) {
          load_fragment<B_K_MAJOR>(b, shared_offset(b_memory) + B::offset(tile, 0), B::PITCH, 16 * j, term);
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

// A tile's place in the batch, and how many of its rows and columns exist.
struct Place {
  Entry entry;
  int top, left, rows, cols;
};

DEVICE Place place_of(const ProductParams &p, u64 tile) {
  const i64 index = tile / (TILES_M * TILES_N), last = min(index, p.count - 1);
  Place place;
  place.entry.outer = 0, place.entry.inner = last;
  if (!PLAIN_BATCH) place.entry = entry_at(&p, last);
  place.top = tile / TILES_N % TILES_M * TILE_M, place.left = tile % TILES_N * TILE_N;
  const bool exists = GROUP == 1 || index < p.count;
  place.rows = exists ? p.m - place.top : 0, place.cols = exists ? p.n - place.left : 0;
  return place;
}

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
  extern __shared__ __align__(16) u8 shared[];
  u8 *const memory = shared + thread_index() / 32 * WARP_BYTES;
  if (PLAIN_BATCH) __builtin_assume(!p.a.indirect && !p.b.indirect && !p.epilogue.out.indirect && !p.epilogue.input.indirect);
  wait_for_predecessor();
  release_successor();

  const i64 tiles = p.count * (TILES_M * TILES_N);
  for (i64 first = ((i64)block_index() * WARPS + thread_index() / 32) * GROUP; first < tiles; first += (i64)block_count() * WARPS * GROUP) {
    Sums sums;
    for (i64 done = 0; done < p.k; done += TILE_K) {
      A::copy(memory, p.a.row, p.a.col, p.k - done, [&](int tile, int &rows) {
        const Place place = place_of(p, first + tile);
        rows = place.rows;
        return matrix_at(&p.a, place.entry, IN_BYTES) + (place.top * p.a.row + done * p.a.col) * IN_BYTES;
      });
      B::copy(memory + A::BYTES, p.b.col, p.b.row, p.k - done, [&](int tile, int &cols) {
        const Place place = place_of(p, first + tile);
        cols = place.cols;
        return matrix_at(&p.b, place.entry, IN_BYTES) + (place.left * p.b.col + done * p.b.row) * IN_BYTES;
      });
      commit_copies();
      wait_copies<0>();
      __syncwarp();
      sums.add(memory, memory + A::BYTES);
      __syncwarp();
    }

    sums.park((Sum *)memory);
    __syncwarp();
    constexpr u32 RUNS = TILE_N / OUT_RUN;
    _Pragma("unroll 4") for (u32 step = 0; step < GROUP * TILE_M * RUNS / 32; step++) {
      const u32 slot = step * 32 + lane_index();
      const int i = slot / RUNS % TILE_M, j = slot % RUNS * OUT_RUN;
      const Place place = place_of(p, first + (GROUP > 1 ? slot / RUNS / TILE_M : 0));
      if (i < place.rows && j < place.cols) {
        const auto run = *(const Run<Sum, OUT_RUN> *)((const Sum *)memory + slot / RUNS * SUM_PITCH + j);
        store_run(&p.epilogue, targets_at(&p.epilogue, place.entry), place.top + i, place.left + j, run);
      }
    }
    __syncwarp();
  }
}
