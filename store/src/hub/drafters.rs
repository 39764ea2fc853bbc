//! Which `mtp-*.gguf` file drafts for a model. Only names are compared: the engine judges the file itself.

use std::cmp::Reverse;

use super::quants::{self, Variant, file_name, quant, quant_in};

const PREFIX: &str = "mtp-";
/// What a file is taken to have if its name gives no quant.
const USUAL_BITS: u32 = 8;

/// How far a drafter may be from its model.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// It is beside the model and has its name, since a folder may hold anything.
    Folder,
    /// It is in any folder of a repository. If the repository has only one model, it may have any name.
    Repository,
}

pub fn is_drafter(path: &str) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    name.starts_with(PREFIX) && name.ends_with(".gguf")
}

/// The whole drafter among `files` that suits `model` best: by its name, then its folder, then its quant.
pub fn choose<'a>(model: &str, files: &[&'a str], scope: Scope) -> Option<Variant<'a>> {
    let name = bare_name(model);
    let has_name = |path: &str| bare_name(&file_name(path)[PREFIX.len()..]) == name;
    let is_model = |path: &&&str| quants::is_model(path) && !quants::is_in_drafters_folder(path);
    let is_only_model = files.iter().filter(is_model).all(|other| bare_name(other) == name);
    let is_allowed = |path: &str| match scope {
        Scope::Folder => has_name(path) && folders(path).eq(folders(model)),
        Scope::Repository => has_name(path) || is_only_model,
    };
    let rank = |path: &str| {
        let shared = folders(path).zip(folders(model)).take_while(|(one, other)| one == other).count();
        let is_same_quant = quant(path).zip(quant(model)).is_some_and(|(one, other)| one.eq_ignore_ascii_case(other));
        let distance = (!is_same_quant, bits(path).abs_diff(bits(model)), bits(path));
        (!has_name(path), Reverse(shared), distance, folders(path).count())
    };
    let drafters = quants::grouped(files.iter().copied().filter(|path| is_drafter(path) && is_allowed(path)));
    drafters.into_iter().filter(|drafter| drafter.missing().is_none()).min_by_key(|drafter| rank(drafter.files[0]))
}

fn folders(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').take(path.matches('/').count())
}

/// A file's name in lower case, less its extension, its shard's number and its quant.
fn bare_name(path: &str) -> String {
    let name = &quants::stem(file_name(path)).to_ascii_lowercase();
    match quant_in(name).and_then(|quant| name.rsplit_once(quant)) {
        Some((before, after)) => format!("{}{after}", before.trim_end_matches(['-', '.', '_'])),
        None => name.to_owned(),
    }
}

/// The first number in a file's quant, which is about the bits of a weight.
fn bits(path: &str) -> u32 {
    let number = |quant: &str| quant.split(|letter: char| !letter.is_ascii_digit()).find_map(|part| part.parse().ok());
    quant(path).and_then(number).unwrap_or(USUAL_BITS)
}
