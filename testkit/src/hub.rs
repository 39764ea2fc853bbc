//! A hub with one repository, a second server that holds its large files, and a user with an empty cache.
//! It is also Ollama's registry: files named `NAMESPACE/MODEL/manifests/TAG` and `sha256:HEX` are served under `/v2`.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::{fs, thread};

use onecopy_loader::gguf::{Metadata, Writer};
use onecopy_loader::quant::Format;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

pub const REPO: &str = "acme/tiny";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const FILES_PER_PAGE: usize = 2;
const LARGE_BLOB: usize = 10_000;

pub static MODEL: LazyLock<Vec<u8>> = LazyLock::new(|| model("llama", "tiny"));

pub type Files = BTreeMap<String, Vec<u8>>;

#[derive(Debug, Clone)]
pub struct Request {
    /// Whether it came to the server of large files.
    pub storage: bool,
    pub target: String,
    pub headers: BTreeMap<String, String>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: Vec<u8>,
    /// Sends only this much of the body.
    pub cut_at: Option<usize>,
    /// Then says nothing, instead of hanging up.
    pub stall: bool,
}

impl Reply {
    pub fn new(status: u16, headers: &[(&'static str, &str)], body: impl Into<Vec<u8>>) -> Self {
        let headers = headers.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        Self { status, headers, body: body.into(), ..Self::default() }
    }
}

type Tamper = Box<dyn FnMut(&Request, &mut Reply) + Send>;

struct State {
    /// Each commit and its files. The last is the main branch, and only its files can be downloaded.
    history: Mutex<Vec<(String, Arc<Files>)>>,
    storage: String,
    requests: Mutex<Vec<Request>>,
    tamper: Mutex<Tamper>,
}

pub struct Hub {
    pub url: String,
    pub home: TempDir,
    state: Arc<State>,
}

impl Hub {
    pub fn new(files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) -> Self {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, storage] = listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let tamper = Mutex::new(Box::new(|_: &Request, _: &mut Reply| {}) as Tamper);
        let state = Arc::new(State { history: Mutex::default(), storage, requests: Mutex::default(), tamper });
        for (listener, storage) in listeners.into_iter().zip([false, true]) {
            let state = state.clone();
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    thread::spawn(move || state.serve(&stream, storage));
                }
            });
        }
        let hub = Self { url, home: tempfile::tempdir().unwrap(), state };
        hub.publish(COMMIT, files);
        hub
    }

    /// Moves the main branch to `commit`, and replaces all that the registry has.
    pub fn publish(&self, commit: &str, files: impl IntoIterator<Item = (impl Into<String>, Vec<u8>)>) {
        let files = files.into_iter().map(|(name, bytes)| (name.into(), bytes)).collect();
        self.state.history.lock().unwrap().push((commit.into(), Arc::new(files)));
    }

    /// A hub whose repository has [`MODEL`] as its one file.
    pub fn with_model() -> Self {
        Self::new([("tiny-Q4_K_M.gguf", MODEL.clone())])
    }

    /// Lets `tamper` change every reply from now on.
    pub fn tamper(&self, tamper: impl FnMut(&Request, &mut Reply) + Send + 'static) {
        *self.state.tamper.lock().unwrap() = Box::new(tamper);
    }

    pub fn behave(&self) {
        self.tamper(|_, _| {});
    }

    /// The requests since this was last called.
    pub fn requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state.requests.lock().unwrap())
    }

    /// The `Range` of each request for a large file since this was last called; empty for a whole file.
    pub fn ranges(&self) -> Vec<String> {
        let large = self.requests().into_iter().filter(|request| request.storage);
        large.map(|request| request.header("range").unwrap_or_default().to_owned()).collect()
    }

    /// As [`Self::ranges`], less those from a file's start, with which a header is read.
    pub fn downloads(&self) -> Vec<String> {
        self.ranges().into_iter().filter(|range| !is_for_header(range)).collect()
    }

    /// Changes the next reply from the server of large files, other than one for a header.
    pub fn tamper_once(&self, change: fn(&mut Reply)) {
        let mut change = Some(change);
        self.tamper(move |request, reply| {
            if let Some(change) =
                change.take_if(|_| request.storage && !request.header("range").is_some_and(is_for_header))
            {
                change(reply);
            }
        });
    }

    /// The variables that send a program to this hub, and keep its files in this home.
    pub fn variables(&self) -> Vec<(&'static str, OsString)> {
        let places = ["OLLAMA_MODELS", "HF_HOME"].map(|name| (name, self.home.path().into()));
        places.into_iter().chain(["HF_ENDPOINT", "ONECOPY_REGISTRY"].map(|name| (name, (&self.url).into()))).collect()
    }

    /// The repository's folder in the shared cache.
    pub fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--acme--tiny")
    }

    pub fn write(&self, in_home: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        let path = self.home.path().join(in_home.split('/').collect::<PathBuf>());
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, bytes).unwrap();
        path
    }

    /// Every file of the user's whose name ends with `suffix`.
    pub fn stored(&self, suffix: &str) -> Vec<PathBuf> {
        fn under(path: &Path) -> Vec<PathBuf> {
            let entries = fs::read_dir(path);
            entries.map_or(vec![path.into()], |found| found.flatten().flat_map(|entry| under(&entry.path())).collect())
        }
        under(self.home.path()).into_iter().filter(|path| path.to_str().unwrap().ends_with(suffix)).collect()
    }

    /// Every file of the user's but locks, which are empty.
    pub fn left(&self) -> Vec<PathBuf> {
        let mut files = self.stored("");
        files.retain(|path| path.symlink_metadata().unwrap().len() > 0);
        files.sort();
        files
    }
}

impl State {
    fn serve(&self, mut stream: &TcpStream, storage: bool) -> io::Result<()> {
        let mut reader = BufReader::new(stream);
        loop {
            let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
            let Some(first) = lines.next() else { return Ok(()) };
            let header = |line: String| line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()));
            let target = first.split(' ').nth(1).unwrap().to_owned();
            let request = Request { storage, target, headers: lines.filter_map(header).collect() };
            self.requests.lock().unwrap().push(request.clone());
            if first.starts_with("CONNECT") {
                // As a proxy, it answers for whichever server was wanted.
                stream.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                continue;
            }

            let mut reply = self.answer(&request).unwrap_or(Reply::new(404, &[], ""));
            self.tamper.lock().unwrap()(&request, &mut reply);
            let headers: String = reply.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
            let (status, length) = (reply.status, reply.body.len());
            let head = format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {length}\r\n{headers}\r\n");
            stream.write_all(&[head.as_bytes(), &reply.body[..reply.cut_at.unwrap_or(length).min(length)]].concat())?;
            if reply.stall {
                io::copy(&mut reader, &mut io::sink())?;
            }
            return Ok(());
        }
    }

    fn answer(&self, request: &Request) -> Option<Reply> {
        let history = self.history.lock().unwrap().clone();
        let named = history.iter().rfind(|(commit, _)| request.target.contains(&format!("/tree/{commit}")));
        let (commit, files) = named.or(history.last())?;
        if let Some(path) = request.target.strip_prefix("/v2/") {
            let name = path.split_once("/blobs/").map_or(path, |(_, digest)| digest);
            return Some(match files.get(name)? {
                large if large.len() > LARGE_BLOB && name != path => {
                    Reply::new(307, &[("Location", &format!("{}/content/{name}", self.storage))], "")
                }
                small => Reply::new(200, &[], &small[..]),
            });
        }
        let on_branch = |route| (format!("/{route}/main"), format!("/{route}/{commit}"));
        let routes = ["tree", "resolve"].map(on_branch);
        let target = &routes.iter().fold(request.target.clone(), |target, (from, to)| target.replace(from, to));
        let tree = format!("/api/models/{REPO}/tree/{commit}?recursive=true");
        if *target == format!("/api/models/{REPO}/revision/main") {
            return Some(Reply::new(200, &[], json!({ "sha": commit }).to_string()));
        }
        if let Some(cursor) = target.strip_prefix(&tree) {
            let start = cursor.strip_prefix("&cursor=").map_or(0, |start| start.parse().unwrap());
            let mut page = vec![json!({ "type": "directory", "oid": COMMIT, "size": 0, "path": "folder.gguf" })];
            page.extend(files.iter().skip(start).take(FILES_PER_PAGE).map(|(name, bytes)| entry(name, bytes)));
            let next =
                format!("<http://{}{tree}&cursor={}>; rel=\"next\"", request.header("host")?, start + FILES_PER_PAGE);
            let link = (start + FILES_PER_PAGE < files.len()).then_some(("Link", next.as_str()));
            return Some(Reply::new(200, link.as_slice(), json!(page).to_string()));
        }
        // The hub sends large files to another host, and small ones to a relative address.
        let decoded = |name| percent_encoding::percent_decode_str(name).decode_utf8_lossy();
        if let Some(name) = target.strip_prefix(&format!("/{REPO}/resolve/{commit}/")) {
            let (status, host) = if is_large(name) { (302, self.storage.as_str()) } else { (307, "") };
            let location = format!("{host}/content/{name}");
            return Some(Reply::new(status, &[("Location", &location), ("X-Repo-Commit", commit)], ""));
        }
        let bytes = files.get(&*decoded(target.strip_prefix("/content/")?))?;
        let Some(range) = request.header("range") else { return Some(Reply::new(200, &[], &bytes[..])) };
        let (first, last) = range.strip_prefix("bytes=")?.split_once('-')?;
        let part = bytes.get(first.parse().ok()?..=last.parse().ok()?)?;
        Some(Reply::new(206, &[("Content-Range", &format!("bytes {first}-{last}/{}", bytes.len()))], part))
    }
}

fn is_for_header(range: &str) -> bool {
    range.starts_with("bytes=0-")
}

fn is_large(name: &str) -> bool {
    name.ends_with(".gguf") || name.ends_with(".safetensors")
}

fn entry(name: &str, bytes: &[u8]) -> serde_json::Value {
    let git = sha1::Sha1::digest([format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat());
    let mut entry = json!({ "type": "file", "oid": hex(&git), "size": bytes.len(), "path": name });
    if is_large(name) {
        (entry["oid"], entry["lfs"]) = (COMMIT.into(), json!({ "oid": sha256(bytes), "size": bytes.len() }));
    }
    entry
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A model of about 100 kB with `name` in its header. It has one layer of Llama's, and a vocabulary of bytes.
pub fn model(family: &str, name: &str) -> Vec<u8> {
    model_with(family, "general.name", name)
}

/// As [`model`], with the text under any `key`.
pub fn model_with(family: &str, key: &str, text: &str) -> Vec<u8> {
    let bytes = (0..256).map(|byte| format!("<0x{byte:02X}>"));
    let tokens = Vec::from_iter(["<unk>", "<s>", "</s>"].map(String::from).into_iter().chain(bytes));
    let (width, hidden, vocabulary) = (32, 128, tokens.len() as u64);
    let mut metadata = Metadata::default();
    metadata
        .set("general.architecture", family)
        .set(key, text)
        .set("tokenizer.ggml.model", "llama")
        .set("tokenizer.ggml.scores", vec![0_f32; tokens.len()])
        .set("tokenizer.ggml.token_type", [&[2, 3, 3][..], &[6; 256]].concat())
        .set("tokenizer.ggml.tokens", tokens)
        .set(format!("{family}.attention.layer_norm_rms_epsilon"), 1e-5_f32);
    let sizes = [("embedding_length", width), ("feed_forward_length", hidden), ("context_length", 512)];
    for (key, value) in sizes.into_iter().chain([("block_count", 1), ("attention.head_count", 1)]) {
        metadata.set(format!("{family}.{key}"), value as u32);
    }
    let shapes: [(&[&str], Vec<u64>); 5] = [
        (&["token_embd"], vec![width, vocabulary]),
        (&["output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"], vec![width]),
        (&["blk.0.attn_q", "blk.0.attn_k", "blk.0.attn_v", "blk.0.attn_output"], vec![width, width]),
        (&["blk.0.ffn_gate", "blk.0.ffn_up"], vec![width, hidden]),
        (&["blk.0.ffn_down"], vec![hidden, width]),
    ];
    let tensors = || shapes.iter().flat_map(|(names, dims)| names.iter().map(move |name| (name, dims)));
    let listed = tensors().map(|(name, dims)| (format!("{name}.weight"), dims.clone(), Format::F32));
    let mut writer = Writer::new(Vec::new(), &metadata, listed).unwrap();
    let weights = tensors().map(|(_, dims)| dims.iter().product::<u64>() as u32).sum();
    writer.write_all(&Vec::from_iter((0..weights).flat_map(u32::to_le_bytes))).unwrap();
    writer.finish().unwrap()
}

/// A GGUF file that is no model, with `name` in its header and `weights` F32 values.
pub fn gguf(name: &str, weights: u32) -> Vec<u8> {
    let mut metadata = Metadata::default();
    metadata.set("general.architecture", "llama").set("general.name", name);
    let mut writer = Writer::new(Vec::new(), &metadata, [("weights", [weights.into()], Format::F32)]).unwrap();
    writer.write_all(&(0..weights).flat_map(u32::to_le_bytes).collect::<Vec<_>>()).unwrap();
    writer.finish().unwrap()
}

#[track_caller]
pub fn assert_whole(path: &str) {
    assert!(fs::read(path.trim_end()).unwrap() == *MODEL);
}

/// The `Range` that resumes [`MODEL`].
pub fn from(start: u64) -> String {
    format!("bytes={start}-{}", MODEL.len() - 1)
}

/// One of three shards, with one tensor of 2 MiB, which is more than is fetched to find a header.
pub fn shard(index: u32) -> Vec<u8> {
    let mut metadata = Metadata::default();
    metadata.set("split.no", index).set("split.count", 3_u32).set("split.tensors.count", 3_i32);
    if index == 0 {
        metadata.set("general.architecture", "llama");
    }
    let mut writer = Writer::new(Vec::new(), &metadata, [(format!("t{index}"), [1 << 19], Format::F32)]).unwrap();
    writer.write_all(&vec![index as u8; 2 << 20]).unwrap();
    writer.finish().unwrap()
}

pub fn shards(stem: &str) -> Vec<(String, Vec<u8>)> {
    (0..3).map(|index| (format!("{stem}-0000{}-of-00003.gguf", index + 1), shard(index))).collect()
}
