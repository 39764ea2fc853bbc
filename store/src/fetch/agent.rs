//! How one server is reached: its proxy, TLS and time-outs.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use ipnet::IpNet;
use ureq::http::Uri;
use ureq::{Agent, Proxy, ProxyProtocol};

use super::tls;
use crate::environment::Environment;

/// The most connections that one download has open.
pub const CONNECTIONS: usize = 8;

/// What makes two addresses the same server.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Origin {
    pub secure: bool,
    pub host: String,
    port: u16,
}

impl Origin {
    /// `None` unless `url` is an http or https address.
    pub fn of(url: &str) -> Option<Self> {
        let uri: Uri = url.parse().ok()?;
        let (secure, default_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        Some(Self { secure, host: uri.host()?.to_ascii_lowercase(), port: uri.port_u16().unwrap_or(default_port) })
    }

    /// An agent that leaves redirects and statuses to its caller.
    pub fn agent(&self, environment: &Environment, timeout: Duration) -> Result<Agent> {
        let proxy = self.proxy(environment)?;
        let mut config = Agent::config_builder();
        if self.secure || proxy.as_ref().is_some_and(|proxy| proxy.protocol() == ProxyProtocol::Https) {
            config = config.tls_config(tls::config()?);
        }
        let config = config
            .proxy(proxy)
            .user_agent(concat!("onecopy/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections_per_host(CONNECTIONS)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_send_request(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout));
        Ok(config.build().into())
    }

    /// ureq's own reading of the environment ignores the scheme, skips a mistyped proxy, and does not let a name in
    /// `NO_PROXY` cover the names under it.
    fn proxy(&self, environment: &Environment) -> Result<Option<Proxy>> {
        let variable = |name: &str| environment.text(&name.to_ascii_lowercase()).or_else(|| environment.text(name));
        if variable("NO_PROXY").is_some_and(|list| list.split([',', ' ']).any(|entry| self.is_covered_by(entry))) {
            return Ok(None);
        }
        let names = [if self.secure { "HTTPS_PROXY" } else { "HTTP_PROXY" }, "ALL_PROXY"];
        let Some((name, address)) = names.iter().find_map(|name| Some((name, variable(name)?))) else {
            return Ok(None);
        };
        // The hub's own client lets a SOCKS proxy look up names, which this machine may be unable to.
        let address = address.strip_prefix("socks5:").map_or(address.clone(), |rest| format!("socks5h:{rest}"));
        // The address may hold a password, so it is not repeated.
        Proxy::new(&address).map(Some).map_err(|_| anyhow!("{name} is not a proxy address; write http://HOST:PORT"))
    }

    /// `entry` is from `NO_PROXY`: a domain, an address, a range of addresses or `*`, with or without a scheme.
    fn is_covered_by(&self, entry: &str) -> bool {
        let entry = entry.trim().to_ascii_lowercase();
        let scheme = if self.secure { "https://" } else { "http://" };
        let entry = entry.strip_prefix(scheme).unwrap_or(&entry).trim_end_matches('/');
        let domain = entry.strip_suffix(&format!(":{}", self.port)).unwrap_or(entry).trim_start_matches(['*', '.']);
        let host = self.host.trim_matches(['[', ']']);
        if let Ok(range) = entry.parse::<IpNet>() {
            return host.parse().is_ok_and(|address: IpAddr| range.contains(&address));
        }
        entry == "*" || domain == self.host || domain == host || host.ends_with(&format!(".{domain}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_covers_a_domain_and_the_names_under_it() {
        let origin = Origin::of("https://cdn.example.com/file").unwrap();
        for entry in ["*", "cdn.example.com", " Example.com", ".example.com", "*.example.com", "example.com:443"] {
            assert!(origin.is_covered_by(entry), "{entry}");
        }
        assert!(origin.is_covered_by("https://cdn.example.com/") && !origin.is_covered_by("http://cdn.example.com"));
        for entry in ["", "ample.com", "example.com:80", "other.cdn.example.com"] {
            assert!(!origin.is_covered_by(entry), "{entry}");
        }
    }

    #[test]
    fn no_proxy_covers_a_range_of_addresses() {
        for (url, entry, is_covered) in [
            ("http://10.255.0.1:81", " 10.0.0.0/8", true),
            ("http://11.0.0.1", "10.0.0.0/8", false),
            ("http://[fd00::1]", "FC00::/7", true),
            ("http://[fd00::1]", "0.0.0.0/0", false),
            ("http://example.com", "0.0.0.0/0", false),
        ] {
            assert_eq!(Origin::of(url).unwrap().is_covered_by(entry), is_covered, "{url} {entry}");
        }
    }
}
