//! Tells what kind of drafter a file is, whether it suits a model, and builds it if it is a [`Head`].

use onecopy_loader::gguf::Header;

use super::{dialect, gemma4, qwen35, unknown_formats};
use crate::program::{Builder, Contents, Head, Program};
use crate::{Error, Result};

/// The type of a token that is ordinary text. Models of one family differ in their control tokens and their padding.
const NORMAL: u32 = 1;

/// The draft block in the model's own file, if it has one.
pub fn own_head(header: &Header, program: &Program) -> Result<Option<Head>> {
    dialect::draft_block(header)?.map(|file| build(&file, program, qwen35::draft_block)).transpose()
}

/// Whether the file holds a head and no model.
pub fn is_head(header: &Header) -> bool {
    let has_block = || !has_trunk(header) && matches!(dialect::draft_block(header), Ok(Some(_)));
    matches!(dialect::assistant(header), Ok(Some(_))) || has_block()
}

fn has_trunk(header: &Header) -> bool {
    header.tensors().iter().any(|tensor| tensor.name.starts_with("blk.0."))
}

/// The head in a `drafter`'s file. There is none if that is a whole model, which can draft too.
pub fn head_beside(header: &Header, program: &Program, drafter: &Header) -> Result<Option<Head>> {
    let (family, theirs) = (Contents::new(header)?.family, Contents::new(drafter)?.family);
    if program.pooling.is_some() {
        return Err(mismatch("the model makes embeddings and not text"));
    }
    compare_vocabularies(header, drafter)?;
    let (file, wanted, head): (_, _, fn(&mut Builder<'_>, &Program) -> Result<Head>) =
        match (dialect::assistant(drafter)?, dialect::draft_block(drafter)?) {
            (Some(file), _) => (file, "gemma4", gemma4::assistant),
            (_, Some(file)) if !has_trunk(drafter) => (file, theirs, qwen35::draft_block),
            _ if super::build(drafter)?.pooling.is_some() => return Err(mismatch("it makes embeddings and not text")),
            _ => return Ok(None),
        };
    if family != wanted {
        return Err(mismatch(format_args!("it is for a {wanted} model, and this one is {family:?}")));
    }
    let width = file.key::<u32>("embedding_length_out")?.or(file.key("embedding_length")?).unwrap_or(0) as usize;
    if width != program.width {
        return Err(mismatch(format_args!("it is for a model of width {width}, and this one has {}", program.width)));
    }
    build(&Contents { is_attached: true, ..file }, program, head).map(Some)
}

fn build(file: &Contents<'_>, program: &Program, head: fn(&mut Builder<'_>, &Program) -> Result<Head>) -> Result<Head> {
    unknown_formats(file).map_or(Ok(()), |formats| Err(Error::Unsupported(formats)))?;
    head(&mut Builder::after(program, file)?, program)
}

/// A file with no vocabulary, such as one with random weights, is taken on trust.
fn compare_vocabularies(header: &Header, drafter: &Header) -> Result<()> {
    let (Some(ours), Some(theirs)) = (words(header)?, words(drafter)?) else { return Ok(()) };
    let both = |id: usize| [&ours, &theirs].map(|words| words.get(id).copied().flatten());
    let Some(id) = (0..ours.len().max(theirs.len())).find(|&id| both(id)[0] != both(id)[1]) else { return Ok(()) };
    let [ours, theirs] = both(id).map(|word| word.map_or("no word".into(), |word| format!("{word:?}")));
    Err(mismatch(format_args!("it has another vocabulary: token {id} is {theirs} there, and {ours} here")))
}

/// Each token's text, if it is ordinary text.
fn words(header: &Header) -> Result<Option<Vec<Option<&str>>>> {
    let Some(tokens) = header.metadata().get::<Vec<&str>>("tokenizer.ggml.tokens")? else { return Ok(None) };
    let types = header.metadata().get::<Vec<u32>>("tokenizer.ggml.token_type")?.unwrap_or_default();
    let word = |(id, token)| types.get(id).is_none_or(|&kind| kind == NORMAL).then_some(token);
    Ok(Some(tokens.into_iter().enumerate().map(word).collect()))
}

fn mismatch(why: impl ToString) -> Error {
    Error::InvalidOption(why.to_string())
}
