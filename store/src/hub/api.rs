//! The two questions that the hub's API is asked: which commit a branch is at, and which files that has.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::fetch::{BlobId, Client, client};
use crate::names::RepoId;

const MAX_PAGE: u64 = 16 << 20;
/// The hub lists 1,000 files a page, and allows 100,000 in a repository.
const MAX_PAGES: usize = 200;

#[derive(PartialEq)]
pub struct Listed {
    pub size: u64,
    pub id: Option<BlobId>,
}

pub fn commit_of(client: &Client, repo: &RepoId, branch: &str) -> Result<String> {
    #[derive(Deserialize)]
    struct Revision {
        sha: String,
    }
    let (Revision { sha }, _) = page(client, &format!("{}/api/models/{repo}/revision/{branch}", client.endpoint))?;
    Ok(sha)
}

pub fn list(client: &Client, repo: &RepoId, revision: &str) -> Result<BTreeMap<String, Listed>> {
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

    let mut url = format!("{}/api/models/{repo}/tree/{revision}?recursive=true", client.endpoint);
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
