//! From a manifest's layers to a model and its settings.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use onecopy_loader::{Message, Role};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::parameters;
use crate::disk::{read_small, read_text};
use crate::error::Error;
use crate::model::{Companion, Layer, LocalModel, Preset, StoreKind};

/// A real model has about five, or one for each shard.
pub const MAX_LAYERS: usize = 1024;
const REMEDY: &str = "pull or create it again";

/// A model's layers; or a list of manifests, one for each engine; or, in such a list, the digest of one.
#[derive(Deserialize)]
pub struct Manifest {
    layers: Option<Vec<Layer>>,
    #[serde(default)]
    config: serde_json::Value,
    pub manifests: Option<Vec<Manifest>>,
    pub digest: Option<String>,
    runner: Option<String>,
}

impl Manifest {
    /// Its layers. Beside a template, its configuration is needed too, and counts as a layer of the kind `config`.
    pub fn into_layers(self) -> Vec<Layer> {
        let mut layers = self.layers.unwrap_or_default();
        if layers.iter().any(|layer| layer.kind() == "template") {
            let config = Layer::deserialize(self.config).ok().filter(|layer| digits(&layer.digest).is_ok());
            layers.extend(config.map(|layer| Layer { media_type: "config".into(), ..layer }));
        }
        layers
    }

    /// Of those in a list, the one for llama.cpp is preferred, and MLX's is no GGUF.
    pub fn best_of(listed: Vec<Self>) -> Option<Self> {
        listed.into_iter().min_by_key(|child| match child.runner.as_deref() {
            Some("llamacpp") => 0,
            Some("mlx") => 2,
            _ => 1,
        })
    }
}

/// The digits of a digest. Only SHA-256 is taken, so they are safe in a path and in a URL.
pub fn digits(digest: &str) -> Result<&str> {
    let hex = digest.strip_prefix("sha256").and_then(|rest| rest.strip_prefix([':', '-']));
    let hex = hex.filter(|hex| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
    hex.with_context(|| format!("its manifest has {:?} for a digest; {REMEDY}", format!("{digest:.80}")))
}

pub fn blob_name(digits: &str) -> String {
    format!("sha256-{digits}")
}

pub fn read(path: &Path, blobs: &Path, store: StoreKind) -> Result<LocalModel> {
    let blobs = Blobs(blobs);
    let layers = blobs.layers(manifest_in(path)?)?;
    let file = |layer: &Layer| match layer.path.as_deref().filter(|_| store == StoreKind::Created).map(Path::new) {
        Some(path) if path.exists() => Ok(path.to_owned()),
        Some(path) => bail!("it was created from {}, which is gone; put that back, or create it again", path.display()),
        None => blobs.path(&layer.digest),
    };
    let (weights, mut preset) = interpret(&layers, store, |layer| bytes(&blobs.path(&layer.digest)?, "blob"))?;
    let files = weights.into_iter().map(file).collect::<Result<_>>()?;
    Preset { drafter: preset.drafter, projector: preset.projector, .. } = Companion::found_by(|wanted| {
        let path = file(companion(wanted, &layers)?).ok();
        if path.is_none() {
            preset.unused.push(format!("the model's {} is not here; pull the model to fetch it", wanted.name()));
        }
        path
    });
    let layers = Vec::from_iter(layers.into_iter().filter_map(|layer| file(&layer).ok().map(|path| (layer, path))));
    let licenses =
        layers.iter().filter(|(layer, _)| layer.kind() == "license").filter_map(|(_, path)| read_text(path).ok());
    preset.license = licenses.reduce(|all, next| all + "\n" + &next);
    if layers.iter().any(|(layer, path)| layer.is_rewritten(path)) {
        preset.warnings.push("the file that the model was created from, and shares, has been rewritten since".into());
    }
    Ok(LocalModel { files, preset, layers })
}

/// The layer that holds it. Of several, Ollama takes the last drafter and the first projector.
pub fn companion(wanted: Companion, layers: &[Layer]) -> Option<&Layer> {
    let mut listed = layers.iter().filter(|layer| layer.kind() == wanted.layer());
    if wanted == Companion::Drafter { listed.next_back() } else { listed.next() }
}

/// The layers that hold the weights, and the settings in the small ones, which `read` fetches.
pub fn interpret(
    layers: &[Layer],
    store: StoreKind,
    read: impl Fn(&Layer) -> Result<Vec<u8>>,
) -> Result<(Vec<&Layer>, Preset)> {
    let mut by_kind = BTreeMap::<_, Vec<_>>::new();
    layers.iter().for_each(|layer| by_kind.entry(layer.kind()).or_default().push(layer));

    let (mut weights, mut preset) = (Vec::new(), Preset::default());
    let config = by_kind.remove("config").and_then(|mut configs| configs.pop());
    for (kind, layers) in by_kind {
        let last = || read(layers[layers.len() - 1]);
        match kind {
            "model" => weights = layers,
            "system" => {
                let text = String::from_utf8(last()?).ok();
                preset.system = Some(text.context("its system prompt is not UTF-8")?).filter(|text| !text.is_empty());
            }
            "params" => parameters::apply(json(&last()?, "parameters")?, &mut preset)?,
            "messages" => add_messages(json(&last()?, "messages")?, &mut preset)?,
            "adapter" => {
                return Err(unsupported("LoRA adapter layer; merge it into the weights, or run the base model"));
            }
            "tensor" => return Err(unsupported("safetensors layers; pull a GGUF tag of the model")),
            "template" => add_template(last()?, config.map(&read), store, &mut preset),
            "projector" if layers.len() > 1 => {
                preset.unused.push(format!("only the first of the model's {} projectors is used", layers.len()))
            }
            "draft" | "projector" | "license" => {}
            other => {
                preset.warnings.push(format!("the model has a layer of the unknown type {other:?}; it is skipped"))
            }
        }
    }
    if weights.is_empty() {
        return Err(unsupported("model with no weights on this machine, such as one in Ollama's cloud"));
    }
    Ok((weights, preset))
}

fn unsupported(what: &str) -> anyhow::Error {
    Error::Unsupported(format!("unsupported {what}")).into()
}

struct Blobs<'a>(&'a Path);

impl Blobs<'_> {
    /// The path of a blob, which must exist.
    fn path(&self, digest: &str) -> Result<PathBuf> {
        let path = self.0.join(blob_name(digits(digest)?));
        ensure!(!matches!(path.try_exists(), Ok(false)), "its blob {} is missing; {REMEDY}", path.display());
        Ok(path)
    }

    /// Of a list, usually only one manifest has been pulled.
    fn layers(&self, manifest: Manifest) -> Result<Vec<Layer>> {
        let Some(mut listed) = manifest.manifests else { return Ok(manifest.into_layers()) };
        listed.retain(|child| child.digest.as_ref().is_none_or(|digest| self.path(digest).is_ok()));
        let child = match Manifest::best_of(listed) {
            Some(Manifest { layers: None, digest: Some(digest), .. }) => manifest_in(&self.path(&digest)?)?,
            Some(child) => child,
            None => bail!("none of the manifests that it lists is in the store; {REMEDY}"),
        };
        Ok(child.into_layers())
    }
}

#[derive(Deserialize)]
struct Config {
    /// The name of code in Ollama that writes the model's prompts in place of its template.
    renderer: Option<String>,
}

/// Without the configuration it is unknown whether a renderer overrules the template. Our first release downloaded none,
/// and ran its models by the file's template. In Ollama's store only `{{ .Prompt }}`, the usual stand-in, is doubted.
fn add_template(source: Vec<u8>, config: Option<Result<Vec<u8>>>, store: StoreKind, preset: &mut Preset) {
    let source = String::from_utf8_lossy(&source).into_owned();
    let is_doubtful = source.trim() == "{{ .Prompt }}" || (store == StoreKind::Cache && matches!(config, Some(Err(_))));
    let why = match config.map(|bytes| json(&bytes?, "configuration")) {
        Some(Ok(Config { renderer: Some(name) })) if !name.is_empty() => "the model names a renderer in its place",
        Some(Err(_)) if is_doubtful => "the model's configuration is not here; pull it again",
        _ => return preset.template = Some(source).filter(|source| !source.is_empty()),
    };
    preset.unused.push(format!("the file's chat template is used, and not Ollama's TEMPLATE, since {why}"));
}

#[derive(Deserialize)]
struct StoredMessage {
    role: String,
    #[serde(default)]
    content: String,
    images: Option<Vec<IgnoredAny>>,
    tool_calls: Option<Vec<IgnoredAny>>,
}

fn add_messages(turns: Vec<StoredMessage>, preset: &mut Preset) -> Result<()> {
    if turns.iter().flat_map(|turn| [&turn.images, &turn.tool_calls]).flatten().any(|extras| !extras.is_empty()) {
        preset.warnings.push("the images and tool calls in the model's stored messages are left out".into());
    }
    for StoredMessage { role, content, .. } in turns {
        let roles = [Role::System, Role::User, Role::Assistant, Role::Tool];
        let known = roles.into_iter().find(|known| known.name().eq_ignore_ascii_case(&role));
        let known = known.with_context(|| format!("one of its messages has the role {role:?}; {REMEDY}"))?;
        preset.messages.push(Message::new(known, content));
    }
    Ok(())
}

fn bytes(path: &Path, what: &str) -> Result<Vec<u8>> {
    read_small(path).with_context(|| format!("cannot read its {what} in {}", path.display()))
}

fn manifest_in(path: &Path) -> Result<Manifest> {
    json(&bytes(path, "manifest")?, &format!("manifest in {}", path.display()))
}

fn json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| anyhow!("cannot read its {what}: {error}; {REMEDY}"))
}
