//! Which of a repository's GGUF files a quant names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use onecopy_loader::gguf::ShardName;

use crate::error::Error;
use crate::names::HubName;

const DEFAULT_QUANT: &str = "Q4_K_M";
/// How the names of drafters begin, whether or not we can use them, and those of what macOS leaves beside a copied file.
const OTHER_PREFIXES: [&str; 5] = ["mtp-", "eagle3-", "dflash-", "dspark-", "._"];

/// A GGUF file other than a vision projector, a drafter, an importance matrix or what macOS leaves beside a copied file.
pub fn is_model(path: &str) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    let is_other = name.contains("mmproj") || OTHER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    name.ends_with(".gguf") && !is_other && !(name.contains("imatrix") && quant_in(&name).is_none())
}

/// One of the models or drafters in a repository.
#[derive(Debug, PartialEq, Eq)]
pub struct Variant<'a> {
    /// Its file, or those of its shards that are there, in order.
    pub files: Vec<&'a str>,
}

impl<'a> Variant<'a> {
    /// The first of its shards that is not there.
    pub fn missing(&self) -> Option<String> {
        let mut there = self.files.iter();
        ShardName::parse(self.files[0])?.siblings().find(|name| there.next().is_none_or(|file| file != name))
    }

    /// What to write after `owner/repo:` to choose it from `all`.
    pub fn label(&self, all: &[Self]) -> &'a str {
        quant(self.files[0]).filter(|quant| matching(all, quant) == [self]).unwrap_or(self.files[0])
    }
}

pub fn variants<'a>(files: impl Iterator<Item = &'a str>) -> Vec<Variant<'a>> {
    grouped(files.filter(|path| is_model(path)))
}

/// Puts the shards of each file together.
pub(super) fn grouped<'a>(files: impl Iterator<Item = &'a str>) -> Vec<Variant<'a>> {
    let mut by_first = BTreeMap::<String, BTreeSet<&str>>::new();
    for path in files {
        let first = ShardName::parse(path).and_then(|shard| shard.siblings().next());
        by_first.entry(first.unwrap_or_else(|| path.to_owned())).or_default().insert(path);
    }
    by_first.into_values().map(|files| Variant { files: Vec::from_iter(files) }).collect()
}

/// Every file of the one model that has the quant, or the file name, that `name` asks for.
pub fn choose<'a>(files: impl Iterator<Item = &'a str>, name: &HubName) -> Result<Vec<&'a str>> {
    let (repo, wanted) = (&name.repo, name.quant.as_deref().unwrap_or(DEFAULT_QUANT));
    let (all, shown) = (variants(files), wanted.escape_debug());
    match matching(&all, wanted)[..] {
        [variant] => match variant.missing() {
            Some(shard) => bail!("{repo} lacks the shard {shard:?}; choose another quant or repository"),
            None => Ok(variant.files.clone()),
        },
        [] => {
            let choices = listed(all.iter().map(|variant| quant(variant.files[0]).unwrap_or(variant.files[0])));
            bail!(Error::NotFound(format!("{repo} has no {shown} file; write {repo}:QUANT with one of: {choices}")))
        }
        ref several => {
            let choices = listed(several.iter().map(|variant| variant.files[0]));
            bail!(Error::NotFound(format!(
                "{repo} has several {shown} files; write {repo}:FILE with one of: {choices}"
            )))
        }
    }
}

/// The one that [`choose`] would take, whole or not.
pub fn named<'v, 'a>(all: &'v [Variant<'a>], name: &HubName) -> Option<&'v Variant<'a>> {
    match matching(all, name.quant.as_deref().unwrap_or(DEFAULT_QUANT))[..] {
        [variant] => Some(variant),
        _ => None,
    }
}

/// Those that `wanted` names best. Some publishers offer one quant both whole and in shards.
fn matching<'v, 'a>(all: &'v [Variant<'a>], wanted: &str) -> Vec<&'v Variant<'a>> {
    let is_wanted = |path: &&str| {
        quant(path).into_iter().chain([*path, file_name(path)]).any(|label| label.eq_ignore_ascii_case(wanted))
    };
    let rank = |Variant { files }: &Variant<'_>| {
        (files.contains(&wanted), !has_other_type(files[0]), ShardName::parse(files[0]).is_none())
    };
    let mut found: Vec<_> = all.iter().filter(|variant| variant.files.iter().any(is_wanted)).collect();
    let best = found.iter().map(|variant| rank(variant)).max();
    found.retain(|variant| Some(rank(variant)) == best);
    found
}

/// Whether its name marks an adapter or a vocabulary. A merged model's may too, so such a file is only the last choice.
fn has_other_type(path: &str) -> bool {
    let name = file_name(path);
    quant_in(name).is_some_and(|quant| ["LoRA", "vocab"].iter().any(|kind| name.contains(&format!("{quant}-{kind}"))))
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
