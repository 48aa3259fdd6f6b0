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
    #[inline(always)]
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

    /// A bit for each tag that equals `key`.
    #[inline(always)]
    pub(crate) fn tags(self, tags: [i64; 8], key: i64) -> u32 {
        #[cfg(target_arch = "x86_64")]
        if AVX2 {
            // SAFETY: see the type.
            return unsafe {
                let ([low, high], key): ([__m256i; 2], _) = (bytemuck::cast(tags), _mm256_set1_epi64x(key));
                let low = _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(low, key)));
                low | _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(high, key))) << 4
            } as u32;
        }
        tags.iter().enumerate().fold(0, |bits, (way, &tag)| bits | u32::from(tag == key) << way)
    }
}
