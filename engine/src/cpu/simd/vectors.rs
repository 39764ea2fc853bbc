//! Operators over [`Simd`]'s methods, so that kernels read as arithmetic.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use super::{LANES, Simd};

/// 16 `f32`.
#[derive(Clone, Copy)]
pub struct Floats<S: Simd>(S, S::F);

/// 16 `u32`.
#[derive(Clone, Copy)]
pub struct Words<S: Simd>(S, S::W);

macro_rules! operators {
    ($($vector:ident: $trait:ident::$name:ident($right:ty) = |$simd:ident, $a:ident, $b:ident| $body:expr;)*) => {$(
        impl<S: Simd> $trait<$right> for $vector<S> {
            type Output = Self;

            #[inline(always)]
            fn $name(self, $b: $right) -> Self {
                let Self($simd, $a) = self;
                Self($simd, $body)
            }
        }
    )*};
}

operators! {
    Floats: Add::add(Self) = |simd, a, b| simd.add(a, b.1);
    Floats: Sub::sub(Self) = |simd, a, b| simd.sub(a, b.1);
    Floats: Mul::mul(Self) = |simd, a, b| simd.mul(a, b.1);
    Floats: Div::div(Self) = |simd, a, b| simd.div(a, b.1);
    Floats: Add::add(f32) = |simd, a, b| simd.add(a, simd.splat(b));
    Floats: Sub::sub(f32) = |simd, a, b| simd.sub(a, simd.splat(b));
    Floats: Mul::mul(f32) = |simd, a, b| simd.mul(a, simd.splat(b));
    Words: Add::add(Self) = |simd, a, b| simd.add_words(a, b.1);
    Words: Sub::sub(Self) = |simd, a, b| simd.sub_words(a, b.1);
    Words: BitXor::bitxor(Self) = |simd, a, b| simd.xor(a, b.1);
    Words: BitOr::bitor(Self) = |simd, a, b| simd.or(a, b.1);
    Words: BitAnd::bitand(u32) = |simd, a, b| simd.and(a, simd.splat_word(b));
    Words: BitXor::bitxor(u32) = |simd, a, b| simd.xor(a, simd.splat_word(b));
    Words: Shl::shl(usize) = |simd, a, b| simd.shift_left(a, b as u32);
    Words: Shr::shr(usize) = |simd, a, b| simd.shift_right(a, b as u32);
}

/// The start of `values`, which must be long enough.
#[inline(always)]
fn first<T, const N: usize>(values: &[T]) -> &[T; N] {
    values.first_chunk().expect("a whole vector")
}

impl<S: Simd> Floats<S> {
    #[inline(always)]
    pub fn splat(simd: S, value: f32) -> Self {
        Self(simd, simd.splat(value))
    }

    #[inline(always)]
    pub fn load(simd: S, values: &[f32]) -> Self {
        Self(simd, simd.load(first(values)))
    }

    #[inline(always)]
    pub fn load_halves(simd: S, bytes: &[u8]) -> Self {
        Self(simd, simd.load_halves(first(bytes)))
    }

    #[inline(always)]
    pub fn load_signed_bytes(simd: S, bytes: &[u8]) -> Self {
        Self(simd, simd.load_signed_bytes(first(bytes)))
    }

    #[inline(always)]
    pub fn to_array(self) -> [f32; LANES] {
        self.0.to_array(self.1)
    }

    #[inline(always)]
    pub fn store(self, into: &mut [f32]) {
        *into.first_chunk_mut().expect("a whole vector") = self.to_array();
    }

    /// `self * factor + term`
    #[inline(always)]
    pub fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(self.0, self.0.mul_add(self.1, factor.1, term.1))
    }

    /// The larger of each pair of lanes, which is NaN where `other` is.
    #[inline(always)]
    pub fn max(self, other: Self) -> Self {
        Self(self.0, self.0.max(self.1, other.1))
    }

    /// The smaller of each pair of lanes, which is NaN where `other` is.
    #[inline(always)]
    pub fn min(self, other: Self) -> Self {
        Self(self.0, self.0.min(self.1, other.1))
    }

    /// The exponential, to within 3 parts in 10⁷. It is 0 below about -87.7, infinite above about 88.4, and keeps NaN.
    #[inline(always)]
    pub fn exp(self) -> Self {
        /// Adding it rounds to a whole number, and leaves that plus the exponent's bias in the lowest bits.
        const ROUND: f32 = (3 << 22) as f32 + 127.0;
        /// ln 2 in two parts. The first is short, so its multiples are exact.
        const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
        const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

        // eˣ = 2ⁿ eʳ, where n is the whole number nearest x / ln 2.
        let simd = self.0;
        let x = Self(simd, simd.min(simd.splat(89.0), simd.max(simd.splat(-88.0), self.1)));
        let rounded = x.mul_add(Self::splat(simd, std::f32::consts::LOG2_E), Self::splat(simd, ROUND));
        let n = rounded - ROUND;
        let r = n.mul_add(Self::splat(simd, -LN_2[1]), n.mul_add(Self::splat(simd, -LN_2[0]), x));
        let mut series = Self::splat(simd, 1.0 / 5040.0);
        for coefficient in TAYLOR {
            series = series.mul_add(r, Self::splat(simd, coefficient));
        }
        series * Self(simd, simd.low_bits_to_exponent(rounded.1))
    }
}

impl<S: Simd> Words<S> {
    #[inline(always)]
    pub fn zero(simd: S) -> Self {
        Self(simd, simd.splat_word(0))
    }

    #[inline(always)]
    pub fn splat(simd: S, value: u32) -> Self {
        Self(simd, simd.splat_word(value))
    }

    #[inline(always)]
    pub fn load(simd: S, bytes: &[u8]) -> Self {
        Self(simd, simd.load_words(first(bytes)))
    }

    #[inline(always)]
    pub fn load_shorts(simd: S, bytes: &[u8]) -> Self {
        Self(simd, simd.load_shorts(first(bytes)))
    }

    /// See [`Simd::look_up`].
    #[inline(always)]
    pub fn look_up(self, table: &[u8; 16]) -> Self {
        Self(self.0, self.0.look_up(self.1, table))
    }

    /// See [`Simd::gather`].
    #[inline(always)]
    pub fn gather(self, table: &[u32]) -> Self {
        Self(self.0, self.0.gather(self.1, table))
    }

    /// The floats that have these bits.
    #[inline(always)]
    pub fn bits_to_floats(self) -> Floats<S> {
        Floats(self.0, self.0.bits_to_floats(self.1))
    }

    /// Converts each lane from an `i32` to a float.
    #[inline(always)]
    pub fn to_floats(self) -> Floats<S> {
        Floats(self.0, self.0.to_floats(self.1))
    }

    /// See [`Simd::dot`].
    #[inline(always)]
    pub fn add_dot(self, weights: Self, input: i32, full: bool) -> Self {
        Self(self.0, self.0.dot(self.1, weights.1, input, full))
    }

    /// See [`Simd::widen`].
    #[inline(always)]
    pub fn widen(self) -> Self {
        Self(self.0, self.0.widen(self.1))
    }
}
