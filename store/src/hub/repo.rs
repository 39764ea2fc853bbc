//! A repository at one commit: its list of files, and their bytes from the cache or the hub.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Cache, HubSettings, access};
use crate::disk::{self, size_of_file};
use crate::error::Error;
use crate::fetch::{BlobId, Client, Download, client, is_hex};
use crate::names::RepoId;
use crate::progress::Observer;

/// The most that is read into memory: the largest real `tokenizer.json` files are about 35 MiB.
const MAX_JSON_FILE: u64 = 128 << 20;
const MAX_PAGE: u64 = 16 << 20;
/// The hub lists 1,000 files a page, and allows 100,000 in a repository.
const MAX_PAGES: usize = 200;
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

struct Listed {
    size: u64,
    id: Option<BlobId>,
}

impl Repo {
    /// Lists the main branch.
    pub fn open(settings: &HubSettings, id: RepoId, observer: Observer) -> Result<Self> {
        let cache = Cache::new(settings, &id);
        if settings.offline {
            let commit = cache.snapshots().into_iter().next();
            let commit = commit.with_context(|| format!("{id} is not in the cache; unset HF_HUB_OFFLINE to get it"))?;
            observer.say(format_args!("HF_HUB_OFFLINE is set: using only the cached files of {id}"))?;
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

        #[derive(Deserialize)]
        struct Revision {
            sha: String,
        }
        let client = access::client(settings, id.clone(), observer.clone())?;
        let api = format!("{}/api/models/{id}", client.endpoint);
        let (Revision { sha }, _) = page(&client, &format!("{api}/revision/{BRANCH}"))?;
        let commit = checked(sha, &id)?;
        let tree = |revision: &str| list(&client, format!("{api}/tree/{revision}?recursive=true"));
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

    /// The path of a file in the cache, after downloading it if it is not there.
    pub fn fetch(&self, name: &str) -> Result<PathBuf> {
        self.download(name, Some(&format!("Downloading {}/{name}", self.id)))
    }

    /// The bytes of a small file, which is cached like any other.
    pub fn read(&self, name: &str) -> Result<Vec<u8>> {
        ensure!(self.size(name)? <= MAX_JSON_FILE, "{name} is larger than {} MiB", MAX_JSON_FILE >> 20);
        let path = self.download(name, None)?;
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

    fn cached(&self, name: &str) -> Result<Option<PathBuf>> {
        let path = self.cache.file(&self.commit, name)?;
        Ok((size_of_file(&path) == Some(self.size(name)?)).then_some(path))
    }

    fn remote(&self, name: &str) -> Result<(&Client, String)> {
        let client = self.client.as_ref().with_context(|| format!("{name:?} has gone from the cache"))?;
        let name = utf8_percent_encode(name, ESCAPED);
        Ok((client, format!("{}/{}/resolve/{}/{name}", client.endpoint, self.id, self.revision)))
    }

    fn download(&self, name: &str, title: Option<&str>) -> Result<PathBuf> {
        if let Some(path) = self.cached(name)? {
            return Ok(path);
        }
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
            self.cache.publish(&self.commit, name, id.as_str())?;
        }
        self.cache.file(&self.commit, name)
    }
}

/// A commit becomes a folder's name.
fn checked(commit: String, repo: &RepoId) -> Result<String> {
    ensure!(is_hex(&commit, 40), "the hub gives {commit:?} as the commit of {repo}; check HF_ENDPOINT");
    Ok(commit)
}

fn list(client: &Client, mut url: String) -> Result<BTreeMap<String, Listed>> {
    #[derive(Deserialize)]
    struct Entry {
        r#type: String,
        path: String,
        #[serde(flatten)]
        git: Object,
        lfs: Option<Object>,
    }
    #[derive(Deserialize)]
    struct Object {
        #[serde(default)]
        oid: String,
        #[serde(default)]
        size: u64,
    }

    let mut files = BTreeMap::new();
    for _ in 0..MAX_PAGES {
        let (entries, next): (Vec<Entry>, _) = page(client, &url)?;
        for entry in entries.into_iter().filter(|entry| entry.r#type == "file") {
            let Object { oid, size } = entry.lfs.unwrap_or(entry.git);
            files.insert(entry.path, Listed { size, id: BlobId::parse(&oid) });
        }
        let Some(next) = next else { return Ok(files) };
        url = next;
    }
    bail!("the repository's list of files is longer than {MAX_PAGES} pages; use another repository")
}

/// An answer of the API, and the address of the next page if there is one.
fn page<T: DeserializeOwned>(client: &Client, url: &str) -> Result<(T, Option<String>)> {
    client.retry(|| {
        let response = client.get(url, None)?;
        // Link: <address>; rel="next"
        let links = response.headers().get_all("link").iter().filter_map(|value| value.to_str().ok());
        let mut links = links.flat_map(|value| value.split('<')).filter_map(|link| link.split_once('>'));
        let next = links.find(|(_, about)| about.replace('"', "").contains("rel=next"));
        let next = next.map(|(address, _)| client::join(url, address)).transpose()?;
        let parsed = serde_json::from_slice(&client::body(response, MAX_PAGE)?).ok();
        let parsed = parsed.context("the answer is not the hub's; check HF_ENDPOINT, or sign in to this network")?;
        Ok((parsed, next))
    })
}
