//! Loads fields from a tile's interleaved bytes, a row to each SIMD lane.

use crate::cpu::simd::{Floats, LANES, Simd, Words};

/// The same packed unit of a tile's 16 rows.
#[derive(Clone, Copy)]
pub struct Unit<'a, S> {
    pub simd: S,
    pub bytes: &'a [u8],
}

impl<S: Simd> Unit<'_, S> {
    /// The four bytes from byte `at` of each row's unit.
    #[inline(always)]
    pub fn word(self, at: usize) -> Words<S> {
        Words::load(self.simd, &self.bytes[LANES * at..])
    }

    /// The two bytes from byte `at` of each row's unit.
    #[inline(always)]
    pub fn short(self, at: usize) -> Words<S> {
        Words::load_shorts(self.simd, &self.bytes[LANES * at..])
    }

    /// The half float at byte `at` of each row's unit.
    #[inline(always)]
    pub fn half(self, at: usize) -> Floats<S> {
        Floats::load_halves(self.simd, &self.bytes[LANES * at..])
    }

    /// The float at byte `at` of each row's unit.
    #[inline(always)]
    pub fn float(self, at: usize) -> Floats<S> {
        Floats::load(self.simd, bytemuck::cast_slice(&self.bytes[LANES * at..][..4 * LANES]))
    }

    /// Asks for the memory `distance` bytes after the `part`th of this unit's `parts`. Asking for a whole unit at once
    /// would fill the core's queue of misses, and stall it.
    #[inline(always)]
    pub fn prefetch(self, part: usize, parts: usize, distance: usize) {
        let bytes = self.bytes.len() / parts;
        for line in 0..bytes.div_ceil(64) {
            self.simd.prefetch(self.bytes.as_ptr().wrapping_add(distance + part * bytes + 64 * line));
        }
    }
}
