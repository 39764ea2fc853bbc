//! Names the kinds of system that the engine is built for.

fn main() {
    cfg_aliases::cfg_aliases! {
        apple: { target_vendor = "apple" },
        browser: { target_family = "wasm" },
        vulkan: { not(any(apple, browser)) },
        // Android and the BSDs are treated as Linux.
        linux: { all(vulkan, not(windows)) },
    }
}
