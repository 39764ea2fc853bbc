//! A repository at one commit: its list of files, and their bytes from the cache or the hub.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::api::{Listed, commit_of, list};
use super::{Cache, HubSettings, access, quants};
use crate::disk::{self, size_of_file};
use crate::error::Error;
use crate::fetch::{BlobId, Client, Download, client, is_hex};
use crate::names::RepoId;
use crate::progress::Observer;

/// The most that is read into memory: the largest real `tokenizer.json` files are about 35 MiB.
const MAX_JSON_FILE: u64 = 128 << 20;
const BRANCH: &str = "main";
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub struct Repo {
    pub id: RepoId,
    pub commit: String,
    pub cache: Cache,
    pub observer: Observer,
    /// What the hub is asked for: the commit, or the branch where the hub cannot list that commit.
    revision: String,
    files: BTreeMap<String, Listed>,
    /// `None` offline, where `files` is what the cache holds.
    client: Option<Client>,
}

impl Repo {
    /// Lists the main branch.
    pub fn open(settings: &HubSettings, id: RepoId, observer: Observer) -> Result<Self> {
        let cache = Cache::new(settings, &id);
        if let Some(variable) = settings.offline {
            let commit = cache.snapshots().into_iter().next();
            let commit = commit.with_context(|| format!("{id} is not in the cache; unset {variable} to get it"))?;
            observer.say(format_args!("{variable} is set: using only the cached files of {id}"))?;
            let files = cache.files(&commit).into_iter().map(|(name, size)| (name, Listed { size, id: None }));
            return Ok(Self {
                id,
                revision: commit.clone(),
                commit,
                files: files.collect(),
                cache,
                observer,
                client: None,
            });
        }

        let client = access::client(settings, id.clone(), observer.clone())?;
        let commit = checked(commit_of(&client, &id, BRANCH)?, &id)?;
        let tree = |revision: &str| list(&client, &id, revision);
        // A mirror may keep only the branch, and have recorded its commit at another time than its files. If the
        // branch moves meanwhile, the listed hashes refuse the newer files.
        let (revision, files) = match tree(&commit) {
            Err(error) if Error::is_not_found(&error) => (BRANCH.to_owned(), tree(BRANCH)?),
            files => (commit.clone(), files?),
        };
        let mut repo = Self { id, commit, cache, observer, revision, files, client: Some(client) };
        if repo.revision == BRANCH
            && let Some(commit) = repo.commit_served()?
        {
            repo.commit = checked(commit, &repo.id)?;
        }
        Ok(repo)
    }

    /// The commit that the hub says its files come from, which is where its other clients would put them.
    fn commit_served(&self) -> Result<Option<String>> {
        let files = self.files.iter().filter(|(_, file)| file.size > 0);
        let Some((smallest, _)) = files.min_by_key(|(_, file)| file.size) else { return Ok(None) };
        let ((client, url), mut commit) = (self.remote(smallest)?, None);
        // Some mirrors name no commit for a range. The body is not read.
        client.retry(|| {
            client.follow(&url, None, |response| {
                commit = commit.take().or(client::header(response, "x-repo-commit").map(str::to_owned));
            })
        })?;
        Ok(commit)
    }

    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.keys().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub fn size(&self, name: &str) -> Result<u64> {
        Ok(self.files.get(name).with_context(|| format!("it has no file {name:?}"))?.size)
    }

    pub(super) fn id_of(&self, name: &str) -> Option<&BlobId> {
        self.files.get(name)?.id.as_ref()
    }

    /// Whether the files that `matter` were the same at `commit`. They count as changed if the hub no longer lists it.
    pub fn is_unchanged_since(&self, commit: &str, matter: impl Fn(&str) -> bool) -> Result<bool> {
        let Some(client) = self.client.as_ref().filter(|_| commit != self.commit) else { return Ok(true) };
        let then = match is_hex(commit, 40).then(|| list(client, &self.id, commit)) {
            Some(Err(error)) if Error::is_not_found(&error) => return Ok(false),
            Some(files) => files?,
            None => return Ok(false),
        };
        Ok(then.iter().filter(|(name, _)| matter(name)).eq(self.files.iter().filter(|(name, _)| matter(name))))
    }

    /// Records the names of its models, before the download of the one in `files`.
    pub fn record_models(&self, files: &[String]) {
        if files.iter().all(|file| self.id_of(file).is_some()) {
            let models = Vec::from_iter(self.files().filter(|file| quants::is_model(file)));
            // A cache that cannot be written may hold the model all the same, and the name then only costs a request.
            let _ = self.cache.write_listing(&self.commit, &models);
        }
    }

    /// Lists a model that has arrived under the other commits too. A name that it has taken over then does not fall back
    /// to another model when this one is removed.
    pub fn record_arrival(&self, files: &[String]) {
        for commit in self.cache.snapshots() {
            // As above, the cache may be one that cannot be written.
            let _ = self.cache.extend_listing(&commit, files);
        }
    }

    /// As [`Self::fetch`], for all the shards of a file. It gives the path of the first.
    pub fn fetch_shards(&self, files: &[impl AsRef<str>]) -> Result<PathBuf> {
        let names = || files.iter().map(AsRef::as_ref);
        // Shards that take the place of others do so only when all have arrived, so that two versions are never mixed.
        for name in names().filter(|_| files.len() > 1) {
            if self.cache.file(&self.commit, name)?.exists() && self.cached(name)?.is_none() {
                self.download(name, Some(&self.title(name)), |_| Ok(()))?;
            }
        }
        let first = names().map(|name| self.fetch(name)).collect::<Result<Vec<_>>>()?.swap_remove(0);
        // The branch may have gone back to a commit whose files are here.
        if self.client.is_some() && !self.cache.is_main(&self.commit) {
            let _lock =
                disk::lock(&self.cache.blob_lock(&self.commit), &format!("pulling {}", self.id), &self.observer)?;
            self.cache.set_main(&self.commit, &self.commit)?;
        }
        Ok(first)
    }

    /// The path of a file in the cache, after downloading it if it is not there.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        self.get(name, Some(&self.title(name)))
    }

    fn title(&self, name: &str) -> String {
        format!("Downloading {}/{name}", self.id)
    }

    /// The bytes of a small file, which is cached like any other.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        ensure!(self.size(name)? <= MAX_JSON_FILE, "{name} is larger than {} MiB", MAX_JSON_FILE >> 20);
        let path = self.get(name, None)?;
        fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Part of a file, without downloading the rest. It is not cached, and no hash can vouch for it.
    pub fn read_range(&self, name: &str, range: Range<u64>) -> Result<Vec<u8>> {
        ensure!(range.end <= self.size(name)?, "{name:?} is truncated");
        let length = range.end - range.start;
        if length == 0 {
            return Ok(Vec::new());
        }
        if let Some(path) = self.cached(name)? {
            let mut bytes = vec![0; length as usize];
            File::open(&path)
                .and_then(|mut file| file.seek(SeekFrom::Start(range.start)).and_then(|_| file.read_exact(&mut bytes)))
                .with_context(|| format!("cannot read {}", path.display()))?;
            return Ok(bytes);
        }
        let (client, url) = self.remote(name)?;
        client.read_range(&url, range)
    }

    /// The path of a file, if the cache has it as the hub lists it.
    pub fn cached(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.file(&self.commit, name)?;
        let linked = path.read_link().ok().and_then(|blob| BlobId::parse(blob.file_name()?.to_str()?));
        let is_other = linked.as_ref().zip(self.id_of(name)).is_some_and(|(linked, listed)| linked != listed);
        Ok((!is_other && size_of_file(&path) == Some(self.size(name)?)).then_some(path))
    }

    fn remote(&self, name: &str) -> Result<(&Client, String)> {
        let client = self.client.as_ref().with_context(|| format!("{name:?} has gone from the cache"))?;
        let name = utf8_percent_encode(name, ESCAPED);
        Ok((client, format!("{}/{}/resolve/{}/{name}", client.endpoint, self.id, self.revision)))
    }

    fn get(&self, name: &str, title: Option<&str>) -> Result<PathBuf> {
        if self.cached(name)?.is_none() {
            self.download(name, title, |id| self.cache.publish(&self.commit, name, id.as_str()))?;
        }
        self.cache.file(&self.commit, name)
    }

    /// Brings a file's blob into the cache, and calls `then` while it still has the lock.
    fn download(&self, name: &str, title: Option<&str>, then: impl FnOnce(&BlobId) -> Result<()>) -> Result<()> {
        let (client, url) = self.remote(name)?;
        let Listed { size, id: Some(id) } = &self.files[name] else {
            // A gated repository hides its hashes. Asking for the file gets the refusal that says so.
            client.retry(|| client.get(&url, Some(0..1)))?;
            bail!("the hub lists no valid hash for {name:?}, so it could not be checked; check HF_ENDPOINT");
        };
        let _lock = disk::lock(&self.cache.blob_lock(id.as_str()), &format!("downloading {name}"), &self.observer)?;
        if self.cached(name)?.is_none() {
            self.cache.claim(&self.commit, name, id)?;
            let download = Download { client, url: &url, id, size: *size };
            let renew = || self.cache.write_receipt(&self.commit, name, id);
            let downloaded = download.to(&self.cache.blob(id.as_str()), title, renew);
            downloaded.with_context(|| format!("cannot download {name}"))?;
            then(id)?;
        }
        Ok(())
    }
}

/// A commit becomes a folder's name.
fn checked(commit: String, repo: &RepoId) -> Result<String> {
    ensure!(is_hex(&commit, 40), "the hub gives {commit:?} as the commit of {repo}; check HF_ENDPOINT");
    Ok(commit)
}
