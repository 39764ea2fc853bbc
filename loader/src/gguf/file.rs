use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::{Header, Tensor};
use crate::{Error, Result};

/// An open GGUF file whose tensors are all present.
///
/// Tensor data is read by position and never mapped, so it counts towards nobody's resident memory.
pub struct Gguf {
    path: PathBuf,
    data: Data,
    header: Header,
}

type Generate = dyn Fn(&Tensor, u64, &mut [u8]) + Send + Sync;

enum Data {
    File(File),
    Generated(Box<Generate>),
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gguf").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Gguf {
    /// Reads the header and checks that the file is whole.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (gguf, actual) = Self::open_unchecked(path.as_ref())?;
        let expected = gguf.header.data_end();
        if actual < expected {
            return Err(Error::Truncated { expected, actual });
        }
        Ok(gguf)
    }

    /// A model with no file: `generate` is given each read's tensor and start, and fills its bytes.
    pub fn generated(header: Header, generate: impl Fn(&Tensor, u64, &mut [u8]) + Send + Sync + 'static) -> Self {
        Self { path: PathBuf::new(), data: Data::Generated(Box::new(generate)), header }
    }

    /// Reads the header of a file whose tensor data may be missing.
    pub fn read_header(path: impl AsRef<Path>) -> Result<Header> {
        Ok(Self::open_unchecked(path.as_ref())?.0.header)
    }

    fn open_unchecked(path: &Path) -> Result<(Self, u64)> {
        let failed = |cause| Error::Io { path: path.to_owned(), cause };
        // Asked before opening, since opening a named pipe waits for a writer.
        let kind = path.metadata().map_err(failed)?.file_type();
        if !kind.is_file() {
            return Err(failed(io::Error::other(if kind.is_dir() { "it is a folder" } else { "it is not a file" })));
        }
        let file = File::open(path).map_err(failed)?;
        #[allow(unsafe_code, reason = "mapping is how the header is read without knowing its length")]
        // SAFETY: the mapping is read-only and ends with this call; it assumes that nobody rewrites the file meanwhile.
        let mapped = unsafe { memmap2::Mmap::map(&file) }.map_err(failed)?;
        let header = Header::parse(&mapped)?;
        Ok((Self { path: path.to_owned(), data: Data::File(file), header }, mapped.len() as u64))
    }

    /// The path it was opened by; empty if it is generated.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The metadata and the list of tensors.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Fills `into` with the bytes of `tensor` from `start` on. Any number of threads may read at once.
    pub fn read(&self, tensor: &Tensor, start: u64, into: &mut [u8]) -> Result<()> {
        let failed = |cause| Error::Io { path: self.path.clone(), cause };
        if start.saturating_add(into.len() as u64) > tensor.bytes {
            return Err(failed(io::Error::other(format!("a read passes the end of tensor {:?}", tensor.name))));
        }
        match &self.data {
            Data::File(file) => read_exact_at(file, into, tensor.offset + start).map_err(failed)?,
            Data::Generated(generate) => generate(tensor, start, into),
        }
        Ok(())
    }

    /// Tells the system that these bytes of `tensor` will not be read again, so that it can drop them from its cache.
    pub fn release(&self, tensor: &Tensor, bytes: Range<u64>) {
        if let Data::File(file) = &self.data {
            release(file, tensor.offset + bytes.start..tensor.offset + bytes.end);
        }
    }
}

#[cfg(unix)]
fn read_exact_at(file: &File, into: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, mut into: &mut [u8], mut offset: u64) -> io::Result<()> {
    while !into.is_empty() {
        match std::os::windows::fs::FileExt::seek_read(file, into, offset) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(count) => (into, offset) = (&mut into[count..], offset + count as u64),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn release(file: &File, bytes: Range<u64>) {
    // The cache drops only folios that lie wholly inside the range, and they are up to 2 MiB.
    let start = bytes.start & !((2 << 20) - 1);
    if let Some(length) = std::num::NonZeroU64::new(bytes.end.saturating_sub(start)) {
        // Only advice: if it is refused, the cache is reclaimed later instead.
        let _ = rustix::fs::fadvise(file, start, Some(length), rustix::fs::Advice::DontNeed);
    }
}

/// Windows keeps pages that were read, rather than mapped, on its standby list, which counts as available memory.
#[cfg(not(target_os = "linux"))]
fn release(_: &File, _: Range<u64>) {}
