//! Jinja templates, which render as Python's Jinja2 does under Hugging Face's settings.

mod checks;
mod context;
mod json;
mod printing;
mod python;
mod source;

use std::cell::Cell;
use std::collections::HashSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::SystemTime;

use minijinja::{Environment, ErrorKind};

use super::budget::EXHAUSTED;
use super::shield::{self, Rewrite};
use crate::error::printable;
use crate::{Error, Result, Tokenizer};
pub use context::Context;

const NAME: &str = "template";

thread_local! {
    static IN_TEMPLATE: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone)]
pub struct Jinja(Environment<'static>);

impl Jinja {
    /// Also returns the words that the source has as strings or as the names of fields.
    pub fn compile(source: &str, tokenizer: &Tokenizer) -> Result<(Self, HashSet<String>)> {
        let mut environment = python::environment().map_err(explain)?;
        let [bos, eos] = tokenizer.bos_and_eos_spellings();
        environment.add_global("bos_token", bos);
        environment.add_global("eos_token", eos);
        environment.add_global(source::ONE, 1);
        environment.add_function(source::REFUSE_JUMP, source::refuse_jump);
        let (source, words) = source::prepare(source, environment.syntax())?;
        contained(|| environment.add_template_owned(NAME, source))?;
        Ok((Self(environment), words))
    }

    /// `rewrite` may replace each text of the template's own.
    pub fn render(&self, context: Context, time: SystemTime, rewrite: &Rewrite) -> Result<String> {
        let mut environment = self.0.clone();
        python::set_time(&mut environment, time);
        let globals = self.0.globals().filter_map(|(name, value)| Some((name, rewrite(value.as_str()?)?)));
        globals.for_each(|(name, text)| environment.add_global(name.to_owned(), text));
        contained(|| checks::render(environment, NAME, context.variables, context.budget, rewrite))
    }
}

/// For a panic hook: whether this thread is compiling or rendering a template, where a panic becomes an error.
pub fn is_in_template() -> bool {
    IN_TEMPLATE.get()
}

/// Turns a panic into an error. minijinja panics at some templates, such as one with `loop.cycle()`. What `action` has
/// changed is dropped with the error.
fn contained<T>(action: impl FnOnce() -> Result<T, minijinja::Error>) -> Result<T> {
    let failed = |_| Error::Template("it makes the Jinja interpreter fail".to_owned());
    IN_TEMPLATE.set(true);
    let outcome = catch_unwind(AssertUnwindSafe(action));
    IN_TEMPLATE.set(false);
    outcome.map_err(failed)?.map_err(explain)
}

fn explain(error: minijinja::Error) -> Error {
    let causes = || std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    if let Some(python::Raised(message)) = causes().find_map(|cause| cause.downcast_ref()) {
        return Error::TemplateRefused(printable(&shield::restore(message)));
    }
    if causes()
        .filter_map(|cause| cause.downcast_ref())
        .any(|cause: &minijinja::Error| cause.kind() == ErrorKind::OutOfFuel)
    {
        return Error::Template(EXHAUSTED.to_owned());
    }
    Error::Template(printable(&error.to_string()))
}
