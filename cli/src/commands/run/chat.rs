//! A conversation on a terminal.

use std::time::Duration;

use anyhow::{Result, bail};
use onecopy::{Plan, Scheduler, Session};

use super::answer::{Answer, Ending, Timings};
use super::conversation::Conversation;
use super::editor::{Editor, Input};
use super::settings::Settings;
use super::template::parse_thinking;
use crate::ctrl_c::Catch;
use crate::loading::other_remedies;
use crate::text::note;

const HELP: &str = r#"/clear         Start again, with the same system message
/system TEXT   Set the system message; with no TEXT show it, and with "" remove it
/think LEVEL   Reasoning: on, off, low, medium or high
/stats         The context in use, and the speed of the last answer
/bye           Leave, as Ctrl-D does
"""            Begin and end a message of several lines; pasted ones need no quotes
Ctrl-C         Stop the answer
Up, Ctrl-R     Recall or search what you typed before"#;

/// A long message is prefilled in chunks of about this long, with a look at Ctrl-C between them.
const PREFILL_CHUNK: Duration = Duration::from_secs(1);
/// An answer starts with at least one part in this many of the context free, if old turns can make way.
const RESERVE_PARTS: usize = 8;

pub struct Chat<'a> {
    conversation: Conversation<'a>,
    scheduler: Scheduler,
    settings: Settings,
    /// Ctrl-C stops an answer, or the prefill of a long message, and not the program.
    ctrl_c: Catch,
    plan: Plan,
    /// The length of the conversation after the last answer.
    used: usize,
    timings: Option<Timings>,
}

impl<'a> Chat<'a> {
    pub fn new(conversation: Conversation<'a>, session: Session, plan: Plan, settings: Settings) -> Result<Self> {
        let scheduler = Scheduler::for_one_client(session, Some(PREFILL_CHUNK));
        Ok(Self { conversation, scheduler, settings, ctrl_c: Catch::new()?, plan, used: 0, timings: None })
    }

    pub fn run(mut self, mut editor: Editor) -> Result<()> {
        note("Type a message, or /help.\n");
        while let Some(input) = editor.read()? {
            match input {
                Input::Command(name, _) if matches!(name.as_str(), "bye" | "exit" | "quit") => break,
                Input::Command(name, argument) => {
                    self.obey(&name, argument).unwrap_or_else(|error| note(format_args!("error: {error:#}")));
                }
                Input::Message(text) => self.answer(text)?,
            }
            note("");
        }
        Ok(())
    }

    fn obey(&mut self, command: &str, argument: Option<String>) -> Result<()> {
        match (command, argument) {
            ("help" | "?", _) => note(HELP),
            ("clear", None) => {
                self.conversation.clear();
                self.used = 0;
                note("The conversation is cleared.");
            }
            ("system", None) if self.conversation.system.is_empty() => note("There is no system message."),
            ("system", None) => note(&self.conversation.system),
            ("system", Some(text)) if text.is_empty() || text == "\"\"" => {
                self.conversation.system.clear();
                note("The system message is removed.");
            }
            ("system", Some(text)) => {
                self.conversation.system = text;
                note("The system message is set.");
            }
            ("think", level) => self.conversation.think(parse_thinking(level.as_deref().unwrap_or("on"))?),
            ("stats", None) => {
                let turns = turns(self.conversation.turns());
                note(format_args!("context: {} of {} tokens, {turns}", self.used, self.plan.context));
                self.timings.into_iter().for_each(note);
            }
            ("clear" | "stats", Some(_)) => bail!("/{command} takes nothing after it"),
            _ => bail!(r#"there is no command /{command}; see /help, or put """ around it to send it as a message"#),
        }
        Ok(())
    }

    /// A question that gets no answer is left out, so that turns still alternate. Only a failure of the device or of
    /// the output ends the chat.
    fn answer(&mut self, question: String) -> Result<()> {
        self.ctrl_c.reset();
        self.conversation.ask(question);
        let mut prompt = match self.fitted_prompt() {
            Ok(prompt) => prompt,
            Err(error) => {
                self.conversation.withdraw();
                note(format_args!("error: {error:#}\nThat message is left out of the conversation."));
                return Ok(());
            }
        };
        let mut answer = Answer::new(self.conversation.tokenizer, &self.settings, &prompt);
        let ending = loop {
            let ending = answer.generate(&mut self.scheduler, &prompt, Some(&self.ctrl_c));
            if !matches!(ending, Ok(Ending::ContextFull)) {
                break ending;
            }
            answer.screen.end_line()?;
            if !make_room(&mut self.conversation, self.plan.context, answer.tokens.len())? {
                break ending;
            }
            prompt = self.conversation.prompt()?;
        };
        let used = prompt.len() + answer.tokens.len();
        let (reply, timings) = answer.finish(ending.as_ref().ok())?;
        match ending? {
            // With nothing printed, the terminal's echo of the key has a line that is not ended.
            Ending::Interrupted if used == prompt.len() => note("\nStopped."),
            Ending::Interrupted => note("Stopped."),
            Ending::ContextFull => note(format_args!(
                "This turn alone fills the context of {} tokens, so the answer is cut short; ask for less{}.",
                used - 1,
                other_remedies(&self.plan, used, used - 1)
            )),
            Ending::Limit => note(format_args!("Stopped at the limit of {} tokens.", used - prompt.len())),
            Ending::Complete => {}
        }
        if reply.answer.is_empty() {
            self.conversation.withdraw();
            note("There was no answer, so that message is left out of the conversation.");
        } else {
            self.conversation.record(reply);
            self.used = used.min(self.plan.context);
        }
        self.timings = Some(timings);
        // Asking again after /clear gives another answer, and the first seed still decides the whole chat.
        self.settings.sampling.seed = self.settings.sampling.seed.wrapping_add(1);
        Ok(())
    }

    fn fitted_prompt(&mut self) -> Result<Vec<u32>> {
        let mut prompt = self.conversation.prompt()?;
        let reserve = (self.plan.context / RESERVE_PARTS).min(self.settings.limit.unwrap_or(usize::MAX));
        if prompt.len() + reserve > self.plan.context && make_room(&mut self.conversation, self.plan.context, 0)? {
            prompt = self.conversation.prompt()?;
        }
        if prompt.len() > self.plan.context {
            let (tokens, context) = (self.conversation.shortest_prompt()?, self.plan.context);
            let remedies = other_remedies(&self.plan, tokens, context);
            bail!("the message needs {tokens} tokens and the context holds {context}; shorten it{remedies}");
        }
        Ok(prompt)
    }
}

/// Drops old turns from before an answer that has `answered` tokens so far, and says so. Returns whether any went.
fn make_room(conversation: &mut Conversation<'_>, context: usize, answered: usize) -> Result<bool> {
    let dropped = conversation.shorten(context.saturating_sub(answered))?;
    if dropped > 0 {
        let (dropped, kept) = (turns(dropped), turns(conversation.turns() - 1));
        note(format_args!("The context of {context} tokens is full: dropping the oldest {dropped}, keeping {kept}."));
    }
    Ok(dropped > 0)
}

fn turns(count: usize) -> String {
    format!("{count} turn{}", if count == 1 { "" } else { "s" })
}
