//! Tells whether a file still has the bytes that it had, without reading them.

use std::fs::Metadata;
use std::time::SystemTime;

/// What the system records of a file's identity and of its last change. Two are equal only for the same bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub(super) length: u64,
    modified: Option<SystemTime>,
    /// On Unix, its inode and the time of that inode's last change, which `cp -p` and `rsync -t` cannot set back.
    inode: Option<(u64, i64, i64)>,
}

impl Stamp {
    pub(super) fn of(about: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = {
            use std::os::unix::fs::MetadataExt;
            (about.nlink() > 0).then(|| (about.ino(), about.ctime(), about.ctime_nsec()))
        };
        #[cfg(not(unix))]
        let inode = None;
        Self { length: about.len(), modified: about.modified().ok(), inode }
    }

    /// Whether an open file that had this stamp is unchanged. Deleting it, or renaming another file over it, changes
    /// its inode and none of its bytes.
    pub(super) fn holds_for(self, now: &Metadata) -> bool {
        let now = Self::of(now);
        now == self || now == Self { inode: None, ..self }
    }
}
