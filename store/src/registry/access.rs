//! The registry's address, and what each of its refusals means. No token or key is ever sent to it.

use anyhow::{Result, anyhow, bail, ensure};

use crate::error::Error;
use crate::fetch::client::Response;
use crate::fetch::{Api, Client, Endpoint};
use crate::hub::HubSettings;
use crate::names::OllamaName;
use crate::progress::Observer;

const VARIABLE: &str = "ONECOPY_REGISTRY";
const DEFAULT_ADDRESS: &str = "https://registry.ollama.ai";
const MANIFEST_TYPE: &str = "application/vnd.docker.distribution.manifest.v2+json";

pub fn client(settings: &HubSettings, name: &OllamaName, observer: Observer) -> Result<Client> {
    let address = settings.environment.text(VARIABLE).unwrap_or(DEFAULT_ADDRESS.into());
    if let Some(variable) = settings.offline {
        bail!("Ollama's registry is not asked for {name}, since {variable} is set");
    }
    ensure!(!address.eq_ignore_ascii_case("off"), "Ollama's registry is not asked for {name}, since {VARIABLE} is off");
    Client::new(Endpoint::parse(&address, VARIABLE)?, Access(name.clone()), &settings.environment, observer)
}

struct Access(OllamaName);

impl Api for Access {
    fn title(&self) -> &'static str {
        "the registry"
    }

    fn variable(&self) -> &'static str {
        VARIABLE
    }

    fn header(&self) -> Option<(&'static str, String)> {
        Some(("Accept", MANIFEST_TYPE.into()))
    }

    fn refusal(&self, host: &str, response: &Response) -> Option<anyhow::Error> {
        let name = &self.0;
        let with_ollama = format!("`ollama pull {name}` puts it in Ollama's store, which is read too");
        Some(match response.status().as_u16() {
            404 => anyhow!(Error::NotFound(format!("{name} was not found at {host}; check the name and the tag"))),
            401 | 403 => anyhow!(Error::NotFound(format!(
                "{name} is private or does not exist at {host}; if it is yours, {with_ollama}"
            ))),
            412 => anyhow!(Error::Unsupported(format!("{host} gives {name} only to Ollama itself; {with_ollama}"))),
            _ => return None,
        })
    }
}
