//! The store as a user of the mock hub has it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{OsStr, OsString};
use std::fmt::Debug;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::rc::Rc;

use onecopy_store::model::Preview;
use onecopy_store::{Environment, Error, Event, Observer, Stores, catalog};
use onecopy_testkit::hub::Hub;

pub struct User {
    home: PathBuf,
    variables: HashMap<&'static str, OsString>,
    /// What a terminal would have shown, other than the titles of jobs.
    pub notices: Rc<RefCell<Vec<String>>>,
}

pub fn user(hub: &Hub) -> User {
    User { home: hub.home.path().into(), variables: HashMap::from_iter(hub.variables()), notices: Rc::default() }
}

impl User {
    pub fn set(mut self, variable: &'static str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(variable, value.as_ref().into());
        self
    }

    /// Gives the path of the model's file.
    pub fn pull(&self, model: &str) -> Result<String, Error> {
        let local = onecopy_store::resolve(&self.environment(), model.as_ref(), self.observer())?;
        Ok(local.path().to_str().unwrap().to_owned())
    }

    /// As [`Self::pull`], but asks whether a model that is here has changed.
    pub fn update(&self, model: &str) -> Result<String, Error> {
        let local = onecopy_store::pull(&self.environment(), model.as_ref(), self.observer())?;
        Ok(local.path().to_str().unwrap().to_owned())
    }

    pub fn preview(&self, model: &str) -> Result<Preview, Error> {
        onecopy_store::preview(&self.environment(), model.as_ref(), self.observer())
    }

    /// The count of the model's tensors and the bytes of its files, as its header gives them.
    pub fn size(&self, model: &str) -> (usize, usize) {
        let header = self.preview(model).unwrap().header;
        (header.tensors().len(), header.data_end() as usize)
    }

    pub fn remove(&self, name: &str) -> Result<u64, Error> {
        catalog::remove(&self.environment(), name)
    }

    pub fn has_no_models(&self) -> bool {
        Stores::scan(&self.environment()).listings().is_empty()
    }

    pub fn environment(&self) -> Environment {
        let variables = self.variables.clone();
        Environment::new(Some(self.home.clone()), move |name| variables.get(name).cloned())
    }

    pub fn observer(&self) -> Observer {
        let notices = self.notices.clone();
        Observer::new(move |event| {
            if let Event::Notice(line) | Event::Warning(line) = event {
                notices.borrow_mut().push(line.into());
            }
            ControlFlow::Continue(())
        })
    }
}

/// Requires an error of one printable line that contains `expected`.
#[track_caller]
pub fn fails(result: Result<impl Debug, Error>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected) && !message.contains(char::is_control), "wanted {expected:?}, got {message:?}");
}
