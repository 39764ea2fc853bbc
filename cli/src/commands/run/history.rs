//! The file of the lines that were typed in chats.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use rustyline::Config;
use rustyline::history::{FileHistory, History};

/// Adds `entry` to what any chat has saved. rustyline's own way empties the file first, so a full disk would lose it all.
pub fn append(path: &Path, entry: &str, config: &Config) -> rustyline::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let lock = File::create(path.with_extension("lock"))?;
    lock.lock()?;
    let mut saved = FileHistory::with_config(config);
    if path.exists() {
        saved.load(path)?;
    }
    if saved.add(entry)? {
        onecopy_store::replace_file(path, &path.with_extension("draft"), |to| {
            saved.save(to).map_err(io::Error::other)
        })?;
    }
    Ok(())
}
