//! How long a request's text may be, and what to tell a client whose text is longer.

use onecopy::{Model, frontend};

use crate::failure::Failure;

/// A context that somebody has set, with the name of that setting.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Setting {
    pub tokens: usize,
    pub name: &'static str,
}

/// A request's context, as of now.
pub struct Context<'a> {
    model: &'a Model,
    /// What is set, or else the model's own limit.
    pub allowed: usize,
    setting: Option<Setting>,
    /// What the memory holds.
    fits: usize,
}

impl<'a> Context<'a> {
    pub fn new(model: &'a Model, setting: Option<Setting>) -> Self {
        let allowed = setting.map_or(usize::MAX, |setting| setting.tokens).min(model.plan().model_context);
        Self { model, allowed, setting, fits: model.context_that_fits() }
    }

    pub fn tokens(&self) -> usize {
        self.allowed.min(self.fits)
    }

    /// What it would be if the memory held at least `tokens`.
    pub(super) fn with_room_for(self, tokens: usize) -> Self {
        Self { fits: self.fits.max(tokens), ..self }
    }

    pub(super) fn too_long(&self, what: &str, tokens: usize, can_truncate: bool) -> Failure {
        let plan = self.model.plan();
        let raise = |setting: Setting| frontend::remedies(plan, tokens, self.allowed, Some(setting.name));
        let raise = self.setting.filter(|_| tokens > self.allowed).map(raise).unwrap_or_default();
        let memory = if tokens > self.fits { frontend::remedies(plan, tokens, self.fits, None) } else { Vec::new() };
        let mut remedies = match (&raise[..], memory.is_empty()) {
            ([raise], false) => memory.iter().map(|memory| format!("{raise} and {memory}")).collect(),
            _ => [raise, memory].concat(),
        };
        remedies.splice(..0, can_truncate.then(|| r#"set "truncate": true"#.to_owned()));
        Failure::too_long(what, tokens, self.tokens(), &remedies)
    }
}
