//! One file's way into the cache. It has a temporary name until its size and hash are right.

use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::{cannot_write, create_parent, size_of_file};
use super::client::{self, Client, Retries};

const PIECE: usize = 256 << 10;

/// What the hub calls a file's content: the SHA-256 of a large file, or the Git object id of a small one.
#[derive(Debug, Clone)]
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

pub struct Download<'a> {
    pub client: &'a Client,
    pub url: &'a str,
    pub id: &'a BlobId,
    pub size: u64,
}

impl Download<'_> {
    /// Makes `blob` hold the file. The caller holds its lock.
    pub fn to(&self, blob: &Path, start_progress: impl FnOnce() -> ProgressBar) -> Result<()> {
        if size_of_file(blob) == Some(self.size) {
            let file = File::open(blob).with_context(|| format!("cannot read {}", blob.display()))?;
            if self.read_back(file, blob)?.hash.hex() == self.id.0 {
                return Ok(());
            }
        }

        let bar = start_progress();
        let path = blob.with_extension("onecopy.incomplete");
        loop {
            let open = || File::options().create(true).truncate(false).read(true).write(true).open(&path);
            let file = create_parent(&path).and_then(|()| open()).map_err(cannot_write(&path))?;
            let mut partial = self.read_back(file, &path)?;
            let resumed = partial.length > 0;
            self.complete(&mut partial, &bar)?;
            let Partial { file, hash, length, .. } = partial;
            file.sync_all().map_err(cannot_write(&path))?;
            drop(file);
            if length == self.size && hash.hex() == self.id.0 {
                return fs::rename(&path, blob).map_err(cannot_write(blob));
            }
            fs::remove_file(&path).map_err(cannot_write(&path))?;
            // The fault may be in what an earlier run left, as after a power cut.
            if !resumed {
                let what = if length == self.size { "hash" } else { "size" };
                bail!("what arrived does not have the {what} that the hub lists, and was discarded; try again");
            }
            bar.suspend(|| crate::text::note("Starting again: the part downloaded earlier is damaged"));
        }
    }

    fn read_back<'a>(&self, mut file: File, path: &'a Path) -> Result<Partial<'a>> {
        let mut hash = self.new_hash();
        let length = io::copy(&mut io::BufReader::with_capacity(PIECE, &mut file), &mut hash);
        let length = length.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Partial { file, path, hash, length })
    }

    fn new_hash(&self) -> Hash {
        match self.id.0.len() {
            64 => Hash::Lfs(Sha256::new()),
            _ => Hash::Git(Sha1::new_with_prefix(format!("blob {}\0", self.size))),
        }
    }

    fn complete(&self, partial: &mut Partial, bar: &ProgressBar) -> Result<()> {
        let (mut retries, mut furthest) = (Retries::default(), partial.length);
        while partial.length < self.size {
            let Err(error) = self.append(partial, bar) else { break };
            // A poor connection is given any number of tries, so long as they get somewhere.
            if partial.length > furthest {
                (retries, furthest) = (Retries::default(), partial.length);
            }
            bar.suspend(|| retries.allow(error))?;
        }
        Ok(())
    }

    /// One request, for the rest of the file.
    fn append(&self, partial: &mut Partial, bar: &ProgressBar) -> Result<()> {
        let response = self.client.get(self.url, (partial.length > 0).then_some(partial.length..self.size))?;
        let start = client::body_start(&response)?;
        if start != partial.length {
            ensure!(start == 0, "the server sent the wrong part of the file; check HF_ENDPOINT");
            partial.file.set_len(0).and_then(|()| partial.file.rewind()).map_err(cannot_write(partial.path))?;
            (partial.hash, partial.length) = (self.new_hash(), 0);
        }
        bar.set_position(start);
        bar.reset_eta();

        // One byte too many is enough to tell that the file is too long.
        let mut body = response.into_body().into_reader().take((self.size - start).saturating_add(1));
        let mut piece = vec![0; PIECE];
        loop {
            let piece = match body.read(&mut piece) {
                Ok(0) if partial.length >= self.size => return Ok(()),
                Ok(0) => return Err(client::transient(format!("only {} of {} bytes came", partial.length, self.size))),
                Ok(count) => &piece[..count],
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                Err(error) => return Err(client::broken(error)),
            };
            partial.file.write_all(piece).map_err(cannot_write(partial.path))?;
            partial.hash.write_all(piece)?;
            partial.length += piece.len() as u64;
            bar.set_position(partial.length);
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

enum Hash {
    Lfs(Sha256),
    Git(Sha1),
}

impl Hash {
    fn hex(self) -> String {
        let bytes = match self {
            Self::Lfs(hash) => hash.finalize().to_vec(),
            Self::Git(hash) => hash.finalize().to_vec(),
        };
        bytes.iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

impl Write for Hash {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self {
            Self::Lfs(hash) => hash.update(bytes),
            Self::Git(hash) => hash.update(bytes),
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
