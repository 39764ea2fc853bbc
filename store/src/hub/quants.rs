//! Which of a repository's GGUF files a quant names.
//!
//! The choice is that of llama.cpp's `-hf`, which takes the first file with the quant in its name. The one difference is
//! that a closer match comes before an earlier one, so that `F16` is not taken for `BF16` where there are both.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use onecopy_loader::gguf::ShardName;

use crate::error::Error;
use crate::names::HubName;

/// What a name with no quant means, in order. After these, any model will do.
const DEFAULT_QUANTS: [&str; 2] = ["Q4_K_M", "Q8_0"];
/// How the names of drafters begin, whether or not we can use them.
const DRAFTER_PREFIXES: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];

/// A GGUF file other than a vision projector, a drafter, an importance matrix or what macOS leaves beside a copied file.
pub fn is_model(path: &str) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    let is_other =
        name.contains("mmproj") || DRAFTER_PREFIXES.iter().chain(&["._"]).any(|prefix| name.starts_with(prefix));
    name.ends_with(".gguf") && !is_other && !(name.contains("imatrix") && quant_in(&name).is_none())
}

/// One of the models or drafters in a repository.
#[derive(Debug, PartialEq, Eq)]
pub struct Variant<'a> {
    /// Its file, or those of its shards that are there, in order.
    pub files: Vec<&'a str>,
}

impl<'a> Variant<'a> {
    /// The name of its file or first shard, whether or not that is there.
    pub fn first(&self) -> String {
        first_shard(self.files[0])
    }

    /// The first of its shards that is not there.
    pub fn missing(&self) -> Option<String> {
        let mut there = self.files.iter();
        ShardName::parse(self.files[0])?.siblings().find(|name| there.next().is_none_or(|file| file != name))
    }

    /// What to write after `owner/repo:` to choose it from those `here` and the repository's `listed` models.
    pub fn label(&self, here: &[Self], listed: &[String]) -> &'a str {
        let files = here.iter().flat_map(|variant| variant.files.iter().copied());
        let all = variants(files.chain(listed.iter().map(String::as_str)));
        let is_only = |quant: &&str| matches!(best(&all, Some(quant))[..], [only] if only.first() == self.first());
        quant(self.files[0]).filter(is_only).unwrap_or(self.files[0])
    }

    /// How closely `wanted` names it, if it does.
    fn closeness(&self, wanted: &str) -> Option<Closeness> {
        let is_wanted = |label: &str| label.eq_ignore_ascii_case(wanted);
        let (path, lower) = (self.first().to_ascii_lowercase(), wanted.to_ascii_lowercase());
        let ends = ['.', '-'].map(|end| format!("{lower}{end}"));
        let before = || ends.iter().flat_map(|end| path.match_indices(end)).map(|(at, _)| &path[..at]);
        let holds = [
            (Closeness::Path, self.files.contains(&wanted)),
            (Closeness::FileName, self.files.iter().any(|path| is_wanted(path) || is_wanted(file_name(path)))),
            (Closeness::Quant, quant(self.files[0]).is_some_and(is_wanted)),
            (Closeness::Words, before().any(|text| !text.ends_with(|letter: char| letter.is_ascii_alphanumeric()))),
            (Closeness::Letters, before().next().is_some()),
        ];
        holds.into_iter().find_map(|(closeness, holds)| holds.then_some(closeness))
    }
}

/// The ways in which a text can name a model, the closest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Closeness {
    Path,
    FileName,
    Quant,
    /// `Q4_K_M` names `UD-Q4_K_M` so.
    Words,
    /// `F16` names `BF16` so.
    Letters,
}

pub fn variants<'a>(files: impl Iterator<Item = &'a str>) -> Vec<Variant<'a>> {
    grouped(files.filter(|path| is_model(path)))
}

/// Puts the shards of each file together.
pub(super) fn grouped<'a>(files: impl Iterator<Item = &'a str>) -> Vec<Variant<'a>> {
    let mut by_first = BTreeMap::<String, BTreeSet<&str>>::new();
    for path in files {
        by_first.entry(first_shard(path)).or_default().insert(path);
    }
    by_first.into_values().map(|files| Variant { files: Vec::from_iter(files) }).collect()
}

fn first_shard(path: &str) -> String {
    ShardName::parse(path).and_then(|shard| shard.siblings().next()).unwrap_or_else(|| path.to_owned())
}

/// The files of the model that `name` asks for among all of a repository's. If it does not name just that one, a line
/// says what else there is.
pub fn choose<'a>(files: impl Iterator<Item = &'a str>, name: &HubName) -> Result<(Vec<&'a str>, Option<String>)> {
    let (all, repo) = (variants(files), &name.repo);
    let (found, shown) = (best(&all, name.quant.as_deref()), quant_of(name).escape_debug());
    let quants = || listed(all.iter().map(|variant| quant(variant.files[0]).unwrap_or(variant.files[0])));
    let Some(&chosen) = found.first() else {
        bail!(Error::NotFound(format!("{repo} has no {shown} file; write {repo}:QUANT with one of: {}", quants())))
    };
    if let Some(shard) = chosen.missing() {
        bail!("{repo} lacks the shard {shard:?}; choose another quant or repository");
    }
    let taken = chosen.files[0].escape_debug();
    let remark = match (is_exactly(chosen, name), found.len()) {
        (true, 1) => None,
        _ if all.len() == 1 && name.quant.is_none() => None,
        (true, _) => {
            let others = listed(found[1..].iter().map(|variant| variant.files[0]));
            Some(format!("Taking {taken}, the first {shown} file of {repo}; it also has {others}"))
        }
        (false, _) => Some(format!("Taking {taken}, since {repo} has no plain {shown} file; it has {}", quants())),
    };
    Ok((chosen.files.clone(), remark))
}

/// The one that `name` means, whole or not, where `here` is only some of a repository's models.
///
/// A default or a loose match depends on what else the repository has. So it takes `listed`, the names of all its
/// models, and where those give no answer only an exact match counts.
pub fn named<'v, 'a>(here: &'v [Variant<'a>], listed: &[String], name: &HubName) -> Option<&'v Variant<'a>> {
    let all = variants(listed.iter().map(String::as_str));
    let chosen = best(&all, name.quant.as_deref()).first().map(|variant| variant.first());
    let exact = || best(here.iter().filter(|variant| is_exactly(variant, name)), Some(quant_of(name))).first().copied();
    chosen.map_or_else(exact, |chosen| here.iter().find(|variant| variant.first() == chosen))
}

fn quant_of(name: &HubName) -> &str {
    name.quant.as_deref().unwrap_or(DEFAULT_QUANTS[0])
}

fn is_exactly(variant: &Variant<'_>, name: &HubName) -> bool {
    variant.closeness(quant_of(name)).is_some_and(|closeness| closeness <= Closeness::Quant)
}

/// Those that `wanted`, or else the defaults, name equally well, in the order of their paths.
fn best<'v, 'a>(all: impl IntoIterator<Item = &'v Variant<'a>>, wanted: Option<&str>) -> Vec<&'v Variant<'a>> {
    let tags = wanted.map_or(DEFAULT_QUANTS.to_vec(), |wanted| vec![wanted]);
    let rank = |variant: &Variant<'_>| {
        let path = variant.files[0];
        let matched = tags.iter().enumerate().find_map(|(place, tag)| Some((place, variant.closeness(tag)?)));
        let (place, closeness) = matched.or(wanted.is_none().then_some((tags.len(), Closeness::Letters)))?;
        let is_doubtful = closeness > Closeness::FileName && may_be_no_model(path);
        // Some publishers offer one quant both whole and in shards.
        let is_split = matched.is_some() && ShardName::parse(path).is_some();
        Some((is_doubtful, place, closeness, variant.missing().is_some(), is_split))
    };
    let ranked = Vec::from_iter(all.into_iter().filter_map(|variant| Some((rank(variant)?, variant))));
    let top = ranked.iter().map(|(rank, _)| *rank).min();
    ranked.into_iter().filter(|(rank, _)| Some(*rank) == top).map(|(_, variant)| variant).collect()
}

/// Whether its path marks a drafter, an importance matrix, an adapter or a vocabulary. A model's may too, so such a file
/// is only the last choice.
fn may_be_no_model(path: &str) -> bool {
    let name = file_name(path);
    let has_type = |quant| ["LoRA", "vocab"].iter().any(|kind| name.contains(&format!("{quant}-{kind}")));
    DRAFTER_PREFIXES.iter().chain(&["imatrix"]).any(|mark| name.contains(mark))
        || is_in_drafters_folder(path)
        || quant_in(name).is_some_and(has_type)
}

/// Some publishers keep further drafters in `MTP/`, under names like a model's.
pub(super) fn is_in_drafters_folder(path: &str) -> bool {
    path.to_ascii_lowercase().starts_with("mtp/")
}

/// A path less its extension and its shard's number.
pub(super) fn stem(path: &str) -> &str {
    let stem = path.rsplit_once('.').map_or(path, |(stem, _)| stem);
    if ShardName::parse(stem).is_some() { stem.rsplitn(4, '-').last().unwrap_or(stem) } else { stem }
}

fn listed<'a>(labels: impl Iterator<Item = &'a str>) -> String {
    let labels: BTreeSet<_> = labels.map(|label| label.escape_debug().to_string()).collect();
    Vec::from_iter(labels).join(", ")
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The quant in the file's name, or else in its nearest folder's.
pub(super) fn quant(path: &str) -> Option<&str> {
    path.rsplit('/').find_map(quant_in)
}

/// The last part of `name` that reads as a quant: `Q4_K_M`, `iq4_xs`, `UD-Q4_K_XL`, `bf16`.
pub(super) fn quant_in(name: &str) -> Option<&str> {
    let upper = name.to_ascii_uppercase();
    let starts_quant = |&at: &usize| {
        let number = ["Q", "IQ", "TQ", "F", "BF", "FP", "MXFP", "NVFP"].map(|kind| upper[at..].strip_prefix(kind));
        number.iter().flatten().any(|rest| rest.starts_with(|digit: char| digit.is_ascii_digit()))
    };
    let start = upper.match_indices(['-', '.', '_']).map(|(at, _)| at + 1).rev().chain([0]).find(starts_quant)?;
    let end = upper[start..].find(['-', '.']).map_or(upper.len(), |length| start + length);
    Some(&name[upper[..start].strip_suffix("UD-").map_or(start, str::len)..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quants_are_found_in_publishers_spellings() {
        for (path, expected) in [
            ("Llama-3.2-1B-Instruct-Q4_K_M.gguf", Some("Q4_K_M")),
            ("llama-2-7b.Q4_0.gguf", Some("Q4_0")),
            ("qwen2.5-0.5b-instruct-fp16.gguf", Some("fp16")),
            ("gemma-3-1b-it-UD-IQ2_XXS.gguf", Some("UD-IQ2_XXS")),
            ("Q8_0/Q3-8B-BF16-00001-of-00002.gguf", Some("BF16")),
            ("模型_q4_0_4_8.gguf", Some("q4_0_4_8")),
            ("q5_k_s.gguf", Some("q5_k_s")),
            ("tiny-Q6_K/tiny-00001-of-00002.gguf", Some("Q6_K")),
            ("Qwen2-Falcon.gguf", None),
        ] {
            assert_eq!(quant(path), expected, "{path}");
        }
    }
}
