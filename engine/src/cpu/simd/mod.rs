//! Vectors of 16 lanes on every instruction set, so that each kernel is written once.
//!
//! A kernel is generic over [`Simd`] and starts in [`dispatch`]. Everything that it calls must be `#[inline(always)]`,
//! closures included: code that is not inlined is compiled without the instruction set, and runs many times slower.

/// Defines methods of [`Simd`] that make each register `i` of their result from one expression.
macro_rules! by_register {
    ($registers:tt $(fn $name:ident($($arg:ident: $type:ty),*) -> $result:ty = |$i:ident| $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $type),*) -> $result {
            by_register!(@each $registers $i $body)
        }
    )*};
    (@each lanes $i:ident $body:expr) => {
        std::array::from_fn(|$i| $body)
    };
    (@each [$($register:literal),*] $i:ident $body:expr) => {
        // SAFETY: `self` exists only where the processor has these instructions, and each load reads register `i`'s
        // share of an array that fills all the registers, or an entry of a table whose `index_mask` it has applied.
        unsafe { [$({ let $i: usize = $register; $body }),*] }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod neon;
mod portable;
mod vectors;

pub use vectors::{Floats, Words};

/// The mask that keeps an index inside `table`.
#[inline(always)]
fn index_mask(table: &[u32]) -> u32 {
    assert!(table.len().is_power_of_two() && table.len() <= 1 << 16);
    table.len() as u32 - 1
}

pub const LANES: usize = 16;

/// How many bytes ahead to ask for memory that is read straight through. On Zen 5 it doubles a core's decode speed.
pub const PREFETCH: usize = 8 << 10;

/// An instruction set. A value of the type is proof that this processor has it.
pub trait Simd: Copy + Send + Sync {
    /// The registers of 16 `f32`.
    type F: Copy;
    /// The registers of 16 `u32`.
    type W: Copy;

    /// Whether 16 vectors fit the registers with room to spare. Otherwise kernels keep about four.
    const ROOMY: bool;
    /// Whether [`Self::dot`] keeps two 16-bit sums in a lane, to pass to [`Self::widen`] before they overflow.
    const NARROW_SUMS: bool;
    /// Whether [`Self::dot`] takes weights of all 8 bits as signed.
    const SIGNED_BYTES: bool;

    /// Calls `kernel` from a function that is compiled with these instructions. That function is never inlined,
    /// which keeps a kernel's large stack frame out of the thread pool's recursion.
    fn enable<R>(self, kernel: impl FnOnce() -> R) -> R;
    /// Starts to bring a cache line in. The address need not be valid.
    fn prefetch(self, _address: *const u8) {}

    fn splat(self, value: f32) -> Self::F;
    fn load(self, values: &[f32; LANES]) -> Self::F;
    fn load_halves(self, bytes: &[u8; 2 * LANES]) -> Self::F;
    fn load_signed_bytes(self, bytes: &[u8; LANES]) -> Self::F;
    fn to_array(self, a: Self::F) -> [f32; LANES];
    fn add(self, a: Self::F, b: Self::F) -> Self::F;
    fn sub(self, a: Self::F, b: Self::F) -> Self::F;
    fn mul(self, a: Self::F, b: Self::F) -> Self::F;
    fn div(self, a: Self::F, b: Self::F) -> Self::F;
    /// `a * b + c`
    fn mul_add(self, a: Self::F, b: Self::F, c: Self::F) -> Self::F;
    /// The larger of each pair of lanes, which is NaN where `b` is.
    fn max(self, a: Self::F, b: Self::F) -> Self::F;
    /// The smaller of each pair of lanes, which is NaN where `b` is.
    fn min(self, a: Self::F, b: Self::F) -> Self::F;
    /// Shifts the lowest bits of each lane into its exponent.
    fn low_bits_to_exponent(self, a: Self::F) -> Self::F;

    fn splat_word(self, value: u32) -> Self::W;
    fn load_words(self, bytes: &[u8; 4 * LANES]) -> Self::W;
    /// Widens 16-bit numbers with zeros.
    fn load_shorts(self, bytes: &[u8; 2 * LANES]) -> Self::W;
    /// The floats that have these bits.
    fn bits_to_floats(self, a: Self::W) -> Self::F;
    /// Converts each lane from an `i32` to a float.
    fn to_floats(self, a: Self::W) -> Self::F;
    fn add_words(self, a: Self::W, b: Self::W) -> Self::W;
    fn sub_words(self, a: Self::W, b: Self::W) -> Self::W;
    fn and(self, a: Self::W, b: Self::W) -> Self::W;
    fn or(self, a: Self::W, b: Self::W) -> Self::W;
    fn xor(self, a: Self::W, b: Self::W) -> Self::W;
    fn shift_left(self, a: Self::W, bits: u32) -> Self::W;
    fn shift_right(self, a: Self::W, bits: u32) -> Self::W;
    /// Replaces each byte, which must be below 16, with that entry of `table`.
    fn look_up(self, a: Self::W, table: &[u8; 16]) -> Self::W;
    /// Replaces each lane with the entry of `table` that its lowest bits give. The table's length is a power of two.
    fn gather(self, a: Self::W, table: &[u32]) -> Self::W;

    /// Adds to each lane of `sums` its four bytes of `weights` times the four signed bytes of `input`, none of which is
    /// -128. Weights are below 128 unless they are `full`.
    fn dot(self, sums: Self::W, weights: Self::W, input: i32, full: bool) -> Self::W;
    /// Turns what [`Self::dot`] keeps into one `i32` a lane.
    fn widen(self, sums: Self::W) -> Self::W;
}

/// An instruction set that this processor has.
#[derive(Debug, Clone, Copy)]
pub enum Backend {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2<false>),
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    NeonDot(neon::Neon<true>),
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    Neon(neon::Neon<false>),
    Portable(portable::Portable),
}

impl Backend {
    /// The instruction sets that this processor has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let detected = [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::AvxVnni),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            neon::Neon::detect().map(Self::NeonDot),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::Portable(portable::Portable)),
        ];
        detected.into_iter().flatten()
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Self::AvxVnni(_) => "AVX-VNNI",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "AVX2",
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::NeonDot(_) => "NEON with dot product",
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Self::Neon(_) => "NEON",
            Self::Portable(_) => "portable",
        }
    }

    pub fn fastest() -> Self {
        Self::available().next().expect("the portable one runs everywhere")
    }
}

/// Evaluates `$kernel`, compiled once for each instruction set, with `$simd` as the one that `$backend` names.
macro_rules! dispatch {
    ($backend:expr, |$simd:ident| $kernel:expr) => {{
        use $crate::cpu::simd::{Backend, compiled_for};
        match $backend {
            #[cfg(target_arch = "x86_64")]
            Backend::Avx512($simd) => compiled_for!($simd, $kernel),
            #[cfg(target_arch = "x86_64")]
            Backend::AvxVnni($simd) => compiled_for!($simd, $kernel),
            #[cfg(target_arch = "x86_64")]
            Backend::Avx2($simd) => compiled_for!($simd, $kernel),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Backend::NeonDot($simd) => compiled_for!($simd, $kernel),
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            Backend::Neon($simd) => compiled_for!($simd, $kernel),
            Backend::Portable($simd) => compiled_for!($simd, $kernel),
        }
    }};
}

/// Evaluates `$kernel` in a function of its own, compiled with the instructions of `$simd`.
macro_rules! compiled_for {
    ($simd:expr, $kernel:expr) => {
        $crate::cpu::simd::Simd::enable(
            $simd,
            #[inline(always)]
            || $kernel,
        )
    };
}

pub(super) use {compiled_for, dispatch};
