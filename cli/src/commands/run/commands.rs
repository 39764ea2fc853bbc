//! What the user can type in a chat after a slash. The names are Ollama's.

use anyhow::{Context, Result, anyhow, bail};
use clap::ValueEnum;
use onecopy::{Message, Thinking, frontend};
use onecopy_store::created::{Recipe, parameter_value};
use onecopy_store::model::Preset;

use super::chat::Chat;
use super::editor::{Editor, unquoted};
use super::settings::parse_format;
use super::subject::Subject;
use super::template::parse_thinking;
use crate::commands::create;
use crate::commands::show::{self, Part};
use crate::text::{counted, note};

const HELP: &str = r#"/retry                     Write the last answer again
/clear                     Start again, with the same system message
/set system TEXT           Set the system message; "" removes it
/set parameter NAME VALUE  Set temperature, top_k, top_p, min_p, seed, stop, num_predict, num_ctx or a penalty
/set think LEVEL           Reasoning: on, off, or a level as in --think
/set format json|SCHEMA    Answer in JSON, until /set noformat
/set verbose               Print timings, until /set quiet; nowordwrap and nohistory work in the same way
/show PART                 info, system, parameters, template, modelfile or license
/save NAME                 Keep this conversation and its settings as a model
/load MODEL                Start again with another model, or a saved conversation
/stats                     The context in use, and the speed of the last answer
/bye                       Leave, as Ctrl-D does
"""                        Begin and end a message of several lines; pasted ones need no quotes
./photo.jpg                A path in a message shows that image to a model that sees
Ctrl-C                     Stop the answer
Up, Ctrl-R                 Recall or search what you typed before"#;

impl Chat {
    /// Gives the question to ask again, if that is what the command does.
    pub fn obey(&mut self, command: &str, argument: Option<String>, editor: &mut Editor) -> Result<Option<Message>> {
        match (command, argument.as_deref()) {
            ("help" | "?", _) | ("set", None) => note(HELP),
            ("retry" | "regen", None) => {
                let question = self.unanswered.take().or_else(|| self.conversation.take_back());
                return question.context("there is no answer yet").map(Some);
            }
            ("clear", None) => {
                self.conversation.clear();
                (self.used, self.unanswered) = (0, None);
                note("The conversation is cleared.");
            }
            ("set", Some(setting)) => {
                let (name, value) = first_word(setting);
                self.set(name, (!value.is_empty()).then(|| unquoted(value)), editor)?;
            }
            ("system", None) => self.show("system")?,
            ("system" | "think", value) => self.set(command, value, editor)?,
            ("show", part) => self.show(part.unwrap_or("info"))?,
            ("save", Some(name)) => self.save(name)?,
            ("load", Some(model)) => self.load(model)?,
            ("save" | "load", None) => bail!("/{command} needs a model's name"),
            ("stats", None) => {
                let (used, context) = (self.used, self.running()?.model.plan().context);
                note(format_args!(
                    "context: {used} of {context} tokens, {}",
                    counted(self.conversation.turns(), "turn")
                ));
                self.timings.into_iter().for_each(note);
            }
            ("clear" | "stats" | "retry" | "regen", Some(_)) => bail!("/{command} takes nothing after it"),
            _ => bail!(r#"there is no command /{command}; see /help, or put """ around it to send it as a message"#),
        }
        Ok(None)
    }

    fn set(&mut self, name: &str, value: Option<&str>, editor: &mut Editor) -> Result<()> {
        match (name, value) {
            ("system", Some(text)) => {
                self.conversation.system = if text == "\"\"" { String::new() } else { text.to_owned() };
                let fate = if self.conversation.system.is_empty() { "removed" } else { "set" };
                note(format_args!("The system message is {fate}."));
                return Ok(());
            }
            ("parameter", Some(setting)) => self.set_parameter(first_word(setting))?,
            ("think", level) => self.conversation.think(parse_thinking(level.unwrap_or("on"))?),
            ("nothink", None) => self.conversation.think(Thinking::Off),
            ("format", Some(format)) => {
                let form = parse_format(format)?;
                form.constraint(&self.running()?.model)?;
                self.settings.form = Some(form);
            }
            ("noformat", None) => self.settings.form = None,
            ("verbose" | "quiet", None) => self.settings.verbose = name == "verbose",
            ("wordwrap" | "nowordwrap", None) => self.settings.wraps = name == "wordwrap",
            ("history" | "nohistory", None) => editor.is_saving = name == "history",
            ("system" | "parameter" | "format", None) => bail!("/set {name} needs a value; see /help"),
            _ => bail!("there is no such setting; see /help"),
        }
        note("It is set.");
        Ok(())
    }

    fn set_parameter(&mut self, (name, text): (&str, &str)) -> Result<()> {
        let value = match text.strip_prefix('"').and_then(|text| text.strip_suffix('"')) {
            _ if text.is_empty() => bail!("/set parameter needs a name and a value"),
            None if name == "stop" => text.split_whitespace().collect(),
            inside => parameter_value(name, inside.unwrap_or(text)),
        };
        let mut asked = self.asked();
        if !asked.set(name, &value)? {
            bail!("there is no parameter {name} here; see /help");
        }
        if name == "num_ctx" {
            // As in Ollama, it goes no further than the model does.
            let most = frontend::model_context(self.running()?.model.header())?;
            let earlier = self.args.placement.set_context(asked.context.map(|context| context.min(most)));
            self.running = None;
            return self.running().map(drop).inspect_err(|_| _ = self.args.placement.set_context(earlier));
        }
        let seed = self.settings.sampling.seed;
        self.overrides = asked.overrides;
        self.resolve_sampling()?;
        if name != "seed" {
            self.settings.sampling.seed = seed;
        }
        Ok(())
    }

    /// The parameters that flags and `/set` have given.
    fn asked(&self) -> Preset {
        Preset { overrides: self.overrides.clone(), context: self.args.placement.context(), ..Preset::default() }
    }

    fn show(&mut self, name: &str) -> Result<()> {
        let part = Part::from_str(name, true).map_err(|_| anyhow!("there is no such part; see /help"))?;
        let (asked, stored) = (self.asked(), self.subject.preset.clone());
        let preset = Preset {
            system: Some(self.conversation.system.clone()).filter(|system| !system.is_empty()),
            overrides: asked.overrides.over(&stored.overrides),
            context: asked.context.or(stored.context),
            ..stored
        };
        let model = self.running()?.model.clone();
        let text = match (part, &self.chosen_template) {
            (Part::Template, Some(chosen)) => chosen.text().to_owned(),
            _ => show::describe(&self.subject.name, model.header(), &preset, part),
        };
        note(if text.is_empty() { "There is none." } else { text.trim_end() });
        Ok(())
    }

    fn save(&self, name: &str) -> Result<()> {
        let recipe = Recipe {
            system: Some(self.conversation.system.clone()),
            parameters: self.asked().parameters(),
            messages: Some(self.conversation.messages().to_vec()),
            ..Recipe::default()
        };
        create::save(name, &self.subject.local, &recipe)?;
        if !self.conversation.images().is_empty() {
            note("warning: the conversation's images are not saved");
        }
        if self.chosen_template.is_some() || self.settings.form.is_some() {
            note("warning: neither a format nor --chat-template is saved");
        }
        Ok(())
    }

    /// After a failure the conversation goes on as it was.
    fn load(&mut self, model: &str) -> Result<()> {
        let (subject, file) = Subject::open(model.as_ref(), &self.args, self.settings.verbose)?;
        let conversation = self.args.template.conversation(file.header(), &subject, self.chosen_template.as_ref())?;
        self.running = None;
        self.running = Some(self.start(&subject, file)?);
        (self.subject, self.conversation, self.used, self.timings) = (subject, conversation, 0, None);
        note(format_args!("{model} is loaded, with {}.", counted(self.conversation.turns(), "turn")));
        self.resolve_sampling()
    }
}

fn first_word(text: &str) -> (&str, &str) {
    text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
}
