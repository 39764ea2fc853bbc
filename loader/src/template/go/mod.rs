//! Templates in Go's language, with the variables and functions that Ollama gives them.

mod data;
mod functions;
mod printing;
mod tree;

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::SystemTime;

use gotmpl::parse::{ListNode, Parser};
use gotmpl::{Template, TemplateError, Value};

use super::budget::{Budget, EXHAUSTED, MAX_SOURCE_BYTES};
use super::shield::{self, Rewrite};
use super::{ChatOptions, Message, Role, Thinking};
use crate::error::printable;
use crate::{Error, Result};
use data::{Builder, Fields};
use functions::{Meter, Output};
use tree::Names;

/// The name of the tree that the others are defined beside.
const ROOT: &str = "";
/// The parser recurses once for each `else if` or `else with`, and does not count that as depth.
const MAX_ELSE_IFS: usize = 100;

#[derive(Clone)]
pub struct Go {
    trees: Vec<(String, ListNode)>,
    names: Names,
}

impl Go {
    pub fn compile(source: &str) -> Result<Self> {
        let is_chained = |rest: &&str| ["if", "with"].iter().any(|word| rest.trim_start().starts_with(word));
        let chained = source.split("else").skip(1).filter(is_chained).count();
        for (count, limit, what) in
            [(source.len(), MAX_SOURCE_BYTES, "bytes"), (chained, MAX_ELSE_IFS, "else-if actions")]
        {
            if count > limit {
                return Err(Error::GoTemplate(format!("it has more than {limit} {what}")));
            }
        }
        let (root, defined) = Parser::new(source, "{{", "}}").and_then(Parser::parse).map_err(explain)?;
        let defined = defined.into_iter().map(|each| (each.name.to_string(), each.body));
        let (mut trees, mut names) = (Vec::from_iter(defined.chain([(ROOT.to_owned(), root)])), Names::default());
        trees.iter_mut().try_for_each(|(_, tree)| tree::prepare(tree, &mut names)).map_err(explain)?;
        Ok(Self { trees, names })
    }

    pub fn reads(&self, field: &str) -> bool {
        self.names.fields.contains(field)
    }

    /// The strings that its source has.
    pub fn words(&self) -> HashSet<String> {
        self.names.strings.clone()
    }

    /// `rewrite` may replace each text of the template's own.
    pub fn render(
        &self,
        messages: &[Message],
        options: &ChatOptions,
        time: SystemTime,
        rewrite: &Rewrite,
    ) -> Result<String> {
        // Ollama has a model reason unless it is told not to.
        let thinking = options.thinking.or(self.reads("Thinking").then_some(Thinking::On));
        let (mut messages, mut builder) = (collate(messages), Builder::new());
        if self.reads("Thinking") {
            messages.iter_mut().for_each(part_reasoning);
        }
        if self.reads("Messages") {
            let chat = builder.chat(&messages, &options.tools);
            return self.start(builder.budget, thinking, time, rewrite).run(chat);
        }

        // The older form is run once for each turn.
        let mut turns = turns(&messages);
        let end = RandomState::new().hash_one(()).to_string();
        turns.last_mut().into_iter().for_each(|last| last.response += &end);
        let fields = |turn: &Turn| {
            builder.texts([("System", &turn.system), ("Prompt", &turn.prompt), ("Response", &turn.response)])
        };
        let all = Vec::from_iter(turns.iter().map(fields));
        let (mut prompt, render) = (String::new(), self.start(builder.budget, thinking, time, rewrite));
        for (turn, fields) in turns.iter().zip(all) {
            prompt += &render.run(fields)?;
            prompt += if self.reads("Response") { "" } else { &turn.response };
        }
        // The last turn stops where the model is to go on.
        prompt.truncate(prompt.find(&end).unwrap_or(prompt.len()));
        Ok(prompt)
    }

    pub fn render_infill(&self, prefix: &str, suffix: &str, time: SystemTime, rewrite: &Rewrite) -> Result<String> {
        let mut builder = Builder::new();
        let fields = builder.texts([("Prompt", prefix), ("Suffix", suffix), ("Response", "")]);
        self.start(builder.budget, None, time, rewrite).run(fields)
    }

    fn start(&self, budget: Budget, thinking: Option<Thinking>, time: SystemTime, rewrite: &Rewrite) -> Render {
        let meter = Arc::new(Meter::new(budget));
        let mut template = functions::install(Template::new("template"), &meter, time);
        for (name, tree) in &self.trees {
            template = template.add_parse_tree(name, tree::rewritten(tree, rewrite));
        }
        Render { template, meter, thinking }
    }
}

/// Runs of one template that share a budget.
struct Render {
    template: Template,
    meter: Arc<Meter>,
    thinking: Option<Thinking>,
}

impl Render {
    fn run(&self, mut fields: Fields) -> Result<String> {
        fields.extend([
            ("IsThinkSet", Value::Bool(self.thinking.is_some())),
            ("Think", Value::Bool(self.thinking.is_some_and(|thinking| thinking != Thinking::Off))),
            ("ThinkLevel", data::string(self.thinking.and_then(Thinking::effort).unwrap_or_default())),
        ]);
        let mut output = Output { text: String::new(), meter: &self.meter };
        self.template.execute_template_fmt(&mut output, ROOT, &data::map(fields)).map_err(explain)?;
        Ok(output.text)
    }
}

fn explain(error: TemplateError) -> Error {
    Error::GoTemplate(match error {
        TemplateError::Write | TemplateError::RangeIterLimit => EXHAUSTED.to_owned(),
        error => printable(&shield::restore(&error.to_string())),
    })
}

/// Joins neighbouring messages of one role, as Ollama does. Calls and results stay apart.
fn collate(messages: &[Message]) -> Vec<Message> {
    let mut messages = messages.to_vec();
    messages.dedup_by(|next, last| {
        let is_joined = next.role == last.role && last.role != Role::Tool;
        let is_joined = is_joined && last.tool_calls.is_empty() && next.tool_calls.is_empty();
        last.content.extend(["\n\n", &next.content].into_iter().filter(|_| is_joined));
        is_joined
    });
    messages
}

/// Moves reasoning that a client has sent back within an answer to its own field, so that the template can leave it out.
fn part_reasoning(message: &mut Message) {
    if let (Role::Assistant, Some((reasoning, Some(answer)))) = (message.role, message.tagged_reasoning()) {
        (message.reasoning, message.content) = ([&message.reasoning, reasoning.trim()].concat(), answer.to_owned());
    }
}

/// What the older form of template is given at a time.
#[derive(Default)]
struct Turn {
    system: String,
    prompt: String,
    response: String,
}

/// There is at least one. A tool's result has no place in it.
fn turns(messages: &[Message]) -> Vec<Turn> {
    let (mut turns, mut turn) = (Vec::new(), Turn::default());
    for message in messages {
        let is_over = match message.role {
            Role::System => !turn.prompt.is_empty() || !turn.response.is_empty(),
            Role::User => !turn.response.is_empty(),
            Role::Assistant | Role::Tool => false,
        };
        turns.extend(is_over.then(|| std::mem::take(&mut turn)));
        match message.role {
            Role::System => turn.system.clone_from(&message.content),
            Role::User => turn.prompt.clone_from(&message.content),
            Role::Assistant => turn.response.clone_from(&message.content),
            Role::Tool => {}
        }
    }
    turns.push(turn);
    turns
}
