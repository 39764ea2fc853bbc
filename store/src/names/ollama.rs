//! `[[HOST/]NAMESPACE/]MODEL[:TAG]`, in which letter case does not matter.

use std::fmt;

/// Ollama's own registry has had two names.
const DEFAULT_HOSTS: [&str; 2] = ["registry.ollama.ai", "ollama.com"];
const DEFAULT_NAMESPACE: &str = "library";

/// A model's name in Ollama's store or its registry.
#[derive(Debug, Clone)]
pub struct OllamaName {
    host: String,
    namespace: String,
    model: String,
    tag: String,
}

impl OllamaName {
    /// `None` unless each part keeps Ollama's rules.
    pub fn new(host: &str, namespace: &str, model: &str, tag: &str) -> Option<Self> {
        let is_valid = |(part, longest, marks): (&str, usize, &str)| {
            let is_letter = |letter: char| letter.is_ascii_alphanumeric() || letter == '_';
            part.len() <= longest
                && part.starts_with(is_letter)
                && part.chars().all(|letter| is_letter(letter) || marks.contains(letter))
        };
        let rules = [(host, 350, "-.:"), (namespace, 80, "-"), (model, 80, "-."), (tag, 80, "-.")];
        let is_default = DEFAULT_HOSTS.iter().any(|default| host.eq_ignore_ascii_case(default));
        rules.into_iter().all(is_valid).then(|| Self {
            host: if is_default { DEFAULT_HOSTS[0] } else { host }.into(),
            namespace: namespace.into(),
            model: model.into(),
            tag: tag.into(),
        })
    }

    /// Reads a name, or the address of a model's page, and fills in the parts that it leaves out.
    pub fn parse(text: &str) -> Option<Self> {
        // The address of a model's page.
        if let Some(rest) = text.strip_prefix("https://").filter(|rest| rest.matches('/').count() == 2) {
            return Self::parse(rest).filter(Self::is_in_registry);
        }
        let mut parts = text.rsplitn(3, '/');
        let last = parts.next()?;
        let (model, tag) = last.split_once(':').unwrap_or((last, "latest"));
        let namespace = parts.next().unwrap_or(DEFAULT_NAMESPACE);
        Self::new(parts.next().unwrap_or(DEFAULT_HOSTS[0]), namespace, model, tag)
    }

    /// Whether its host is Ollama's own.
    pub fn is_in_registry(&self) -> bool {
        self.host == DEFAULT_HOSTS[0]
    }

    /// Host, namespace, model and tag. Each starts with a letter, a digit or `_`, and has no slash.
    pub fn parts(&self) -> [&str; 4] {
        [&self.host, &self.namespace, &self.model, &self.tag]
    }

    /// A text that is the same for every spelling of one name.
    pub fn key(&self) -> String {
        self.to_string().to_ascii_lowercase()
    }

    pub(crate) fn is_same_model(&self, other: &Self) -> bool {
        let pairs = [(&self.host, &other.host), (&self.namespace, &other.namespace), (&self.model, &other.model)];
        pairs.iter().all(|(ours, theirs)| ours.eq_ignore_ascii_case(theirs))
    }

    pub(crate) fn contains(&self, other: &Self) -> bool {
        self.model.to_ascii_lowercase().contains(&other.model.to_ascii_lowercase())
    }
}

/// The name is written as `ollama list` shows it.
impl fmt::Display for OllamaName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, namespace, model, tag } = self;
        if !self.is_in_registry() {
            write!(f, "{host}/{namespace}/")?;
        } else if !namespace.eq_ignore_ascii_case(DEFAULT_NAMESPACE) {
            write!(f, "{namespace}/")?;
        }
        write!(f, "{model}:{tag}")
    }
}
