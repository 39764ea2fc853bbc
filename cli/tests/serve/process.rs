//! A running `onecopy serve` with a home folder of its own.

use std::io::{BufRead, BufReader};
use std::ops::Deref;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use onecopy_testkit::client::{Client, PATIENCE};
use onecopy_testkit::home::Home;
use onecopy_testkit::tiny::TINY;

use crate::support::AtHome;

pub struct Server {
    pub home: Home,
    pub process: Child,
    client: Client,
    log: Receiver<String>,
}

/// `onecopy serve` on a free port of loopback.
pub fn command(home: &Home, args: &[&str]) -> Command {
    let mut command = home.command(&["serve", "--threads", "1"]);
    command.env("OLLAMA_HOST", "127.0.0.1:0").env("OLLAMA_KEEP_ALIVE", "").args(args).stderr(Stdio::piped());
    command
}

impl Server {
    pub fn tiny(args: &[&str]) -> Self {
        Self::with(&[("tiny", &TINY)], args)
    }

    pub fn with(models: &[(&str, &[u8])], args: &[&str]) -> Self {
        Self::at(Home::with(models), args)
    }

    pub fn at(home: Home, args: &[&str]) -> Self {
        let command = command(&home, args);
        Self::of(home, command)
    }

    pub fn of(home: Home, mut command: Command) -> Self {
        let mut process = command.spawn().unwrap();
        let (lines, (sender, log)) = (BufReader::new(process.stderr.take().unwrap()).lines(), channel());
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut server = Self { home, process, client: Client { address: String::new() }, log };
        server.client.address = server.says("listening on http://").rsplit('/').next().unwrap().to_owned();
        server
    }

    /// Waits for the next line of its log that has `words`.
    #[track_caller]
    pub fn says(&self, words: &str) -> String {
        let mut passed = String::new();
        while let Ok(line) = self.log.recv_timeout(PATIENCE) {
            if line.contains(words) {
                return line;
            }
            passed += &(line + "\n");
        }
        panic!("the server never said {words:?}, but:\n{passed}");
    }
}

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = (self.process.kill(), self.process.wait());
    }
}
