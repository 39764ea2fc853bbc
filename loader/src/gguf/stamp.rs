//! Tells whether a file still has the bytes that it had, without reading them.

use std::fmt::Debug;
use std::fs::Metadata;
use std::time::SystemTime;

/// What the system records of a file's identity and of its last change. Two are equal only for the same bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub(super) length: u64,
    modified: Option<SystemTime>,
    /// On Unix, the number of its inode. Elsewhere the time of its creation, which its hard links share and copies do not.
    file: Option<u128>,
    /// On Unix, the time of its inode's last change, which `cp -p` and `rsync -t` cannot set back. A name that comes or goes
    /// sets that too, so it tells nothing of a file that has several names, or none.
    changed: Option<(i64, i64)>,
}

impl Stamp {
    pub(super) fn of(about: &Metadata) -> Self {
        #[cfg(unix)]
        let (file, changed) = {
            use std::os::unix::fs::MetadataExt;
            (Some(about.ino().into()), (about.nlink() == 1).then(|| (about.ctime(), about.ctime_nsec())))
        };
        #[cfg(not(unix))]
        let (file, changed) = {
            let since_1970 = |time: SystemTime| time.duration_since(SystemTime::UNIX_EPOCH).ok();
            (about.created().ok().and_then(since_1970).map(|age| age.as_nanos()), None)
        };
        Self { length: about.len(), modified: about.modified().ok(), file, changed }
    }

    /// What stays the same as the file is given other names, or loses them.
    pub fn identity(self) -> impl Debug + PartialEq {
        (self.length, self.modified, self.file)
    }

    /// Whether both are of one file with the same bytes.
    pub fn matches(self, other: Self) -> bool {
        self.identity() == other.identity() && self.changed.zip(other.changed).is_none_or(|(own, others)| own == others)
    }

    pub(super) fn has_one_name(self) -> bool {
        self.changed.is_some()
    }
}
