//! The models that users make of others, with `create`, `cp` and their routes.
//!
//! They have a folder of their own in the layout of Ollama's store. Weights enter it as hard links, so they are never copied,
//! and outlive the model or the file that they came from. Where no link can be made, the manifest has their path.

mod layers;
mod modelfile;
mod uploads;

use std::path::PathBuf;

use anyhow::{Context, Result};
use onecopy_loader::gguf::{Gguf, Header};
use onecopy_loader::{ChatTemplate, Message, Tokenizer};
use serde_json::{Map, Value};

use self::layers::Part;
pub use self::modelfile::{Modelfile, parameter_value};
pub use self::uploads::{Upload, blob};
use crate::environment::Environment;
use crate::error::Error;
use crate::hub::HubSettings;
use crate::local::Stores;
use crate::model::{Companion, LocalModel, Preset, StoreKind, family, messages_to_json};
use crate::names::OllamaName;
use crate::ollama::Folder;
use crate::ollama::manifest::MAX_LAYERS;
use crate::progress::{Event, Observer};

/// How a new model differs from its base. The default makes a copy.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Recipe {
    /// A template in Go's language.
    pub template: Option<String>,
    /// Whether Ollama would write prompts with code of its own, and so ignore any template.
    pub has_renderer: bool,
    /// The system message. An empty one removes the base's.
    pub system: Option<String>,
    /// Settings by Ollama's names, each in the place of the base's.
    pub parameters: Map<String, Value>,
    /// The turns that open every conversation, in the place of the base's.
    pub messages: Option<Vec<Message>>,
    /// Licences beside the base's.
    pub licenses: Vec<String>,
    /// A GGUF drafter, in the place of the base's.
    pub drafter: Option<PathBuf>,
}

/// Fails unless a model can have this name.
pub fn check_name(name: &str) -> Result<OllamaName, Error> {
    OllamaName::parse(name).ok_or_else(|| {
        let name = format!("{name:.200}");
        Error::InvalidName(format!("invalid model name {name:?}; write NAME[:TAG], with letters, digits, _, - and ."))
    })
}

/// Makes the model `name` of a `base`, in the place of any that was made under that name before.
pub fn create(
    environment: &Environment,
    name: &str,
    base: &LocalModel,
    recipe: &Recipe,
    observer: &Observer,
) -> Result<LocalModel, Error> {
    let parsed = check_name(name)?;
    let make = || {
        base.preset.warnings.iter().try_for_each(|warning| observer.warn(warning))?;
        let parts = parts(base, recipe, observer)?;
        if let Some(Err(why)) = environment.projector_check.and_then(|check| base.judge_projector(check)) {
            observer.warn(format_args!("the model cannot use its vision projector: {why}"))?;
        }
        let other = Stores::scan(environment).find(name).ok().flatten().filter(|old| old.store != StoreKind::Created);
        observer.tell(Event::Status("writing manifest"))?;
        let model = layers::store(&Folder::of_created(&HubSettings::of(environment)?), &parsed, &parts, observer)?;
        if other.is_some() {
            observer.say(format_args!(
                "another store has a {parsed} too; it stays, and is hidden until this one is removed"
            ))?;
        }
        anyhow::Ok(model)
    };
    Ok(make().with_context(|| format!("cannot create {name}"))?)
}

/// The model that GGUF `files` make together: its weights, whole or in shards, and any vision projector.
pub fn model_of(files: Vec<(String, PathBuf)>) -> Result<LocalModel, Error> {
    let is_named = |extension: &str| files.iter().any(|(name, _)| name.to_lowercase().ends_with(extension));
    if is_named(".safetensors") {
        return Err(uploads::not_gguf());
    }
    // Ollama's command sends the settings and tokenizer that it finds in a folder, too.
    let is_text = |name: &str| [".json", ".jinja", ".model"].iter().any(|extension| name.ends_with(extension));
    let mut model = LocalModel { files: Vec::new(), preset: Preset::default(), layers: Vec::new() };
    for (name, path) in files.iter().filter(|(name, _)| !is_text(name)) {
        match Gguf::read_header(path) {
            Ok(header) if family(&header) == Some("clip") => {
                let first = model.preset.projector.get_or_insert_with(|| path.clone());
                if first != path {
                    model.preset.warnings.push(format!("{name:?} is left out, since a model has one vision projector"));
                }
            }
            // A shard that has lost its name can be read only with the others.
            Ok(_) | Err(onecopy_loader::Error::RenamedShard { .. }) => model.files.push(path.clone()),
            Err(cause) => return Err(Error::Invalid(format!("cannot use {name:?}: {cause}"))),
        }
    }
    if model.files.is_empty() { Err(uploads::not_gguf()) } else { Ok(model) }
}

/// Everything that the new model's manifest lists, once it has been checked.
fn parts(base: &LocalModel, recipe: &Recipe, observer: &Observer) -> Result<Vec<Part>> {
    let (weights, _) = base.open().map_err(invalid)?;
    let (drafter, preset) = (recipe.drafter.as_ref().or(base.preset.drafter.as_ref()), &base.preset);
    recipe.drafter.iter().try_for_each(|path| Gguf::open(path).map(drop).map_err(invalid))?;

    let mut parts = Vec::new();
    let files = weights.paths().into_iter().map(|path| ("model", path));
    let companions = [(Companion::Drafter, drafter), (Companion::Projector, preset.projector.as_ref())];
    for (kind, path) in files.chain(companions.into_iter().filter_map(|(kind, path)| Some((kind.layer(), &**path?)))) {
        let listed = base.layers.iter().find(|(layer, own)| own == path && layer.kind() == kind).cloned();
        let (layer, path) = listed.map_or_else(|| layers::of_file(kind, path), Ok)?;
        parts.push(Part::File(layer, path));
    }

    let mut parameters = Map::from_iter(preset.other_parameters.clone().into_iter().chain(preset.parameters()));
    for (name, value) in recipe.parameters.iter().filter(|(_, value)| !value.is_null()) {
        if !Preset::default().set(name, value)? {
            observer.warn(format_args!("the parameter {name:?} means nothing here"))?;
        }
        parameters.insert(name.clone(), value.clone());
    }
    let messages = recipe.messages.as_ref().unwrap_or(&preset.messages);
    let texts = [
        ("template", template(weights.header(), preset, recipe, observer)?),
        ("system", recipe.system.clone().or_else(|| preset.system.clone())),
        ("license", preset.license.clone()),
        ("params", (!parameters.is_empty()).then(|| Value::from(parameters).to_string())),
        ("messages", (!messages.is_empty()).then(|| messages_to_json(messages).to_string())),
    ];
    for (kind, text) in texts.into_iter().chain(recipe.licenses.iter().map(|text| ("license", Some(text.clone())))) {
        parts.extend(text.filter(|text| !text.is_empty()).map(|text| Part::of_bytes(kind, text.into())).transpose()?);
    }
    if parts.len() > MAX_LAYERS {
        return Err(invalid(format_args!("it has more than {MAX_LAYERS} layers")));
    }
    Ok(parts)
}

/// The `TEMPLATE` to store, which is only one that is to be obeyed.
fn template(header: &Header, base: &Preset, recipe: &Recipe, observer: &Observer) -> Result<Option<String>> {
    if recipe.has_renderer {
        observer.say("the file's chat template is used in the place of Ollama's RENDERER")?;
        return Ok(None);
    }
    if let Some(source) = recipe.template.as_ref().filter(|source| !source.is_empty()) {
        let compile = |tokenizer| ChatTemplate::from_go(source, header.metadata(), &tokenizer);
        Tokenizer::new(header.metadata()).and_then(compile).map_err(invalid)?;
    }
    Ok(recipe.template.clone().or_else(|| base.template.clone()))
}

fn invalid(cause: impl std::fmt::Display) -> anyhow::Error {
    Error::Invalid(cause.to_string()).into()
}
