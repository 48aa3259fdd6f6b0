//! 512-bit vectors, whose masks make a partial load or store as cheap as a whole one.

use std::{arch::x86_64::*, mem::transmute_copy};

use polygemm_core::DType::{Bf16, F16, F32, F64};

use super::Isa;

pub(crate) struct Avx512;

type V = __m512i;

impl Avx512 {
    operations! {
        fn leading(count: usize) -> u64 {
            _bzhi_u64(!0, count as u32)
        }
        fn load_half(from: *const u8, bytes: usize) -> __m256i {
            _mm256_maskz_loadu_epi8(Self::leading(bytes) as u32, from.cast())
        }
    }
}

impl Isa for Avx512 {
    type V = V;

    operations! {
        fn load(from: *const u8) -> V {
            _mm512_loadu_si512(from.cast())
        }
        fn store(to: *mut u8, v: V) {
            _mm512_storeu_si512(to.cast(), v)
        }
        fn load_bytes(from: *const u8, bytes: usize) -> V {
            _mm512_maskz_loadu_epi8(Self::leading(bytes), from.cast())
        }
        fn load_words(from: *const u8, bytes: usize) -> V {
            _mm512_maskz_loadu_epi32(Self::leading(bytes / 4) as u16, from.cast())
        }
        fn store_words(to: *mut u8, v: V, bytes: usize) {
            _mm512_mask_storeu_epi32(to.cast(), Self::leading(bytes / 4) as u16, v)
        }
        fn load_short(from: *const u8, bytes: usize, most: usize) -> V {
            let mask = Self::leading(bytes / 4) as u8;
            match most {
                16 => _mm512_zextsi128_si512(_mm_maskz_loadu_epi32(mask, from.cast())),
                32 => _mm512_zextsi256_si512(_mm256_maskz_loadu_epi32(mask, from.cast())),
                _ => Self::load_words(from, bytes),
            }
        }
        fn store_short(to: *mut u8, v: V, bytes: usize, most: usize) {
            let mask = Self::leading(bytes / 4) as u8;
            match most {
                16 => _mm_mask_storeu_epi32(to.cast(), mask, _mm512_castsi512_si128(v)),
                32 => _mm256_mask_storeu_epi32(to.cast(), mask, _mm512_castsi512_si256(v)),
                _ => Self::store_words(to, v, bytes),
            }
        }

        fn splat<T>(value: T) -> V {
            match T::DTYPE {
                F32 => on!(_mm512_set1_ps(value)),
                F64 => on!(_mm512_set1_pd(value)),
                _ => on!(_mm512_set1_epi32(value)),
            }
        }
        fn add<T>(a: V, b: V) -> V {
            match T::DTYPE {
                F32 => on!(_mm512_add_ps(a, b)),
                F64 => on!(_mm512_add_pd(a, b)),
                _ => _mm512_add_epi32(a, b),
            }
        }
        fn mul<T>(a: V, b: V) -> V {
            match T::DTYPE {
                F32 => on!(_mm512_mul_ps(a, b)),
                F64 => on!(_mm512_mul_pd(a, b)),
                _ => _mm512_mullo_epi32(a, b),
            }
        }
        fn mul_add<T>(sum: V, a: V, b: V) -> V {
            match T::DTYPE {
                F32 => on!(_mm512_fmadd_ps(a, b, sum)),
                F64 => on!(_mm512_fmadd_pd(a, b, sum)),
                _ => _mm512_add_epi32(sum, _mm512_mullo_epi32(a, b)),
            }
        }
        // The maximum is its second operand if that is NaN.
        fn relu<T>(v: V) -> V {
            match T::DTYPE {
                F32 => on!(_mm512_max_ps(Self::zero(), v)),
                F64 => on!(_mm512_max_pd(Self::zero(), v)),
                _ => _mm512_max_epi32(Self::zero(), v),
            }
        }
        fn totals<T>(four: [V; 4]) -> V {
            let [a, b, c, d] = four;
            if T::DTYPE == F64 {
                let ab = Self::add::<T>(_mm512_unpacklo_epi64(a, b), _mm512_unpackhi_epi64(a, b));
                let cd = Self::add::<T>(_mm512_unpacklo_epi64(c, d), _mm512_unpackhi_epi64(c, d));
                let v = Self::add::<T>(_mm512_shuffle_i32x4::<0x44>(ab, cd), _mm512_shuffle_i32x4::<0xee>(ab, cd));
                return Self::add::<T>(_mm512_shuffle_i32x4::<0x88>(v, v), _mm512_shuffle_i32x4::<0xdd>(v, v));
            }
            let ab = Self::add::<T>(_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let cd = Self::add::<T>(_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            let v = Self::add::<T>(_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
            let v = Self::add::<T>(v, _mm512_shuffle_i32x4::<0x4e>(v, v));
            Self::add::<T>(v, _mm512_shuffle_i32x4::<0xb1>(v, v))
        }
        fn dot_pairs(sum: V, a: V, b: V) -> V {
            _mm512_add_epi32(sum, _mm512_madd_epi16(a, b))
        }
        fn i32_to_f32(v: V) -> V {
            on!(_mm512_cvtepi32_ps(v))
        }
        fn div(a: V, b: V) -> V {
            on!(_mm512_div_ps(a, b))
        }
        fn if_negative(test: V, then: V, otherwise: V) -> V {
            let negative = _mm512_cmp_ps_mask::<_CMP_LT_OQ>(_mm512_castsi512_ps(test), _mm512_setzero_ps());
            _mm512_mask_blend_epi32(negative, otherwise, then)
        }

        fn and(a: V, b: V) -> V {
            _mm512_and_si512(a, b)
        }
        fn xor(a: V, b: V) -> V {
            _mm512_xor_si512(a, b)
        }
        fn shift_left(v: V, bits: u32) -> V {
            _mm512_sllv_epi32(v, Self::splat(bits as i32))
        }

        fn spread<T>(from: *const u8, count: usize) -> V {
            match size_of::<T>() {
                1 => _mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(Self::leading(count) as u16, from.cast())),
                _ => _mm512_cvtepi16_epi32(Self::load_half(from, 2 * count)),
            }
        }
        fn widen<T>(from: *const u8, count: usize) -> V {
            match T::DTYPE {
                F16 => on!(_mm512_cvtph_ps(Self::load_half(from, 2 * count))),
                Bf16 => Self::shift_left(Self::spread::<T>(from, count), 16),
                _ => _mm512_cvtepi8_epi16(Self::load_half(from, count)),
            }
        }
        fn narrow<T>(to: *mut u8, v: V, count: usize) {
            let floats = _mm512_castsi512_ps(v);
            let halves = if T::DTYPE == F16 {
                _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(floats)
            } else {
                let odd = Self::and(_mm512_srli_epi32::<16>(v), Self::splat(1));
                let rounded = _mm512_add_epi32(v, _mm512_add_epi32(odd, Self::splat(0x7fff)));
                let nan = _mm512_cmp_ps_mask::<_CMP_UNORD_Q>(floats, floats);
                let bits = _mm512_mask_mov_epi32(rounded, nan, Self::splat(f32::NAN));
                _mm512_cvtepi32_epi16(_mm512_srli_epi32::<16>(bits))
            };
            _mm256_mask_storeu_epi16(to.cast(), Self::leading(count) as u16, halves)
        }
        fn transpose<T>(square: &mut [V; 16]) {
            // First the squares inside each 128 bits, which leaves a 4 x 4 square of those in every `side`th vector.
            let side = 16 / size_of::<T>();
            for rows in square[..4 * side].chunks_exact_mut(side) {
                if let [a, b, c, d] = rows {
                    let (ab, cd) = (_mm512_unpacklo_epi32(*a, *b), _mm512_unpacklo_epi32(*c, *d));
                    let (ba, dc) = (_mm512_unpackhi_epi32(*a, *b), _mm512_unpackhi_epi32(*c, *d));
                    (*a, *b) = (_mm512_unpacklo_epi64(ab, cd), _mm512_unpackhi_epi64(ab, cd));
                    (*c, *d) = (_mm512_unpacklo_epi64(ba, dc), _mm512_unpackhi_epi64(ba, dc));
                } else if let [a, b] = rows {
                    (*a, *b) = (_mm512_unpacklo_epi64(*a, *b), _mm512_unpackhi_epi64(*a, *b));
                }
            }
            for i in 0..side {
                let (a, b, c, d) = (square[i], square[i + side], square[i + 2 * side], square[i + 3 * side]);
                let (ab, cd) = (_mm512_shuffle_i32x4::<0x88>(a, b), _mm512_shuffle_i32x4::<0x88>(c, d));
                let (ba, dc) = (_mm512_shuffle_i32x4::<0xdd>(a, b), _mm512_shuffle_i32x4::<0xdd>(c, d));
                square[i] = _mm512_shuffle_i32x4::<0x88>(ab, cd);
                square[i + side] = _mm512_shuffle_i32x4::<0x88>(ba, dc);
                square[i + 2 * side] = _mm512_shuffle_i32x4::<0xdd>(ab, cd);
                square[i + 3 * side] = _mm512_shuffle_i32x4::<0xdd>(ba, dc);
            }
        }
    }
}
