//! Fits a conversation to what a template accepts.
//!
//! The template is probed with a copy of the conversation in which each text is a numbered *witness*. If it refuses
//! that, leaves a witness out or moves a late system message to the front, every [`Change`] is made, and then each is
//! taken back if the template does as well without it. So a conversation that it accepts stays as it is. If no change is
//! enough, as for a template that takes only one message, the conversation becomes a transcript.

mod changes;
mod exchange;

use serde_json::Map;

use super::budget::EXHAUSTED;
use super::{ChatOptions, ChatTemplate, Content, Message, Program, Role, Thinking};
use crate::Error;
use changes::Change;
pub use exchange::arrange;

/// A witness is these digits and then its number. A template that changes letter case or escapes text keeps them.
const WITNESS: &str = "7305918264";
const NUMBER_DIGITS: usize = 8;

/// What is done to a conversation for a template.
#[derive(Clone, Copy)]
pub struct Adaptation {
    /// Whether each change is made, by its number.
    made: [bool; Change::ALL.len()],
    is_transcript: bool,
    thinking: Option<Thinking>,
    pub content: Content,
}

impl Adaptation {
    const NONE: Self = Self { made: [false; _], is_transcript: false, thinking: None, content: Content::Text };

    pub fn apply(self, mut messages: Vec<Message>, mut options: ChatOptions) -> (Vec<Message>, ChatOptions) {
        for change in Change::ALL.into_iter().filter(|&change| self.made[change as usize]) {
            messages = change.apply(messages, &mut options.tools);
        }
        if self.is_transcript {
            messages = vec![changes::transcript(messages)];
        }
        (messages, ChatOptions { thinking: self.thinking, ..options })
    }
}

/// How a template does with a conversation. Less is better.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Verdict {
    /// It leaves out this many witnesses.
    Loses(usize),
    Refuses,
    /// It runs out of its budget.
    Exhausted,
}

const ACCEPTS: Verdict = Verdict::Loses(0);

impl ChatTemplate {
    pub(super) fn adaptation(&self, messages: &[Message], options: &ChatOptions) -> Adaptation {
        let thinking = options.thinking.map(|asked| self.nearest_level(asked, options));
        let mut unchanged = Adaptation { thinking, ..Adaptation::NONE };
        let probe = Probe::new(self, arrange(messages, self.convention), options);
        let mut as_given = probe.verdict(unchanged);
        if matches!(as_given, ACCEPTS | Verdict::Exhausted) {
            return unchanged;
        }
        let in_parts = Adaptation { content: Content::Parts, ..unchanged };
        if !self.answers_a_question(unchanged, options) && self.answers_a_question(in_parts, options) {
            (unchanged, as_given) = (in_parts, probe.verdict(in_parts));
        }

        let (best, least) = probe.fewest_changes(unchanged, as_given);
        let transcript = Adaptation { is_transcript: true, ..unchanged };
        if least != ACCEPTS && messages.len() > 1 && probe.verdict(transcript) == ACCEPTS { transcript } else { best }
    }

    /// Of the levels that the template takes, the nearest to `asked`. Of two as near, the lower one.
    fn nearest_level(&self, asked: Thinking, options: &ChatOptions) -> Thinking {
        let place = Thinking::LEVELS.iter().position(|&(level, _)| level == asked);
        let Some(place) = place.filter(|_| self.has_effort) else { return asked };
        let mut levels = Vec::from_iter(Thinking::LEVELS.into_iter().enumerate());
        levels.sort_by_key(|(other, _)| other.abs_diff(place));
        let is_taken = |&(level, name): &(Thinking, &str)| {
            // Some templates print any word, though their models know only the usual three.
            let is_known =
                matches!(level, Thinking::Low | Thinking::Medium | Thinking::High) || self.words.contains(name);
            let answers = |content| {
                self.answers_a_question(Adaptation { thinking: Some(level), content, ..Adaptation::NONE }, options)
            };
            is_known && [Content::Text, Content::Parts].into_iter().any(answers)
        };
        levels.into_iter().map(|(_, level)| level).find(is_taken).map_or(Thinking::On, |(level, _)| level)
    }

    fn answers_a_question(&self, adaptation: Adaptation, options: &ChatOptions) -> bool {
        let options = ChatOptions { variables: options.variables.clone(), ..ChatOptions::default() };
        Probe::new(self, vec![Message::user("?")], &options).verdict(adaptation) == ACCEPTS
    }
}

/// A conversation of witnesses, for a template.
struct Probe<'a> {
    template: &'a ChatTemplate,
    messages: Vec<Message>,
    options: &'a ChatOptions,
    witnesses: usize,
    /// The first witness that is not the system's, and the system's after that.
    first_spoken: Option<usize>,
    late_systems: Vec<usize>,
}

impl<'a> Probe<'a> {
    /// Reasoning gets no witness, since templates leave it out of earlier turns on purpose.
    fn new(template: &'a ChatTemplate, mut messages: Vec<Message>, options: &'a ChatOptions) -> Self {
        let (mut witnesses, mut first_spoken, mut late_systems) = (0, None, Vec::new());
        let mut next = |role| {
            match role {
                Role::System => late_systems.extend(first_spoken.and(Some(witnesses))),
                _ => _ = first_spoken.get_or_insert(witnesses),
            }
            witnesses += 1;
            format!("{WITNESS}{:0NUMBER_DIGITS$}", witnesses - 1)
        };
        for message in &mut messages {
            if !std::mem::take(&mut message.images).is_empty() || !message.content.trim().is_empty() {
                message.content = next(message.role);
            }
            if !message.reasoning.is_empty() {
                message.reasoning = "…".into();
            }
            for call in &mut message.tool_calls {
                call.arguments = Map::from_iter([("value".into(), next(message.role).into())]);
            }
        }
        Self { template, messages, options, witnesses, first_spoken, late_systems }
    }

    /// The changes with which the template does best, and how it does then. It does `as_given` with none.
    fn fewest_changes(&self, unchanged: Adaptation, as_given: Verdict) -> (Adaptation, Verdict) {
        let mut best = Adaptation { made: [true; _], ..unchanged };
        let mut least = self.verdict(best);
        if least >= as_given {
            return (unchanged, as_given);
        }
        for change in Change::WORST_FIRST {
            let mut without = best;
            without.made[change as usize] = false;
            let verdict = if self.is_same(without, best) { least } else { self.verdict(without) };
            if verdict <= least {
                (best, least) = (without, verdict);
            }
        }
        (best, least)
    }

    fn adapted(&self, adaptation: Adaptation) -> (Vec<Message>, ChatOptions) {
        adaptation.apply(self.messages.clone(), self.options.clone())
    }

    fn is_same(&self, one: Adaptation, other: Adaptation) -> bool {
        let [(messages, options), (others, other_options)] = [one, other].map(|each| self.adapted(each));
        messages == others && options.tools == other_options.tools
    }

    fn verdict(&self, adaptation: Adaptation) -> Verdict {
        let (messages, options) = self.adapted(adaptation);
        let prompt = match self.template.run_as_given(&messages, &options, adaptation.content, None) {
            Ok(prompt) => prompt,
            Err(Error::Template(cause) | Error::GoTemplate(cause)) if cause == EXHAUSTED => return Verdict::Exhausted,
            Err(_) => return Verdict::Refuses,
        };
        // A template that takes only text may print the list of parts as it is.
        if matches!(adaptation.content, Content::Parts) && prompt.contains("'text': ") {
            return Verdict::Refuses;
        }
        let mut places = vec![None; self.witnesses];
        let numbers = prompt.split(WITNESS).skip(1).filter_map(|rest| rest.get(..NUMBER_DIGITS)?.parse::<usize>().ok());
        for (place, number) in numbers.enumerate() {
            places.get_mut(number).into_iter().for_each(|first| _ = first.get_or_insert(place));
        }
        // At the front, each late system message would make the whole conversation be prefilled again.
        let front = self.first_spoken.and_then(|number| places[number]);
        let moved =
            self.late_systems.iter().filter(|&&number| places[number].is_some() && places[number] < front).count();
        // Many of Ollama's templates open the assistant's turn only after a user's message or a result.
        let is_unopened = matches!(self.template.program, Program::Go(_))
            && messages.last().is_some_and(|last| last.role == Role::System)
            && !self.opening(&options).is_some_and(|opening| prompt.ends_with(&opening));
        Verdict::Loses(places.iter().filter(|place| place.is_none()).count() + moved + usize::from(is_unopened))
    }

    /// What the template writes after a question.
    fn opening(&self, options: &ChatOptions) -> Option<String> {
        let prompt = self.template.run_as_given(&[Message::user(WITNESS)], options, Content::Text, None).ok()?;
        Some(prompt.rsplit_once(WITNESS)?.1.to_owned())
    }
}
