// Warp-level tensor-core products and asynchronous copies, for sm_80 and newer. It follows product.h, and needs IN_TYPE.

constexpr int IN_BYTES = TYPE_BYTES(IN_TYPE);
// Terms of one `mma`: 32 bytes of each line.
constexpr int MMA_K = 32 / IN_BYTES;

template <int BYTES> struct Bits;
template <> struct Bits<1> { typedef u8 Type; };
template <> struct Bits<2> { typedef u16 Type; };
template <> struct Bits<4> { typedef u32 Type; };
template <> struct Bits<8> { typedef u64 Type; };

DEVICE u32 lane_index() { return threadIdx.x % 32; }
DEVICE u32 shared_offset(const void *pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Two floats, rounded to a 16-bit type, in one word.
template <int TYPE> DEVICE u32 round_pair(float low, float high) {
  u32 pair;
  if (TYPE == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Starts a copy of BYTES (4, 8 or 16) into shared memory. Only the first `valid` are read, and the rest become zero.
template <int BYTES> DEVICE void copy_async(u32 to, u64 from, u32 valid) {
  if constexpr (BYTES == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(valid), "n"(BYTES) : "memory");
  }
}

// Closes this thread's current group of copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are unfinished. A barrier then shows them to other threads.
template <int PENDING> DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Where one piece of a tile comes from and goes to. Only `valid` of its bytes exist, which may be none or too many.
struct Piece {
  u8 *to;
  u64 from;
  i64 valid;
};

// Moves the COUNT pieces of BYTES each that `piece(i)` describes, with zeros for what does not exist; a piece whose `to`
// is null is left out. Pieces below 4 bytes cannot go asynchronously, so several are loaded before the first is stored.
template <int BYTES, int COUNT, typename Describe> DEVICE void copy_pieces(Describe piece) {
  if constexpr (BYTES >= 4) {
    _Pragma("unroll 8") for (int i = 0; i < COUNT; i++) {
      const Piece next = piece(i);
      if (next.to) copy_async<BYTES>(shared_offset(next.to), next.from, (u32)max(0ll, min(next.valid, (i64)BYTES)));
    }
  } else {
    typedef typename Bits<BYTES>::Type Word;
    constexpr int AT_ONCE = COUNT < 16 ? COUNT : 16;
    _Pragma("unroll 1") for (int first = 0; first < COUNT; first += AT_ONCE) {
      Word words[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        const Piece next = piece(first + i);
        words[i] = next.to && next.valid > 0 ? __ldg((const Word *)next.from) : 0;
      }
      UNROLL for (int i = 0; i < AT_ONCE; i++) {
        if (u8 *to = piece(first + i).to) *(Word *)to = words[i];
      }
    }
  }
}

// Four 8x8 matrices of 16-bit elements. Lane `l` gives the address of row `l % 8` of matrix `l / 8`.
template <bool TRANSPOSE> DEVICE void load_matrices(u32 (&r)[4], u32 address) {
  if constexpr (TRANSPOSE) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(address) : "memory");
  }
}

// Rows of A (or columns of B) from `line` to `line + 16`, and terms from `term` to `term + MMA_K`, of a tile in shared
// memory. With K_MAJOR the tile has a line's terms together; without, which needs a 16-bit type, a term's lines.
// `locate(run, byte)` is the address of a byte of such a run. A tile of only 8 LINES is loaded twice.
//
// The result is an `a` of `mma`, or two of its `b`: (r[0], r[2]) for the first 8 columns and (r[1], r[3]) for the rest.
template <bool K_MAJOR, int LINES = 16, typename Locate>
DEVICE void load_fragment(u32 (&r)[4], int line, int term, Locate locate) {
  const int lane = lane_index(), half = LINES > 8 ? lane & 8 : 0;
  if constexpr (K_MAJOR) {
    load_matrices<false>(r, locate(line + half + lane % 8, term * IN_BYTES + (lane & 16)));
  } else {
    load_matrices<true>(r, locate(term + lane / 16 * 8 + lane % 8, (line + half) * 2));
  }
}

// The same, from a tile with `pitch` bytes from one run to the next.
template <bool K_MAJOR, int LINES = 16> DEVICE void load_fragment(u32 (&r)[4], u32 tile, int pitch, int line, int term) {
  load_fragment<K_MAJOR, LINES>(r, line, term, [&](int run, int byte) { return tile + run * pitch + byte; });
}

// An f32 operand rounded to TF32. `mma` would truncate it.
DEVICE u32 round_to_tf32(u32 bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bits_to_f32(bits)));
  return bits;
}

// sums += a * b for 16 rows, 8 columns and MMA_K terms; for f32 the operands are TF32. Lane `l` holds `sums[i]` of
// row `l / 4 + 8 * (i / 2)` and column `2 * (l % 4) + i % 2`.
#if IN_TYPE == I8
DEVICE void mma(i32 (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#elif IN_TYPE == F64
// A double's low word is in `a[0]`, `a[1]` or `b0`, and its high word in `a[2]`, `a[3]` or `b1`.
DEVICE void mma(double (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  const double rows[2] = {__hiloint2double(a[2], a[0]), __hiloint2double(a[3], a[1])}, col = __hiloint2double(b1, b0);
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+d"(sums[0]), "+d"(sums[1]), "+d"(sums[2]), "+d"(sums[3]) : "d"(rows[0]), "d"(rows[1]), "d"(col));
#else
  UNROLL for (int h = 0; h < 2; h++) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(sums[2 * h]), "+d"(sums[2 * h + 1]) : "d"(rows[h]), "d"(col));
  }
#endif
}
#else
#define MMA(shape, type)                                                                                             \
  asm("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "  \
      "{%0, %1, %2, %3};"                                                                                            \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                                   \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
template <int TYPE = IN_TYPE> DEVICE void mma(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  if constexpr (TYPE == F16) MMA("m16n8k16", "f16");
  else if constexpr (TYPE == BF16) MMA("m16n8k16", "bf16");
  else MMA("m16n8k8", "tf32");
}
#endif

// Starts bringing whole 16-byte vectors from device memory. L2 is where writes land, so this may come before the
// predecessor has finished.
DEVICE void prefetch_bytes(u64 address, u32 bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
#endif
}
