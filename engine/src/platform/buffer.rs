use bytemuck::Pod;
use memmap2::MmapMut;

use crate::{Error, Result};

/// Zeroed, page-aligned memory straight from the system, which gives a page RAM only when it is first touched.
#[derive(Debug, Default)]
pub struct Buffer(Option<MmapMut>);

impl Buffer {
    pub fn new(bytes: u64) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self(None));
        }
        let map = usize::try_from(bytes).ok().and_then(|bytes| MmapMut::map_anon(bytes).ok());
        map.map(|map| Self(Some(map))).ok_or_else(|| Error::OutOfMemory { device: "the CPU".into(), bytes })
    }

    /// As [`Self::new`], for memory that will all be used: large pages fill faster and stream faster.
    pub fn with_large_pages(bytes: u64) -> Result<Self> {
        let buffer = Self::new(bytes)?;
        #[cfg(target_os = "linux")]
        if let Some(map) = &buffer.0 {
            // This is only advice. Windows gives large pages only to privileged programs.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Ok(buffer)
    }

    /// The memory as a slice of as many whole `T` as it holds.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        self.0.as_ref().map_or(&[], |map| bytemuck::cast_slice(&map[..map.len() - map.len() % size_of::<T>()]))
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        let Some(map) = &mut self.0 else { return &mut [] };
        let whole = map.len() - map.len() % size_of::<T>();
        bytemuck::cast_slice_mut(&mut map[..whole])
    }
}
