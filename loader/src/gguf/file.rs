use std::fmt;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::header::Keys;
use super::shards::Split;
use super::stream::Held;
use super::{Header, ShardName, Stamp, Tensor, TensorType};
use crate::quant::Format;
use crate::{Error, Result};

/// An open model, in one GGUF file or in shards, whose tensors are all present.
///
/// It is read by position and never mapped, so it counts towards nobody's resident memory. Every read gives the bytes
/// that the file had when it was opened, or else [`Error::Changed`].
///
/// ```no_run
/// # use onecopy_loader::gguf::Gguf;
/// let file = Gguf::open("model.gguf")?;
/// let family: &str = file.header().metadata().require("general.architecture")?;
/// for tensor in file.header().tensors() {
///     println!("{family} {}: {:?} in {}", tensor.name, tensor.dims, tensor.kind);
/// }
/// # Ok::<(), onecopy_loader::Error>(())
/// ```
pub struct Gguf {
    path: PathBuf,
    data: Data,
    header: Header,
    attached: Option<Arc<Gguf>>,
}

type Generate = dyn Fn(&Tensor, u64, &mut [u8]) + Send + Sync;

enum Data {
    /// The model's files, by [`Tensor::shard`].
    Files(Vec<Part>),
    Bytes(Box<dyn AsRef<[u8]> + Send + Sync>),
    Generated(Box<Generate>),
    /// What a stream has of its file at present.
    Held(Arc<Held>),
}

struct Part {
    path: PathBuf,
    file: File,
    stamp: Stamp,
    /// Whether its names have been seen to change, after which only its [identity](Stamp::identity) can be compared.
    is_renamed: AtomicBool,
    /// The length that would hold its tensors.
    needs: u64,
}

impl Part {
    /// The stamp is compared afterwards, since a writer changes it before the bytes.
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        let failed = |cause| Error::io(&self.path, cause);
        let read = read_exact_at(&self.file, into, offset);
        if !self.is_unchanged(Stamp::of(&self.file.metadata().map_err(failed)?)) {
            return Err(Error::Changed { path: self.path.clone() });
        }
        read.map_err(failed)
    }

    /// A model that is created of this one, or removed, changes the file's names and none of its bytes.
    fn is_unchanged(&self, now: Stamp) -> bool {
        let is_at_its_path = || self.path.metadata().is_ok_and(|about| Stamp::of(&about).identity() == now.identity());
        if !now.has_one_name() || !self.stamp.matches(now) && !is_at_its_path() {
            self.is_renamed.store(true, Ordering::Relaxed);
        }
        if self.is_renamed.load(Ordering::Relaxed) {
            self.stamp.identity() == now.identity()
        } else {
            self.stamp.matches(now)
        }
    }
}

impl fmt::Debug for Gguf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gguf").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Gguf {
    /// The tensors of an [attached](Self::attach) file are read with this added to their [`Tensor::shard`].
    #[doc(hidden)]
    pub const ATTACHED: usize = 1 << 20;

    /// Lets the tensors of `other` be read through this file, as a drafter's are through its model's.
    #[doc(hidden)]
    pub fn attach(&mut self, other: Arc<Self>) {
        self.attached = Some(other);
    }

    /// Reads the header and checks that the file is whole. Given any shard, such as `NAME-00002-of-00003.gguf`,
    /// it opens them all.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_files(&[path.as_ref().to_owned()])
    }

    /// Opens a model from one path, as [`Self::open`] does, or from all its shards, whatever their names and order.
    #[doc(hidden)]
    pub fn open_files(paths: &[PathBuf]) -> Result<Self> {
        let (parts, header) = open_whole(paths, Keys::All)?;
        Ok(Self { path: paths[0].clone(), data: Data::Files(parts), header, attached: None })
    }

    /// A whole model that is already in memory, such as a `Vec<u8>` or the result of `include_bytes!`.
    ///
    /// It is checked as [`Self::open`] checks a file. The bytes are kept, and not copied.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + Sync + 'static) -> Result<Self> {
        let header = Header::parse(bytes.as_ref())?;
        refuse_shard(&header)?;
        let (expected, actual) = (header.data_end(), bytes.as_ref().len() as u64);
        if actual < expected {
            return Err(Error::Truncated { expected, actual });
        }
        Ok(Self { path: PathBuf::new(), data: Data::Bytes(Box::new(bytes)), header, attached: None })
    }

    /// A model with no file: `generate` is given each read's tensor and start, and fills its bytes.
    #[doc(hidden)]
    pub fn generated(header: Header, generate: impl Fn(&Tensor, u64, &mut [u8]) + Send + Sync + 'static) -> Self {
        Self { path: PathBuf::new(), data: Data::Generated(Box::new(generate)), header, attached: None }
    }

    pub(super) fn held(header: Header, held: Arc<Held>) -> Result<Self> {
        refuse_shard(&header)?;
        Ok(Self { path: PathBuf::new(), data: Data::Held(held), header, attached: None })
    }

    /// The header that [`Self::open`] would give, from files whose tensor data may be missing.
    pub fn read_header(path: impl AsRef<Path>) -> Result<Header> {
        Ok(open_with_siblings(path.as_ref(), Keys::All)?.1)
    }

    /// The header that [`Self::open_files`] would give, less the vocabulary. It is enough to plan with, and far
    /// smaller.
    #[doc(hidden)]
    pub fn read_outline(paths: &[PathBuf]) -> Result<Header> {
        Ok(open_whole(paths, Keys::Outline)?.1)
    }

    /// The present stamp of each file that [`Self::open_files`] could read. Nothing is opened.
    #[doc(hidden)]
    pub fn stamps(paths: &[PathBuf]) -> Result<Vec<Stamp>> {
        let stamp = |path: &PathBuf| Ok(Stamp::of(&path.metadata().map_err(|cause| Error::io(path, cause))?));
        let shards = match paths {
            [path] => siblings_through_links(path).map(|(_, shards)| shards),
            _ => None,
        };
        // A whole model may have the name of a shard, so only the given paths must exist.
        let given = paths.iter().map(stamp).collect::<Result<Vec<_>>>()?;
        Ok(shards.map_or(given, |shards| shards.iter().flat_map(stamp).collect()))
    }

    /// The path it was opened by; empty if it has no file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The path of each of its shards. There are none if its bytes are not a file's.
    #[doc(hidden)]
    pub fn paths(&self) -> Vec<&Path> {
        if let Data::Files(parts) = &self.data { parts.iter().map(|part| &*part.path).collect() } else { Vec::new() }
    }

    /// Each shard's stamp as it was opened. There are none if its bytes are not a file's.
    #[doc(hidden)]
    pub fn opened_stamps(&self) -> Vec<Stamp> {
        if let Data::Files(parts) = &self.data { parts.iter().map(|part| part.stamp).collect() } else { Vec::new() }
    }

    /// The metadata and the list of tensors.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Closes the files, and keeps the header.
    pub fn into_header(self) -> Header {
        self.header
    }

    /// Fills `into` with the bytes of `tensor` from `start` on. Any number of threads may read at once.
    ///
    /// MXFP4 in Ollama's first layout comes in the usual one, and so only in whole blocks.
    pub fn read(&self, tensor: &Tensor, start: u64, into: &mut [u8]) -> Result<()> {
        if let (Some(other), Some(shard)) = (&self.attached, tensor.shard.checked_sub(Self::ATTACHED)) {
            return other.read(&Tensor { shard, ..tensor.clone() }, start, into);
        }
        let refused = |why: &str| Error::io(&self.path, io::Error::other(format!("{why} tensor {:?}", tensor.name)));
        if start.saturating_add(into.len() as u64) > tensor.bytes {
            return Err(refused("a read passes the end of"));
        }
        let (is_paired, block) = (tensor.kind == TensorType::PAIRED_MXFP4, Format::MXFP4.block_bytes());
        if is_paired && !(start.is_multiple_of(block as u64) && into.len().is_multiple_of(block)) {
            return Err(refused("a read cuts a block of"));
        }
        match &self.data {
            Data::Files(parts) => {
                let part = parts.get(tensor.shard).ok_or_else(|| refused("no shard of it has"))?;
                part.read(tensor.offset.saturating_add(start), into)?;
            }
            Data::Bytes(bytes) => {
                let first = usize::try_from(tensor.offset.saturating_add(start)).ok();
                let found = first.and_then(|first| (**bytes).as_ref().get(first..)?.get(..into.len()));
                into.copy_from_slice(found.ok_or_else(|| refused("the bytes end before"))?);
            }
            Data::Generated(generate) => generate(tensor, start, into),
            Data::Held(held) => {
                held.read(tensor.offset + start, into).ok_or_else(|| refused("the stream is not at"))?
            }
        }
        if is_paired {
            into.as_chunks_mut().0.iter_mut().for_each(unpair);
        }
        Ok(())
    }

    /// Tells the system that these bytes of `tensor` will not be read again, so that it can drop them from its cache.
    #[doc(hidden)]
    pub fn release(&self, tensor: &Tensor, bytes: Range<u64>) {
        if let Data::Files(parts) = &self.data
            && let Some(part) = parts.get(tensor.shard)
        {
            release(&part.file, tensor.offset + bytes.start..tensor.offset + bytes.end);
        }
    }
}

fn refuse_shard(header: &Header) -> Result<()> {
    Split::of(header)?.map_or(Ok(()), |Split { number, count, .. }| Err(Error::ShardInMemory { number, count }))
}

/// After the scale, byte `i` has weights `2i` and `2i + 1`, and is to have `i` and `i + 16`.
fn unpair([_, weights @ ..]: &mut [u8; 17]) {
    let paired = *weights;
    let weight = |index: usize| paired[index / 2] >> (index % 2 * 4) & 15;
    *weights = std::array::from_fn(|i| weight(i) | weight(i + 16) << 4);
}

fn open_whole(paths: &[PathBuf], keys: Keys) -> Result<(Vec<Part>, Header)> {
    let (parts, header) = match paths {
        [path] => open_with_siblings(path, keys)?,
        _ => open_together(paths, keys, None)?,
    };
    if let Some(part) = parts.iter().find(|part| part.stamp.length < part.needs) {
        let cause = Error::Truncated { expected: part.needs, actual: part.stamp.length };
        return Err(if parts.len() > 1 { cause.in_shard(&file_name(&part.path)) } else { cause });
    }
    Ok((parts, header))
}

fn open_one(path: &Path, keys: Keys) -> Result<(Part, Header)> {
    let failed = |cause| Error::io(path, cause);
    // The file's type is checked before it is opened, since opening a named pipe waits for a writer.
    let kind = path.metadata().map_err(failed)?.file_type();
    if !kind.is_file() {
        return Err(failed(io::Error::other(if kind.is_dir() { "it is a folder" } else { "it is not a file" })));
    }
    let file = File::open(path).map_err(failed)?;
    let stamp = Stamp::of(&file.metadata().map_err(failed)?);
    let part = Part { path: path.to_owned(), file, stamp, is_renamed: false.into(), needs: 0 };
    let header = Header::read_keys(stamp.length, keys, |offset, into| part.read(offset, into))?;
    Ok((Part { needs: header.data_end(), ..part }, header))
}

fn open_with_siblings(path: &Path, keys: Keys) -> Result<(Vec<Part>, Header)> {
    let (part, header) = open_one(path, keys)?;
    let Some(split @ Split { number, count, .. }) = Split::of(&header)? else { return Ok((vec![part], header)) };
    let (name, paths) = siblings_through_links(path).ok_or(Error::RenamedShard { number, count })?;
    split.check_name(&name)?;
    let mut missing = paths.iter().filter(|path| matches!(path.try_exists(), Ok(false)));
    if let Some(first) = missing.next() {
        return Err(Error::MissingShards { first: file_name(first), missing: 1 + missing.count(), count });
    }
    open_together(&paths, keys, Some((number - 1, (part, header))))
}

/// As [`siblings`], and follows links. A link's own name comes first: in a cache, it leads to a file that is named by
/// its hash.
fn siblings_through_links(path: &Path) -> Option<(String, Vec<PathBuf>)> {
    siblings(path).or_else(|| siblings(&path.canonicalize().ok()?))
}

/// The shard's own name, and the paths of all its model's shards.
fn siblings(path: &Path) -> Option<(String, Vec<PathBuf>)> {
    let name = path.file_name()?.to_str()?;
    Some((name.to_owned(), ShardName::parse(name)?.siblings().map(|name| path.with_file_name(name)).collect()))
}

/// `opened` is one of `paths` that need not be read again, with its place among them.
fn open_together(
    paths: &[PathBuf],
    keys: Keys,
    mut opened: Option<(usize, (Part, Header))>,
) -> Result<(Vec<Part>, Header)> {
    let mut parts = Vec::new();
    let header = Header::join(paths.iter().enumerate().map(|(place, path)| {
        let name = file_name(path);
        let (part, header) = match opened.take_if(|(at, _)| *at == place) {
            Some((_, opened)) => opened,
            None => open_one(path, keys).map_err(|cause| cause.in_shard(&name))?,
        };
        parts.push(part);
        Ok::<_, Error>((name, header))
    }))?;
    Ok((parts, header))
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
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

/// A browser opens no file, so nothing gets this far.
#[cfg(not(any(unix, windows)))]
fn read_exact_at(_: &File, _: &mut [u8], _: u64) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(target_os = "linux")]
fn release(file: &File, bytes: Range<u64>) {
    // The cache drops only folios that lie wholly inside the range, and they are up to 2 MiB.
    let start = bytes.start & !((2 << 20) - 1);
    if let Some(length) = std::num::NonZeroU64::new(bytes.end.saturating_sub(start)) {
        // This is only advice: if it is refused, the cache is reclaimed later instead.
        let _ = rustix::fs::fadvise(file, start, Some(length), rustix::fs::Advice::DontNeed);
    }
}

/// Windows keeps pages that were read, rather than mapped, on its standby list, which counts as available memory.
#[cfg(not(target_os = "linux"))]
fn release(_: &File, _: Range<u64>) {}
