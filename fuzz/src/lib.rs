//! What the fuzz targets share. `docs/internals/safety.md` says how to run them.

mod dice;
pub mod header;
pub mod json;
mod memory;
pub mod vocabulary;

use std::fmt::Display;
use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

pub use dice::Dice;
use onecopy::{Gguf, Model, Options};
use onecopy_store::Environment;
use onecopy_testkit::tiny::TINY;

/// A tiny model on the CPU, whose tokens are bytes.
pub static MODEL: LazyLock<Model> = LazyLock::new(|| {
    let mut options = Options::default();
    (options.context, options.threads) = (Some(64), Some(1));
    Model::load(Gguf::from_bytes(TINY.clone()).unwrap(), &options, |_| ControlFlow::Continue(())).unwrap()
});

/// A user who is offline, and whose stores are all in `folder`.
pub fn environment(folder: &Path) -> Environment {
    let folder = folder.to_owned();
    Environment::new(None, move |name| match name {
        "HF_HOME" | "OLLAMA_MODELS" => Some(folder.clone().into()),
        "HF_HUB_OFFLINE" => Some("1".into()),
        _ => None,
    })
}

/// A path from the top of the repository.
pub fn in_repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// Adds `seeds` to the corpus that cargo-fuzz is about to read.
pub fn sow(target: &str, seeds: impl IntoIterator<Item = Vec<u8>>) {
    let corpus = in_repository("fuzz/corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    for (number, seed) in seeds.into_iter().enumerate() {
        fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
}

/// The lines of one of the loader's recordings.
pub fn recorded(name: &str) -> Vec<serde_json::Value> {
    let text = fs::read_to_string(in_repository("loader/tests/data").join(name)).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The quoted words and the names of fields in these files and folders: whatever their code may look for in an input.
pub fn words_in(paths: &[&str]) -> Vec<String> {
    let (mut words, mut paths) = (Vec::new(), Vec::from_iter(paths.iter().map(|path| in_repository(path))));
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        for line in fs::read_to_string(path).unwrap().lines() {
            let field = line.trim().trim_start_matches("pub ").split_once(": ").map(|(name, _)| name);
            let quoted = line.split('"').skip(1).step_by(2);
            let found = quoted.chain(field.filter(|_| line.ends_with(',') && !line.contains('(')));
            words.extend(found.filter(|word| !word.contains(' ')).map(str::to_owned));
        }
    }
    words.sort_unstable();
    words.dedup();
    words
}

/// The value, or `None` for an error, which must be one line that cannot drive a terminal.
#[track_caller]
pub fn accepted<T>(result: Result<T, impl Display>) -> Option<T> {
    if let Err(error) = &result {
        assert_printable(&format!("{error:#}"));
    }
    result.ok()
}

#[track_caller]
pub fn assert_printable(message: &str) {
    assert!(!message.is_empty() && !message.contains(char::is_control), "{message:?}");
}

/// The body of a mutator. `change` knows the format, and libFuzzer changes the bytes one time in four or if it fails.
pub fn mutate(
    buffer: &mut [u8],
    size: usize,
    max_size: usize,
    seed: u32,
    change: impl FnOnce(&[u8], &mut Dice) -> Option<Vec<u8>>,
) -> usize {
    let dice = &mut Dice::new(seed.into());
    match (!dice.one_in(4)).then(|| change(&buffer[..size], dice)).flatten() {
        Some(changed) if changed.len() <= max_size => {
            buffer[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        _ => libfuzzer_sys::fuzzer_mutate(buffer, size, max_size),
    }
}

/// `bytes` after one of libFuzzer's own changes.
pub fn mutated(bytes: &[u8]) -> Vec<u8> {
    let mut buffer = [bytes, &[0; 32]].concat();
    let room = buffer.len();
    let size = libfuzzer_sys::fuzzer_mutate(&mut buffer, bytes.len(), room);
    buffer.truncate(size);
    buffer
}
