//! What a stored model is, and whether it would run here, from its header alone.

use std::path::PathBuf;

use onecopy::{Error, Header, Options, Plan, Tokenizer};
use onecopy_store::model::{Listing, LocalModel, Preview, StoreKind, family, quant};
use serde::Serialize;

use crate::loading::{ModelArgs, own_vision};

/// What could not be read of a damaged model is `None`.
#[derive(Debug, Serialize)]
pub struct Description {
    pub name: String,
    pub store: StoreKind,
    #[serde(serialize_with = "lossily")]
    pub path: Option<PathBuf>,
    /// The size of all its shards and its projector together.
    pub bytes: Option<u64>,
    pub family: Option<String>,
    pub quant: Option<String>,
    /// Whether it can look at images.
    pub vision: bool,
    #[serde(flatten)]
    pub fit: Fit,
}

/// Where `run` would put a model now, and at what context, or why it would not.
#[derive(Debug, PartialEq, Serialize)]
#[serde(tag = "fit", rename_all = "snake_case")]
pub enum Fit {
    Gpu { context: usize },
    Split { context: usize, percent_on_gpu: u8 },
    Cpu { context: usize },
    No { reason: String },
    Unsupported { reason: String },
    Damaged { reason: String },
}

impl Fit {
    pub fn word(&self) -> String {
        match self {
            Self::Gpu { .. } => "GPU".into(),
            Self::Split { percent_on_gpu, .. } => format!("split, {percent_on_gpu}% on the GPU"),
            Self::Cpu { .. } => "CPU".into(),
            Self::No { .. } => "no".into(),
            Self::Unsupported { .. } => "unsupported".into(),
            Self::Damaged { .. } => "damaged".into(),
        }
    }
}

/// `None` for a vision projector under a model's name. Only `options` that no model could use are an error.
pub fn describe(entry: &Listing, options: &Options, placement: &ModelArgs) -> onecopy::Result<Option<Description>> {
    let undescribed = |fit| Description {
        name: entry.name.clone(),
        store: entry.store,
        path: entry.model.as_ref().ok().map(|model| model.path().to_owned()),
        bytes: None,
        family: None,
        quant: None,
        vision: false,
        fit,
    };
    let preview = match &entry.model {
        Ok(model) => model.outline(),
        Err(onecopy_store::Error::Unsupported(reason)) => {
            return Ok(Some(undescribed(Fit::Unsupported { reason: reason.clone() })));
        }
        Err(error) => return Ok(Some(undescribed(Fit::Damaged { reason: error.to_string() }))),
    };
    let Preview { header, preset, damage } = match preview {
        Ok(preview) => preview,
        Err(error) => return Ok(Some(undescribed(Fit::Damaged { reason: error.to_string() }))),
    };
    if family(&header) == Some("clip") {
        return Ok(None);
    }
    let own = own_vision(&header, &preset);
    let (options, vision) = (own.apply(options.clone()), own.sees(&header));
    let fit = match damage {
        Some(damage) => Fit::Damaged { reason: damage.to_string() },
        None => fit(&header, placement.stored_context(&header, &preset), options)?,
    };
    let projector = entry.model.as_ref().map_or(0, LocalModel::projector_bytes);
    let (bytes, family) = (Some(header.data_end() + projector), family(&header).map(str::to_owned));
    Ok(Some(Description { bytes, family, quant: quant(&header), vision, ..undescribed(fit) }))
}

fn fit(header: &Header, stored_context: Option<usize>, mut options: Options) -> onecopy::Result<Fit> {
    options.context = options.context.or(stored_context);
    let fit = match onecopy::plan(header, &options) {
        Ok(plan) => placed(&plan),
        Err(error @ (Error::NoSuchDevice(_) | Error::UnknownMemory(_))) => return Err(error),
        Err(error @ (Error::DoesNotFit(_) | Error::InvalidOption(_))) => Fit::No { reason: error.to_string() },
        Err(error @ Error::Unsupported(_)) => return Ok(Fit::Unsupported { reason: error.to_string() }),
        Err(error) => return Ok(Fit::Damaged { reason: error.to_string() }),
    };
    Ok(match Tokenizer::supports(header.metadata()) {
        Ok(()) => fit,
        Err(error) => Fit::Unsupported { reason: error.to_string() },
    })
}

pub fn placed(plan: &Plan) -> Fit {
    let weights_on = |gpus: bool| -> u64 {
        let devices = plan.devices.iter().filter(|device| device.index.is_some() == gpus);
        devices.map(|device| device.bytes.weights).sum()
    };
    let context = plan.context;
    match (weights_on(true), weights_on(false)) {
        (0, _) => Fit::Cpu { context },
        (_, 0) => Fit::Gpu { context },
        (gpu, cpu) => Fit::Split { context, percent_on_gpu: (gpu * 100 / (gpu + cpu)).max(1) as u8 },
    }
}

fn lossily<S: serde::Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(|path| path.to_string_lossy()).serialize(serializer)
}
