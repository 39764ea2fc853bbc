//! Which of a repository's GGUF files a quant names.

use std::collections::BTreeSet;

use anyhow::{Result, bail};

use super::ModelName;

const DEFAULT_QUANT: &str = "Q4_K_M";

/// A GGUF file other than a vision projector or an importance matrix.
pub fn is_model(path: &str) -> bool {
    let name = file_name(path).to_ascii_lowercase();
    name.ends_with(".gguf") && !name.contains("mmproj") && !(name.contains("imatrix") && quant(path).is_none())
}

/// The one file that has the quant, or the file name, that `name` asks for.
pub fn choose<'a>(files: impl Iterator<Item = &'a str>, name: &ModelName) -> Result<&'a str> {
    let (repo, wanted) = (&name.repo, name.quant.as_deref().unwrap_or(DEFAULT_QUANT));
    let models: Vec<_> = files.filter(|path| is_model(path)).collect();
    let is_wanted = |path: &&str| {
        quant(path).into_iter().chain([*path, file_name(path)]).any(|label| label.eq_ignore_ascii_case(wanted))
    };
    let (shards, whole): (Vec<_>, Vec<_>) = models.iter().copied().filter(is_wanted).partition(|path| is_shard(path));
    match (&whole[..], shards.first()) {
        ([file], _) => Ok(file),
        ([], Some(shard)) => bail!(
            "{wanted:?} of {repo} is split into shards ({shard:?}), which cannot be loaded yet; choose a smaller quant"
        ),
        ([], None) => {
            let choices = listed(models.iter().map(|path| quant(path).unwrap_or(path)));
            bail!("{repo} has no {} file; write {repo}:QUANT with one of: {choices}", wanted.escape_debug())
        }
        _ => {
            let choices = listed(whole.into_iter());
            bail!("{repo} has several {} files; write {repo}:FILE with one of: {choices}", wanted.escape_debug())
        }
    }
}

fn listed<'a>(labels: impl Iterator<Item = &'a str>) -> String {
    let labels: BTreeSet<_> = labels.map(|label| label.escape_debug().to_string()).collect();
    Vec::from_iter(labels).join(", ")
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// `name-00001-of-00003.gguf`.
fn is_shard(path: &str) -> bool {
    let is_number = |word: &str| word.len() == 5 && word.bytes().all(|byte| byte.is_ascii_digit());
    let words: Vec<_> = path.rsplit(['-', '.']).take(4).collect();
    matches!(words[..], [_, count, "of", index] if is_number(count) && is_number(index))
}

/// The last part of the file's name that reads as a quant: `Q4_K_M`, `iq4_xs`, `UD-Q4_K_XL`, `bf16`.
fn quant(path: &str) -> Option<&str> {
    let name = file_name(path);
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
            ("Qwen2-Falcon.gguf", None),
        ] {
            assert_eq!(quant(path), expected, "{path}");
        }
    }
}
