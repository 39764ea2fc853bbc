//! Which `mtp-*.gguf` file drafts for a model, and which `mmproj` file it sees with. Only names are compared: the engine
//! judges the file itself.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::quants::{self, Variant, file_name, quant, quant_in};
use crate::model::Companion;

const DRAFTER_PREFIX: &str = "mtp-";
const PROJECTOR_MARK: &str = "mmproj";
const SEPARATORS: [char; 3] = ['-', '.', '_'];
/// What a file is taken to have if its name gives no quant.
const USUAL_BITS: u32 = 8;

/// How far a companion may be from its model.
#[derive(Clone, Copy, PartialEq)]
pub enum Scope {
    /// It is beside the model and has its name, since a folder may hold anything. If the folder has only one model, a
    /// projector may have part of that name, or none.
    Folder,
    /// It is in any folder of a repository. If the repository has only one model, it may have any name. Otherwise a
    /// projector may, if that is no other model's and it is in the model's folder or above.
    Repository,
}

/// What the file's name says that it is, if it is no model.
pub fn kind(path: &str) -> Option<Companion> {
    let name = file_name(path).to_ascii_lowercase();
    if !name.ends_with(".gguf") || name.starts_with("._") {
        return None;
    }
    let projector = name.contains(PROJECTOR_MARK).then_some(Companion::Projector);
    projector.or(name.starts_with(DRAFTER_PREFIX).then_some(Companion::Drafter))
}

/// The companions in one folder or repository, and the names of the models that they may be for.
pub struct Candidates<'a> {
    companions: Vec<&'a str>,
    models: HashSet<String>,
}

impl<'a> Candidates<'a> {
    /// `listed` has the models that are known to be in the repository, whether or not they are among `files`.
    pub fn of(files: impl IntoIterator<Item = &'a str>, listed: &[String]) -> Self {
        let (companions, rest): (Vec<_>, Vec<_>) = files.into_iter().partition(|path| kind(path).is_some());
        let is_model = |path: &&str| quants::is_model(path) && !quants::is_in_drafters_folder(path);
        let models =
            rest.iter().copied().chain(listed.iter().map(String::as_str)).filter(is_model).map(bare_name).collect();
        Self { companions, models }
    }

    /// The whole one that suits `model` best: by its name, then its folder, then its quant.
    pub fn choose(&self, wanted: Companion, model: &str, scope: Scope) -> Option<Variant<'a>> {
        let name = bare_name(model);
        let has_name = |path: &str| model_in(path) == name;
        let is_alone = self.models.iter().all(|other| *other == name);
        // Publishers write `mmproj-F16`, `mmproj-model-f16` and `mmproj-model-f16-4B`.
        let is_own = |word: &str| ["", "model"].contains(&word) || name.split(SEPARATORS).any(|own| own == word);
        let is_vague = |path: &str| model_in(path).split(SEPARATORS).all(is_own);
        let shared = |path: &str| folders(path).zip(folders(model)).take_while(|(one, other)| one == other).count();
        let is_allowed = |path: &str| match (scope, wanted) {
            (Scope::Folder, _) if !folders(path).eq(folders(model)) => false,
            _ if has_name(path) => true,
            (Scope::Folder, Companion::Drafter) => false,
            (Scope::Folder, Companion::Projector) => is_alone && is_vague(path) && kind(model).is_none(),
            (Scope::Repository, _) if is_alone => true,
            (Scope::Repository, Companion::Drafter) => false,
            (Scope::Repository, Companion::Projector) => {
                !self.models.contains(&model_in(path)) && shared(path) == folders(path).count()
            }
        };
        let rank = |path: &str| {
            let is_same_quant =
                quant(path).zip(quant(model)).is_some_and(|(one, other)| one.eq_ignore_ascii_case(other));
            let distance = (!is_same_quant, bits(path).abs_diff(bits(model)), bits(path));
            let is_foreign = wanted == Companion::Projector && !is_vague(path);
            (!has_name(path), Reverse(shared(path)), is_foreign, distance, folders(path).count())
        };
        let all = quants::grouped(
            self.companions.iter().copied().filter(|path| kind(path) == Some(wanted) && is_allowed(path)),
        );
        all.into_iter().filter(|one| one.missing().is_none()).min_by_key(|one| rank(one.files[0]))
    }

    /// The files of every companion that [`Self::choose`] gives a model in a repository.
    pub fn files_of(&self, model: &str) -> Vec<&'a str> {
        let chosen = Companion::ALL.into_iter().filter_map(|wanted| self.choose(wanted, model, Scope::Repository));
        chosen.flat_map(|one| one.files).collect()
    }
}

/// What a companion's name says of its model's, in the form of [`bare_name`].
fn model_in(path: &str) -> String {
    let name = file_name(path).to_ascii_lowercase();
    let Some((before, after)) = name.split_once(PROJECTOR_MARK) else {
        return bare_name(&name[DRAFTER_PREFIX.len()..]);
    };
    bare_name(&format!("{}{after}", before.trim_end_matches(SEPARATORS))).trim_start_matches(SEPARATORS).to_owned()
}

fn folders(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').take(path.matches('/').count())
}

/// A file's name in lower case, less its extension, its shard's number and its quant.
fn bare_name(path: &str) -> String {
    let name = &quants::stem(file_name(path)).to_ascii_lowercase();
    match quant_in(name).and_then(|quant| name.rsplit_once(quant)) {
        Some((before, after)) => format!("{}{after}", before.trim_end_matches(SEPARATORS)),
        None => name.to_owned(),
    }
}

/// The first number in a file's quant, which is about the bits of a weight.
fn bits(path: &str) -> u32 {
    let number = |quant: &str| quant.split(|letter: char| !letter.is_ascii_digit()).find_map(|part| part.parse().ok());
    quant(path).and_then(number).unwrap_or(USUAL_BITS)
}
