//! The chat templates of a loaded model. Names that share its file may each have their own.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use onecopy::frontend::ChosenTemplate;
use onecopy::{ChatTemplate, Header, Tokenizer, frontend};

use crate::failure::Outcome;

/// A model may have no template. Raw prompts and embeddings need none, so a broken one fails only chats.
pub type Compiled = Outcome<Option<Arc<ChatTemplate>>>;

/// Each template that has been used, by the source of Ollama's `TEMPLATE`, or `None` for the file's.
#[derive(Default)]
pub struct Templates(Mutex<HashMap<Option<String>, Compiled>>);

impl Templates {
    /// The template of the model that is called `name` and has this one `stored`, unless the operator has `chosen` one.
    /// It blocks.
    pub fn get(
        &self,
        name: &str,
        chosen: Option<&ChosenTemplate>,
        stored: Option<&str>,
        header: &Header,
        tokenizer: &Tokenizer,
    ) -> Compiled {
        let compile = || {
            let Some((template, built_in)) = frontend::chat_template(header, tokenizer, chosen, stored)? else {
                return Ok(None);
            };
            built_in.inspect(|built_in| log::info!("{name} has no chat template, so {built_in} is used"));
            Ok(Some(Arc::new(template)))
        };
        let mut compiled = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        compiled.entry(stored.map(str::to_owned)).or_insert_with(compile).clone()
    }
}
