#![allow(unsafe_code, reason = "SIMD intrinsics")]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use super::{LANES, Simd, index_mask};

/// NEON. `DOT` adds the byte dot product of Armv8.2 and later.
#[derive(Debug, Clone, Copy)]
pub struct Neon<const DOT: bool>(());

impl<const DOT: bool> Neon<DOT> {
    pub fn detect() -> Option<Self> {
        let present = is_aarch64_feature_detected!("neon") && (!DOT || is_aarch64_feature_detected!("dotprod"));
        present.then_some(Self(()))
    }
}

type F = [float32x4_t; 4];
type W = [uint32x4_t; 4];

impl<const DOT: bool> Simd for Neon<DOT> {
    type F = F;
    type W = W;

    const ROOMY: bool = false;
    const NARROW_SUMS: bool = !DOT;
    const SIGNED_BYTES: bool = true;

    #[inline(always)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[inline(never)]
        #[target_feature(enable = "neon")]
        fn call<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        #[inline(never)]
        #[target_feature(enable = "neon,dotprod")]
        fn call_with_dot<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        // SAFETY: `detect` found these features.
        unsafe { if DOT { call_with_dot(kernel) } else { call(kernel) } }
    }

    #[inline(always)]
    fn to_array(self, a: F) -> [f32; LANES] {
        // SAFETY: both are 16 floats.
        unsafe { std::mem::transmute(a) }
    }

    by_register! { [0, 1, 2, 3]
        fn splat(value: f32) -> F = |_i| vdupq_n_f32(value);
        fn load(values: &[f32; 16]) -> F = |i| vld1q_f32(values.as_ptr().add(4 * i));
        fn load_halves(bytes: &[u8; 32]) -> F = |i| widen_halves(vld1_u8(bytes.as_ptr().add(8 * i)));
        fn load_signed_bytes(bytes: &[u8; 16]) -> F = |i| {
            let eight = vmovl_s8(vld1_s8(bytes.as_ptr().add(i / 2 * 8).cast()));
            vcvtq_f32_s32(if i.is_multiple_of(2) { vmovl_s16(vget_low_s16(eight)) } else { vmovl_high_s16(eight) })
        };
        fn add(a: F, b: F) -> F = |i| vaddq_f32(a[i], b[i]);
        fn sub(a: F, b: F) -> F = |i| vsubq_f32(a[i], b[i]);
        fn mul(a: F, b: F) -> F = |i| vmulq_f32(a[i], b[i]);
        fn div(a: F, b: F) -> F = |i| vdivq_f32(a[i], b[i]);
        fn mul_add(a: F, b: F, c: F) -> F = |i| vfmaq_f32(c[i], a[i], b[i]);
        fn max(a: F, b: F) -> F = |i| vmaxq_f32(a[i], b[i]);
        fn min(a: F, b: F) -> F = |i| vminq_f32(a[i], b[i]);
        fn low_bits_to_exponent(a: F) -> F = |i| vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(a[i])));

        fn splat_word(value: u32) -> W = |_i| vdupq_n_u32(value);
        fn load_words(bytes: &[u8; 64]) -> W = |i| vreinterpretq_u32_u8(vld1q_u8(bytes.as_ptr().add(16 * i)));
        fn load_shorts(bytes: &[u8; 32]) -> W = |i| vmovl_u16(vreinterpret_u16_u8(vld1_u8(bytes.as_ptr().add(8 * i))));
        fn bits_to_floats(a: W) -> F = |i| vreinterpretq_f32_u32(a[i]);
        fn to_floats(a: W) -> F = |i| vcvtq_f32_s32(vreinterpretq_s32_u32(a[i]));
        fn add_words(a: W, b: W) -> W = |i| vaddq_u32(a[i], b[i]);
        fn sub_words(a: W, b: W) -> W = |i| vsubq_u32(a[i], b[i]);
        fn and(a: W, b: W) -> W = |i| vandq_u32(a[i], b[i]);
        fn or(a: W, b: W) -> W = |i| vorrq_u32(a[i], b[i]);
        fn xor(a: W, b: W) -> W = |i| veorq_u32(a[i], b[i]);
        fn shift_left(a: W, bits: u32) -> W = |i| vshlq_u32(a[i], vdupq_n_s32(bits.cast_signed()));
        fn shift_right(a: W, bits: u32) -> W = |i| vshlq_u32(a[i], vdupq_n_s32(-bits.cast_signed()));
        fn look_up(a: W, table: &[u8; 16]) -> W =
            |i| vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.as_ptr()), vreinterpretq_u8_u32(a[i])));
        fn gather(a: W, table: &[u32]) -> W = |i| {
            // NEON has no gather, so the indices move to general registers, two at a time.
            let pairs = vreinterpretq_u64_u32(a[i]);
            let (low, high, mask) = (vgetq_lane_u64::<0>(pairs), vgetq_lane_u64::<1>(pairs), index_mask(table));
            let words = vld1q_dup_u32(&table[(low as u32 & mask) as usize]);
            let words = vld1q_lane_u32::<1>(&table[((low >> 32) as u32 & mask) as usize], words);
            let words = vld1q_lane_u32::<2>(&table[(high as u32 & mask) as usize], words);
            vld1q_lane_u32::<3>(&table[((high >> 32) as u32 & mask) as usize], words)
        };
        fn dot(sums: W, weights: W, input: i32, _full: bool) -> W = |i| {
            let (weights, input) = (vreinterpretq_s8_u32(weights[i]), vreinterpretq_s8_s32(vdupq_n_s32(input)));
            if DOT {
                signed_dot(sums[i], weights, input)
            } else {
                let low = vmull_s8(vget_low_s8(weights), vget_low_s8(input));
                let pairs = vpaddq_s16(low, vmull_high_s8(weights, input));
                vreinterpretq_u32_s16(vaddq_s16(vreinterpretq_s16_u32(sums[i]), pairs))
            }
        };
        fn widen(sums: W) -> W =
            |i| if DOT { sums[i] } else { vreinterpretq_u32_s32(vpaddlq_s16(vreinterpretq_s16_u32(sums[i]))) };
    }
}

/// `vdotq_s32`, which is not stable yet.
#[inline]
#[target_feature(enable = "neon,dotprod")]
fn signed_dot(mut sums: uint32x4_t, a: int8x16_t, b: int8x16_t) -> uint32x4_t {
    // SAFETY: it touches only these registers, and this function requires the feature.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack),
        );
    }
    sums
}

/// `vcvt_f32_f16`, without the half-precision arithmetic that the intrinsics' types ask for.
#[inline(always)]
fn widen_halves(halves: uint8x8_t) -> float32x4_t {
    let floats;
    // SAFETY: it touches only these registers, and every 64-bit Arm processor has it.
    unsafe { asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)) };
    floats
}
