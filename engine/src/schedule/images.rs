//! A request's images. A view is encoded only if prefill has to pass it, and its features are held only meanwhile.

use std::collections::{BTreeMap, HashMap};
use std::task::Poll;

use futures_channel::oneshot::Receiver;

use crate::program::{FIRST_VIEW_TOKEN, Features, ImageLayout, View};
use crate::state::{SequenceState, Views};
use crate::vision::{Crop, Picture};
use crate::{Error, Image, Result};

/// A view's features, and whether the tower ran for them.
pub type Encoding = Receiver<Result<(Features, bool)>>;

/// What encodes views, beside the batches.
pub trait Encoder {
    fn layout(&self) -> &ImageLayout;

    /// Dropping the result cancels the work. Only a request with the same `salt` may be spared it later.
    fn encode(&self, crop: Crop, salt: Option<String>) -> Encoding;
}

pub fn tower_failure(cause: impl ToString) -> Error {
    Error::Device { device: "the vision tower".into(), cause: cause.to_string() }
}

#[derive(Default)]
pub struct Images {
    /// The prompt's views, and what each shows.
    views: Views,
    crops: Vec<Crop>,
    /// The views that have been asked for and have not come, by their indices.
    asked: BTreeMap<usize, Encoding>,
    /// As [`Summary::encoded_tokens`](super::Summary::encoded_tokens).
    pub encoded_tokens: usize,
}

impl Images {
    /// Finds the views of `images` in `prompt`. Each of its tokens from beyond the vocabulary must be in a whole one,
    /// with text on both sides, so nobody reaches the cache of an image that they do not have.
    pub fn in_prompt(prompt: &[u32], images: &[Image], encoder: Option<&dyn Encoder>) -> Result<Self> {
        let (mut own, Some(layout)) = (Self::default(), encoder.map(Encoder::layout)) else {
            return Ok(Self::default());
        };
        let crops = images.iter().flat_map(|image| Picture::crops(image, layout));
        let known: HashMap<_, _> = crops.map(|crop| (crop.name.tokens(crop.tokens.len()), crop)).collect();
        let mut start = 0;
        for run in prompt.chunk_by(|one, next| (*one < FIRST_VIEW_TOKEN) == (*next < FIRST_VIEW_TOKEN)) {
            if run[0] >= FIRST_VIEW_TOKEN {
                let stray = || Error::InvalidOption("the prompt has tokens of an image that the request lacks".into());
                let crop =
                    known.get(run).filter(|_| start > 0 && start + run.len() < prompt.len()).ok_or_else(stray)?;
                let &ImageLayout { is_spatial, mutual, .. } = layout;
                own.views.0.push(View { start, grid: crop.tokens, is_spatial, mutual, features: None });
                own.crops.push(crop.clone());
            }
            start += run.len();
        }
        Ok(own)
    }

    /// The length of the prompt up to the end of its last view.
    pub fn end(&self) -> Option<usize> {
        self.views.0.last().map(|view| view.positions().end)
    }

    /// Tells a sequence that the request starts on where the views are.
    pub fn show(&mut self, state: &mut SequenceState) {
        self.asked.retain(|&index, _| index >= self.views.next(state.cached()));
        state.views = self.views.clone();
    }

    /// Ready if the sequence can take its next tokens. The view after its next is asked for too, to keep the tower busy.
    pub fn supply(
        &mut self,
        state: &mut SequenceState,
        encoder: &dyn Encoder,
        salt: &Option<String>,
    ) -> Poll<Result<()>> {
        let (position, next) = (state.cached(), state.views.next(state.cached()));
        let (passed, coming) = state.views.0.split_at_mut(next);
        passed.last_mut().into_iter().for_each(|view| view.features = None);
        for (index, _) in (next..).zip(&*coming).take(2).filter(|(_, view)| view.features.is_none()) {
            self.asked.entry(index).or_insert_with(|| encoder.encode(self.crops[index].clone(), salt.clone()));
        }
        let Some(view) = coming.first_mut().filter(|view| view.start <= position && view.features.is_none()) else {
            return Poll::Ready(Ok(()));
        };
        let stopped = |_| tower_failure("its thread has stopped");
        let encoding = self.asked.get_mut(&next).expect("it has just been asked for");
        let Some(encoded) = encoding.try_recv().map_err(stopped)? else { return Poll::Pending };
        let (features, is_new) = encoded?;
        self.asked.remove(&next);
        self.encoded_tokens += if is_new { view.grid.len() } else { 0 };
        view.features = Some(features);
        Poll::Ready(Ok(()))
    }
}
