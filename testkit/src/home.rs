//! A user's home folder, with stores that the tests fill.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::hub::sha256;

pub const LIBRARY: &str = "manifests/registry.ollama.ai/library";

pub struct Home(TempDir);

impl Home {
    /// A home whose Ollama store has these models, each under the tag `latest`.
    pub fn with(models: &[(&str, &[u8])]) -> Self {
        let home = Self(tempfile::tempdir().unwrap());
        models.iter().for_each(|(name, bytes)| home.create(&format!("{name}/latest"), &[("model", bytes)]));
        home
    }

    pub fn root(&self) -> &Path {
        self.0.path()
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.0.path().join(relative.split('/').collect::<PathBuf>())
    }

    pub fn write(&self, relative: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Adds a blob to Ollama's store, and returns its digest.
    pub fn blob(&self, bytes: &[u8]) -> String {
        let hex = sha256(bytes);
        self.write(&format!(".ollama/models/blobs/sha256-{hex}"), bytes);
        format!("sha256:{hex}")
    }

    /// As `ollama create` writes it, from each layer's kind and bytes.
    pub fn manifest(&self, layers: &[(&str, &[u8])]) -> Value {
        let layers = layers.iter().map(|(kind, bytes)| {
            let kind = format!("application/vnd.ollama.image.{kind}");
            json!({ "mediaType": kind, "digest": self.blob(bytes), "size": bytes.len() })
        });
        let kind = "application/vnd.docker.distribution.manifest.v2+json";
        json!({ "schemaVersion": 2, "mediaType": kind, "layers": Vec::from_iter(layers) })
    }

    /// `place` is within Ollama's store.
    pub fn name(&self, place: &str, manifest: &Value) {
        self.write(&format!(".ollama/models/{place}"), manifest.to_string());
    }

    /// `model` is `NAME/TAG`.
    pub fn create(&self, model: &str, layers: &[(&str, &[u8])]) {
        self.name(&format!("{LIBRARY}/{model}"), &self.manifest(layers));
    }

    /// The variables that keep a program to this home, with the hub and the registry out of reach.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let places = [("OLLAMA_MODELS", ".ollama/models"), ("HF_HOME", "hf"), ("HF_HUB_CACHE", "hf/hub")];
        let places = places.map(|(name, place)| (name, self.path(place).into()));
        places.into_iter().chain([("HF_HUB_OFFLINE", "1".into()), ("ONECOPY_REGISTRY", "off".into())]).collect()
    }

    /// Every file and folder, with its length and the time of its last change.
    pub fn state(&self) -> Vec<String> {
        fn under(path: &Path) -> Vec<String> {
            let about = path.metadata().unwrap();
            let inside = fs::read_dir(path).into_iter().flatten().flat_map(|entry| under(&entry.unwrap().path()));
            inside.chain([format!("{path:?} {} {:?}", about.len(), about.modified().unwrap())]).collect()
        }
        under(self.0.path())
    }
}
