//! A folder of checksummed files that keeps to a size, and that only its user can read.
//!
//! A file is [`MAGIC`], the CRC-32 of its name and its contents, and then those. The time of its last change is that of
//! its last use, and the oldest go first. Nothing is synced, since what a crash damages fails its checksum.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use crate::platform::{create_private_file, create_private_folder};

/// Its last byte is the format's version.
const MAGIC: [u8; 8] = *b"ocprmpt\x01";
const HEADER: usize = MAGIC.len() + 4;
/// Whoever holds this may delete files, and write [`PARTIAL`].
const LOCK: &str = "lock";
const PARTIAL: &str = "next.partial";

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub most_bytes: u64,
}

fn header(name: &str, contents: &[u8]) -> [u8; HEADER] {
    let (mut header, mut checksum) = ([0; HEADER], crc32fast::Hasher::new());
    checksum.update(name.as_bytes());
    checksum.update(contents);
    header[..MAGIC.len()].copy_from_slice(&MAGIC);
    header[MAGIC.len()..].copy_from_slice(&checksum.finalize().to_le_bytes());
    header
}

impl Folder {
    /// Each file's last use, name and size, the oldest first.
    pub fn list(&self) -> Vec<(SystemTime, String, u64)> {
        // A file from before the clock was set back would otherwise stay for good.
        let future = SystemTime::now() + Duration::from_secs(60);
        let describe = |entry: fs::DirEntry| {
            let (name, about) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
            let used = about.modified().ok().filter(|&time| time < future).unwrap_or(SystemTime::UNIX_EPOCH);
            (about.is_file() && name != LOCK).then_some((used, name, about.len()))
        };
        let mut files = Vec::from_iter(fs::read_dir(&self.path).into_iter().flatten().flatten().filter_map(describe));
        files.sort();
        files
    }

    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).is_file()
    }

    /// Notes a use at `time`, unless there has been a later one. Returns whether there is such a file.
    pub fn touch(&self, name: &str, time: SystemTime) -> bool {
        let Ok(file) = File::options().write(true).open(self.path.join(name)) else { return self.has(name) };
        if file.metadata().and_then(|about| about.modified()).is_ok_and(|last| last < time) {
            let _ = file.set_modified(time);
        }
        true
    }

    /// The length of the contents of a file of this size.
    pub fn contents_len(size: u64) -> u64 {
        size.saturating_sub(HEADER as u64)
    }

    /// Fills `contents`, and returns whether they are sound. A file that is not is deleted, so that it is written again.
    pub fn read(&self, name: &str, contents: &mut [u8]) -> bool {
        let mut found = [0; HEADER];
        let read = |mut file: File| file.read_exact(&mut found).and_then(|()| file.read_exact(contents));
        let is_sound = File::open(self.path.join(name)).and_then(read).is_ok() && found == header(name, contents);
        if !is_sound {
            self.delete(name);
        }
        is_sound
    }

    pub fn delete(&self, name: &str) {
        let _ = fs::remove_file(self.path.join(name));
    }

    /// Writes a file that was last used at `time`, in place of older ones. If those do not make the room, it is left out.
    pub fn write(&self, name: &str, contents: &[u8], time: SystemTime) -> io::Result<()> {
        let _lock = self.lock()?;
        if !self.make_room((HEADER + contents.len()) as u64, time) {
            return Ok(());
        }
        let write = |mut file: File| {
            file.write_all(&header(name, contents))?;
            file.write_all(contents)?;
            file.set_modified(time)
        };
        let partial = self.path.join(PARTIAL);
        let written =
            create_private_file(&partial).and_then(write).and_then(|()| fs::rename(partial, self.path.join(name)));
        written.inspect_err(|_| self.delete(PARTIAL))
    }

    /// Deletes what is more than its size, which may have been lowered.
    pub fn keep_to_size(&self) -> io::Result<()> {
        self.lock().map(|_lock| _ = self.make_room(0, SystemTime::now() + Duration::from_secs(60)))
    }

    fn lock(&self) -> io::Result<File> {
        create_private_folder(&self.path)?;
        let lock = create_private_file(&self.path.join(LOCK))?;
        lock.lock()?;
        self.delete(PARTIAL);
        Ok(lock)
    }

    fn make_room(&self, bytes: u64, time: SystemTime) -> bool {
        let (files, mut left) = (self.list(), self.most_bytes.checked_sub(bytes));
        let kept = files.iter().rev().take_while(|(_, _, size)| {
            left = left.and_then(|left| left.checked_sub(*size));
            left.is_some()
        });
        let going = &files[..files.len() - kept.count()];
        let has_room = bytes <= self.most_bytes && going.last().is_none_or(|(used, ..)| *used < time);
        going.iter().filter(|_| has_room).for_each(|(_, name, _)| self.delete(name));
        has_room
    }
}
