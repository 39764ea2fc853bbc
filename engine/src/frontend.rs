//! What onecopy's command line and its server both do with the library. None of it is part of the documented API.

use std::hash::{BuildHasher, RandomState};

use onecopy_loader::overrides::Overrides;

use crate::{ChatTemplate, Error, Header, Options, Result, Sampling, Tokenizer, supports};

/// The tokenizer of a model that can be run. If the model and its tokenizer are both at fault, the error names both.
pub fn runnable(header: &Header) -> Result<Tokenizer> {
    match (supports(header), Tokenizer::new(header.metadata())) {
        (Err(Error::Unsupported(model)), Err(tokenizer)) => Err(Error::Unsupported(format!("{model}; {tokenizer}"))),
        (Err(Error::InvalidModel(model)), Err(tokenizer)) => Err(Error::InvalidModel(format!("{model}; {tokenizer}"))),
        (model, tokenizer) => model.and(tokenizer.map_err(Error::from)),
    }
}

/// The file's own template, or else the built-in one of its family and that one's name.
pub fn chat_template(header: &Header, tokenizer: &Tokenizer) -> Result<Option<(ChatTemplate, Option<&'static str>)>> {
    if let Some(template) = ChatTemplate::new(header.metadata(), tokenizer)? {
        return Ok(Some((template, None)));
    }
    let name = ChatTemplate::built_in_name_for(header.metadata(), tokenizer)?;
    Ok(name.and_then(|name| Some((ChatTemplate::built_in(name, tokenizer)?, Some(name)))))
}

/// A model's `defaults` with `overrides` in their place, and a new seed unless those fix one.
pub fn sampling(defaults: Sampling, overrides: &Overrides) -> Result<Sampling> {
    let sampling = Sampling {
        temperature: overrides.temperature.unwrap_or(defaults.temperature),
        top_k: overrides.top_k.unwrap_or(defaults.top_k),
        top_p: overrides.top_p.unwrap_or(defaults.top_p),
        min_p: overrides.min_p.unwrap_or(defaults.min_p),
        repeat_penalty: overrides.repeat_penalty.unwrap_or(defaults.repeat_penalty),
        presence_penalty: overrides.presence_penalty.unwrap_or(defaults.presence_penalty),
        frequency_penalty: overrides.frequency_penalty.unwrap_or(defaults.frequency_penalty),
        repeat_last_n: overrides.repeat_last_n.unwrap_or(defaults.repeat_last_n),
        seed: overrides.seed.flatten().unwrap_or_else(random),
    };
    sampling.validate().map(|()| sampling)
}

/// A number that differs from call to call and from run to run.
pub fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// The warning to give if any of `texts` has a character that the vocabulary lacks.
pub fn unwritable_warning(tokenizer: &Tokenizer, texts: impl IntoIterator<Item: AsRef<str>>) -> Option<String> {
    let character = texts.into_iter().find_map(|text| tokenizer.first_unwritable(text.as_ref()))?;
    Some(format!("the vocabulary has no token for {character:?}, so the model sees a stand-in"))
}

/// Where a plan failed with no GPU to use, adds the `reason` why there is none.
pub fn explain(mut error: Error, options: &Options, reason: &str) -> Error {
    if let (Error::DoesNotFit(cause) | Error::NoSuchDevice(cause), []) = (&mut error, &options.gpus[..]) {
        *cause += &format!(" (only the CPU is in use, because {reason})");
    }
    error
}
