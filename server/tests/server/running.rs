//! A server on a thread of the test's process, with a home folder of its own.

use std::collections::HashMap;
use std::ffi::OsString;
use std::ops::{ControlFlow, Deref};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::Result;
use onecopy::{Gguf, Model, Options};
use onecopy_server::{Access, ModelLoader, Settings, Stopper};
use onecopy_store::Environment;
use onecopy_store::model::LocalModel;
use onecopy_testkit::client::{Client, eventually};
use onecopy_testkit::home::Home;
use onecopy_testkit::tiny::TINY;

/// The lines that all of the servers have logged.
static LOG: Log = Log(Mutex::new(Vec::new()));

/// What a test may change before its server starts.
pub struct Setup {
    pub settings: Settings,
    pub options: Options,
    pub variables: HashMap<&'static str, OsString>,
    /// The operator's models: each has a name, and a file in the home folder.
    pub offered: Vec<(&'static str, &'static str)>,
}

pub struct Server {
    pub home: Home,
    client: Client,
    stopper: Stopper,
    thread: Option<JoinHandle<Result<()>>>,
}

impl Server {
    pub fn tiny(change: impl FnOnce(&mut Setup)) -> Self {
        Self::with(&[("tiny", &TINY)], change)
    }

    pub fn with(models: &[(&str, &[u8])], change: impl FnOnce(&mut Setup)) -> Self {
        Self::at(Home::with(models), change)
    }

    pub fn at(home: Home, change: impl FnOnce(&mut Setup)) -> Self {
        let _ = log::set_logger(&LOG).map(|()| log::set_max_level(log::LevelFilter::Info));
        let settings = Settings {
            address: "127.0.0.1:0".parse().unwrap(),
            access: Access::default(),
            parallel: 4,
            max_queue: 512,
            max_loaded_models: 3,
            keep_alive: "5m".parse().unwrap(),
            client_timeout: Duration::from_secs(60),
            drain_timeout: Duration::ZERO,
            sampling: Default::default(),
            chat_template: None,
            verbose: false,
        };
        let mut options = Options::default();
        (options.threads, options.tune) = (Some(1), false);
        let mut setup =
            Setup { settings, options, variables: HashMap::from_iter(home.variables()), offered: Vec::new() };
        change(&mut setup);

        let Setup { settings, options, variables, offered } = setup;
        let environment = Environment::new(Some(home.root().into()), move |name| variables.get(name).cloned());
        let mut server = onecopy_server::Server::bind(settings, environment, Fixed(options)).unwrap();
        offered.iter().for_each(|(name, file)| server.offer(name, LocalModel::at(home.path(file))).unwrap());
        let (client, stopper) = (Client { address: server.address().to_string() }, server.stopper());
        Self { home, client, stopper, thread: Some(thread::spawn(|| server.run())) }
    }
}

/// The change that leaves a setup as it is.
pub fn as_usual(_: &mut Setup) {}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stopper.stop();
        // It fails if a test has left a request running.
        drop(self.thread.take().map(JoinHandle::join));
    }
}

/// A loader whose options never change.
struct Fixed(Options);

impl ModelLoader for Fixed {
    fn options(&self) -> Result<(Options, String)> {
        Ok((self.0.clone(), "the test says so".into()))
    }

    fn load(&self, file: Gguf, options: &Options, _: &str, _: &AtomicBool) -> Result<Model> {
        Ok(Model::load(file, options, |_| ControlFlow::Continue(()))?)
    }
}

/// Waits until a server has logged `line`, which only one test may cause.
#[track_caller]
pub fn logs(line: &str) {
    eventually(&format!("{line:?} is logged"), || LOG.0.lock().unwrap().iter().any(|logged| logged == line));
}

struct Log(Mutex<Vec<String>>);

impl log::Log for Log {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        self.0.lock().unwrap().push(record.args().to_string());
    }

    fn flush(&self) {}
}
