//! The vision towers: each is a function from a projector's header to a [`Tower`]. `blk.` is a layer of the tower here.

mod blocks;
mod dialect;
mod gemma4;
mod qwen3vl;
mod siglip;

use onecopy_loader::gguf::Header;

use super::unknown_formats;
use crate::program::{Builder, Contents, Design, MAX_PATCHES, Program, Tower};
use crate::{Error, Result};

/// What a tower needs to know beside its own file.
pub struct Setting<'a> {
    /// The language model, and its file.
    pub program: &'a Program,
    pub file: Contents<'a>,
    /// As [`Options::image_tokens`](crate::Options::image_tokens).
    pub image_tokens: Option<usize>,
}

impl Setting<'_> {
    /// The most tokens in a view, which is the `usual` unless the options say. Each is `merge` patches wide.
    fn most_tokens(&self, usual: usize, merge: usize) -> usize {
        self.image_tokens.unwrap_or(usual).min(MAX_PATCHES / merge.pow(2))
    }
}

type Kind = fn(&mut Builder<'_>, &Setting<'_>) -> Result<Design>;

/// Each kind by its `clip.projector_type`, with the families that have it.
const KINDS: &[(&str, Kind, &[&str])] = &[
    ("gemma3", siglip::gemma3, &["gemma3"]),
    ("gemma4uv", gemma4::unified, &["gemma4"]),
    ("gemma4v", gemma4::build, &["gemma4"]),
    ("idefics3", siglip::idefics3, &["llama"]),
    ("qwen3vl_merger", qwen3vl::build, &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"]),
];

/// Whether a file has the tensors of any tower.
pub fn is_in(header: &Header) -> bool {
    header.tensors().iter().any(|tensor| tensor.name.starts_with("v."))
}

/// The tower in `projector`, which may be the `model`'s own file, if it suits that model's `program`.
pub fn build(projector: &Header, model: &Header, program: &Program, image_tokens: Option<usize>) -> Result<Tower> {
    if !is_in(projector) {
        return Err(Error::InvalidOption("it has no vision tower".into()));
    }
    let ((name, file), setting) =
        (dialect::translate(projector)?, Setting { program, file: Contents::new(model)?, image_tokens });
    let Some((_, kind, families)) = KINDS.iter().find(|(known, ..)| *known == name) else {
        let known = Vec::from_iter(KINDS.iter().map(|(known, ..)| *known)).join(", ");
        return Err(Error::Unsupported(format!("vision tower {name:?}: the supported ones are {known}")));
    };
    let mismatch = |why: String| Err(Error::InvalidOption(why));
    if !families.contains(&setting.file.family) {
        return mismatch(format!("it is for a {} model, and this one is {:?}", families[0], setting.file.family));
    } else if program.pooling.is_some() {
        return mismatch("the model makes embeddings and not text".into());
    }
    unknown_formats(&file).map_or(Ok(()), |formats| Err(Error::Unsupported(formats)))?;
    let mut builder = Builder::new(&file)?;
    let design = kind(&mut builder, &setting)?;
    let tower = builder.finish_tower(design)?;
    let (width, patches) = (tower.output_width(), tower.program.context);
    if width != program.width {
        return mismatch(format!("it is for a model of width {width}, and this one has {}", program.width));
    } else if patches > MAX_PATCHES {
        return mismatch(format!("an image would have {patches} patches, and the most is {MAX_PATCHES}"));
    } else if 2 * tower.design.levels.len() > program.stages.len() - 2 {
        return mismatch("it has features for more layers than the model has".into());
    }
    Ok(tower)
}
