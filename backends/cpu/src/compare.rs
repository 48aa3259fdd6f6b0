//! Comparing a key with many tags at once, in code that is compiled with and without AVX2.

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::*;

/// Work that compares keys.
pub(crate) trait Comparing {
    type Output;

    /// Does it. An implementation is always inlined, so that it takes on the caller's instructions.
    fn run<const AVX2: bool>(self, compare: Compare<AVX2>) -> Self::Output;
}

/// The comparisons. One with `AVX2` exists only where the processor has that.
#[derive(Clone, Copy)]
pub(crate) struct Compare<const AVX2: bool>(());

/// Does some work with the best instructions that the processor has.
#[inline]
pub(crate) fn run<W: Comparing>(work: W) -> W::Output {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("bmi1") && is_x86_feature_detected!("bmi2") {
        #[target_feature(enable = "avx2,bmi1,bmi2")]
        fn with_avx2<W: Comparing>(work: W) -> W::Output {
            work.run(Compare::<true>(()))
        }
        // SAFETY: the processor has the features.
        return unsafe { with_avx2(work) };
    }
    work.run(Compare::<false>(()))
}

impl<const AVX2: bool> Compare<AVX2> {
    /// A bit for each byte that equals `byte`.
    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn bytes(self, bytes: [u8; 32], byte: u8) -> u32 {
        #[cfg(target_arch = "x86_64")]
        if AVX2 {
            // SAFETY: see the type.
            return unsafe {
                _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytemuck::cast(bytes), _mm256_set1_epi8(byte as i8)))
            } as u32;
        }
        wide::u8x32::from_array(bytes).simd_eq(wide::u8x32::splat(byte)).to_bitmask()
    }

    /// Calls `visit` with the index of each flag that is 1, in order. The flags are a multiple of 32.
    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn for_ones(self, flags: &[u8], mut visit: impl FnMut(usize)) {
        for (run, start) in flags.as_chunks().0.iter().zip((0..).step_by(32)) {
            let mut bits = self.bytes(*run, 1);
            while bits != 0 {
                visit(start + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
        }
    }

    /// A bit for each of up to 32 tags that equals `key`.
    #[cfg_attr(optimised, inline(always))]
    pub(crate) fn tags<const COUNT: usize>(self, tags: &[i64; COUNT], key: i64) -> u32 {
        #[cfg(target_arch = "x86_64")]
        if AVX2 && COUNT.is_multiple_of(8) {
            // SAFETY: see the type.
            return unsafe {
                let (key, mut eights) = (_mm256_set1_epi64x(key), [_mm256_setzero_si256(); 4]);
                for (eight, tags) in eights.iter_mut().zip(tags.as_chunks::<8>().0) {
                    let [low, high]: [__m256i; 2] = bytemuck::cast(*tags);
                    *eight = _mm256_packs_epi32(_mm256_cmpeq_epi64(low, key), _mm256_cmpeq_epi64(high, key));
                }
                // Packing keeps to a vector's halves, so pairs of tags come out in turns from each half.
                if COUNT == 8 {
                    return _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_permute4x64_epi64::<0xd8>(eights[0]))) as u32;
                }
                let bytes = _mm256_packs_epi16(
                    _mm256_packs_epi32(eights[0], eights[1]),
                    _mm256_packs_epi32(eights[2], eights[3]),
                );
                let (low, high) = (_mm256_castsi256_si128(bytes), _mm256_extracti128_si256::<1>(bytes));
                _mm256_movemask_epi8(_mm256_set_m128i(_mm_unpackhi_epi16(low, high), _mm_unpacklo_epi16(low, high)))
            } as u32;
        }
        tags.iter().enumerate().fold(0, |bits, (way, &tag)| bits | u32::from(tag == key) << way)
    }
}
