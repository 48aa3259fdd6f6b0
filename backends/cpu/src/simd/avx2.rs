//! 256-bit vectors with FMA and F16C.

use std::{
    arch::{asm, x86_64::*},
    mem::transmute_copy,
};

use polygemm_core::{
    DType::{Bf16, F16, F32, F64},
    Element,
};

use super::Isa;

pub(crate) struct Avx2;

type V = __m256i;

impl Avx2 {
    operations! {
        fn leading(bytes: usize) -> V {
            _mm256_cmpgt_epi32(Self::splat(bytes as i32), Self::offsets())
        }
        fn offsets() -> V {
            _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28)
        }
        fn load_half(from: *const u8, bytes: usize) -> __m128i {
            if bytes == 16 { _mm_loadu_si128(from.cast()) } else { _mm256_castsi256_si128(Self::load_bytes(from, bytes)) }
        }
    }
}

/// The compiler cannot reorder these, which it does to the intrinsic until a full tile's sums no longer fit in registers.
#[target_feature(enable = "fma")]
#[inline]
fn fused<T: Element>(mut sum: V, a: V, b: V) -> V {
    macro_rules! instruction {
        ($text:literal) => {
            asm!($text, inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(nomem, nostack, preserves_flags))
        };
    }
    // SAFETY: the function has the feature, and the instruction touches only its operands.
    unsafe {
        if T::DTYPE == F64 { instruction!("vfmadd231pd {}, {}, {}") } else { instruction!("vfmadd231ps {}, {}, {}") }
    }
    sum
}

impl Isa for Avx2 {
    type V = V;

    operations! {
            fn load(from: *const u8) -> V {
                _mm256_loadu_si256(from.cast())
            }
            fn store(to: *mut u8, v: V) {
                _mm256_storeu_si256(to.cast(), v)
            }
            fn load_bytes(from: *const u8, bytes: usize) -> V {
                let (whole, byte) = (bytes & !3, |index: usize| i32::from(*from.add(index)) << (index % 4 * 8));
                let words = Self::load_words(from, whole);
                if bytes == whole {
                    return words;
                }
                // Of one to three bytes, these are the first, the middle and the last.
                let rest = byte(whole) | byte(whole + bytes % 4 / 2) | byte(bytes - 1);
                _mm256_blendv_epi8(words, Self::splat(rest), _mm256_cmpeq_epi32(Self::splat(whole as i32), Self::offsets()))
            }
            fn load_words(from: *const u8, bytes: usize) -> V {
                _mm256_maskload_epi32(from.cast(), Self::leading(bytes))
            }
            // A masked store takes tens of cycles on AMD processors before Zen 4.
            fn store_words(to: *mut u8, v: V, bytes: usize) {
                let mut rest = _mm256_castsi256_si128(v);
                match bytes {
                    32 => return Self::store(to, v),
                    16 => return _mm_storeu_si128(to.cast(), rest),
                    _ => {}
                }
                if bytes & 16 != 0 {
                    _mm_storeu_si128(to.cast(), rest);
                    rest = _mm256_extracti128_si256::<1>(v);
                }
                if bytes & 8 != 0 {
                    _mm_storeu_si64(to.add(bytes & 16), rest);
                    rest = _mm_unpackhi_epi64(rest, rest);
                }
                if bytes & 4 != 0 {
                    _mm_storeu_si32(to.add(bytes & 24), rest);
                }
            }
            fn load_short(from: *const u8, bytes: usize, most: usize) -> V {
                match most {
                    16 => _mm256_zextsi128_si256(_mm_maskload_epi32(from.cast(), _mm256_castsi256_si128(Self::leading(bytes)))),
                    _ => Self::load_words(from, bytes),
                }
            }

            fn splat<T>(value: T) -> V {
                match T::DTYPE {
                    F32 => on!(_mm256_set1_ps(value)),
                    F64 => on!(_mm256_set1_pd(value)),
                    _ => on!(_mm256_set1_epi32(value)),
                }
            }
            fn add<T>(a: V, b: V) -> V {
                match T::DTYPE {
                    F32 => on!(_mm256_add_ps(a, b)),
                    F64 => on!(_mm256_add_pd(a, b)),
                    _ => _mm256_add_epi32(a, b),
                }
            }
            fn mul<T>(a: V, b: V) -> V {
                match T::DTYPE {
                    F32 => on!(_mm256_mul_ps(a, b)),
                    F64 => on!(_mm256_mul_pd(a, b)),
                    _ => _mm256_mullo_epi32(a, b),
                }
            }
            fn mul_add<T>(sum: V, a: V, b: V) -> V {
                match T::DTYPE {
                    F32 => on!(_mm256_fmadd_ps(a, b, sum)),
                    F64 => on!(_mm256_fmadd_pd(a, b, sum)),
                    _ => _mm256_add_epi32(sum, _mm256_mullo_epi32(a, b)),
                }
            }
            fn mul_add_in_place<T>(sum: V, a: V, b: V) -> V {
                fused::<T>(sum, a, b)
            }
            // The maximum is its second operand if that is NaN.
            fn relu<T>(v: V) -> V {
                match T::DTYPE {
                    F32 => on!(_mm256_max_ps(Self::zero(), v)),
                    F64 => on!(_mm256_max_pd(Self::zero(), v)),
                    _ => _mm256_max_epi32(Self::zero(), v),
                }
            }
            fn totals<T>(four: [V; 4]) -> V {
                let [a, b, c, d] = four;
                let (ab, cd) = if T::DTYPE == F64 {
                    let ab = Self::add::<T>(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
                    (ab, Self::add::<T>(_mm256_unpacklo_epi64(c, d), _mm256_unpackhi_epi64(c, d)))
                } else {
                    let ab = Self::add::<T>(_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                    let cd = Self::add::<T>(_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
                    (Self::add::<T>(_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd)), Self::zero())
                };
                Self::add::<T>(_mm256_permute2x128_si256::<0x20>(ab, cd), _mm256_permute2x128_si256::<0x31>(ab, cd))
            }
            fn dot_pairs(sum: V, a: V, b: V) -> V {
                _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
            }
            fn i32_to_f32(v: V) -> V {
                on!(_mm256_cvtepi32_ps(v))
            }
            fn div(a: V, b: V) -> V {
                on!(_mm256_div_ps(a, b))
            }
            fn if_negative(test: V, then: V, otherwise: V) -> V {
                let negative = _mm256_cmp_ps::<_CMP_LT_OQ>(_mm256_castsi256_ps(test), _mm256_setzero_ps());
                on!(_mm256_blendv_ps(otherwise, then, negative))
            }

            fn and(a: V, b: V) -> V {
                _mm256_and_si256(a, b)
            }
            fn xor(a: V, b: V) -> V {
                _mm256_xor_si256(a, b)
            }
            fn shift_left(v: V, bits: u32) -> V {
                _mm256_sllv_epi32(v, Self::splat(bits as i32))
            }

            fn spread<T>(from: *const u8, count: usize) -> V {
                match size_of::<T>() {
                    1 if count == 8 => _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.cast())),
    1 => _mm256_cvtepi8_epi32(Self::load_half(from, count)),
                    _ => on!(_mm256_cvtepi16_epi32(Self::load_half(from, 2 * count))),
                }
            }
            fn widen<T>(from: *const u8, count: usize) -> V {
                match T::DTYPE {
                    F16 => on!(_mm256_cvtph_ps(Self::load_half(from, 2 * count))),
                    Bf16 => Self::shift_left(Self::spread::<T>(from, count), 16),
                    _ => on!(_mm256_cvtepi8_epi16(Self::load_half(from, count))),
                }
            }
            fn narrow<T>(to: *mut u8, v: V, count: usize) {
                let floats = _mm256_castsi256_ps(v);
                let halves = if T::DTYPE == F16 {
                    _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats)
                } else {
                    let odd = Self::and(_mm256_srli_epi32::<16>(v), Self::splat(1));
                    let rounded = _mm256_add_epi32(v, _mm256_add_epi32(odd, Self::splat(0x7fff)));
                    let nan = _mm256_castps_si256(_mm256_cmp_ps::<_CMP_UNORD_Q>(floats, floats));
                    let bits = _mm256_srli_epi32::<16>(_mm256_blendv_epi8(rounded, Self::splat(f32::NAN), nan));
                    _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256::<1>(bits))
                };
                if count == 8 {
                    return _mm_storeu_si128(to.cast(), halves);
                }
                let halves: [u16; 8] = transmute_copy(&halves);
                // Two stores that may overlap cover any count.
                let both = |size: usize| {
                    to.copy_from_nonoverlapping(halves.as_ptr().cast(), 2 * size);
                    to.add(2 * (count - size)).copy_from_nonoverlapping(halves[count - size..].as_ptr().cast(), 2 * size);
                };
                match count {
                    4.. => both(4),
                    2.. => both(2),
                    _ => both(1),
                }
            }
            fn transpose<T>(square: &mut [V; 16]) {
                // First the squares inside each 128 bits, which leaves a 2 x 2 square of those in every `side`th vector.
                let side = 16 / size_of::<T>();
                for rows in square[..2 * side].chunks_exact_mut(side) {
                    if let [a, b, c, d] = rows {
                        let (ab, cd) = (_mm256_unpacklo_epi32(*a, *b), _mm256_unpacklo_epi32(*c, *d));
                        let (ba, dc) = (_mm256_unpackhi_epi32(*a, *b), _mm256_unpackhi_epi32(*c, *d));
                        (*a, *b) = (_mm256_unpacklo_epi64(ab, cd), _mm256_unpackhi_epi64(ab, cd));
                        (*c, *d) = (_mm256_unpacklo_epi64(ba, dc), _mm256_unpackhi_epi64(ba, dc));
                    } else if let [a, b] = rows {
                        (*a, *b) = (_mm256_unpacklo_epi64(*a, *b), _mm256_unpackhi_epi64(*a, *b));
                    }
                }
                for i in 0..side {
                    let (a, b) = (square[i], square[i + side]);
                    square[i] = _mm256_permute2x128_si256::<0x20>(a, b);
                    square[i + side] = _mm256_permute2x128_si256::<0x31>(a, b);
                }
            }
        }
}
