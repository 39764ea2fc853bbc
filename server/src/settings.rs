//! What the operator decides.

use std::time::Duration;

use onecopy::frontend::ChosenTemplate;
use onecopy_loader::overrides::Overrides;

use crate::http::address::Address;
use crate::http::guard::Access;
use crate::keep_alive::KeepAlive;

/// How a server listens, whom it answers and how much it takes on.
#[derive(Debug, Clone)]
pub struct Settings {
    /// Where to listen.
    pub address: Address,
    /// Who may ask.
    pub access: Access,
    /// How many requests a model works on together, as far as there is memory for their texts.
    pub parallel: usize,
    /// How many more may wait. Further requests get status 503.
    pub max_queue: usize,
    /// The most models that are loaded at once.
    pub max_loaded_models: usize,
    /// How long an idle model stays loaded, unless its request says.
    pub keep_alive: KeepAlive,
    /// How long a client may take to send a request, or go without reading its answer.
    pub client_timeout: Duration,
    /// How long requests may go on once the server has been asked to stop.
    pub drain_timeout: Duration,
    /// How answers are sampled and where they end, unless their requests say. It comes before a model's own settings.
    pub sampling: Overrides,
    /// The chat template of every model, in the place of its own.
    pub chat_template: Option<ChosenTemplate>,
    /// Whether every request is logged, and not only those that fail here.
    pub verbose: bool,
}
