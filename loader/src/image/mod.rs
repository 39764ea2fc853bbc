//! The images in a conversation.

#[cfg(feature = "images")]
mod file;

use std::borrow::Cow;
use std::fmt;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::{Error, Result};

/// A picture in a [`Message`](crate::Message). A clone is cheap: it shares the bytes.
///
/// ```no_run
/// # use onecopy_loader::{Image, Message};
/// let mut message = Message::user("What colour is this?");
/// message.images.push(Image::from_rgba(1, 1, vec![255, 0, 0, 255])?);
/// # Ok::<(), onecopy_loader::Error>(())
/// ```
#[derive(Clone)]
pub struct Image {
    source: Arc<Source>,
    /// The width and the height, once it is upright.
    size: [usize; 2],
    digest: [u8; 32],
    offset: usize,
}

enum Source {
    Rgb(Vec<u8>),
    /// A file is decoded only when a model has to look at it, which it does not if its cache has the image.
    #[cfg(feature = "images")]
    File(Vec<u8>),
}

impl Image {
    /// The most pixels in an image. The largest photo of a phone has 200 million.
    pub const MAX_PIXELS: usize = 250_000_000;
    /// The most pixels along a side.
    pub const MAX_SIDE: usize = 65_535;
    /// The most images in a prompt.
    pub const MAX_IN_A_PROMPT: usize = 1000;

    /// An image of these `pixels`, which come row by row as red, green, blue and alpha. What is transparent becomes white.
    pub fn from_rgba(width: usize, height: usize, pixels: Vec<u8>) -> Result<Self> {
        check_size([width, height])?;
        if pixels.len() != 4 * width * height {
            let count = pixels.len();
            return Err(Error::Image(format!("{count} bytes are not the 4 of each of {width} × {height} pixels")));
        }
        let (rgb, size) = (on_white(pixels), [width, height]);
        let digest = Sha256::new().chain_update(format!("{size:?}")).chain_update(&rgb).finalize().into();
        Ok(Self { source: Source::Rgb(rgb).into(), size, digest, offset: 0 })
    }

    /// Its pixels from left to right, once it is upright.
    pub fn width(&self) -> usize {
        self.size[0]
    }

    /// Its pixels from top to bottom, once it is upright.
    pub fn height(&self) -> usize {
        self.size[1]
    }

    /// It stands after this many bytes of its message's text, and not before all of that.
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { offset, ..self }
    }

    /// The bytes of its message's text that come before it.
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// This tells it from any other.
    #[doc(hidden)]
    pub fn digest(&self) -> &[u8; 32] {
        &self.digest
    }

    /// Its pixels, upright, as `[height, width, 3]`.
    #[doc(hidden)]
    pub fn rgb(&self) -> Result<Cow<'_, [u8]>> {
        match &*self.source {
            Source::Rgb(pixels) => Ok(pixels.into()),
            #[cfg(feature = "images")]
            Source::File(bytes) => file::decode(bytes).map(Cow::from),
        }
    }
}

/// `text` cut at each of `images`: the parts, which are one more, and the images in their order there.
pub(crate) fn cut_at<'a>(text: &'a str, images: &'a [Image]) -> (Vec<&'a str>, Vec<&'a Image>) {
    let mut images = Vec::from_iter(images);
    images.sort_by_key(|image| image.offset);
    let ends = images.iter().map(|image| text.floor_char_boundary(image.offset)).chain([text.len()]);
    (ends.scan(0, |start, end| Some(&text[std::mem::replace(start, end)..end])).collect(), images)
}

fn check_size([width, height]: [usize; 2]) -> Result<()> {
    let (pixels, side) = (Image::MAX_PIXELS, Image::MAX_SIDE);
    let limit = match width.saturating_mul(height) {
        0 => "it must have one".into(),
        all if all > pixels => format!("the most is {} million", pixels / 1_000_000),
        _ if width.max(height) > side => format!("the most along a side is {side}"),
        _ => return Ok(()),
    };
    Err(Error::Image(format!("it has {width} × {height} pixels, and {limit}")))
}

/// Lays pixels of four bytes over white, in place, which leaves three of each.
fn on_white(mut pixels: Vec<u8>) -> Vec<u8> {
    let count = pixels.len() / 4;
    for index in 0..count {
        let alpha = u32::from(pixels[4 * index + 3]);
        for channel in 0..3 {
            let blended = u32::from(pixels[4 * index + channel]) * alpha + 255 * (255 - alpha);
            pixels[3 * index + channel] = ((blended + 127) / 255) as u8;
        }
    }
    pixels.truncate(3 * count);
    pixels
}

impl PartialEq for Image {
    fn eq(&self, other: &Self) -> bool {
        (self.digest, self.offset) == (other.digest, other.offset)
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Image").field("size", &self.size).field("offset", &self.offset).finish_non_exhaustive()
    }
}
