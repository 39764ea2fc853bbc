//! What a device can do, as the plain data that layout and kernel choice depend on.

use onecopy_shaders::Matrices;

/// Every Vulkan driver allocates this much at once, and offsets within it fit a kernel's 32 bits.
pub const MAX_BUFFER: u64 = 1 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Profile {
    pub max_binding: u64,
    pub max_buffer: u64,
    /// The weights that one dispatch should read at most, so that it fits in a frame.
    pub piece_bytes: u64,
    /// The bytes of workgroup memory that a kernel may use.
    pub shared_bytes: u32,
    pub compute_units: u32,
    /// The rows in a tile of weights: one for each lane of a subgroup, which then reads one stretch of memory from end
    /// to end.
    pub tile_rows: usize,
    /// Whether lanes are a CPU's SIMD lanes, which are cheap when they all read one address and hide no latency.
    pub software: bool,
    /// Whether a packed int8 dot product is one instruction.
    pub fast_dot4: bool,
    /// Whether a lane has only 128 registers at best, as on Intel's chips. Those are the ones with subgroups under 32.
    pub has_few_registers: bool,
    pub cooperative: Option<Matrices>,
    /// Whether those matrices can also be summed in `f16`, on a chip that may do so faster.
    pub half_sums: bool,
    /// Whether buffers can be declared coherent. If not, WGSL's own barrier is all there is.
    pub coherent: bool,
    /// Whether wgpu itself maps the buffers of weights, so that a file is read straight into them.
    pub maps_weights: bool,
    /// Whether to keep bounds checks, loop counters and zeroed workgroup memory, in all but the cooperative kernels. No
    /// kernel needs them.
    pub guarded: bool,
}

impl Profile {
    /// A small integrated GPU.
    #[cfg(any(test, fuzzing))]
    pub fn example() -> Self {
        Self {
            max_binding: MAX_BUFFER,
            max_buffer: MAX_BUFFER,
            piece_bytes: MAX_BUFFER,
            shared_bytes: 32 << 10,
            compute_units: 12,
            tile_rows: 32,
            software: false,
            fast_dot4: true,
            has_few_registers: false,
            cooperative: None,
            half_sums: false,
            coherent: true,
            maps_weights: false,
            guarded: false,
        }
    }
}
