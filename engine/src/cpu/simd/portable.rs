use half::f16;

use super::{LANES, Simd, index_mask};

/// Plain arrays, for any processor.
#[derive(Debug, Clone, Copy)]
pub struct Portable;

type F = [f32; LANES];
type W = [u32; LANES];

impl Simd for Portable {
    type F = F;
    type W = W;

    const ROOMY: bool = false;
    const NARROW_SUMS: bool = false;
    const SIGNED_BYTES: bool = false;

    #[inline(never)]
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn to_array(self, a: F) -> F {
        a
    }

    fn load_halves(self, bytes: &[u8; 32]) -> F {
        std::array::from_fn(|i| f16::from_le_bytes(bytes.as_chunks().0[i]).to_f32_const())
    }

    #[inline(never)]
    fn look_up(self, a: W, table: &[u8; 16]) -> W {
        a.map(|word| u32::from_le_bytes(word.to_le_bytes().map(|index| table[usize::from(index % 16)])))
    }

    #[inline(never)]
    fn gather(self, a: W, table: &[u32]) -> W {
        let mask = index_mask(table);
        a.map(|index| table[(index & mask) as usize])
    }

    // Inlined, its 64 products a call would make this the largest and slowest-compiling code in the crate.
    #[inline(never)]
    fn dot(self, mut sums: W, weights: W, input: i32, _full: bool) -> W {
        for (byte, input) in input.to_le_bytes().into_iter().enumerate() {
            for (sum, weights) in sums.iter_mut().zip(weights) {
                let product = i16::from((weights >> (8 * byte)) as u8) * i16::from(input.cast_signed());
                *sum = sum.wrapping_add_signed(product.into());
            }
        }
        sums
    }

    fn widen(self, sums: W) -> W {
        sums
    }

    by_register! { lanes
        fn splat(value: f32) -> F = |_i| value;
        fn load(values: &[f32; 16]) -> F = |i| values[i];
        fn load_signed_bytes(bytes: &[u8; 16]) -> F = |i| bytes[i].cast_signed().into();
        fn add(a: F, b: F) -> F = |i| a[i] + b[i];
        fn sub(a: F, b: F) -> F = |i| a[i] - b[i];
        fn mul(a: F, b: F) -> F = |i| a[i] * b[i];
        fn div(a: F, b: F) -> F = |i| a[i] / b[i];
        fn mul_add(a: F, b: F, c: F) -> F = |i| a[i] * b[i] + c[i];
        fn max(a: F, b: F) -> F = |i| if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: F, b: F) -> F = |i| if a[i] < b[i] { a[i] } else { b[i] };
        fn low_bits_to_exponent(a: F) -> F = |i| f32::from_bits(a[i].to_bits() << 23);

        fn splat_word(value: u32) -> W = |_i| value;
        fn load_words(bytes: &[u8; 64]) -> W = |i| u32::from_le_bytes(bytes.as_chunks().0[i]);
        fn load_shorts(bytes: &[u8; 32]) -> W = |i| u16::from_le_bytes(bytes.as_chunks().0[i]).into();
        fn bits_to_floats(a: W) -> F = |i| f32::from_bits(a[i]);
        fn to_floats(a: W) -> F = |i| a[i].cast_signed() as f32;
        fn add_words(a: W, b: W) -> W = |i| a[i].wrapping_add(b[i]);
        fn sub_words(a: W, b: W) -> W = |i| a[i].wrapping_sub(b[i]);
        fn and(a: W, b: W) -> W = |i| a[i] & b[i];
        fn or(a: W, b: W) -> W = |i| a[i] | b[i];
        fn xor(a: W, b: W) -> W = |i| a[i] ^ b[i];
        fn shift_left(a: W, bits: u32) -> W = |i| a[i] << bits;
        fn shift_right(a: W, bits: u32) -> W = |i| a[i] >> bits;
    }
}
