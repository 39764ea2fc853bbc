//! `onecopy list`: the models on this machine, and whether each fits it.

mod describe;

use std::io::{self, Write};

use anyhow::Result;
use onecopy_store::Stores;
use onecopy_store::model::StoreKind;
use rayon::prelude::*;
use serde_json::json;

use self::describe::{Description, describe};
pub use self::describe::{Fit, placed};
use crate::loading::ModelArgs;
use crate::store;
use crate::table::{self, Row, one_line};
use crate::text::{mib, note, print_json, warn_of};

/// A family is text from a file, so its cell is cut to this many characters.
const LONGEST_CELL: usize = 24;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// List only the names that start with this
    #[arg(default_value = "", hide_default_value = true)]
    prefix: String,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: ModelArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    warn_of(args.placement.heed_ollama().err());
    let options = args.placement.options(&args.placement.devices.choose()?, onecopy::Draft::Off);
    options.validate()?;
    let stores = Stores::scan(&store::environment());
    warn_of(stores.problems());
    let mut listings = stores.listings();
    listings.retain(|listing| listing.name.to_lowercase().starts_with(&args.prefix.to_lowercase()));
    let described: onecopy::Result<Vec<_>> =
        listings.par_iter().map(|listing| describe(listing, &options, &args.placement)).collect();
    let models: Vec<_> = described?.into_iter().flatten().collect();

    let folders = stores.folders().into_iter().map(|(store, path)| (store, path.to_string_lossy()));
    if args.json {
        let folders: Vec<_> = folders.map(|(store, path)| json!({ "store": store, "path": path })).collect();
        return print_json(&json!({ "models": models, "folders": folders }));
    }
    if models.is_empty() {
        let such = if args.prefix.is_empty() { "" } else { "such " };
        let folders = Vec::from_iter(folders.map(|(_, path)| path)).join(", ");
        note(format_args!("There are no {such}models in {folders}. `onecopy pull MODEL` downloads one."));
        return Ok(());
    }
    Ok(print(&mut io::stdout().lock(), &models)?)
}

fn print(out: &mut impl Write, models: &[Description]) -> io::Result<()> {
    let headings = table::row(["NAME", "STORE", "SIZE", "FAMILY", "QUANT", "FITS"]);
    let mut rows = Vec::from_iter([headings].into_iter().chain(models.iter().map(row)));
    table::align_right(&mut rows, 2);
    write!(out, "{}", table::aligned(&rows))?;
    let mut gap = "\n";
    for model in models {
        if let Fit::No { reason } | Fit::Unsupported { reason } | Fit::Damaged { reason } = &model.fit {
            writeln!(out, "{}{}: {}", std::mem::take(&mut gap), one_line(&model.name), one_line(reason))?;
        }
    }
    Ok(())
}

fn row(model: &Description) -> Row {
    let store = match model.store {
        StoreKind::Cache => "cache",
        StoreKind::Created => "created",
        StoreKind::Ollama => "Ollama",
        StoreKind::LmStudio => "LM Studio",
    };
    let cell = |text: Option<&str>| format!("{:.LONGEST_CELL$}", text.unwrap_or("-"));
    let size = model.bytes.map(mib);
    let [size, family, quant] = [&size, &model.family, &model.quant].map(|text| cell(text.as_deref()));
    let family = family + if model.vision { "+vision" } else { "" };
    vec![model.name.clone(), store.into(), size, family, quant, model.fit.word()]
}
