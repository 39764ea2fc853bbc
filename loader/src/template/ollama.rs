//! The `TEMPLATE` of a model in Ollama's store.

use serde_json::{Map, json};

use super::shield::{self, Trust};
use super::{ChatOptions, ChatTemplate, Convention, Go, Message, Program, Role, ToolCall};
use crate::gguf::Metadata;
use crate::{Result, TokenId, Tokenizer};

impl ChatTemplate {
    /// Compiles a Go template for the model that has this `metadata`.
    ///
    /// Ollama gives an imported file a short template in its family's format, which knows neither tools nor reasoning.
    /// For those two, the file's own template takes the place of such a one. It does so for tools too where the Go
    /// template is the family's and would hide them: those of Llama 3 and Mistral do once a result has come.
    #[doc(hidden)]
    pub fn from_go(source: &str, metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Self> {
        let go = Go::compile(source)?;
        let (has_effort, shows_tools, reasons) = (go.reads("ThinkLevel"), go.reads("Tools"), go.reads("Thinking"));
        let mut template = Self {
            has_switch: go.reads("Think"),
            has_effort,
            reasons: reasons || has_effort,
            convention: Convention::of(source).filter(|_| shows_tools),
            writes_calls: go.reads("ToolCalls"),
            words: go.words(),
            program: Program::Go(go),
            fuller: None,
        };
        // A file's template that is broken may be why the model has another.
        let own = Self::new(metadata, tokenizer).ok().flatten();
        if shows_tools || template.has_switch || template.reasons {
            let is_fuller = |own: &Self| {
                own.convention() == template.convention
                    && own.keeps_tools()
                    && !template.keeps_tools()
                    && own.has_all_text_of(&template)
            };
            template.fuller = own.filter(is_fuller).map(Box::new);
            return Ok(template);
        }
        let name = Self::built_in_name_for(metadata, tokenizer)?;
        let built_in = name.and_then(|name| Self::built_in(name, tokenizer));
        if own.iter().chain(&built_in).any(|usual| usual.has_format_of(&template, tokenizer)) {
            template.fuller = own.or(built_in).map(Box::new);
        }
        Ok(template)
    }

    /// Whether the two give the same tokens for plain chats.
    fn has_format_of(&self, other: &Self, tokenizer: &Tokenizer) -> bool {
        let talk = plain_chat();
        [&talk[1..2], &talk[..2], &talk].into_iter().all(|messages| {
            let [ours, theirs] = [self, other].map(|template| template.encode(tokenizer, messages).ok());
            ours.is_some() && ours == theirs
        })
    }

    /// Whether `other` adds no text of its own to plain chats. It may lack a date or a default system message.
    fn has_all_text_of(&self, other: &Self) -> bool {
        let talk = plain_chat();
        [&talk[..2], &talk[1..]].into_iter().all(|messages| {
            let (Ok(ours), Ok(theirs)) = (self.render(messages), other.render(messages)) else { return false };
            let mut ours = ours.chars();
            theirs.chars().filter(|letter| !letter.is_whitespace()).all(|letter| ours.any(|own| own == letter))
        })
    }

    /// Whether the model still sees a tool, and the values that it takes, after a call's result.
    fn keeps_tools(&self) -> bool {
        const VALUE: &str = "witness";
        let parameters = json!({"type": "object", "properties": {"x": {"type": "string", "enum": [VALUE]}}});
        let tool = json!({"type": "function", "function": {"name": "f", "parameters": parameters}});
        let call = Message { tool_calls: vec![ToolCall::new("f", Map::new())], ..Message::assistant("") };
        let talk = [Message::user("A"), call, Message::new(Role::Tool, "B")];
        let options = ChatOptions { tools: vec![tool], ..ChatOptions::default() };
        self.render_with(&talk, &options).is_ok_and(|prompt| prompt.contains(VALUE))
    }

    /// Whether it has a form for filling in the middle of a text.
    #[doc(hidden)]
    pub fn fills_in(&self) -> bool {
        matches!(&self.program, Program::Go(go) if go.reads("Suffix"))
    }

    /// The prompt for what goes between `prefix` and `suffix`, if the template [has a form](Self::fills_in) for that.
    #[doc(hidden)]
    pub fn encode_infill(&self, tokenizer: &Tokenizer, prefix: &str, suffix: &str) -> Result<Option<Vec<TokenId>>> {
        let (Program::Go(go), true) = (&self.program, self.fills_in()) else { return Ok(None) };
        let [prefix, suffix] = [prefix, suffix].map(|text| shield::shield(&[tokenizer.controls()], text));
        let seal = |text: &str| Some(shield::seal(tokenizer.controls(), text).into_owned());
        let text = go.render_infill(&prefix, &suffix, super::now(), &seal)?;
        tokenizer.encode_around(&[&text], &[], &Trust::Sealed).map(Some)
    }
}

/// The conversation on whose parts two templates are compared.
fn plain_chat() -> [Message; 4] {
    [Message::system("S"), Message::user("A"), Message::assistant("B"), Message::user("C")]
}
