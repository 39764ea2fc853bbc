//! The token, and what each of the hub's refusals means.

use anyhow::{Result, anyhow};

use super::HubSettings;
use crate::error::Error;
use crate::fetch::client::{Response, header, said};
use crate::fetch::{Api, Client, Endpoint};
use crate::names::RepoId;
use crate::progress::Observer;

const VARIABLE: &str = "HF_ENDPOINT";

pub fn client(settings: &HubSettings, repo: RepoId, observer: Observer) -> Result<Client> {
    let set_token = if settings.withholds_token { "unset HF_HUB_DISABLE_IMPLICIT_TOKEN and set" } else { "set" };
    let endpoint = Endpoint::parse(&settings.endpoint, VARIABLE)?;
    let access = Access { endpoint: endpoint.address.clone(), repo, token: settings.token()?, set_token };
    Client::new(endpoint, access, &settings.environment, observer)
}

struct Access {
    endpoint: String,
    repo: RepoId,
    token: Option<String>,
    /// What to do to `HF_TOKEN` for it to be sent.
    set_token: &'static str,
}

impl Api for Access {
    fn title(&self) -> &'static str {
        "the hub"
    }

    fn variable(&self) -> &'static str {
        VARIABLE
    }

    fn header(&self) -> Option<(&'static str, String)> {
        self.token.as_ref().map(|token| ("Authorization", format!("Bearer {token}")))
    }

    fn rate_advice(&self) -> &'static str {
        if self.token.is_none() { " (setting HF_TOKEN raises the limit)" } else { "" }
    }

    fn refusal(&self, host: &str, response: &Response) -> Option<anyhow::Error> {
        let (repo, set, said) = (&self.repo, self.set_token, said(response));
        let page = format!("{}/{repo}", self.endpoint);
        let tokens = format!("{}/settings/tokens", self.endpoint);
        let is_gated = header(response, "x-error-code") == Some("GatedRepo");
        let is_bad_token =
            header(response, "x-error-message").is_some_and(|message| message.starts_with("Invalid credentials"));
        Some(match response.status().as_u16() {
            _ if is_gated && self.token.is_none() => {
                anyhow!("{repo} is gated; accept its terms at {page}, then {set} HF_TOKEN to a token from {tokens}")
            }
            _ if is_gated => anyhow!("{repo} is gated, and your token has no access to it; ask for access at {page}"),
            401 if is_bad_token => anyhow!("the hub rejects your token; set HF_TOKEN to a new one from {tokens}"),
            // Without a token the hub answers 401 for both, so as not to reveal which private repositories exist.
            401 | 404 => anyhow!(Error::NotFound(format!(
                "{repo} was not found on disk or at {host}{said}; check the name, or {set} HF_TOKEN if it is private"
            ))),
            403 => anyhow!("{host} forbids access to {repo}{said}; check that HF_TOKEN may read it, at {tokens}"),
            _ => return None,
        })
    }
}
