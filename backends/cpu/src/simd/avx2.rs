//! 256-bit vectors with FMA and F16C.

use std::{arch::x86_64::*, mem::transmute_copy};

use polygemm_core::DType::{Bf16, F16, F32, F64};

use super::{Isa, padded, store_leading};

pub(crate) struct Avx2;

type V = __m256i;

impl Avx2 {
    operations! {
        fn leading(bytes: usize) -> V {
            _mm256_cmpgt_epi32(Self::splat(bytes as i32), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28))
        }
    }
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
            transmute_copy(&padded::<32>(from, bytes))
        }
        fn load_words(from: *const u8, bytes: usize) -> V {
            _mm256_maskload_epi32(from.cast(), Self::leading(bytes))
        }
        // A masked store takes tens of cycles on AMD processors before Zen 4.
        fn store_words(to: *mut u8, v: V, bytes: usize) {
            match bytes {
                32 => Self::store(to, v),
                16 => _mm_storeu_si128(to.cast(), _mm256_castsi256_si128(v)),
                _ => _mm256_maskstore_epi32(to.cast(), Self::leading(bytes), v),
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
        // The maximum is its second operand if that is NaN.
        fn relu<T>(v: V) -> V {
            match T::DTYPE {
                F32 => on!(_mm256_max_ps(Self::zero(), v)),
                F64 => on!(_mm256_max_pd(Self::zero(), v)),
                _ => _mm256_max_epi32(Self::zero(), v),
            }
        }
        fn total<T>(v: V) -> T {
            let v = Self::add::<T>(v, _mm256_permute2x128_si256::<1>(v, v));
            let v = Self::add::<T>(v, _mm256_shuffle_epi32::<0x4e>(v));
            transmute_copy(&if T::DTYPE == F64 { v } else { Self::add::<T>(v, _mm256_shuffle_epi32::<0xb1>(v)) })
        }
        fn dot_pairs(sum: V, a: V, b: V) -> V {
            _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
        }
        fn i32_to_f32(v: V) -> V {
            on!(_mm256_cvtepi32_ps(v))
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
                1 => _mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64::from_ne_bytes(padded(from, count)))),
                _ => on!(_mm256_cvtepi16_epi32(padded::<16>(from, 2 * count))),
            }
        }
        fn widen<T>(from: *const u8, count: usize) -> V {
            match T::DTYPE {
                F16 => on!(_mm256_cvtph_ps(padded::<16>(from, 2 * count))),
                Bf16 => Self::shift_left(Self::spread::<T>(from, count), 16),
                _ => on!(_mm256_cvtepi8_epi16(padded::<16>(from, count))),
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
            store_leading(to, halves, 2 * count)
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
