#![allow(unsafe_code, reason = "SIMD intrinsics")]

use std::arch::x86_64::*;

use super::{LANES, Simd, index_mask};

/// AVX-512 with VNNI: Ice Lake, Zen 4 and later.
#[derive(Debug, Clone, Copy)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        present.then_some(Self(()))
    }
}

type F = [__m512; 1];
type W = [__m512i; 1];

impl Simd for Avx512 {
    type F = F;
    type W = W;

    const ROOMY: bool = true;
    const NARROW_SUMS: bool = false;
    const SIGNED_BYTES: bool = false;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
        fn call<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { call(kernel) }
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

    #[inline(always)]
    fn widen(self, sums: W) -> W {
        sums
    }

    by_register! { [0]
        fn splat(value: f32) -> F = |_i| _mm512_set1_ps(value);
        fn load(values: &[f32; 16]) -> F = |_i| _mm512_loadu_ps(values.as_ptr());
        fn load_halves(bytes: &[u8; 32]) -> F = |_i| _mm512_cvtph_ps(_mm256_loadu_si256(bytes.as_ptr().cast()));
        fn load_signed_bytes(bytes: &[u8; 16]) -> F =
            |_i| _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(bytes.as_ptr().cast())));
        fn add(a: F, b: F) -> F = |i| _mm512_add_ps(a[i], b[i]);
        fn sub(a: F, b: F) -> F = |i| _mm512_sub_ps(a[i], b[i]);
        fn mul(a: F, b: F) -> F = |i| _mm512_mul_ps(a[i], b[i]);
        fn div(a: F, b: F) -> F = |i| _mm512_div_ps(a[i], b[i]);
        fn mul_add(a: F, b: F, c: F) -> F = |i| _mm512_fmadd_ps(a[i], b[i], c[i]);
        fn max(a: F, b: F) -> F = |i| _mm512_max_ps(a[i], b[i]);
        fn min(a: F, b: F) -> F = |i| _mm512_min_ps(a[i], b[i]);
        fn low_bits_to_exponent(a: F) -> F =
            |i| _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(a[i])));

        fn splat_word(value: u32) -> W = |_i| _mm512_set1_epi32(value.cast_signed());
        fn load_words(bytes: &[u8; 64]) -> W = |_i| _mm512_loadu_si512(bytes.as_ptr().cast());
        fn load_shorts(bytes: &[u8; 32]) -> W = |_i| _mm512_cvtepu16_epi32(_mm256_loadu_si256(bytes.as_ptr().cast()));
        fn bits_to_floats(a: W) -> F = |i| _mm512_castsi512_ps(a[i]);
        fn to_floats(a: W) -> F = |i| _mm512_cvtepi32_ps(a[i]);
        fn add_words(a: W, b: W) -> W = |i| _mm512_add_epi32(a[i], b[i]);
        fn sub_words(a: W, b: W) -> W = |i| _mm512_sub_epi32(a[i], b[i]);
        fn and(a: W, b: W) -> W = |i| _mm512_and_si512(a[i], b[i]);
        fn or(a: W, b: W) -> W = |i| _mm512_or_si512(a[i], b[i]);
        fn xor(a: W, b: W) -> W = |i| _mm512_xor_si512(a[i], b[i]);
        fn shift_left(a: W, bits: u32) -> W = |i| _mm512_sllv_epi32(a[i], _mm512_set1_epi32(bits.cast_signed()));
        fn shift_right(a: W, bits: u32) -> W = |i| _mm512_srlv_epi32(a[i], _mm512_set1_epi32(bits.cast_signed()));
        fn look_up(a: W, table: &[u8; 16]) -> W =
            |i| _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128(table.as_ptr().cast())), a[i]);
        fn gather(a: W, table: &[u32]) -> W = |i| {
            let indices = _mm512_and_si512(a[i], _mm512_set1_epi32(index_mask(table).cast_signed()));
            _mm512_i32gather_epi32::<4>(indices, table.as_ptr().cast())
        };
        fn dot(sums: W, weights: W, input: i32, _full: bool) -> W =
            |i| _mm512_dpbusd_epi32(sums[i], weights[i], _mm512_set1_epi32(input));
    }
}
