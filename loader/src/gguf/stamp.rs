//! Tells whether a file still has the bytes that it had, without reading them.

use std::fs::Metadata;
use std::time::SystemTime;

/// What the system records of a file's identity and of its last change. Two are equal only for the same bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Stamp {
    pub(super) length: u64,
    modified: Option<SystemTime>,
    inode: Inode,
}

#[cfg(unix)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Inode {
    number: u64,
    links: u64,
    /// The time of its last change, which `cp -p` and `rsync -t` cannot set back.
    changed: (i64, i64),
}

#[cfg(unix)]
impl Inode {
    fn of(about: &Metadata) -> Self {
        use std::os::unix::fs::MetadataExt;
        Self { number: about.ino(), links: about.nlink(), changed: (about.ctime(), about.ctime_nsec()) }
    }

    /// A name that comes or goes changes the inode, and none of the bytes.
    fn matches(self, other: Self) -> bool {
        self.number == other.number && (self.changed == other.changed || self.links != other.links)
    }
}

/// Elsewhere the time of a file's creation stands for its identity: its hard links share that, and its copies do not.
#[cfg(not(unix))]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Inode(Option<SystemTime>);

#[cfg(not(unix))]
impl Inode {
    fn of(about: &Metadata) -> Self {
        Self(about.created().ok())
    }

    fn matches(self, other: Self) -> bool {
        self == other
    }
}

impl Stamp {
    pub(super) fn of(about: &Metadata) -> Self {
        Self { length: about.len(), modified: about.modified().ok(), inode: Inode::of(about) }
    }

    /// Whether both are of one file with the same bytes, though it may have been deleted or given another name between them.
    pub fn matches(self, other: Self) -> bool {
        (self.length, self.modified) == (other.length, other.modified) && self.inode.matches(other.inode)
    }
}
