//! The tokens that stand for an image in a prompt.

use onecopy_loader::{ImagePart, ImageSpelling};
use sha2::{Digest, Sha256};

use super::Picture;
use crate::program::{FIRST_VIEW_TOKEN, ImageLayout, Sizing, VIEW_NAME_TOKENS};
use crate::{Image, LoaderError};

/// What tells one view from all others: 248 bits of a hash. Its tokens repeat this, so a prefix that has the same tokens
/// has the same image.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ViewName([u32; VIEW_NAME_TOKENS]);

impl ViewName {
    pub(super) fn of(image: &Image, view: usize) -> Self {
        let hash: [u8; 32] = Sha256::new().chain_update(image.digest()).chain_update([view as u8]).finalize().into();
        Self(std::array::from_fn(|word| u32::from_le_bytes(hash.as_chunks().0[word]) | FIRST_VIEW_TOKEN))
    }

    pub fn tokens(self, count: usize) -> Vec<u32> {
        self.0.into_iter().cycle().take(count).collect()
    }
}

impl ImageSpelling for ImageLayout {
    fn spell(&self, image: &Image) -> Result<Vec<ImagePart>, LoaderError> {
        use ImagePart::{Marker, NoSpace, Rows, Text};
        let [open, close] = self.markers.map(|spelling| Marker(spelling.into()));
        let mut views = Vec::from_iter(Picture::crops(image, self).iter().map(|own| own.name.tokens(own.tokens.len())));
        let whole = Rows(views.pop().expect("an image has a view"));
        if !matches!(self.sizing, Sizing::Tiled { .. }) {
            return Ok(vec![Text(self.gap), open, whole, close, Text(self.gap)]);
        }
        // SmolVLM's template has a space after the speaker's name only if text comes first.
        let (mut parts, [across, _]) = (vec![NoSpace], self.views([image.width(), image.height()]).1);
        for (row, tiles) in (1..).zip(views.chunks(across)) {
            for (column, tile) in (1..).zip(tiles) {
                parts.extend([open.clone(), Marker(format!("<row_{row}_col_{column}>")), Rows(tile.clone())]);
            }
            parts.push(Text("\n"));
        }
        parts.extend([
            Text(if views.is_empty() { "" } else { "\n" }),
            open,
            Marker("<global-img>".into()),
            whole,
            close,
        ]);
        Ok(parts)
    }
}

/// Stands in for a tower that is left out, and says why.
pub struct Blind(pub String);

impl ImageSpelling for Blind {
    fn spell(&self, _: &Image) -> Result<Vec<ImagePart>, LoaderError> {
        Err(LoaderError::NoVision(self.0.clone()))
    }
}
