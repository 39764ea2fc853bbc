//! What onecopy's command line and its server both do with the library. None of it is part of the documented API.

#[cfg(feature = "constraints")]
mod form;
mod shapes;
mod template;
mod vision;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::Arc;

use onecopy_loader::overrides::Overrides;

#[cfg(feature = "constraints")]
pub use self::form::Form;
pub use self::shapes::{Quant, RandomModel, SHAPES};
pub use self::template::{ChosenTemplate, capabilities, chat_template};
pub use self::vision::{Vision, check_projector, slow_tower, tower_warning};
pub use crate::api::estimate::{DeviceEstimate, Estimate, estimate, measured_plan};
pub use crate::api::timer::{Phase, Rate, Test, Timer};
#[cfg(feature = "constraints")]
pub use crate::constraint::dialect::each_subschema;
use crate::plan::{ContextChoice, Usage};
pub use crate::platform::PeakWatch;
use crate::program::Program;
use crate::runtime::drafter::head_in;
use crate::schedule::misuse;
use crate::state::common_len;
use crate::{
    CacheType, ChatOptions, ChatTemplate, Draft, Drafts, Error, Gguf, Header, Message, Model, Options, Plan, Pooling,
    Result, Role, Sampling, Tokenizer, families,
};

/// The tokenizer of a model that can be run. If the model and its tokenizer are both at fault, the error names both.
pub fn runnable(header: &Header) -> Result<Tokenizer> {
    with_tokenizer(header).map(|(_, tokenizer)| tokenizer)
}

/// As [`runnable`], for a model that is to write text.
pub fn writer(header: &Header) -> Result<Tokenizer> {
    let (program, tokenizer) = with_tokenizer(header)?;
    if program.pooling.is_some() { Err(misuse(program.pooling, "text")) } else { Ok(tokenizer) }
}

fn with_tokenizer(header: &Header) -> Result<(Program, Tokenizer)> {
    match (families::build(header), Tokenizer::new(header.metadata())) {
        (Err(Error::Unsupported(model)), Err(tokenizer)) => Err(Error::Unsupported(format!("{model}; {tokenizer}"))),
        (Err(Error::InvalidModel(model)), Err(tokenizer)) => Err(Error::InvalidModel(format!("{model}; {tokenizer}"))),
        (model, tokenizer) => Ok((model?, tokenizer?)),
    }
}

/// Whether the file holds only a head, which drafts for another model and cannot run alone.
pub fn is_head(header: &Header) -> bool {
    families::is_head(header)
}

/// The drafter in `file`, if it can draft for the model that has this `header`.
pub fn drafter(header: &Header, file: Arc<Gguf>) -> Result<Draft> {
    head_in(&file, header, &families::build(header)?).map(|_| Draft::Model(file))
}

/// What `auto` means for a model that came with the drafter at `path`. If that cannot be used, a warning says why.
pub fn own_drafter(header: &Header, path: Option<&Path>) -> (Draft, Option<String>) {
    match path.map(|path| drafter(header, Gguf::open(path)?.into())) {
        Some(Err(error)) => (Draft::Auto, Some(format!("the drafter that came with the model is not used: {error}"))),
        found => (found.and_then(Result::ok).unwrap_or_default(), None),
    }
}

/// The warning to give if a drafter has failed.
pub fn drafter_warning(drafts: &Drafts) -> Option<String> {
    drafts.failure.as_ref().map(|cause| format!("the drafter failed, so the answer went on without it: {cause}"))
}

/// How much of a chat's `prompt` is the same whatever its user says, for [`Request::preamble`](crate::Request::preamble).
/// It is 0 for a model that has no use for that.
pub fn preamble_len(
    (model, tokenizer, template): (&Model, &Tokenizer, &ChatTemplate),
    messages: &[Message],
    options: &ChatOptions,
    prompt: &[u32],
) -> usize {
    let system = messages.iter().take_while(|message| message.role == Role::System).cloned();
    let encode = |_| template.encode_with(tokenizer, &Vec::from_iter(system.chain([Message::user(".")])), options).ok();
    let other = model.plan().checkpoints.and_then(encode).unwrap_or_default();
    common_len(&other, prompt)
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

/// The longest context that a model was trained for, or that its YaRN scaling gives.
pub fn model_context(header: &Header) -> Result<usize> {
    Ok(families::build(header)?.context)
}

/// How a model pools, if it is one that can run and that makes embeddings or ranks.
pub fn pooling(header: &Header) -> Option<Pooling> {
    families::build(header).ok()?.pooling
}

/// What would give a text of `needed` tokens the room that it lacks in a `context`, beside shortening it. The context is
/// what a `setting` says, or with none what the memory holds.
pub fn remedies(plan: &Plan, needed: usize, context: usize, setting: Option<&str>) -> Vec<String> {
    if needed > plan.model_context {
        return Vec::new();
    }
    if let Some(setting) = setting {
        return vec![format!("raise {setting}")];
    }
    let cache: u64 = plan.devices.iter().map(|device| device.bytes.cache).sum();
    if cache == 0 && plan.context_choice == ContextChoice::Asked {
        return Vec::new();
    }
    let more = cache / plan.context as u64 * needed.saturating_sub(plan.context) as u64;
    // Growing holds a part of the cache twice. An encoder has none, and its context is what its scratch had room for.
    let is_full = |bytes: Usage, free: u64| cache == 0 || bytes.cache > 0 && free <= more + bytes.cache;
    // A budget, or an integrated GPU's share of RAM, can run out before any pool does.
    let is_any_full = plan.pools.iter().any(|pool| is_full(pool.bytes, pool.free))
        || plan.devices.iter().any(|device| is_full(device.bytes, device.room.saturating_sub(device.bytes.total())));
    // With nothing full, the plan's limit is what a GPU can bind.
    let is_past_plan = needed > plan.context;
    let is_gpu_full = is_past_plan && is_any_full && plan.pools.last().is_some_and(|ram| ram.free > more);
    let has_gpu = plan.devices.iter().any(|device| device.index.is_some() && !device.layers.is_empty());
    let q8_0_fits = cache > 0 && plan.cache_type == CacheType::F16 && needed * 17 <= context * 32;
    let remedies = [
        (has_gpu && is_gpu_full && plan.may_move_layers)
            .then(|| format!("start with --ctx {needed} or more, which moves layers to the CPU")),
        q8_0_fits.then(|| "start with --cache-type q8_0".to_owned()),
        (!is_past_plan).then(|| "free some memory".to_owned()),
        (is_past_plan && is_any_full).then(|| "free some memory and load the model again".to_owned()),
    ];
    remedies.into_iter().flatten().collect()
}
