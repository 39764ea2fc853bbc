use bytemuck::Pod;

use crate::{Error, Result};

cfg_select! {
    browser => {
        /// A browser has no pages to map. The words are as wide as WebAssembly's vectors.
        type Pages = Box<[u128]>;

        fn zeroed(bytes: usize) -> Option<Pages> {
            bytemuck::try_zeroed_slice_box(bytes.div_ceil(size_of::<u128>())).ok()
        }
    }
    _ => {
        type Pages = memmap2::MmapMut;

        fn zeroed(bytes: usize) -> Option<Pages> {
            Pages::map_anon(bytes).ok()
        }
    }
}

/// Zeroed, page-aligned memory straight from the system, which gives a page RAM only when it is first touched.
#[derive(Debug, Default)]
pub struct Buffer(Option<(Pages, usize)>);

impl Buffer {
    pub fn new(bytes: u64) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self(None));
        }
        let pages = usize::try_from(bytes).ok().and_then(|bytes| Some((zeroed(bytes)?, bytes)));
        pages.map(|pages| Self(Some(pages))).ok_or_else(|| Error::OutOfMemory { device: "the CPU".into(), bytes })
    }

    /// As [`Self::new`], for memory that will all be used: large pages fill faster and stream faster.
    pub fn with_large_pages(bytes: u64) -> Result<Self> {
        let buffer = Self::new(bytes)?;
        #[cfg(target_os = "linux")]
        if let Some((map, _)) = &buffer.0 {
            // This is only advice. Windows gives large pages only to privileged programs.
            let _ = map.advise(memmap2::Advice::HugePage);
        }
        Ok(buffer)
    }

    /// The memory as a slice of as many whole `T` as it holds.
    pub fn as_slice<T: Pod>(&self) -> &[T] {
        let Some((pages, bytes)) = &self.0 else { return &[] };
        bytemuck::cast_slice(&bytemuck::cast_slice::<_, u8>(pages)[..bytes - bytes % size_of::<T>()])
    }

    pub fn as_mut_slice<T: Pod>(&mut self) -> &mut [T] {
        let Some((pages, bytes)) = &mut self.0 else { return &mut [] };
        bytemuck::cast_slice_mut(&mut bytemuck::cast_slice_mut::<_, u8>(pages)[..*bytes - *bytes % size_of::<T>()])
    }
}
