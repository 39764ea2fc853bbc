//! Where the server listens, and what is there already if it cannot.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs};
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};

const DEFAULT_PORT: u16 = 11434;

/// A host and a port to listen on.
#[derive(Debug, Clone, PartialEq)]
pub struct Address {
    host: String,
    port: u16,
}

/// Reads whatever `OLLAMA_HOST` may hold.
impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_matches(['"', '\'']);
        let (rest, usual_port) =
            match text.split_once("://") {
                None => (text, DEFAULT_PORT),
                Some(("http", rest)) => (rest, 80),
                Some(_) => return Err(
                    "onecopy speaks only plain HTTP here; for TLS, put a proxy such as nginx in front of the server"
                        .into(),
                ),
            };
        let (host, port) = split_port(rest.split('/').next().unwrap_or_default());
        let host = match (host, port) {
            ("", None) => "127.0.0.1",
            ("", Some(_)) => "0.0.0.0",
            _ => host,
        };
        let port = port.map_or(Ok(usual_port), str::parse).map_err(|_| "the port must be from 0 to 65535")?;
        Ok(Self { host: host.into(), port })
    }
}

/// Splits `HOST[:PORT]`, where an IPv6 address with a port has brackets around it.
pub fn split_port(authority: &str) -> (&str, Option<&str>) {
    let parts = authority.rsplit_once(':').filter(|(host, _)| host.ends_with(']') || !host.contains(':'));
    let (host, port) = parts.map_or((authority, None), |(host, port)| (host, Some(port)));
    (host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host), port)
}

impl Address {
    /// Takes `port`, if there is one, in place of its own.
    pub fn with_port(self, port: Option<u16>) -> Self {
        Self { port: port.unwrap_or(self.port), ..self }
    }

    /// Where a client on this machine finds a server that listens here.
    pub(crate) fn url(&self) -> String {
        let host = match self.host.parse() {
            Ok(IpAddr::V4(Ipv4Addr::UNSPECIFIED)) => Ipv4Addr::LOCALHOST.to_string(),
            Ok(IpAddr::V6(own)) => format!("[{}]", if own.is_unspecified() { Ipv6Addr::LOCALHOST } else { own }),
            _ => self.host.clone(),
        };
        format!("http://{host}:{}", self.port)
    }

    pub(crate) fn bind(&self) -> Result<TcpListener> {
        let unknown = || format!("cannot find the address of {:?}; check --host and OLLAMA_HOST", self.host);
        let found = (self.host.as_str(), self.port).to_socket_addrs().with_context(unknown)?;
        // Only one is tried: with `localhost` on two, clients would be split between this server and another.
        let address = found.min_by_key(SocketAddr::is_ipv6).with_context(unknown)?;
        match TcpListener::bind(address) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                bail!("{address} is taken by {}; stop it, or choose another port with --port", holder(address))
            }
            bound => bound.with_context(|| format!("cannot listen on {address}")),
        }
    }
}

/// Ollama's service runs as another user, whose processes cannot be seen, so the port is asked too.
fn holder(address: SocketAddr) -> String {
    match (server_at(address), process_on(address.port())) {
        (Some(server), Some((id, _))) => format!("{server} (process {id})"),
        (Some(server), None) => server,
        (None, Some((id, name))) => format!("{name:?} (process {id})"),
        (None, None) => {
            let command = if cfg!(windows) { "netstat -abno" } else { "sudo ss -ltnp" };
            format!("a program that is not Ollama or onecopy, which `{command}` names")
        }
    }
}

/// A client that goes straight to the address that it is given, and nowhere else.
pub fn agent(timeout: Duration) -> ureq::Agent {
    let settings = ureq::Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    settings.timeout_global(Some(timeout)).build().new_agent()
}

fn server_at(address: SocketAddr) -> Option<String> {
    let url = Address { host: address.ip().to_string(), port: address.port() }.url();
    let mut response = agent(Duration::from_secs(1)).get(format!("{url}/api/version")).call().ok()?;
    if let Some(version) =
        response.headers().get("server").and_then(|name| name.to_str().ok()?.strip_prefix("onecopy/"))
    {
        return Some(format!("onecopy {version:.40}"));
    }
    let body: serde_json::Value =
        serde_json::from_slice(&response.body_mut().with_config().limit(4096).read_to_vec().ok()?).ok()?;
    Some(format!("Ollama {:.40}", body["version"].as_str()?))
}

/// The id and name of a process that listens on `port`, where Linux's `/proc` shows one.
fn process_on(port: u16) -> Option<(u32, String)> {
    const LISTENING: &str = "0A";
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default());
    let socket = |row: &str| match row.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, LISTENING, _, _, _, _, _, inode, ..] if local.ends_with(&format!(":{port:04X}")) => {
            Some(std::path::PathBuf::from(format!("socket:[{inode}]")))
        }
        _ => None,
    };
    let sockets: Vec<_> = tables.iter().flat_map(|table| table.lines()).filter_map(socket).collect();
    std::fs::read_dir("/proc").ok()?.flatten().find_map(|process| {
        let id = process.file_name().to_str()?.parse().ok()?;
        let mut files = std::fs::read_dir(process.path().join("fd")).ok()?.flatten();
        files.find(|file| std::fs::read_link(file.path()).is_ok_and(|target| sockets.contains(&target)))?;
        Some((id, std::fs::read_to_string(process.path().join("comm")).ok()?.trim().to_owned()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_of_ollama_host_is_read() {
        for (text, host, port) in [
            ("", "127.0.0.1", 11434),
            ("0.0.0.0", "0.0.0.0", 11434),
            (":8080", "0.0.0.0", 8080),
            ("\"localhost:1\" ", "localhost", 1),
            ("http://box/", "box", 80),
            ("http://box:9/path", "box", 9),
            ("::", "::", 11434),
            ("[::1]", "::1", 11434),
            ("[::1]:7", "::1", 7),
        ] {
            assert_eq!(text.parse(), Ok(Address { host: host.into(), port }), "{text}");
        }
        for text in ["https://box", "box:65536", "box:"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}
