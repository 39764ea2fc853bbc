//! The WGSL kernels of onecopy.
