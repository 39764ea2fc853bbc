//! Reading a request's body, within limits on its size, its depth and its time.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{FromRef, FromRequest, Request};
use axum::http::StatusCode;
use http_body_util::BodyExt;
use onecopy_store::decode_text;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::fields::Fields;
use crate::failure::{Failure, Outcome, blocking};

/// This is about four million tokens.
const MAX_BYTES: usize = 16 << 20;
/// A phone's photo takes up to about 16 MiB in base64, and a chat sends all of its images with each turn.
const MAX_BYTES_WITH_IMAGES: usize = 64 << 20;
const MAX_DEPTH: usize = 64;
/// Two bytes of JSON can become a whole `Value`, so those are counted too.
const MAX_VALUES: usize = 1 << 20;
/// The bytes that the bodies of all requests in progress may take together.
const ROOM: usize = 256 << 20;

#[derive(Clone)]
pub struct BodyLimits {
    /// This has a permit for each byte of the [`ROOM`] that is free.
    room: Arc<Semaphore>,
    timeout: Duration,
}

impl BodyLimits {
    pub fn new(timeout: Duration) -> Self {
        Self { room: Arc::new(Semaphore::new(ROOM)), timeout }
    }

    pub fn bytes_in_use(&self) -> usize {
        ROOM - self.room.available_permits()
    }

    /// The next part of a body that is not held in memory. Each part has the time that a whole one would.
    pub async fn next_part(&self, body: &mut Body) -> Outcome<Option<Bytes>> {
        self.in_time(next_part(body)).await
    }

    async fn in_time<T>(&self, reading: impl Future<Output = Outcome<T>>) -> Outcome<T> {
        let late = |_| {
            let seconds = self.timeout.as_secs();
            Failure::new(StatusCode::REQUEST_TIMEOUT, format!("the request's body did not arrive within {seconds} s"))
        };
        tokio::time::timeout(self.timeout, reading).await.map_err(late)?
    }
}

/// A request's body, whatever its `Content-Type`: `curl -d` sends none that fits.
pub struct Posted {
    pub fields: Fields,
    pub arrival: Arrival,
}

/// A body that may be larger than a [`Posted`] one, by the images in it.
pub struct Illustrated {
    posted: Posted,
    bytes: usize,
}

/// When a request came, and the memory that its body takes. It is kept until the request has been answered.
pub struct Arrival {
    pub time: Instant,
    /// Its share of the [`ROOM`].
    room: Option<OwnedSemaphorePermit>,
}

impl Arrival {
    fn reserve(&mut self, limits: &BodyLimits, bytes: usize) -> Outcome<()> {
        let full =
            |_| Failure::unavailable(format!("other requests take all {} MiB for bodies; try later", ROOM >> 20));
        let more = limits.room.clone().try_acquire_many_owned(bytes as u32).map_err(full)?;
        match &mut self.room {
            Some(room) => room.merge(more),
            None => self.room = Some(more),
        }
        Ok(())
    }
}

impl<S: Sync + Send> FromRequest<S> for Posted
where
    BodyLimits: FromRef<S>,
{
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Outcome<Self> {
        Ok(Illustrated::read(request, BodyLimits::from_ref(state), MAX_BYTES).await?.posted)
    }
}

impl<S: Sync + Send> FromRequest<S> for Illustrated
where
    BodyLimits: FromRef<S>,
{
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Outcome<Self> {
        Self::read(request, BodyLimits::from_ref(state), MAX_BYTES_WITH_IMAGES).await
    }
}

impl Illustrated {
    pub fn fields(&mut self) -> &mut Fields {
        &mut self.posted.fields
    }

    /// The request, if it is within the usual limit once these bytes of images are set aside.
    pub fn without(self, image_bytes: usize) -> Outcome<Posted> {
        // JSON may spell a line break or a slash of base64 in two bytes.
        match self.bytes.saturating_sub(image_bytes + image_bytes / 8) {
            ..=MAX_BYTES => Ok(self.posted),
            _ => Err(too_large(format!("the body is larger than {} MiB, apart from any images", MAX_BYTES >> 20))),
        }
    }

    async fn read(request: Request, limits: BodyLimits, most: usize) -> Outcome<Self> {
        let mut arrival = Arrival { time: Instant::now(), room: None };
        let bytes = limits.in_time(read(request.into_body(), most, &limits, &mut arrival)).await?;
        blocking(move || {
            let not_json = |cause: String| Failure::bad_request(format!("the body is not JSON: {cause}"));
            // PowerShell writes a byte-order mark.
            let json = decode_text(&bytes).map_err(not_json)?;
            arrival.reserve(&limits, count_values(json.as_bytes())? * size_of::<Value>())?;
            match parse(&json) {
                Ok(Value::Object(fields)) => {
                    Ok(Self { posted: Posted { fields: Fields(fields), arrival }, bytes: bytes.len() })
                }
                Ok(_) => Err(Failure::bad_request("the body must be a JSON object")),
                Err(_) if bytes.is_empty() => Err(Failure::bad_request("the request has no body")),
                Err(error) => Err(not_json(error.to_string())),
            }
        })
        .await
    }
}

async fn read(mut body: Body, most: usize, limits: &BodyLimits, arrival: &mut Arrival) -> Outcome<Vec<u8>> {
    let within_limit = |bytes: u64| match bytes <= most as u64 {
        true => Ok(()),
        false => Err(too_large(format!("the body is larger than {} MiB", most >> 20))),
    };
    within_limit(body.size_hint().lower())?;
    let mut bytes = Vec::new();
    while let Some(data) = next_part(&mut body).await? {
        within_limit((bytes.len() + data.len()) as u64)?;
        arrival.reserve(limits, data.len())?;
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}

async fn next_part(body: &mut Body) -> Outcome<Option<Bytes>> {
    let frame = body.frame().await.transpose();
    let frame = frame.map_err(|error| Failure::bad_request(format!("cannot read the body: {error}")))?;
    Ok(frame.map(|frame| frame.into_data().unwrap_or_default()))
}

fn too_large(message: String) -> Failure {
    Failure::new(StatusCode::PAYLOAD_TOO_LARGE, message)
}

/// Parses JSON, in which half of a surrogate pair is U+FFFD. JavaScript writes one where it cuts a string inside an emoji.
pub fn parse(json: &str) -> serde_json::Result<Value> {
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut mended, mut at) = (Cow::Borrowed(json), 0);
    while let Some(skipped) = json.as_bytes().iter().skip(at).position(|&byte| byte == b'\\') {
        at += skipped;
        at += match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => 12,
            (Some(0xd800..0xe000), _) => {
                mended.to_mut().replace_range(at..at + 6, "\\ufffd");
                6
            }
            _ => 2,
        };
    }
    serde_json::from_str(&mended)
}

/// How many values `json` has at most. Too many, or too deep a nest, is refused before any is built.
pub fn count_values(json: &[u8]) -> Outcome<usize> {
    let (mut values, mut depth, mut in_string, mut escaped) = (1, 0_usize, false, false);
    for &byte in json {
        match byte {
            _ if escaped => escaped = false,
            b'\\' => escaped = in_string,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b'[' | b'{' if depth == MAX_DEPTH => {
                return Err(Failure::bad_request(format!("the JSON is nested more than {MAX_DEPTH} deep")));
            }
            b'[' | b'{' => (depth, values) = (depth + 1, values + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' => values += 1,
            _ => {}
        }
    }
    match values {
        ..=MAX_VALUES => Ok(values),
        _ => Err(too_large(format!("the JSON has more than {MAX_VALUES} values"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_of_a_surrogate_pair_is_the_replacement_character() {
        let json = r#"["\ud83c", "\uDF07é\ud83c\ud83c\udf07", "\\ud83c", "\\\ud83c\n"]"#;
        assert_eq!(
            parse(json).unwrap(),
            serde_json::json!(["\u{fffd}", "\u{fffd}é\u{fffd}🌇", "\\ud83c", "\\\u{fffd}\n"])
        );
        assert!(parse("\"\\é\\").is_err());
    }

    #[test]
    fn brackets_and_commas_in_strings_do_not_count() {
        let json = format!(r#"{{"a\\":"\"{}","b":[1,2]}}"#, "[,".repeat(100));
        assert_eq!(count_values(json.as_bytes()).unwrap(), 5);
        assert!(count_values(&[b'['; MAX_DEPTH]).is_ok() && count_values(&[b'['; MAX_DEPTH + 1]).is_err());
    }
}
