//! Puts the tokens of images among those of a text.

use std::borrow::Cow;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::{Marks, Merger, TokenId, Tokenizer, Verbatim};
use crate::image::cut_at;
use crate::{Error, Image, Result};

/// Says what stands for an image in a model's prompts. The engine knows that from the model's tower.
pub trait ImageSpelling: Send + Sync + RefUnwindSafe {
    /// The parts, or why the model cannot look at `image`.
    fn spell(&self, image: &Image) -> Result<Vec<ImagePart>>;
}

/// A part of what stands for an image.
#[derive(Debug, Clone, PartialEq)]
pub enum ImagePart {
    /// This is tokenized together with the text beside it.
    Text(&'static str),
    /// A space that the text has here is left out.
    NoSpace,
    /// The token, of whatever kind, that has this spelling.
    Marker(String),
    /// Tokens from beyond the vocabulary, each of which stands for a row of the tower's output.
    Rows(Vec<TokenId>),
}

impl Tokenizer {
    /// The same tokenizer, for a model that has a tower.
    #[doc(hidden)]
    #[must_use]
    pub fn seeing(self, spelling: Arc<dyn ImageSpelling>) -> Self {
        Self(self.0, Some(spelling))
    }

    /// As [`Self::encode`], with each of `images` at its [offset](Image::at).
    pub fn encode_with_images(&self, text: &str, images: &[Image]) -> Result<Vec<TokenId>> {
        let (texts, images) = cut_at(text, images);
        self.encode_around(&texts, &images, &Verbatim)
    }

    /// Encodes a prompt that has an image between each two of `texts`.
    pub(crate) fn encode_around(&self, texts: &[&str], images: &[&Image], marks: &impl Marks) -> Result<Vec<TokenId>> {
        if images.len() > Image::MAX_IN_A_PROMPT {
            return Err(Error::TooManyImages(images.len()));
        }
        let (mut tokens, mut merger, mut text) = (Vec::new(), Merger::default(), Cow::from(texts[0]));
        for (image, after) in images.iter().zip(&texts[1..]) {
            let blind = || Error::NoVision("its file has no vision tower, and no projector came with it".into());
            for part in self.1.as_ref().ok_or_else(blind)?.spell(image)? {
                let own = match part {
                    ImagePart::Text(more) => {
                        text += more;
                        continue;
                    }
                    ImagePart::NoSpace => {
                        let len = text.strip_suffix(' ').unwrap_or(&text).len();
                        text.to_mut().truncate(len);
                        continue;
                    }
                    ImagePart::Marker(spelling) => {
                        let lacking = || Error::NoVision(format!("its vocabulary has no {spelling:?}"));
                        vec![self.find(&spelling).ok_or_else(lacking)?]
                    }
                    ImagePart::Rows(rows) => rows,
                };
                self.push_marked(&std::mem::take(&mut text), marks, &mut merger, &mut tokens);
                tokens.extend(own);
            }
            text += *after;
        }
        self.push_marked(&text, marks, &mut merger, &mut tokens);
        Ok(self.with_bos(tokens))
    }
}
