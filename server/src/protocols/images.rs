//! The images in a request. They come in base64, since the server fetches no address and opens no path for a client.

use base64::Engine;
use base64::engine::general_purpose::{GeneralPurpose, NO_PAD};
use onecopy::{Image, Message};
use percent_encoding::percent_decode_str;

use crate::failure::{Failure, Outcome, blocking};
use crate::http::body::{Illustrated, Posted};
use crate::http::fields::Fields;

const BASE64: GeneralPurpose = GeneralPurpose::new(&base64::alphabet::STANDARD, NO_PAD);
const SEND_BYTES: &str = "the server fetches no address and opens no file, so send the image's bytes in base64";

/// What the messages of one request have held so far.
#[derive(Default)]
pub struct Tally {
    /// The JSON values within strings, which the limits on a body do not see.
    pub quoted_values: usize,
    images: usize,
    image_bytes: usize,
}

/// Has `read` take the messages out of a request. That decodes and hashes their images, so it has a thread of its own.
pub async fn read_with<T: Send + 'static>(
    mut request: Illustrated,
    read: impl FnOnce(&mut Fields, &mut Tally) -> Outcome<T> + Send + 'static,
) -> Outcome<(Posted, T)> {
    blocking(move || {
        let mut tally = Tally::default();
        let taken = read(request.fields(), &mut tally)?;
        Ok((request.without(tally.image_bytes)?, taken))
    })
    .await
}

impl Tally {
    /// Adds the image in base64 or in a `data:` URL after the text that `message` has so far.
    pub fn add_image(&mut self, message: &mut Message, sent: &str) -> Outcome<()> {
        message.images.push(self.image(sent)?.at(message.content.len()));
        Ok(())
    }

    /// Adds Ollama's `images`. Each takes the place of an `[img]` or of its `[img-N]` in the text, or else comes before it.
    pub fn add_listed(&mut self, message: &mut Message, fields: &mut Fields) -> Outcome<()> {
        let read = |(index, sent): (_, String)| self.image(&sent).map(Some).map_err(|why| why.within("images", index));
        let listed = fields.or_default::<Vec<String>>("images")?.into_iter().enumerate();
        let mut images = listed.map(read).collect::<Outcome<Vec<_>>>()?;
        if images.is_empty() {
            return Ok(());
        }
        let (text, mut next) = (std::mem::take(&mut message.content), 0..);
        let mut pieces = text.split("[img");
        message.content.extend(pieces.next());
        for piece in pieces {
            let marked = piece.split_once(']').and_then(|(number, after)| {
                let index = if number.is_empty() { next.next()? } else { number.strip_prefix('-')?.parse().ok()? };
                message.images.push(images.get_mut::<usize>(index)?.take()?.at(message.content.len()));
                Some(["", after])
            });
            message.content.extend(marked.unwrap_or(["[img", piece]));
        }
        message.images.extend(images.into_iter().flatten());
        Ok(())
    }

    fn image(&mut self, sent: &str) -> Outcome<Image> {
        (self.images, self.image_bytes) = (self.images + 1, self.image_bytes + sent.len());
        if self.images > Image::MAX_IN_A_PROMPT {
            return Err(Failure::bad_request(format!("a request may have {} images", Image::MAX_IN_A_PROMPT)));
        }
        Image::from_bytes(bytes(sent.trim())?).map_err(Failure::from)
    }
}

/// Fails if a request still has images, now that those in the places that its route reads have been taken.
pub fn refuse_unread(request: &mut Fields) -> Outcome<()> {
    let why = "an image goes in a chat's message, or in the images of /api/generate";
    ["images", "image_data"].into_iter().try_for_each(|name| request.refuse(name, why))
}

pub fn not_sent(what: &str) -> Failure {
    Failure::bad_request(format!("an image by its {what} is not supported: {SEND_BYTES}"))
}

/// A URL's media type is passed over, since the bytes tell their own. Base64 may have white space, either alphabet and
/// any padding.
fn bytes(sent: &str) -> Outcome<Vec<u8>> {
    let encoded = match sent.split_once(':') {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case("data") => rest.split_once(',').unwrap_or_default().1,
        Some(_) => return Err(not_sent("address")),
        None => sent,
    };
    let standard = |byte: u8| match byte {
        b'-' => b'+',
        b'_' => b'/',
        _ => byte,
    };
    let letters = percent_decode_str(encoded).filter(|&byte| !byte.is_ascii_whitespace() && byte != b'=');
    let wrong = |cause: base64::DecodeError| {
        let cause = cause.to_string().to_lowercase();
        Failure::bad_request(format!("the image is not base64 ({}); {SEND_BYTES}", cause.trim_end_matches('.')))
    };
    BASE64.decode(Vec::from_iter(letters.map(standard))).map_err(wrong)
}
