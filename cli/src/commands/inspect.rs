//! `onecopy inspect`: what a model's header says.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, Write};

use anyhow::Result;
use indicatif::HumanCount;
use onecopy_loader::gguf::Header;
use onecopy_store::model::{Preset, to_json};
use serde::Serialize;
use serde_json::Map;

use crate::loading;
use crate::text::{harmless, mib, print_json};

const LONGEST_LINE: usize = 100;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A GGUF file, a name from `onecopy list`, or a Hugging Face repository, of which only the header is fetched
    model: OsString,
    /// List every tensor
    #[arg(long)]
    tensors: bool,
    /// Print one JSON object, with every tensor
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
pub struct Report<'a> {
    gguf_version: u32,
    parameters: u64,
    tensor_bytes: u64,
    /// Why `run` would refuse it.
    reason: Option<String>,
    /// Whether it can look at images, and the file that came with it for that.
    vision: bool,
    projector: Option<String>,
    /// What its store keeps beside the file.
    #[serde(skip_serializing_if = "Map::is_empty")]
    settings: Map<String, serde_json::Value>,
    types: BTreeMap<String, TypeTotal>,
    metadata: BTreeMap<&'a str, serde_json::Value>,
    tensors: Vec<TensorRow<'a>>,
}

#[derive(Default, Serialize)]
struct TypeTotal {
    tensors: usize,
    bytes: u64,
}

#[derive(Serialize)]
struct TensorRow<'a> {
    name: &'a str,
    r#type: String,
    /// Innermost first.
    shape: &'a [u64],
    bytes: u64,
}

pub fn run(args: Args) -> Result<()> {
    let (header, preset) = loading::preview(&args.model)?;
    let report = Report::new(&header, &preset);
    if args.json { print_json(&report) } else { Ok(report.print(&mut io::stdout().lock(), args.tensors)?) }
}

impl<'a> Report<'a> {
    pub fn new(header: &'a Header, preset: &Preset) -> Self {
        let tensors = header.tensors().iter();
        let row = |tensor: &'a onecopy_loader::gguf::Tensor| TensorRow {
            name: &tensor.name,
            r#type: tensor.kind.to_string(),
            shape: &tensor.dims,
            bytes: tensor.bytes,
        };
        let mut types = BTreeMap::<_, TypeTotal>::new();
        for tensor in tensors.clone() {
            let total = types.entry(tensor.kind.to_string()).or_default();
            (total.tensors, total.bytes) = (total.tensors + 1, total.bytes + tensor.bytes);
        }
        Self {
            gguf_version: header.version(),
            parameters: header.parameters(),
            tensor_bytes: types.values().map(|total| total.bytes).sum(),
            reason: loading::runnable(header).err().map(|error| error.to_string()),
            vision: loading::own_vision(header, preset).sees(header),
            projector: preset.projector.as_ref().map(|path| path.to_string_lossy().into_owned()),
            settings: preset.to_json(),
            types,
            metadata: header.metadata().entries().into_iter().map(|(key, value)| (key, to_json(value))).collect(),
            tensors: tensors.map(row).collect(),
        }
    }

    pub fn print(&self, out: &mut impl Write, with_tensors: bool) -> io::Result<()> {
        let (parameters, size) = (HumanCount(self.parameters), mib(self.tensor_bytes));
        writeln!(
            out,
            "GGUF version {}: {parameters} parameters in {} tensors, {size}",
            self.gguf_version,
            self.tensors.len()
        )?;
        if let Some(reason) = &self.reason {
            writeln!(out, "It cannot be run: {}", harmless(reason))?;
        }
        match (self.vision, &self.projector) {
            (true, None) => writeln!(out, "It can look at images")?,
            (true, Some(path)) => writeln!(out, "It can look at images, and came with the projector {path:?}")?,
            (false, Some(path)) => writeln!(out, "It cannot use the projector {path:?}; `plan` says why")?,
            (false, None) => {}
        }
        writeln!(out, "\nTypes")?;
        for (name, total) in &self.types {
            writeln!(out, "  {name:<8} {:>5} tensors {:>12}", total.tensors, mib(total.bytes))?;
        }
        if !self.settings.is_empty() {
            writeln!(out, "\nStored settings")?;
            self.settings.iter().try_for_each(|(key, value)| print_entry(out, key, value))?;
        }
        writeln!(out, "\nMetadata")?;
        self.metadata.iter().try_for_each(|(key, value)| print_entry(out, key, value))?;
        if with_tensors {
            writeln!(out, "\nTensors")?;
            for tensor in &self.tensors {
                writeln!(
                    out,
                    "  {:<36} {:<8} {:?}",
                    tensor.name.escape_debug().to_string(),
                    tensor.r#type,
                    tensor.shape
                )?;
            }
        }
        Ok(())
    }
}

fn print_entry(out: &mut impl Write, key: &str, value: &serde_json::Value) -> io::Result<()> {
    let mut value = value.get("length").map_or_else(|| value.to_string(), |length| format!("[{length} values]"));
    if let Some((end, _)) = value.char_indices().nth(LONGEST_LINE) {
        value = format!("{}… ({} bytes)", &value[..end], value.len());
    }
    writeln!(out, "  {:<44} {}", key.escape_debug().to_string(), harmless(&value))
}
