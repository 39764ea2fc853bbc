//! A model in the registry: its manifest, and its layers' way into our folder.

use std::collections::HashSet;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};

use super::access;
use crate::disk::{self, MAX_SMALL_FILE};
use crate::fetch::{BlobId, Client, Download, client, sha256};
use crate::hub::HubSettings;
use crate::model::{Companion, Layer, LocalModel, Preset, StoreKind};
use crate::names::OllamaName;
use crate::ollama::Folder;
use crate::ollama::manifest::{self, MAX_LAYERS, Manifest};
use crate::progress::{Event, Observer};

/// The layers that are fetched beside the weights and their companions.
const SMALL_KINDS: [&str; 6] = ["system", "params", "messages", "template", "license", "config"];

pub struct Published {
    pub weights: Vec<Blob>,
    pub preset: Preset,
    companions: Vec<(Companion, Blob)>,
    small: Vec<Blob>,
    /// The manifest is kept as it came, so that its digest is the one that Ollama shows.
    manifest: Vec<u8>,
    pub name: OllamaName,
    remote: Remote,
    folder: Folder,
}

pub struct Blob {
    id: BlobId,
    pub size: u64,
}

impl Blob {
    fn of(layer: &Layer) -> Result<Self> {
        let size = layer.size.context("its manifest gives no size for a layer")?;
        let (kind, most) = (layer.kind(), MAX_SMALL_FILE >> 20);
        ensure!(
            matches!(kind, "model" | "draft" | "projector") || size <= MAX_SMALL_FILE,
            "its {kind} layer is larger than {most} MiB"
        );
        Ok(Self { id: id_of(&layer.digest)?, size })
    }

    /// The name of the blob's file.
    pub fn name(&self) -> String {
        manifest::blob_name(self.id.as_str())
    }
}

fn id_of(digest: &str) -> Result<BlobId> {
    BlobId::parse(manifest::digits(digest)?).context("its manifest has a digest in upper case")
}

impl Published {
    /// Reads the manifest and the settings, so that a model that cannot be used is refused before its weights come.
    pub fn open(settings: &HubSettings, name: OllamaName, observer: Observer) -> Result<Self> {
        let client = access::client(settings, &name, observer)?;
        let [_, namespace, model, tag] = name.parts();
        let remote = Remote { base: format!("{}/v2/{namespace}/{model}", client.endpoint), client };
        let (manifest, layers) = remote.manifest(tag)?;
        let examine = || {
            let small = layers.iter().filter(|layer| SMALL_KINDS.contains(&layer.kind()));
            let small = small.map(Blob::of).collect::<Result<Vec<_>>>()?;
            let (weights, preset) =
                manifest::interpret(&layers, StoreKind::Cache, |layer| remote.small_blob(&layer.digest))?;
            ensure!(weights.len() + small.len() <= MAX_LAYERS, "it has more than {MAX_LAYERS} layers");
            let mut companions = Vec::new();
            for kind in Companion::ALL {
                match manifest::companion(kind, &layers) {
                    Some(layer) if layer.size.is_some() => companions.push((kind, Blob::of(layer)?)),
                    Some(_) => remote.client.observer.warn(format_args!(
                        "the model's {} is left out, since its manifest gives no size for it",
                        kind.name()
                    ))?,
                    None => {}
                }
            }
            Ok((weights.into_iter().map(Blob::of).collect::<Result<_>>()?, companions, small, preset))
        };
        let (weights, companions, small, preset) =
            examine().with_context(|| format!("cannot use {name} from the registry"))?;
        Ok(Self { weights, preset, companions, small, manifest, name, remote, folder: Folder::of_registry(settings) })
    }

    /// Part of a blob, without downloading the rest.
    pub fn read_range(&self, blob: &Blob, range: Range<u64>) -> Result<Vec<u8>> {
        match range.is_empty() {
            true => Ok(Vec::new()),
            false => self.remote.client.read_range(&self.remote.url(&blob.id), range),
        }
    }

    /// Whether our folder has a blob. It was checked when it came, and hashing it again would take long.
    pub fn has(&self, blob: &Blob) -> bool {
        disk::size_of_file(&self.folder.blob(&blob.name())) == Some(blob.size)
    }

    pub fn missing_projector(&self) -> Option<&Blob> {
        let (_, blob) = self.companions.iter().find(|(kind, _)| *kind == Companion::Projector)?;
        (!self.has(blob)).then_some(blob)
    }

    pub fn observer(&self) -> &Observer {
        &self.remote.client.observer
    }

    /// The model, if our folder has just this version of it, and all of that.
    pub fn here(&self) -> Option<LocalModel> {
        let companions = self.companions.iter().map(|(_, blob)| blob);
        let has_all = self.weights.iter().chain(companions).chain(&self.small).all(|blob| self.has(blob));
        has_all.then(|| self.folder.holding(&self.name, &self.manifest))?
    }

    /// Downloads what our folder lacks. The model gets its name only when every blob that it needs is there and checked.
    pub fn pull(&self, old: Option<&Preset>, skipped: Option<Companion>) -> Result<LocalModel> {
        let (name, observer) = (&self.name, self.observer());
        if let Some(model) = self.here() {
            return Ok(model);
        }
        let pending = self.folder.begin(name, &self.manifest, observer)?;
        let companion = |wanted: Companion| {
            let title = format!("Downloading the {} of {name}", wanted.name());
            let mut listed = self.companions.iter().filter(|(kind, _)| *kind == wanted && skipped != Some(wanted));
            listed.try_for_each(|(_, blob)| self.download(blob, Some(&title)))
        };
        let model = || {
            let (title, mut seen) = (format!("Downloading {name}"), HashSet::new());
            let weights = self.weights.iter().map(|blob| (blob, Some(title.as_str())));
            let blobs = weights.chain(self.small.iter().map(|blob| (blob, None)));
            let mut distinct = blobs.filter(|(blob, _)| seen.insert((blob.id.as_str(), blob.size)));
            let downloaded = distinct.try_for_each(|(blob, title)| self.download(blob, title));
            downloaded.with_context(|| format!("cannot download {name}"))
        };
        Companion::fetch_with(old, observer, companion, model)?;
        observer.tell(Event::Status("writing manifest"))?;
        pending.finish(observer)
    }

    fn download(&self, blob: &Blob, title: Option<&str>) -> Result<()> {
        let client = &self.remote.client;
        // Tags share blobs.
        let _lock =
            disk::lock(&self.folder.lock_of(&blob.name()), &format!("pulling {}", self.name), &client.observer)?;
        let download = Download { client, url: &self.remote.url(&blob.id), id: &blob.id, size: blob.size };
        download.to(&self.folder.blob(&blob.name()), title, || Ok(()))
    }
}

/// One model's part of the registry.
struct Remote {
    client: Client,
    base: String,
}

impl Remote {
    /// Given a list, one for each engine, the manifest of the GGUF build.
    fn manifest(&self, tag: &str) -> Result<(Vec<u8>, Vec<Layer>)> {
        let parse = |bytes: &[u8]| {
            let manifest = serde_json::from_slice::<Manifest>(bytes).ok();
            manifest.context("the answer is not a manifest; check ONECOPY_REGISTRY, or sign in to this network")
        };
        let bytes = self.small(&format!("{}/manifests/{tag}", self.base))?;
        let manifest = parse(&bytes)?;
        let Some(listed) = manifest.manifests else { return Ok((bytes, manifest.into_layers())) };
        let Some(Manifest { digest: Some(digest), .. }) = Manifest::best_of(listed) else {
            bail!("the registry's list of manifests names none");
        };
        let bytes = self.small_blob(&digest)?;
        let manifest = parse(&bytes)?;
        ensure!(manifest.manifests.is_none(), "the registry's list of manifests leads to another list");
        Ok((bytes, manifest.into_layers()))
    }

    fn url(&self, id: &BlobId) -> String {
        format!("{}/blobs/sha256:{}", self.base, id.as_str())
    }

    fn small_blob(&self, digest: &str) -> Result<Vec<u8>> {
        let id = id_of(digest)?;
        let bytes = self.small(&self.url(&id))?;
        ensure!(
            sha256(&bytes) == id.as_str(),
            "what arrived does not have the hash that the registry lists; try again"
        );
        Ok(bytes)
    }

    fn small(&self, url: &str) -> Result<Vec<u8>> {
        let bytes = self.client.retry(|| client::body(self.client.get(url, None)?, MAX_SMALL_FILE + 1))?;
        let most = MAX_SMALL_FILE >> 20;
        ensure!(bytes.len() as u64 <= MAX_SMALL_FILE, "the registry sends a manifest or settings of over {most} MiB");
        Ok(bytes)
    }
}
