//! What the crate's tests share.

use crate::device::{Gpu, Visibility, choose, gpus};

/// The device that `ONECOPY_DEVICE` names, or the best there is. With none, the test fails.
pub fn gpu() -> Gpu {
    let named = std::env::var("ONECOPY_DEVICE").map(|list| choose(&list, &Visibility::default()).unwrap().gpus);
    named
        .unwrap_or_else(|_| gpus())
        .into_iter()
        .next()
        .expect("this test needs a Vulkan device; a software one will do")
}
