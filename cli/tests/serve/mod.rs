//! `onecopy serve` as a process: its flags, its start, its log and its end. The server's own tests have the rest.

mod flags;
mod process;
#[cfg(unix)]
mod signals;
