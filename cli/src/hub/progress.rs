//! What a download or a conversion shows on standard error.

use std::fmt::Display;
use std::io::{self, Write};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

/// One plain line, and on a terminal a bar under it until the result is dropped.
pub fn start(what: impl Display, bytes: u64) -> ProgressBar {
    say(format_args!("{what} ({})", HumanBytes(bytes)));
    let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes}  {bytes_per_sec}  {eta} left");
    ProgressBar::new(bytes).with_style(style.expect("the template is valid")).with_finish(ProgressFinish::AndClear)
}

/// Unlike `eprintln!`, carries on when nobody reads standard error.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
