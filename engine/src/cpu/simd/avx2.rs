#![allow(unsafe_code, reason = "SIMD intrinsics")]

use std::arch::x86_64::*;

use super::{LANES, Simd, index_mask};

/// AVX2 with FMA and F16C: Haswell, Zen and later. `VNNI` adds the byte dot product of Alder Lake and later.
#[derive(Debug, Clone, Copy)]
pub struct Avx2<const VNNI: bool>(());

impl<const VNNI: bool> Avx2<VNNI> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
            && (!VNNI || is_x86_feature_detected!("avxvnni"));
        present.then_some(Self(()))
    }
}

type F = [__m256; 2];
type W = [__m256i; 2];

impl<const VNNI: bool> Simd for Avx2<VNNI> {
    type F = F;
    type W = W;

    const ROOMY: bool = false;
    const NARROW_SUMS: bool = !VNNI;
    const SIGNED_BYTES: bool = !VNNI;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn call<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c,avxvnni")]
        fn call_with_vnni<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { if VNNI { call_with_vnni(kernel) } else { call(kernel) } }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }

    #[inline(always)]
    fn to_array(self, a: F) -> [f32; LANES] {
        // SAFETY: both are 16 floats.
        unsafe { std::mem::transmute(a) }
    }

    by_register! { [0, 1]
        fn splat(value: f32) -> F = |_i| _mm256_set1_ps(value);
        fn load(values: &[f32; 16]) -> F = |i| _mm256_loadu_ps(values.as_ptr().add(8 * i));
        fn load_halves(bytes: &[u8; 32]) -> F = |i| _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().add(16 * i).cast()));
        fn load_signed_bytes(bytes: &[u8; 16]) -> F =
            |i| _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes.as_ptr().add(8 * i).cast())));
        fn add(a: F, b: F) -> F = |i| _mm256_add_ps(a[i], b[i]);
        fn sub(a: F, b: F) -> F = |i| _mm256_sub_ps(a[i], b[i]);
        fn mul(a: F, b: F) -> F = |i| _mm256_mul_ps(a[i], b[i]);
        fn div(a: F, b: F) -> F = |i| _mm256_div_ps(a[i], b[i]);
        fn mul_add(a: F, b: F, c: F) -> F = |i| _mm256_fmadd_ps(a[i], b[i], c[i]);
        fn max(a: F, b: F) -> F = |i| _mm256_max_ps(a[i], b[i]);
        fn min(a: F, b: F) -> F = |i| _mm256_min_ps(a[i], b[i]);
        fn low_bits_to_exponent(a: F) -> F =
            |i| _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a[i])));

        fn splat_word(value: u32) -> W = |_i| _mm256_set1_epi32(value.cast_signed());
        fn load_words(bytes: &[u8; 64]) -> W = |i| _mm256_loadu_si256(bytes.as_ptr().add(32 * i).cast());
        fn load_shorts(bytes: &[u8; 32]) -> W =
            |i| _mm256_cvtepu16_epi32(_mm_loadu_si128(bytes.as_ptr().add(16 * i).cast()));
        fn bits_to_floats(a: W) -> F = |i| _mm256_castsi256_ps(a[i]);
        fn to_floats(a: W) -> F = |i| _mm256_cvtepi32_ps(a[i]);
        fn add_words(a: W, b: W) -> W = |i| _mm256_add_epi32(a[i], b[i]);
        fn sub_words(a: W, b: W) -> W = |i| _mm256_sub_epi32(a[i], b[i]);
        fn and(a: W, b: W) -> W = |i| _mm256_and_si256(a[i], b[i]);
        fn or(a: W, b: W) -> W = |i| _mm256_or_si256(a[i], b[i]);
        fn xor(a: W, b: W) -> W = |i| _mm256_xor_si256(a[i], b[i]);
        fn shift_left(a: W, bits: u32) -> W = |i| _mm256_sllv_epi32(a[i], _mm256_set1_epi32(bits.cast_signed()));
        fn shift_right(a: W, bits: u32) -> W = |i| _mm256_srlv_epi32(a[i], _mm256_set1_epi32(bits.cast_signed()));
        fn look_up(a: W, table: &[u8; 16]) -> W =
            |i| _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast())), a[i]);
        fn gather(a: W, table: &[u32]) -> W = |i| {
            let indices = _mm256_and_si256(a[i], _mm256_set1_epi32(index_mask(table).cast_signed()));
            if VNNI {
                _mm256_i32gather_epi32::<4>(table.as_ptr().cast(), indices)
            } else {
                // Older processors, such as Zen 3, take longer to gather than to make eight loads.
                let [a, b, c, d]: [u64; 4] = std::mem::transmute(indices);
                let low = u64::from(u32::MAX);
                let at = [a & low, a >> 32, b & low, b >> 32, c & low, c >> 32, d & low, d >> 32];
                let entry = |lane: usize| table.as_ptr().add(at[lane] as usize).read().cast_signed();
                _mm256_setr_epi32(entry(0), entry(1), entry(2), entry(3), entry(4), entry(5), entry(6), entry(7))
            }
        };
        fn dot(sums: W, weights: W, input: i32, full: bool) -> W = |i| {
            let (weights, input) = (weights[i], _mm256_set1_epi32(input));
            if VNNI {
                _mm256_dpbusd_avx_epi32(sums[i], weights, input)
            } else if full {
                // Two products of 255 and 127 overflow 16 bits, so the weight's sign moves to the input.
                let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(input, weights));
                _mm256_add_epi16(sums[i], pairs)
            } else {
                _mm256_add_epi16(sums[i], _mm256_maddubs_epi16(weights, input))
            }
        };
        fn widen(sums: W) -> W = |i| if VNNI { sums[i] } else { _mm256_madd_epi16(sums[i], _mm256_set1_epi16(1)) };
    }
}
