// Hopper's matrix instruction: a warpgroup adds the product of a 64 x K and a K x N tile to sums in its registers.
//
// K is 32 bytes of the operands' type, which is WGMMA_TYPE if that is defined, else IN_TYPE; F32 means TF32. N is a
// multiple of 8 up to 256 (for I8, of 16 beyond 32). Lane l of warp w holds in `sums[4 * j + 2 * h + c]` the element
// of row 16 * w + 8 * h + l / 4 and column 8 * j + 2 * (l % 4) + c.
//
// The order is `wgmma_fence`, some `wgmma`, `wgmma_commit`, `wgmma_wait`, and `pin` before the sums are read.

#ifndef WGMMA_TYPE
#define WGMMA_TYPE IN_TYPE
#endif

// Describes an operand in shared memory whose lines have LINE (32, 64 or 128) bytes and are swizzled as TMA does it.
// The tile is aligned to 8 lines. Adding `bytes >> 4` to the result moves its start.
//
// K-major: a line is a row of A or a column of B. The next K is 32 bytes further along the line.
// MN-major, for 16-bit types only: a line is one term of LINE / 2 rows of A or columns of B, and `panel` is the distance
// in bytes to the lines of the next LINE / 2. The next K is 16 lines further.
template <int LINE> DEVICE u64 describe_operand(u32 address, u32 panel = 16) {
  const u64 swizzle = LINE == 128 ? 1 : LINE == 64 ? 2 : 3;
  return swizzle << 62 | (u64)(8 * LINE >> 4) << 32 | (panel >> 4 << 16 | (address & 0x3ffff) >> 4);
}

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until all but the latest PENDING groups are done.
template <int PENDING> DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

#if WGMMA_TYPE == I8
typedef i32 Accumulator;
#define SUM_CONSTRAINT "+r"
#define WGMMA_SHAPE "k32.s32.s8.s8"
#define WGMMA_OPTIONS(transposes) ""
#elif WGMMA_TYPE == F32
typedef float Accumulator;
#define SUM_CONSTRAINT "+f"
#define WGMMA_SHAPE "k8.f32.tf32.tf32"
#define WGMMA_OPTIONS(transposes) ", 1, 1"
#else
typedef float Accumulator;
#define SUM_CONSTRAINT "+f"
#if WGMMA_TYPE == F16
#define WGMMA_SHAPE "k16.f32.f16.f16"
#else
#define WGMMA_SHAPE "k16.f32.bf16.bf16"
#endif
#define WGMMA_OPTIONS(transposes) ", 1, 1" transposes
#endif

// Keeps the compiler from moving uses of the sums across this point: it does not know that `wgmma` writes them late.
template <int COUNT> DEVICE void pin(Accumulator (&sums)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; i++) asm volatile("" : SUM_CONSTRAINT(sums[i])::"memory");
}

// Inline assembly can name an operand only by a literal number. For each N, these pass the numbers of the first four
// sums to one macro, those of each further four to a second, and those of the operands that follow to a third.
#define NO_MORE(...)
#define SUMS_8(FIRST, NEXT, THEN) FIRST(0, 1, 2, 3) THEN(4, 5, 6, 7, 8, 9, 10)
#define SUMS_16(F, N, T) SUMS_8(F, N, NO_MORE) N(4, 5, 6, 7) T(8, 9, 10, 11, 12, 13, 14)
#define SUMS_24(F, N, T) SUMS_16(F, N, NO_MORE) N(8, 9, 10, 11) T(12, 13, 14, 15, 16, 17, 18)
#define SUMS_32(F, N, T) SUMS_24(F, N, NO_MORE) N(12, 13, 14, 15) T(16, 17, 18, 19, 20, 21, 22)
#define SUMS_40(F, N, T) SUMS_32(F, N, NO_MORE) N(16, 17, 18, 19) T(20, 21, 22, 23, 24, 25, 26)
#define SUMS_48(F, N, T) SUMS_40(F, N, NO_MORE) N(20, 21, 22, 23) T(24, 25, 26, 27, 28, 29, 30)
#define SUMS_56(F, N, T) SUMS_48(F, N, NO_MORE) N(24, 25, 26, 27) T(28, 29, 30, 31, 32, 33, 34)
#define SUMS_64(F, N, T) SUMS_56(F, N, NO_MORE) N(28, 29, 30, 31) T(32, 33, 34, 35, 36, 37, 38)
#define SUMS_72(F, N, T) SUMS_64(F, N, NO_MORE) N(32, 33, 34, 35) T(36, 37, 38, 39, 40, 41, 42)
#define SUMS_80(F, N, T) SUMS_72(F, N, NO_MORE) N(36, 37, 38, 39) T(40, 41, 42, 43, 44, 45, 46)
#define SUMS_88(F, N, T) SUMS_80(F, N, NO_MORE) N(40, 41, 42, 43) T(44, 45, 46, 47, 48, 49, 50)
#define SUMS_96(F, N, T) SUMS_88(F, N, NO_MORE) N(44, 45, 46, 47) T(48, 49, 50, 51, 52, 53, 54)
#define SUMS_104(F, N, T) SUMS_96(F, N, NO_MORE) N(48, 49, 50, 51) T(52, 53, 54, 55, 56, 57, 58)
#define SUMS_112(F, N, T) SUMS_104(F, N, NO_MORE) N(52, 53, 54, 55) T(56, 57, 58, 59, 60, 61, 62)
#define SUMS_120(F, N, T) SUMS_112(F, N, NO_MORE) N(56, 57, 58, 59) T(60, 61, 62, 63, 64, 65, 66)
#define SUMS_128(F, N, T) SUMS_120(F, N, NO_MORE) N(60, 61, 62, 63) T(64, 65, 66, 67, 68, 69, 70)
#define SUMS_136(F, N, T) SUMS_128(F, N, NO_MORE) N(64, 65, 66, 67) T(68, 69, 70, 71, 72, 73, 74)
#define SUMS_144(F, N, T) SUMS_136(F, N, NO_MORE) N(68, 69, 70, 71) T(72, 73, 74, 75, 76, 77, 78)
#define SUMS_152(F, N, T) SUMS_144(F, N, NO_MORE) N(72, 73, 74, 75) T(76, 77, 78, 79, 80, 81, 82)
#define SUMS_160(F, N, T) SUMS_152(F, N, NO_MORE) N(76, 77, 78, 79) T(80, 81, 82, 83, 84, 85, 86)
#define SUMS_168(F, N, T) SUMS_160(F, N, NO_MORE) N(80, 81, 82, 83) T(84, 85, 86, 87, 88, 89, 90)
#define SUMS_176(F, N, T) SUMS_168(F, N, NO_MORE) N(84, 85, 86, 87) T(88, 89, 90, 91, 92, 93, 94)
#define SUMS_184(F, N, T) SUMS_176(F, N, NO_MORE) N(88, 89, 90, 91) T(92, 93, 94, 95, 96, 97, 98)
#define SUMS_192(F, N, T) SUMS_184(F, N, NO_MORE) N(92, 93, 94, 95) T(96, 97, 98, 99, 100, 101, 102)
#define SUMS_200(F, N, T) SUMS_192(F, N, NO_MORE) N(96, 97, 98, 99) T(100, 101, 102, 103, 104, 105, 106)
#define SUMS_208(F, N, T) SUMS_200(F, N, NO_MORE) N(100, 101, 102, 103) T(104, 105, 106, 107, 108, 109, 110)
#define SUMS_216(F, N, T) SUMS_208(F, N, NO_MORE) N(104, 105, 106, 107) T(108, 109, 110, 111, 112, 113, 114)
#define SUMS_224(F, N, T) SUMS_216(F, N, NO_MORE) N(108, 109, 110, 111) T(112, 113, 114, 115, 116, 117, 118)
#define SUMS_232(F, N, T) SUMS_224(F, N, NO_MORE) N(112, 113, 114, 115) T(116, 117, 118, 119, 120, 121, 122)
#define SUMS_240(F, N, T) SUMS_232(F, N, NO_MORE) N(116, 117, 118, 119) T(120, 121, 122, 123, 124, 125, 126)
#define SUMS_248(F, N, T) SUMS_240(F, N, NO_MORE) N(120, 121, 122, 123) T(124, 125, 126, 127, 128, 129, 130)
#define SUMS_256(F, N, T) SUMS_248(F, N, NO_MORE) N(124, 125, 126, 127) T(128, 129, 130, 131, 132, 133, 134)

#define FIRST_NAMES(a, b, c, d) "%" #a ", %" #b ", %" #c ", %" #d
#define NEXT_NAMES(a, b, c, d) ", " FIRST_NAMES(a, b, c, d)
#define FIRST_SUMS(a, b, c, d) SUM_CONSTRAINT(s[a]), SUM_CONSTRAINT(s[b]), SUM_CONSTRAINT(s[c]), SUM_CONSTRAINT(s[d])
#define NEXT_SUMS(a, b, c, d) , FIRST_SUMS(a, b, c, d)
#define SET_ADD(add, ...) "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0; "
#define SHARED_A(add, b, b_mn, a, a_mn, ...) "}, %" #a ", %" #b ", add" WGMMA_OPTIONS(", %" #a_mn ", %" #b_mn) "; }"
#define HELD_A(add, b, b_mn, a0, a1, a2, a3) "}, {" FIRST_NAMES(a0, a1, a2, a3) "}, %" #b ", add" WGMMA_OPTIONS(", %" #b_mn) "; }"
#define WGMMA_ASM(N, OPERANDS, ...)                                                                                  \
  asm volatile(SUMS_##N(NO_MORE, NO_MORE, SET_ADD) "wgmma.mma_async.sync.aligned.m64n" #N WGMMA_SHAPE " {"           \
               SUMS_##N(FIRST_NAMES, NEXT_NAMES, OPERANDS)                                                           \
               : SUMS_##N(FIRST_SUMS, NEXT_SUMS, NO_MORE) : "r"(add), "l"(b), "n"(TRANS_B), __VA_ARGS__)

template <int N> struct Wgmma;
#define WGMMA(N)                                                                                                     \
  template <> struct Wgmma<N> {                                                                                      \
    template <int TRANS_A, int TRANS_B> static DEVICE void shared(Accumulator *s, u64 a, u64 b, u32 add) {                 \
      WGMMA_ASM(N, SHARED_A, "l"(a), "n"(TRANS_A));                                                                     \
    }                                                                                                                \
    template <int TRANS_B> static DEVICE void held(Accumulator *s, const u32 *a, u64 b, u32 add) {                      \
      WGMMA_ASM(N, HELD_A, "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                                              \
    }                                                                                                                \
  };
WGMMA(8) WGMMA(16) WGMMA(24) WGMMA(32) WGMMA(40) WGMMA(48) WGMMA(56) WGMMA(64)
WGMMA(72) WGMMA(80) WGMMA(88) WGMMA(96) WGMMA(104) WGMMA(112) WGMMA(120) WGMMA(128)
WGMMA(136) WGMMA(144) WGMMA(152) WGMMA(160) WGMMA(168) WGMMA(176) WGMMA(184) WGMMA(192)
WGMMA(200) WGMMA(208) WGMMA(216) WGMMA(224) WGMMA(232) WGMMA(240) WGMMA(248) WGMMA(256)

// Sets `sums[0 .. N / 2]` to A * B, or adds that to them. TRANS_A and TRANS_B are 1 for an MN-major operand.
template <int N, int TRANS_A, int TRANS_B> DEVICE void wgmma(Accumulator *sums, u64 a, u64 b, bool add) {
  Wgmma<N>::template shared<TRANS_A, TRANS_B>(sums, a, b, add);
}

// The same with A in four registers, as `ldmatrix.x4` leaves a warp's 16 rows. They may not change until the wait.
template <int N, int TRANS_B> DEVICE void wgmma_held(Accumulator *sums, const u32 *a, u64 b, bool add) {
  Wgmma<N>::template held<TRANS_B>(sums, a, b, add);
}
