//! A server's address as the user set it. A user and a password in it are taken out at once, so no message can have them.

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;

use super::agent::Origin;

pub struct Endpoint {
    /// The address has no credentials, and no slash at the end.
    pub address: String,
    pub(super) origin: Origin,
    /// `USER:PASSWORD`, decoded.
    credentials: Option<Vec<u8>>,
}

impl Endpoint {
    /// `text` is the value of `variable`.
    pub fn parse(text: &str, variable: &str) -> Result<Self> {
        let parse = || {
            let (scheme, rest) = text.trim_end_matches('/').split_once("://")?;
            let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
            // A password with one of those characters would be taken for a host and a path.
            if path.contains('@') {
                return None;
            }
            let (credentials, host) =
                authority.rsplit_once('@').map_or((None, authority), |(own, host)| (Some(own), host));
            let decode = |own: &str| percent_decode_str(own).chain((!own.contains(':')).then_some(b':')).collect();
            let address = format!("{scheme}://{host}{path}");
            Some(Self { origin: Origin::of(&address)?, address, credentials: credentials.map(decode) })
        };
        let advice = "write it as https://HOST, or as https://USER:PASSWORD@HOST with any other @, and any / ? or # before it, percent-encoded";
        parse().with_context(|| format!("{variable} is not an address; {advice}"))
    }

    /// The value of an `Authorization` header.
    pub(super) fn basic_authorization(&self) -> Option<String> {
        Some(format!("Basic {}", BASE64_STANDARD.encode(self.credentials.as_ref()?)))
    }

    /// The password, or else the user, which is then a token.
    pub(super) fn secret(&self) -> Option<String> {
        let credentials = String::from_utf8_lossy(self.credentials.as_ref()?);
        let (user, password) = credentials.split_once(':')?;
        [password, user].into_iter().find(|part| !part.is_empty()).map(str::to_owned)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first header is RFC 7617's example, and the others are from `base64`.
    #[test]
    fn credentials_leave_the_address() {
        for (text, address, header) in [
            ("https://Aladdin:open%20sesame@hub.test/", "https://hub.test", Some("Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==")),
            ("http://a@b:c@d@hub.test:81/api", "http://hub.test:81/api", Some("Basic YUBiOmNAZA==")),
            ("http://token@hub.test", "http://hub.test", Some("Basic dG9rZW46")),
            ("http://hub.test/%40team", "http://hub.test/%40team", None),
        ] {
            let endpoint = Endpoint::parse(text, "X").unwrap();
            assert_eq!((&*endpoint.address, endpoint.basic_authorization().as_deref()), (address, header));
        }
        for text in [
            "https://me:12/secret@hub.test",
            "https://me:se#cret@hub.test",
            "me:secret@hub.test",
            "http://secret/@hub.test",
        ] {
            assert!(!format!("{:#}", Endpoint::parse(text, "X").err().unwrap()).contains("cret"));
        }
    }
}
