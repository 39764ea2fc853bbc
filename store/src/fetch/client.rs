//! GET requests: redirects, credentials and retries.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io::{self, Read};
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ureq::{Agent, Body};
use url::Url;

use super::agent::Origin;
use super::endpoint::Endpoint;
use crate::environment::Environment;
use crate::error::Error;
use crate::progress::Observer;

pub type Response = ureq::http::Response<Body>;

/// The header in which the hub gives the reason for a refusal.
const MESSAGE: &str = "x-error-message";
const NOT_AN_ADDRESS: &str = "the server points to something that is not a web address";
const MAX_REDIRECTS: usize = 10;
/// The pause before each new try.
const PAUSES: [Duration; 3] = [Duration::from_millis(250), Duration::from_secs(1), Duration::from_secs(3)];
/// A rate limit that lasts longer is reported instead of waited for.
const LONGEST_WAIT_SECONDS: u64 = 30;

/// A failure that trying again may cure.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
struct Transient {
    cause: String,
    wait: Duration,
}

pub fn transient(cause: impl Into<String>) -> anyhow::Error {
    Transient { cause: cause.into(), wait: Duration::ZERO }.into()
}

/// Counts the failures in a row of one job.
#[derive(Default)]
pub struct Retries(usize);

impl Retries {
    /// Pauses if the job deserves another try, and gives the error back if not.
    pub fn allow(&mut self, error: anyhow::Error, observer: &Observer) -> Result<()> {
        let Some(Transient { cause, wait }) = error.downcast_ref() else { return Err(error) };
        let Some(pause) = PAUSES.get(self.0) else {
            bail!("{cause}; check the connection and any proxy, then run this again: what has arrived is kept");
        };
        let until = Instant::now() + *pause.max(wait);
        self.0 += 1;
        observer.wait(format_args!("Trying again: {cause}"), || Ok((Instant::now() >= until).then_some(())))
    }
}

/// What differs between the hub and Ollama's registry.
pub trait Api {
    /// What errors call the server, such as "the hub".
    fn title(&self) -> &'static str;
    /// The variable that sets the address.
    fn variable(&self) -> &'static str;
    /// A header that is sent to the server's own scheme, host and port, and never to where it redirects.
    fn header(&self) -> Option<(&'static str, String)>;
    /// What to add to the news of a rate limit.
    fn rate_advice(&self) -> &'static str {
        ""
    }
    /// What a status of the server's own means, if it has a meaning.
    fn refusal(&self, host: &str, response: &Response) -> Option<anyhow::Error>;
}

/// One address, with the agent and the headers that are meant for it. Any thread may ask it.
#[derive(Clone)]
pub struct Target {
    agent: Agent,
    url: String,
    headers: BTreeMap<&'static str, String>,
}

impl Target {
    pub(super) fn get(&self, range: Option<&Range<u64>>) -> Result<Response, ureq::Error> {
        let range = range.map(|range| ("Range", format!("bytes={}-{}", range.start, range.end - 1)));
        let headers = self.headers.clone().into_iter().chain(range);
        headers.fold(self.agent.get(&self.url), |request, (name, value)| request.header(name, value)).call()
    }
}

pub struct Client {
    /// The server's address, with no credentials and no slash at the end.
    pub endpoint: String,
    pub observer: Observer,
    pub(super) server: Box<dyn Api>,
    home: Origin,
    /// These headers go to `home` alone.
    headers: BTreeMap<&'static str, String>,
    /// What a server's message must not repeat.
    secrets: Vec<String>,
    environment: Environment,
    timeout: Duration,
    has_answered: Cell<bool>,
    agents: RefCell<HashMap<Origin, Agent>>,
}

impl Client {
    /// Credentials in `endpoint` take the place of a token, as in the hub's own client.
    pub fn new(
        endpoint: Endpoint,
        server: impl Api + 'static,
        environment: &Environment,
        observer: Observer,
    ) -> Result<Self> {
        let basic = endpoint.basic_authorization().map(|value| ("Authorization", value));
        let headers = BTreeMap::from_iter(server.header().into_iter().chain(basic));
        let sent = headers.get("Authorization").and_then(|value| Some(value.split_once(' ')?.1.to_owned()));
        Ok(Self {
            secrets: sent.into_iter().chain(endpoint.secret()).collect(),
            headers,
            endpoint: endpoint.address,
            observer,
            home: endpoint.origin,
            server: Box::new(server),
            environment: environment.clone(),
            timeout: timeout(environment)?,
            has_answered: false.into(),
            agents: <_>::default(),
        })
    }

    pub fn retry<T>(&self, mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
        let mut retries = Retries::default();
        loop {
            match attempt() {
                Ok(value) => return Ok(value),
                Err(error) if self.environment.asks_once && !self.has_answered.get() => return Err(error),
                Err(error) => retries.allow(error, &self.observer)?,
            }
        }
    }

    /// Reads a part of a file. The range must not be empty, and no hash can vouch for the bytes.
    pub fn read_range(&self, url: &str, range: Range<u64>) -> Result<Vec<u8>> {
        let (mut bytes, mut retries) = (Vec::new(), Retries::default());
        loop {
            let had = bytes.len();
            let Err(error) = self.read_into(url, range.start + had as u64..range.end, &mut bytes) else {
                return Ok(bytes);
            };
            if bytes.len() > had {
                retries = Retries::default();
            }
            retries.allow(error, &self.observer)?;
        }
    }

    /// Makes one try, and keeps what arrives.
    fn read_into(&self, url: &str, range: Range<u64>, bytes: &mut Vec<u8>) -> Result<()> {
        let response = self.get(url, Some(range.clone()))?;
        // A server that ignores ranges sends the file from its start, and is cut off.
        let (before, length) = (range.start - self.body_start(&response, range.start)?, range.end - range.start);
        let mut body = response.into_body().into_reader();
        io::copy(&mut body.by_ref().take(before), &mut io::sink()).map_err(broken)?;
        let count = body.take(length).read_to_end(bytes).map_err(broken)?;
        if count as u64 == length { Ok(()) } else { Err(transient("the file ended early")) }
    }

    /// Where in the file the body starts: at `asked`, or at 0 if the server ignored the range.
    pub(super) fn body_start(&self, response: &Response, asked: u64) -> Result<u64> {
        if response.status() != 206 {
            return Ok(0);
        }
        let start = part_start(response).filter(|start| [0, asked].contains(start));
        start.with_context(|| format!("the server sent the wrong part of the file; check {}", self.server.variable()))
    }

    /// Makes one try, and follows redirects to a successful status.
    pub fn get(&self, url: &str, range: Option<Range<u64>>) -> Result<Response> {
        Ok(self.follow(url, range.as_ref(), |_| {})?.0)
    }

    /// As [`Self::get`], showing `look` each answer on the way. It also gives where the last one came from.
    pub fn follow(
        &self,
        url: &str,
        range: Option<&Range<u64>>,
        mut look: impl FnMut(&Response),
    ) -> Result<(Response, Target)> {
        let (mut url, title, variable) = (url.to_owned(), self.server.title(), self.server.variable());
        for _ in 0..=MAX_REDIRECTS {
            let origin = Origin::of(&url).context(NOT_AN_ADDRESS)?;
            let host = &origin.host;
            ensure!(origin.secure || !self.home.secure, "{title} points to {host} without HTTPS; check {variable}");
            let headers = if origin == self.home { self.headers.clone() } else { BTreeMap::new() };
            let target = Target { agent: self.agent(&origin)?, url: url.clone(), headers };
            let mut response = target.get(range).map_err(|error| unreachable(host, error))?;
            self.has_answered.set(true);
            if header(&response, MESSAGE).is_some_and(|said| self.secrets.iter().any(|secret| said.contains(secret))) {
                response.headers_mut().remove(MESSAGE);
            }
            look(&response);
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok((response, target)),
                (301..=303 | 307 | 308, Some(location)) => url = join(&url, location)?,
                _ => return Err(self.refusal(&origin, &response)),
            }
        }
        bail!("{title} redirects more than {MAX_REDIRECTS} times; check {variable}")
    }

    fn agent(&self, origin: &Origin) -> Result<Agent> {
        let mut agents = self.agents.borrow_mut();
        if !agents.contains_key(origin) {
            agents.insert(origin.clone(), origin.agent(&self.environment, self.timeout)?);
        }
        Ok(agents[origin].clone())
    }

    fn refusal(&self, origin: &Origin, response: &Response) -> anyhow::Error {
        let (server, host, status, said) = (&self.server, &origin.host, response.status(), said(response));
        let limited = || format!("{host} is limiting requests{}", server.rate_advice());
        match status.as_u16() {
            408 | 500..=599 => transient(format!("{host} answers {status}{said}")),
            429 => match seconds_to_wait(response).unwrap_or(0) {
                seconds @ ..=LONGEST_WAIT_SECONDS => {
                    Transient { cause: limited(), wait: Duration::from_secs(seconds) }.into()
                }
                seconds => anyhow!("{}; wait {seconds} seconds", limited()),
            },
            _ if *origin != self.home => {
                anyhow!("{host}, where {} keeps its files, answers {status}; try again", server.title())
            }
            401 if self.headers.get("Authorization").is_some_and(|own| own.starts_with("Basic ")) => {
                let advice = format!("check the name, and the user and password in {}", server.variable());
                anyhow!(Error::NotFound(format!("{host} answers {status}{said}; {advice}")))
            }
            _ => server
                .refusal(host, response)
                .unwrap_or_else(|| anyhow!("{host} answers {status}{said}; check {}", server.variable())),
        }
    }
}

/// How long a server may stay silent. The hub's own client takes 0 as unset.
fn timeout(environment: &Environment) -> Result<Duration> {
    let name = "HF_HUB_DOWNLOAD_TIMEOUT";
    let value = environment.text(name).unwrap_or("0".into());
    let seconds = value.parse::<u32>().ok().with_context(|| format!("{name} is {value:?}; set it to whole seconds"))?;
    Ok(Duration::from_secs(if seconds == 0 { 30 } else { seconds.into() }))
}

/// The server's own words for a refusal, in brackets, or nothing.
pub fn said(response: &Response) -> String {
    header(response, MESSAGE).map_or(String::new(), |message| format!(" ({message:?})"))
}

fn unreachable(host: &str, error: ureq::Error) -> anyhow::Error {
    let is_tls = |cause: &io::Error| cause.kind() == io::ErrorKind::InvalidData;
    let text = error.to_string();
    let text = text.strip_prefix("io: ").unwrap_or(&text).replace(char::is_control, " ");
    match &error {
        ureq::Error::Timeout(_) => transient(format!("{host} timed out")),
        ureq::Error::Io(cause) if is_tls(cause) => anyhow!(
            "no secure connection to {host}: {text}; if your network has its own certificate authority, \
             add it to the system's or name it in SSL_CERT_FILE"
        ),
        _ => transient(format!("cannot reach {host}: {text}")),
    }
}

/// The error for a body that stops arriving.
pub fn broken(error: io::Error) -> anyhow::Error {
    match ureq::Error::from(error) {
        ureq::Error::Timeout(_) => transient("the server timed out"),
        _ => transient("the connection broke"),
    }
}

/// At most `limit` bytes of the body.
pub fn body(response: Response, limit: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    response.into_body().into_reader().take(limit).read_to_end(&mut bytes).map_err(broken)?;
    Ok(bytes)
}

pub fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// Where in the file the body starts, if it is a part.
pub(super) fn part_start(response: &Response) -> Option<u64> {
    let range = header(response, "content-range").filter(|_| response.status() == 206)?;
    range.strip_prefix("bytes ")?.split('-').next()?.parse().ok()
}

/// From `Retry-After: 55`, which may be a date instead, or the hub's `RateLimit: "api";r=0;t=55`.
fn seconds_to_wait(response: &Response) -> Option<u64> {
    let reset = || header(response, "ratelimit")?.split([';', ',']).find_map(|part| part.trim().strip_prefix("t="));
    [header(response, "retry-after"), reset()].into_iter().flatten().find_map(|seconds| seconds.parse().ok())
}

/// Resolves a `Location` or a `Link` against the address that gave it.
pub fn join(base: &str, reference: &str) -> Result<String> {
    // A whole address may be signed, so not a byte of it is changed.
    if Origin::of(reference).is_some() {
        return Ok(reference.to_owned());
    }
    Ok(Url::parse(base).and_then(|base| base.join(reference)).ok().context(NOT_AN_ADDRESS)?.into())
}

#[cfg(test)]
mod tests {
    /// All but the last are from RFC 3986, section 5.4.1.
    #[test]
    fn references_resolve() {
        for (reference, expected) in [
            ("g:h", "g:h"),
            ("g?y", "http://a/b/c/g?y"),
            ("/g", "http://a/g"),
            ("//g/", "http://g/"),
            ("?y", "http://a/b/c/d;p?y"),
            ("../g", "http://a/b/g"),
            ("https://g/h?name*=UTF-8''i", "https://g/h?name*=UTF-8''i"),
        ] {
            assert_eq!(super::join("http://a/b/c/d;p?q", reference).unwrap(), expected);
        }
    }
}
