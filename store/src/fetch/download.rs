//! One file's way into the cache. It has a temporary name until its size and hash are right.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::client::{self, Client, Retries};
use super::read_ahead::ReadAhead;
use crate::disk::{cannot_write, create_parent, size_of_file};
use crate::progress::Progress;

pub(super) const BUFFER_BYTES: usize = 256 << 10;

/// What a server calls a file's content: its SHA-256, or the Git object id of one of the hub's small files.
#[derive(Debug, Clone, PartialEq)]
pub struct BlobId(String);

impl BlobId {
    pub fn parse(text: &str) -> Option<Self> {
        (is_hex(text, 40) || is_hex(text, 64)).then(|| Self(text.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(&Sha256::digest(bytes))
}

/// Where `blob` is while it arrives.
pub fn partial_of(blob: &Path) -> PathBuf {
    blob.with_extension("onecopy.incomplete")
}

pub struct Download<'a> {
    pub client: &'a Client,
    pub url: &'a str,
    pub id: &'a BlobId,
    pub size: u64,
}

impl Download<'_> {
    /// Makes `blob` hold the file. The caller holds its lock. Only a file with a `title` is announced.
    ///
    /// If bytes had to be written, `on_whole` is called between the last of them and the file's getting its name.
    pub fn to(&self, blob: &Path, title: Option<&str>, on_whole: impl FnOnce() -> Result<()>) -> Result<()> {
        if size_of_file(blob) == Some(self.size) {
            let file = File::open(blob).with_context(|| format!("cannot read {}", blob.display()))?;
            let progress = self.start(None)?;
            if self.read_back(file, blob, &progress)?.hash.hex() == self.id.0 {
                return Ok(());
            }
        }

        let progress = self.start(title)?;
        let path = partial_of(blob);
        loop {
            let open = || File::options().create(true).truncate(false).read(true).write(true).open(&path);
            let file = create_parent(&path).and_then(|()| open()).map_err(cannot_write(&path))?;
            let mut partial = self.read_back(file, &path, &progress)?;
            let resumed = partial.length > 0;
            self.complete(&mut partial, &progress)?;
            let Partial { file, hash, length, .. } = partial;
            file.sync_all().map_err(cannot_write(&path))?;
            drop(file);
            if length == self.size && hash.hex() == self.id.0 {
                on_whole()?;
                return fs::rename(&path, blob).map_err(cannot_write(blob));
            }
            fs::remove_file(&path).map_err(cannot_write(&path))?;
            // The fault may be in what an earlier run left, as after a power cut.
            if !resumed {
                let what = if length == self.size { "hash" } else { "size" };
                let server = self.client.server.title();
                bail!("what arrived does not have the {what} that {server} lists, and was discarded; try again");
            }
            self.client.observer.say("Starting again: the part downloaded earlier is damaged")?;
        }
    }

    /// The status and the digest are those that Ollama reports for a layer.
    fn start(&self, title: Option<&str>) -> Result<Progress> {
        let (id, observer) = (self.id.as_str(), &self.client.observer);
        let kind = if id.len() == 64 { "sha256" } else { "sha1" };
        observer.start(title, self.size, format!("pulling {id:.12}"), Some(format!("{kind}:{id}")))
    }

    fn read_back<'a>(&self, file: File, path: &'a Path, progress: &Progress) -> Result<Partial<'a>> {
        let (mut partial, mut buffer) =
            (Partial { file, path, hash: self.new_hash(), length: 0 }, vec![0; BUFFER_BYTES]);
        loop {
            match partial.file.read(&mut buffer) {
                Ok(0) => return Ok(partial),
                Ok(count) => {
                    partial.hash.update(&buffer[..count]);
                    partial.length += count as u64;
                    progress.set(partial.length)?;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
            }
        }
    }

    fn new_hash(&self) -> Hash {
        match self.id.0.len() {
            64 => Hash::Sha256(Sha256::new()),
            _ => Hash::Git(Sha1::new_with_prefix(format!("blob {}\0", self.size))),
        }
    }

    fn complete(&self, partial: &mut Partial, progress: &Progress) -> Result<()> {
        let (mut retries, mut furthest) = (Retries::default(), partial.length);
        let mut ahead = ReadAhead::new(self.size);
        while partial.length < self.size {
            let had = partial.length;
            if let Some(bytes) = ahead.take(had) {
                partial.append(&bytes)?;
                progress.set(partial.length + ahead.waiting())?;
            } else if let Err(error) = self.request(partial, &mut ahead, progress) {
                if partial.length == had {
                    ahead.narrow();
                }
                // A poor connection is given any number of tries, so long as they get somewhere.
                if partial.length > furthest {
                    (retries, furthest) = (Retries::default(), partial.length);
                }
                retries.allow(error, &self.client.observer)?;
            }
        }
        Ok(())
    }

    /// Makes one request, which makes the file longer unless it fails.
    fn request(&self, partial: &mut Partial, ahead: &mut ReadAhead, progress: &Progress) -> Result<()> {
        let (had, wanted) = (partial.length, ahead.gap(partial.length));
        let (response, target) = self.client.follow(self.url, (wanted != (0..self.size)).then_some(&wanted), |_| {})?;
        let is_part = response.status() == 206;
        let start = self.client.body_start(&response, had)?;
        if start != had {
            partial.file.set_len(0).and_then(|()| partial.file.rewind()).map_err(cannot_write(partial.path))?;
            (partial.hash, partial.length, *ahead) = (self.new_hash(), 0, ReadAhead::new(self.size));
        } else if is_part {
            ahead.start(target, wanted.end);
        }
        progress.resume_at(start + ahead.waiting())?;

        // One byte too many is enough to tell that the file is too long.
        let mut body = response.into_body().into_reader().take((self.size - start).saturating_add(1));
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let buffer = match body.read(&mut buffer) {
                Ok(0) if partial.length >= self.size || (is_part && partial.length > had) => return Ok(()),
                Ok(0) => return Err(client::transient(format!("only {} of {} bytes came", partial.length, self.size))),
                Ok(count) => &buffer[..count],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(client::broken(error)),
            };
            partial.append(buffer)?;
            progress.set(partial.length + ahead.waiting())?;
        }
    }
}

/// A file positioned at its end, with the hash of everything in it.
struct Partial<'a> {
    file: File,
    path: &'a Path,
    hash: Hash,
    length: u64,
}

impl Partial<'_> {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(cannot_write(self.path))?;
        self.hash.update(bytes);
        self.length += bytes.len() as u64;
        Ok(())
    }
}

enum Hash {
    Sha256(Sha256),
    Git(Sha1),
}

impl Hash {
    fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Sha256(hash) => hash.update(bytes),
            Self::Git(hash) => hash.update(bytes),
        }
    }

    fn hex(self) -> String {
        match self {
            Self::Sha256(hash) => hex(&hash.finalize()),
            Self::Git(hash) => hex(&hash.finalize()),
        }
    }
}
