//! Output that follows a JSON schema, a regular expression or a grammar, through llguidance.

pub mod dialect;
mod gbnf;
#[cfg(test)]
mod gbnf_tests;
mod javascript;
mod limits;
mod patterns;
#[cfg(test)]
mod tests;

use std::fmt;
use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::{Error, LogitMask, Model, Result};

/// The white space between JSON's tokens, which is enough for any indentation. Without a bound, a model that has
/// nothing to say writes white space for ever.
const WHITE_SPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";
/// The stack of the thread that compiles a schema. Only the part that is used takes memory.
const COMPILER_STACK: usize = limits::MAX_SUBSCHEMAS * (32 << 10);

/// A [`LogitMask`] that allows only text of some form, and an end token only once that text is whole.
///
/// It serves one reply; clone it before use to serve more. Needs the `constraints` feature.
///
/// ```no_run
/// # fn ask(model: &onecopy::Model) -> onecopy::Result<()> {
/// let schema = serde_json::json!({"type": "object", "properties": {"age": {"type": "integer"}}, "required": ["age"]});
/// let mut chat = model.chat()?;
/// chat.mask_next(onecopy::Constraint::json_schema(model, &schema)?);
/// for part in chat.ask("Ada is 36. Give her age as JSON.")? {
///     print!("{}", part?.answer);
/// }
/// # Ok(()) }
/// ```
pub struct Constraint {
    matcher: Matcher,
    /// The matcher as it was before any token was generated.
    start: Arc<Matcher>,
    /// How many of the generated tokens the matcher has consumed.
    consumed: usize,
}

impl Constraint {
    /// JSON that is valid under `schema`. A keyword that cannot be enforced token by token, such as `uniqueItems` or an
    /// unknown `format`, constrains nothing. A schema that is malformed is an error, and so is one that is past the limits
    /// on its size and on the work of compiling it.
    pub fn json_schema(model: &Model, schema: &Value) -> Result<Self> {
        let mut schema = dialect::translate(schema).map_err(|cause| refused("JSON schema", cause))?;
        let mut outcome = Self::translated(model, schema.clone());
        // llguidance refuses patterns that one key may match together, and only it knows which meet through `allOf` and
        // references. It names one pair at a time, so a second refusal gives up all of them.
        for is_first in [true, false] {
            let complaint = outcome.as_ref().err().map(Error::to_string);
            let Some(complaint) = complaint.filter(|cause| cause.contains("patternProperty regexes")) else { break };
            dialect::pool_pattern_properties(&mut schema, is_first.then_some(&complaint));
            outcome = Self::translated(model, schema.clone());
        }
        outcome
    }

    fn translated(model: &Model, schema: Value) -> Result<Self> {
        limits::check(&schema).map_err(|cause| refused("JSON schema", cause))?;
        let mut schema = if schema == true { json!({}) } else { schema };
        let Some(keywords) = schema.as_object_mut() else {
            return Err(Error::InvalidOption("the JSON schema must be an object".into()));
        };
        keywords.insert("x-guidance".into(), json!({ "whitespace_pattern": WHITE_SPACE, "lenient": true }));
        Self::new(model, TopLevelGrammar::from_json_schema(schema), "JSON schema")
    }

    /// Text that `pattern` matches from its start to its end, in the syntax of the `regex` crate.
    pub fn regex(model: &Model, pattern: &str) -> Result<Self> {
        Self::new(model, TopLevelGrammar::from_regex(pattern), "regular expression")
    }

    /// Text of a `grammar` in llama.cpp's notation, GBNF. A rule that names a token, such as `<think>`, is an error.
    pub fn gbnf(model: &Model, grammar: &str) -> Result<Self> {
        let lark = gbnf::to_lark(grammar).map_err(|cause| refused("grammar", cause))?;
        Self::new(model, TopLevelGrammar::from_lark(lark), "grammar")
    }

    fn new(model: &Model, grammar: TopLevelGrammar, kind: &str) -> Result<Self> {
        let factory = model.parser_factory().get_or_init(|| factory(model)).as_ref().map_err(Clone::clone)?;
        let compile = || {
            let mut matcher = Matcher::new(Ok(factory.create_parser(grammar).map_err(|cause| refused(kind, cause))?));
            // A constraint that no text satisfies fails only when its first mask is computed.
            matcher.compute_mask_or_eos().map_err(|cause| refused(kind, cause))?;
            Ok(Self::starting_at(matcher))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILER_STACK);
            let compiling = thread.spawn_scoped(scope, compile).map_err(|cause| refused(kind, cause))?;
            compiling.join().unwrap_or_else(|_| Err(refused(kind, "it makes the grammar's compiler fail")))
        })
    }

    /// The constraint for what follows `text`, or `None` if no allowed text begins so.
    #[doc(hidden)]
    pub fn after(&self, text: &str) -> Option<Self> {
        let vocabulary = self.start.tok_env().ok()?;
        let tokens = vocabulary.tok_trie().greedy_tokenize(text.as_bytes());
        self.after_tokens(&tokens).filter(|_| vocabulary.tok_trie().decode(&tokens) == text.as_bytes())
    }

    /// As [`Self::after`], for the text of these `tokens`.
    #[doc(hidden)]
    pub fn after_tokens(&self, tokens: &[u32]) -> Option<Self> {
        let mut matcher = self.start.deep_clone();
        (matcher.try_consume_tokens(tokens).ok()? == tokens.len()).then(|| Self::starting_at(matcher))
    }

    fn starting_at(matcher: Matcher) -> Self {
        Self { start: Arc::new(matcher.deep_clone()), matcher, consumed: 0 }
    }

    fn allowed_after(&mut self, written: &[u32]) -> Result<SimpleVob> {
        let failed = |cause| Error::Masked(one_line(cause));
        let reused = || Error::Masked("the constraint has served another reply".into());
        // Once the text is whole, only end tokens follow.
        if !self.matcher.is_stopped() {
            self.matcher.consume_tokens(written.get(self.consumed..).ok_or_else(reused)?).map_err(failed)?;
        }
        self.consumed = written.len();
        self.matcher.compute_mask_or_eos().map_err(failed)
    }
}

fn refused(kind: &str, cause: impl fmt::Display) -> Error {
    Error::InvalidOption(format!("the {kind} cannot be used: {}", one_line(cause)))
}

fn factory(model: &Model) -> Result<ParserFactory> {
    let (tokenizer, vocabulary) = (model.tokenizer()?, model.vocabulary() as u32);
    let ends: Vec<_> = tokenizer.end_tokens().iter().copied().filter(|&end| end < vocabulary).collect();
    let first_end = *ends.first().ok_or_else(|| Error::Unsupported("constraint: the model has no end token".into()))?;
    let spell = |token| match tokenizer.piece(token) {
        // llguidance takes what starts with this byte for a control token, which no text matches.
        _ if tokenizer.is_end(token) => [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<{token}>").as_bytes()].concat(),
        [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
        piece => piece.to_vec(),
    };
    let words: Vec<_> = (0..vocabulary).map(spell).collect();
    // llguidance asserts what it needs of a vocabulary, and ours comes from a file.
    let built = std::panic::catch_unwind(|| {
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary, first_end), &words).with_eos_tokens(&ends);
        ParserFactory::new_simple(&(Arc::new(ApproximateTokEnv::new(trie)) as TokEnv)).map_err(one_line)
    });
    let built = built.unwrap_or_else(|_| Err("its tokens are too many or too long".into()));
    let mut factory = built.map_err(|cause| Error::Unsupported(format!("vocabulary for constraints: {cause}")))?;
    // The defaults would end the answer to a wide schema in its middle. These are above what our own limits let through,
    // and keep a schema that gets round those from holding up other requests for long.
    let own = factory.quiet().limits_mut();
    (own.max_items_in_row, own.step_max_items, own.step_lexer_fuel) = (100_000, 5_000_000, 2_500_000);
    // A union of 150 objects with patterns and formats needs more than the default to start.
    (own.initial_lexer_fuel, own.verbose_errors) = (2_500_000, false);
    Ok(factory)
}

fn one_line(cause: impl fmt::Display) -> String {
    const MOST_CHARACTERS: usize = 400;
    let line = format!("{cause:#}").replace(char::is_control, " ").split_whitespace().collect::<Vec<_>>().join(" ");
    line.char_indices().nth(MOST_CHARACTERS).map_or_else(|| line.clone(), |(end, _)| format!("{}…", &line[..end]))
}

impl LogitMask for Constraint {
    fn apply(&mut self, written: &[u32], logits: &mut [f32]) -> Result<()> {
        let allowed = match self.allowed_after(written) {
            // The lexer keeps every state that it has met, and a long text can fill it. A new one needs only those of the text.
            Err(_) if self.matcher.is_error() => {
                (self.matcher, self.consumed) = (self.start.deep_clone(), 0);
                self.allowed_after(written)?
            }
            allowed => allowed?,
        };
        for (token, logit) in logits.iter_mut().enumerate() {
            if token >= allowed.len() || !allowed.is_allowed(token as u32) {
                *logit = f32::NEG_INFINITY;
            }
        }
        Ok(())
    }
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self { matcher: self.matcher.deep_clone(), start: self.start.clone(), consumed: self.consumed }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Constraint").finish_non_exhaustive()
    }
}
