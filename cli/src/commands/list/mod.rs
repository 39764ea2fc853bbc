//! `onecopy list`: the models on this machine, and whether each fits it.

mod describe;

use std::io::{self, Write};

use anyhow::Result;
use onecopy_store::Stores;
use onecopy_store::model::StoreKind;
use rayon::prelude::*;
use serde_json::json;

use self::describe::{Description, Fit, describe};
use crate::loading::ModelArgs;
use crate::store;
use crate::text::{harmless, mib, note, print_json, warn_of};

const HEADINGS: Row = ["NAME", "STORE", "SIZE", "FAMILY", "QUANT", "FITS"];
/// A family is text from a file, so its cell is cut to this many characters.
const LONGEST_CELL: usize = 24;

type Row<Cell = &'static str> = [Cell; 6];

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    placement: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let options = args.placement.options(&args.placement.devices.choose()?, onecopy::Draft::Off);
    let stores = Stores::scan(&store::environment());
    warn_of(stores.problems());
    let described: onecopy::Result<Vec<_>> =
        stores.listings().par_iter().map(|listing| describe(listing, &options)).collect();
    let models: Vec<_> = described?.into_iter().flatten().collect();

    let folders = stores.folders().into_iter().map(|(store, path)| (store, path.to_string_lossy()));
    if args.json {
        let folders: Vec<_> = folders.map(|(store, path)| json!({ "store": store, "path": path })).collect();
        return print_json(&json!({ "models": models, "folders": folders }));
    }
    if models.is_empty() {
        let folders = Vec::from_iter(folders.map(|(_, path)| path)).join(", ");
        note(format_args!("There are no models in {folders}. `onecopy pull MODEL` downloads one."));
        return Ok(());
    }
    Ok(print(&mut io::stdout().lock(), &models)?)
}

fn print(out: &mut impl Write, models: &[Description]) -> io::Result<()> {
    let rows: Vec<_> = [HEADINGS.map(String::from)].into_iter().chain(models.iter().map(row)).collect();
    let [names, stores, sizes, families, quants, _] =
        std::array::from_fn::<_, 6, _>(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for [name, store, size, family, quant, fits] in &rows {
        writeln!(out, "{name:names$}  {store:stores$}  {size:>sizes$}  {family:families$}  {quant:quants$}  {fits}")?;
    }
    let mut gap = "\n";
    for model in models {
        if let Fit::No { reason } | Fit::Unsupported { reason } | Fit::Damaged { reason } = &model.fit {
            writeln!(out, "{}{}: {}", std::mem::take(&mut gap), one_line(&model.name), one_line(reason))?;
        }
    }
    Ok(())
}

fn row(model: &Description) -> Row<String> {
    let store = match model.store {
        StoreKind::Cache => "cache",
        StoreKind::Ollama => "Ollama",
        StoreKind::LmStudio => "LM Studio",
    };
    let fits = match model.fit {
        Fit::Gpu { .. } => "GPU".into(),
        Fit::Split { percent_on_gpu, .. } => format!("split, {percent_on_gpu}% on the GPU"),
        Fit::Cpu { .. } => "CPU".into(),
        Fit::No { .. } => "no".into(),
        Fit::Unsupported { .. } => "unsupported".into(),
        Fit::Damaged { .. } => "damaged".into(),
    };
    let cell = |text: Option<&str>| one_line(&format!("{:.LONGEST_CELL$}", text.unwrap_or("-")));
    let size = model.bytes.map(mib);
    let [size, family, quant] = [&size, &model.family, &model.quant].map(|text| cell(text.as_deref()));
    [one_line(&model.name), store.into(), size, family, quant, fits]
}

fn one_line(text: &str) -> String {
    harmless(text).replace('\n', "\\n").replace('\t', "\\t")
}
