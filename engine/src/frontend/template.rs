//! Which chat template a model gets, and what it can do with that.

use onecopy_loader::infill::Infill;

use crate::{ChatTemplate, Error, Header, Pooling, Result, Tokenizer};

/// A template that the user has put in the place of a model's own.
#[derive(Debug, Clone)]
pub enum ChosenTemplate {
    /// One of [`ChatTemplate::built_in_names`].
    BuiltIn(String),
    /// The source of one.
    Jinja(String),
}

impl ChosenTemplate {
    /// Its name or its source.
    pub fn text(&self) -> &str {
        let (Self::BuiltIn(text) | Self::Jinja(text)) = self;
        text
    }

    /// The template for a model that has this `tokenizer`.
    pub fn compile(&self, tokenizer: &Tokenizer) -> Result<ChatTemplate> {
        match self {
            Self::BuiltIn(name) => ChatTemplate::built_in(name, tokenizer)
                .ok_or_else(|| Error::InvalidOption(format!("no built-in chat template is named {name:?}"))),
            Self::Jinja(source) => Ok(ChatTemplate::from_source(source, tokenizer)?),
        }
    }
}

/// The template that was `chosen`, or Ollama's `TEMPLATE` if the model has one `stored`, or the file's own template, or
/// else the built-in one of its family and that one's name.
pub fn chat_template(
    header: &Header,
    tokenizer: &Tokenizer,
    chosen: Option<&ChosenTemplate>,
    stored: Option<&str>,
) -> Result<Option<(ChatTemplate, Option<&'static str>)>> {
    let template = match (chosen, stored) {
        (Some(chosen), _) => Some(chosen.compile(tokenizer)?),
        (None, Some(source)) => Some(ChatTemplate::from_go(source, header.metadata(), tokenizer)?),
        (None, None) => ChatTemplate::new(header.metadata(), tokenizer)?,
    };
    if let Some(template) = template {
        return Ok(Some((template, None)));
    }
    let name = ChatTemplate::built_in_name_for(header.metadata(), tokenizer)?;
    Ok(name.and_then(|name| Some((ChatTemplate::built_in(name, tokenizer)?, Some(name)))))
}

/// What a model can do, in Ollama's words. Its template is found as by [`chat_template`].
pub fn capabilities(
    header: &Header,
    vision: &super::Vision,
    chosen: Option<&ChosenTemplate>,
    stored: Option<&str>,
) -> Vec<&'static str> {
    let family = header.metadata().get::<&str>("general.architecture").ok().flatten().unwrap_or_default();
    let says_it_pools = matches!(header.metadata().get::<u32>(&format!("{family}.pooling_type")), Ok(Some(1..)));
    match super::pooling(header) {
        Some(Pooling::Rank) => return vec!["rerank"],
        pooling if pooling.is_some() || says_it_pools => return vec!["embedding"],
        _ => {}
    }
    let tokenizer = Tokenizer::new(header.metadata()).ok();
    let found = tokenizer.as_ref().and_then(|tokenizer| chat_template(header, tokenizer, chosen, stored).ok()?);
    let template = |has: fn(&ChatTemplate) -> bool| found.as_ref().is_some_and(|(template, _)| has(template));
    let has_marks = tokenizer.is_some_and(|tokenizer| Infill::new(header.metadata(), &tokenizer).is_some());
    let all = [
        ("completion", true),
        ("vision", vision.sees(header)),
        ("tools", template(ChatTemplate::takes_tools)),
        ("insert", has_marks || template(ChatTemplate::fills_in)),
        ("thinking", template(ChatTemplate::reasons)),
    ];
    all.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
}
