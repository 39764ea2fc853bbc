//! PNG, JPEG, WebP and GIF files.

use std::fs::File;
use std::io::{self, Cursor, Read};
use std::path::Path;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader};
use sha2::{Digest, Sha256};

use super::{Image, Source, check_size, on_white};
use crate::error::printable;
use crate::{Error, Result};

/// The most bytes of a file, and of its pixels as they are decoded.
const MAX_BYTES: u64 = 1 << 30;

impl Image {
    /// The image in a file's `bytes`: PNG, JPEG, WebP or GIF, whatever its name. An animation gives its first frame.
    ///
    /// Only the header is read now. Damage after that fails the request that first needs the pixels.
    pub fn from_bytes(bytes: impl Into<Vec<u8>>) -> Result<Self> {
        use Orientation::{Rotate90, Rotate90FlipH, Rotate270, Rotate270FlipH};
        let bytes = bytes.into();
        let size = open(&bytes).map(|(decoder, orientation)| match (decoder.dimensions(), orientation) {
            ((width, height), Rotate90 | Rotate270 | Rotate90FlipH | Rotate270FlipH) => [height, width],
            ((width, height), _) => [width, height],
        })?;
        let (size, digest) = (size.map(|side| side as usize), Sha256::digest(&bytes).into());
        Ok(Self { source: Source::File(bytes).into(), size, digest, offset: 0 })
    }

    /// As [`Self::from_bytes`], for the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        match read.map_err(|cause| Error::io(path, cause))? as u64 {
            ..=MAX_BYTES => Self::from_bytes(bytes),
            _ => Err(Error::io(path, io::Error::other("it has over 1 GiB, which is the most for an image"))),
        }
    }
}

pub fn decode(bytes: &[u8]) -> Result<Vec<u8>> {
    let (decoder, orientation) = open(bytes)?;
    let mut image = DynamicImage::from_decoder(decoder).map_err(unreadable)?;
    image.apply_orientation(orientation);
    Ok(if image.color().has_alpha() { on_white(image.into_rgba8().into_raw()) } else { image.into_rgb8().into_raw() })
}

/// Reads the header, and checks the limits.
fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation)> {
    let format = format_of(bytes)?;
    if format == ImageFormat::Jpeg && !is_whole_jpeg(bytes) {
        return Err(Error::Image("it is damaged: the JPEG file ends early".into()));
    }
    let mut decoder = ImageReader::with_format(Cursor::new(bytes), format).into_decoder().map_err(unreadable)?;
    let (width, height) = decoder.dimensions();
    check_size([width as usize, height as usize])?;
    if decoder.total_bytes() > MAX_BYTES {
        return Err(Error::Image(format!("its {width} × {height} pixels would take over 1 GiB; save it in 8 bits")));
    }
    let orientation = decoder.orientation().map_err(unreadable)?;
    Ok((decoder, orientation))
}

fn format_of(bytes: &[u8]) -> Result<ImageFormat> {
    let what = match image::guess_format(bytes) {
        Ok(format @ (ImageFormat::Png | ImageFormat::Jpeg | ImageFormat::WebP | ImageFormat::Gif)) => {
            return Ok(format);
        }
        Ok(other) => format!("it is {}", format!("{other:?}").to_uppercase()),
        Err(_) if bytes.is_empty() => "it is empty".into(),
        // An iPhone's photos are in this format.
        Err(_) if bytes.get(4..10) == Some(b"ftyphe") => "it is HEIC".into(),
        Err(_) => format!("it starts with \"{}\"", bytes[..bytes.len().min(12)].escape_ascii()),
    };
    Err(Error::Image(format!("{what}, and must be PNG, JPEG, WebP or GIF")))
}

/// Whether the marker that ends an image follows its first scan. The decoder would fill what is missing with grey.
fn is_whole_jpeg(bytes: &[u8]) -> bool {
    const SCAN: u8 = 0xda;
    let mut rest = &bytes[2..];
    loop {
        rest = match *rest {
            [0xff, SCAN, ..] => return rest.windows(2).any(|pair| pair == [0xff, 0xd9]),
            // A segment is passed over whole, since a thumbnail in it has a scan and an end of its own.
            [0xff, 0xc0..=0xfe, high, low, ..] => {
                rest.get(2 + usize::from(u16::from_be_bytes([high, low]))..).unwrap_or_default()
            }
            [_, ..] => &rest[1..],
            [] => return false,
        };
    }
}

fn unreadable(error: ImageError) -> Error {
    let cause = printable(error.to_string().trim());
    Error::Image(match error {
        ImageError::Unsupported(_) | ImageError::Limits(_) => cause,
        _ => format!("it is damaged: {cause}"),
    })
}
