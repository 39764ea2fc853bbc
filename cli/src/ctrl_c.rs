//! Lets Ctrl-C end a piece of work in an orderly way, in place of the program.

use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, anyhow};

static IS_CAUGHT: AtomicBool = AtomicBool::new(false);
static IS_PRESSED: AtomicBool = AtomicBool::new(false);

/// While this lives, a first Ctrl-C is only noted. A second ends the program.
pub struct Catch(());

impl Catch {
    pub fn new() -> Result<Self> {
        static INSTALLED: OnceLock<Result<(), ctrlc::Error>> = OnceLock::new();
        let handle = || {
            if IS_PRESSED.swap(true, Relaxed) || !IS_CAUGHT.load(Relaxed) {
                exit();
            }
        };
        IS_PRESSED.store(false, Relaxed);
        IS_CAUGHT.store(true, Relaxed);
        let installed = INSTALLED.get_or_init(|| ctrlc::set_handler(handle));
        installed.as_ref().map(|()| Self(())).map_err(|cause| anyhow!("cannot catch Ctrl-C: {cause}"))
    }

    pub fn is_pressed(&self) -> bool {
        IS_PRESSED.load(Relaxed)
    }
}

impl Drop for Catch {
    fn drop(&mut self) {
        IS_CAUGHT.store(false, Relaxed);
    }
}

/// With the status that a shell gives a program that Ctrl-C ended.
pub fn exit() -> ! {
    std::process::exit(130)
}
