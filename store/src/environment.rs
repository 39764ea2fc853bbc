//! The variables and the home folder, which say where models are kept and which servers are asked for them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

type Lookup = dyn Fn(&str) -> Option<OsString> + Send + Sync;

/// A user's home folder and environment variables. A variable that is empty counts as unset.
#[derive(Clone)]
pub struct Environment {
    home: Option<PathBuf>,
    lookup: Arc<Lookup>,
}

impl Environment {
    /// `lookup` gives the value of a variable by its name.
    pub fn new(home: Option<PathBuf>, lookup: impl Fn(&str) -> Option<OsString> + Send + Sync + 'static) -> Self {
        Self { home, lookup: Arc::new(lookup) }
    }

    pub(crate) fn home(&self) -> Option<&Path> {
        self.home.as_deref()
    }

    /// A variable's value as it is, for one that holds a path.
    pub fn raw(&self, name: &str) -> Option<OsString> {
        (self.lookup)(name).filter(|value| !value.is_empty())
    }

    /// A variable's value, without the white space around it.
    pub fn text(&self, name: &str) -> Option<String> {
        Some(self.raw(name)?.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
    }
}
