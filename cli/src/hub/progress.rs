//! What a download or a conversion shows on standard error.

use std::fmt::Display;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::text::note;

/// One plain line, and on a terminal a bar under it until the result is dropped.
pub fn start(what: impl Display, bytes: u64) -> ProgressBar {
    note(format_args!("{what} ({})", HumanBytes(bytes)));
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left");
    ProgressBar::new(bytes).with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}
