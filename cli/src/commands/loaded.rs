//! `onecopy ps` and `onecopy stop`: the models that a running server has loaded.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::Result;
use indicatif::HumanDuration;
use onecopy_server::{Address, Client, LoadedModel};

use super::serve::as_in_ollama;
use crate::table::{self, Row, row};
use crate::text::{mib, print_json};

/// A model that is to stay for longer than this was asked to stay for good.
const FOR_EVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

#[derive(clap::Args)]
#[command(mut_args(as_in_ollama))]
struct ServerArgs {
    /// Where the server listens
    #[arg(long, env = "OLLAMA_HOST", value_name = "HOST[:PORT]", default_value = "127.0.0.1:11434")]
    host: Address,
    /// In place of the port in --host
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// The key that the server asks for
    #[arg(long, env = "ONECOPY_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,
}

impl ServerArgs {
    fn client(self) -> Client {
        Client { address: self.host.with_port(self.port), api_key: self.api_key }
    }
}

#[derive(clap::Args)]
pub struct PsArgs {
    /// Print the server's answer to /api/ps
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub struct StopArgs {
    /// Names, as `onecopy ps` shows them
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,
    #[command(flatten)]
    server: ServerArgs,
}

pub fn ps(args: PsArgs) -> Result<()> {
    let answer = args.server.client().loaded()?;
    if args.json {
        return print_json(&answer);
    }
    let mut rows = vec![row(["NAME", "SIZE", "PROCESSOR", "CONTEXT", "STAYS"])];
    rows.extend(LoadedModel::all_in(&answer)?.iter().map(describe));
    Ok(write!(io::stdout(), "{}", table::aligned(&rows))?)
}

pub fn stop(args: StopArgs) -> Result<()> {
    let client = args.server.client();
    args.models.iter().try_for_each(|model| client.unload(model))
}

fn describe(model: &LoadedModel) -> Row {
    let processor = match model.size_vram {
        0 => "100% CPU".into(),
        all if all >= model.size => "100% GPU".into(),
        part => {
            let percent = ((part as f64 / model.size as f64 * 100.0) as u8).clamp(1, 99);
            format!("{}%/{percent}% CPU/GPU", 100 - percent)
        }
    };
    let stays = |left| if left > FOR_EVER { "for ever".into() } else { HumanDuration(left).to_string() };
    let context = model.context_length.map(|tokens| tokens.to_string());
    vec![
        model.name.clone(),
        mib(model.size),
        processor,
        context.unwrap_or_default(),
        model.time_left().map(stays).unwrap_or_default(),
    ]
}
