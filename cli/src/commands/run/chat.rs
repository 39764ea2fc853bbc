//! A conversation on a terminal.

use std::time::Duration;

use anyhow::{Result, bail};
use onecopy::frontend::ChosenTemplate;
use onecopy::{Gguf, LoaderError, Message, Plan};
use onecopy_loader::overrides::Overrides;

use super::answer::{Answer, Ending, Timings};
use super::conversation::Conversation;
use super::editor::{Editor, Input};
use super::settings::Settings;
use super::subject::{Running, Subject};
use super::{Args, images};
use crate::ctrl_c::Catch;
use crate::loading::other_remedies;
use crate::text::{counted, note};

/// A long message is prefilled in chunks of about this long, with a look at Ctrl-C between them.
const PREFILL_CHUNK: Duration = Duration::from_secs(1);
/// An answer starts with at least one part in this many of the context free, if old turns can make way.
const RESERVE_PARTS: usize = 8;

pub struct Chat {
    pub args: Args,
    pub chosen_template: Option<ChosenTemplate>,
    pub subject: Subject,
    pub conversation: Conversation,
    /// This is `None` once the model has made way for a load that failed, until it is needed again.
    pub running: Option<Running>,
    /// What flags and `/set parameter` have said.
    pub overrides: Overrides,
    pub settings: Settings,
    /// The length of the conversation after the last answer.
    pub used: usize,
    pub timings: Option<Timings>,
    /// The last question, if it was left out of the conversation.
    pub unanswered: Option<Message>,
}

impl Chat {
    /// Loads the subject's `file`, and answers the `first` message and then those that are typed. If that has no text, its
    /// images go with the next.
    pub fn run(mut self, file: Gguf, first: Message, mut editor: Editor) -> Result<()> {
        self.running = Some(self.start(&self.subject, file)?);
        note("Type a message, or /help.\n");
        let (mut waiting, mut first) =
            if first.content.trim().is_empty() { (first.images, None) } else { (Vec::new(), Some(first)) };
        loop {
            let question = match if first.is_some() { None } else { editor.read()? } {
                None if first.is_some() => Ok(first.take()),
                None => break,
                Some(Input::Command(name, _)) if matches!(name.as_str(), "bye" | "exit" | "quit") => break,
                Some(Input::Command(name, argument)) => self.obey(&name, argument, &mut editor),
                Some(Input::Message(text)) => images::typed(&text, self.subject.why_blind.as_deref())
                    .map(|typed| Some(images::attach(std::mem::take(&mut waiting), typed))),
            };
            if let Ok(Some(question)) = question.inspect_err(|error| note(format_args!("error: {error:#}"))) {
                self.answer(question).or_else(|error| self.recover(error))?;
                if self.args.single_turn {
                    break;
                }
            }
            note("");
        }
        Ok(())
    }

    pub fn start(&self, subject: &Subject, file: Gguf) -> Result<Running> {
        subject.start(file, &self.args, &self.settings, &[], Some(PREFILL_CHUNK))
    }

    /// The model, which is loaded again if need be.
    pub fn running(&mut self) -> Result<&mut Running> {
        let running = match self.running.take() {
            Some(running) => running,
            None => self.start(&self.subject, self.subject.local.open()?.0)?,
        };
        Ok(self.running.insert(running))
    }

    /// A model whose file has changed is opened again, and the conversation stays. It also outlives an image that
    /// cannot be read or has no room. Any other `error` is passed on.
    fn recover(&mut self, error: anyhow::Error) -> Result<()> {
        match error.downcast_ref() {
            Some(onecopy::Error::Loader(LoaderError::Changed { .. })) => {}
            Some(onecopy::Error::Loader(LoaderError::Image(_)) | onecopy::Error::DoesNotFit(_)) => {
                self.leave_out(&error);
                return Ok(());
            }
            _ => return Err(error),
        }
        note(format_args!("error: {error}\nThe model is loaded again, and /retry asks once more."));
        (self.running, self.unanswered) = (None, self.conversation.take_back());
        let (subject, file) = Subject::open(self.subject.name.as_ref(), &self.args, false)?;
        let fresh = self.args.template.conversation(file.header(), &subject, self.chosen_template.as_ref())?;
        self.conversation.take_model_of(fresh);
        (self.running, self.subject) = (Some(self.start(&subject, file)?), subject);
        Ok(())
    }

    fn leave_out(&mut self, error: &anyhow::Error) {
        self.unanswered = self.conversation.take_back();
        note(format_args!("error: {error:#}\nThat message is left out of the conversation."));
    }

    pub fn resolve_sampling(&mut self) -> Result<()> {
        self.settings.sample_by(&self.overrides.clone().over(&self.subject.preset.overrides), self.subject.defaults)
    }

    /// A question that gets no answer is left out, so that turns still alternate. Only a failure of the device or of
    /// the output ends the chat.
    fn answer(&mut self, question: Message) -> Result<()> {
        self.unanswered = None;
        self.conversation.ask(question);
        let plan = self.running()?.model.plan().clone();
        // Ctrl-C stops an answer, or the prefill of a long message, and not the program.
        let ctrl_c = Catch::new()?;
        let mut prompt = match self.fitted_prompt(&plan) {
            Ok(prompt) => prompt,
            Err(error) => {
                self.leave_out(&error);
                return Ok(());
            }
        };
        let running = self.running.as_mut().expect("it has just been loaded");
        let mut answer = Answer::new(&self.conversation.tokenizer, &self.settings, &prompt);
        let ending = loop {
            let ending = answer.generate(running, &prompt, self.conversation.images(), Some(&ctrl_c));
            if !matches!(ending, Ok(Ending::ContextFull)) {
                break ending;
            }
            answer.screen.end_line()?;
            if !make_room(&mut self.conversation, plan.context, answer.tokens.len())? {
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
                other_remedies(&plan, used, used - 1)
            )),
            Ending::Limit => note(format_args!("Stopped at the limit of {} tokens.", used - prompt.len())),
            Ending::Complete => {}
        }
        if reply.answer.is_empty() {
            self.unanswered = self.conversation.take_back();
            note("There was no answer, so that message is left out of the conversation.");
        } else {
            self.conversation.record(reply);
            self.used = used.min(plan.context);
        }
        self.timings = Some(timings);
        // Asking again after /clear gives another answer, and the first seed still decides the whole chat.
        self.settings.sampling.seed = self.settings.sampling.seed.wrapping_add(1);
        Ok(())
    }

    fn fitted_prompt(&mut self, plan: &Plan) -> Result<Vec<u32>> {
        let mut prompt = self.conversation.prompt()?;
        let reserve = (plan.context / RESERVE_PARTS).min(self.settings.limit.unwrap_or(usize::MAX));
        if prompt.len() + reserve > plan.context && make_room(&mut self.conversation, plan.context, 0)? {
            prompt = self.conversation.prompt()?;
        }
        if prompt.len() > plan.context {
            let (tokens, context) = (self.conversation.shortest_prompt()?, plan.context);
            let remedies = other_remedies(plan, tokens, context);
            bail!("the message needs {tokens} tokens and the context holds {context}; shorten it{remedies}");
        }
        Ok(prompt)
    }
}

/// Drops old turns from before an answer that has `answered` tokens so far, and says so. Returns whether any went.
fn make_room(conversation: &mut Conversation, context: usize, answered: usize) -> Result<bool> {
    let dropped = conversation.shorten(context.saturating_sub(answered))?;
    if dropped > 0 {
        let (dropped, kept) = (counted(dropped, "turn"), counted(conversation.turns() - 1, "turn"));
        note(format_args!("The context of {context} tokens is full: dropping the oldest {dropped}, keeping {kept}."));
    }
    Ok(dropped > 0)
}
