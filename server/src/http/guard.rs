//! Who may ask: the API key, and the checks that keep pages in a browser out.

use std::net::IpAddr;

use anyhow::{Result, bail};
use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use onecopy::Error;
use sha2::{Digest, Sha256};

use super::address::split_port;
use crate::failure::{Failure, Outcome};

/// What health checks ask for, which carry no key.
const OPEN_PATHS: [&str; 2] = ["/", "/health"];
/// The origins of desktop apps, which no web page has.
const APP_SCHEMES: [&str; 5] = ["app", "file", "tauri", "vscode-webview", "vscode-file"];
/// Nobody can register a name under these.
const PRIVATE_DOMAINS: [&str; 3] = [".localhost", ".local", ".internal"];

/// Who may ask a server.
#[derive(Debug, Clone, Default)]
pub struct Access {
    /// The key that all but health checks must send, as `Authorization: Bearer KEY` or `x-api-key: KEY`.
    pub api_key: Option<String>,
    /// The web pages that may call, beside those on localhost. `*` stands for any text.
    pub origins: Vec<String>,
    /// The public names that a `Host` header may have. `*` stands for any text.
    pub host_names: Vec<String>,
}

pub struct Guard {
    /// Digests are compared, so the time that it takes tells nothing of the key.
    key_digest: Option<Vec<u8>>,
    origins: Vec<String>,
    /// This is `None` where any name is taken.
    host_names: Option<Vec<String>>,
}

impl Guard {
    pub fn new(access: Access, listening: IpAddr) -> Result<Self> {
        match access.api_key.as_deref() {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) => {
                bail!(Error::InvalidOption("the API key must be one or more ASCII characters, with no spaces".into()));
            }
            None if !listening.is_loopback() => {
                log::warn!(
                    "anyone who can reach this port can run, pull, create and delete models; --api-key stops that"
                );
            }
            _ => {}
        }
        let patterns = |list: Vec<String>| -> Vec<String> {
            let tidy = list.iter().map(|each| each.trim_matches([' ', '"', '\'', '/']).to_ascii_lowercase());
            tidy.filter(|each| !each.is_empty()).collect()
        };
        Ok(Self {
            key_digest: access.api_key.map(|key| Sha256::digest(key).to_vec()),
            origins: patterns(access.origins),
            host_names: Some(patterns(access.host_names)).filter(|names| listening.is_loopback() || !names.is_empty()),
        })
    }

    /// The origin of the page that asks, if one does and it may.
    pub fn check_browser(&self, headers: &HeaderMap) -> Outcome<Option<HeaderValue>> {
        let text = |name| headers.get(name).map(|value| String::from_utf8_lossy(value.as_bytes()).to_lowercase());
        let refuse = |message| Err(Failure::new(StatusCode::FORBIDDEN, message));
        if let Some(host) = text(header::HOST).filter(|host| !self.answers_to(split_port(host).0)) {
            return refuse(format!("this server does not answer to the name {host:?}; --host-names would allow it"));
        }
        if let Some(origin) = text(header::ORIGIN).filter(|origin| !self.trusts(origin)) {
            return refuse(format!("pages from {origin:?} may not use this server; --origins would allow them"));
        }
        Ok(headers.get(header::ORIGIN).cloned())
    }

    /// A page can point its own domain at this machine, and so become of the same origin as the server.
    fn answers_to(&self, name: &str) -> bool {
        let Some(names) = &self.host_names else { return true };
        !name.contains('.')
            || name.parse::<IpAddr>().is_ok()
            || PRIVATE_DOMAINS.iter().any(|domain| name.ends_with(domain))
            || names.iter().any(|pattern| matches(pattern, name))
    }

    fn trusts(&self, origin: &str) -> bool {
        let is_local = origin.split_once("://").is_some_and(|(scheme, authority)| {
            let host = split_port(authority).0;
            APP_SCHEMES.contains(&scheme)
                || host == "localhost"
                || host.ends_with(".localhost")
                || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback() || address.is_unspecified())
        });
        is_local || self.origins.iter().any(|pattern| matches(pattern, origin))
    }

    pub fn check_key(&self, request: &Request) -> Outcome<()> {
        let Some(digest) = self.key_digest.as_ref().filter(|_| !OPEN_PATHS.contains(&request.uri().path())) else {
            return Ok(());
        };
        let text = |name: &str| request.headers().get(name)?.to_str().ok();
        let authorization = text("authorization").and_then(|value| value.split_once(' '));
        let bearer = authorization.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
        // Anthropic's clients may send both, of which one is a placeholder.
        let given = [bearer, text("x-api-key")];
        let problem = match given {
            _ if given.iter().flatten().any(|key| Sha256::digest(key.trim())[..] == digest[..]) => return Ok(()),
            [None, None] => "this server needs its API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`",
            _ => "the API key is wrong",
        };
        Err(Failure::new(StatusCode::UNAUTHORIZED, problem).with_code("invalid_api_key"))
    }
}

/// `*` in `pattern` stands for any text.
fn matches(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    inside.and_then(|inside| middle.split('*').try_fold(inside, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

/// The answer to a browser that asks whether a page may send a request, if this is such a question.
pub fn preflight(request: &Request) -> Option<Response> {
    let asked = request.headers();
    if request.method() != Method::OPTIONS || !asked.contains_key(header::ORIGIN) {
        return None;
    }
    let allowed =
        [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, HEAD, POST, DELETE"), (header::ACCESS_CONTROL_MAX_AGE, "3600")];
    let mut response = (StatusCode::NO_CONTENT, allowed).into_response();
    if let Some(headers) = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, headers.clone());
    }
    Some(response)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_stands_for_any_text_and_nothing_else_does() {
        for (pattern, text) in [("*", ""), ("https://*.a.com", "https://x.y.a.com"), ("*://a:*", "http://a:1")] {
            assert!(matches(pattern, text), "{pattern} {text}");
        }
        for (pattern, text) in [("https://*.a.com", "https://x.a.com.b.org"), ("a.com", "xa.com"), ("ab*ba", "aba")] {
            assert!(!matches(pattern, text), "{pattern} {text}");
        }
    }

    #[test]
    fn a_server_for_other_machines_checks_names_only_if_it_is_given_some() {
        let guard = |names: &[&str]| {
            let host_names = names.iter().map(|&name| name.to_owned()).collect();
            let access = Access { api_key: Some("key".into()), origins: Vec::new(), host_names };
            Guard::new(access, [0, 0, 0, 0].into()).unwrap()
        };
        assert!(guard(&[]).answers_to("b.example") && guard(&["a.example"]).answers_to("a.example"));
        assert!(!guard(&["a.example"]).answers_to("b.example"));
    }
}
