//! The binary as a user of the mock hub.

use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use onecopy_testkit::hub::Hub;
use serde_json::{Value, json};

pub trait Processes {
    fn hub(&self) -> &Hub;

    fn onecopy(&self, args: &[&str]) -> Command {
        let mut command = self.command(env!("CARGO_BIN_EXE_onecopy"));
        command.args(args);
        command
    }

    fn pull(&self, model: &str) -> Command {
        self.onecopy(&["pull", model])
    }

    /// A process that has stored 30,000 bytes and waits for more.
    fn stalled_pull(&self, model: &str) -> Child {
        self.hub().tamper_once(|reply| (reply.cut_at, reply.stall) = (Some(30_000), true));
        let mut child = self.pull(model).stderr(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
        while !self.hub().stored(".incomplete").iter().any(|path| path.metadata().unwrap().len() == 30_000) {
            assert!(child.try_wait().unwrap().is_none());
            thread::sleep(Duration::from_millis(10));
        }
        child
    }

    /// As on a disk with a few kilobytes free.
    #[cfg(unix)]
    fn pull_to_full_disk(&self, model: &str) -> Command {
        self.limited(8, false, &["pull", model])
    }

    /// A write that takes a file past `blocks` of 512 bytes fails, or with `kills` ends the process there and then.
    #[cfg(unix)]
    fn limited(&self, blocks: u32, kills: bool, args: &[&str]) -> Command {
        let trap = if kills { "" } else { "trap '' XFSZ;" };
        let script = format!(r#"{trap} ulimit -c 0; ulimit -f {blocks}; exec "$0" "$@""#);
        let mut command = self.command("/bin/sh");
        command.args(["-c", &script, env!("CARGO_BIN_EXE_onecopy")]).args(args);
        command
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        // Windows sockets need SystemRoot.
        command.env_clear().envs(std::env::var_os("SystemRoot").map(|root| ("SystemRoot", root)));
        command.envs(["HOME", "USERPROFILE"].map(|name| (name, self.hub().home.path()))).envs(self.hub().variables());
        command.current_dir(self.hub().home.path()).env("ONECOPY_DEVICE", "cpu").env("ONECOPY_TUNE", "off");
        command
    }
}

impl Processes for Hub {
    fn hub(&self) -> &Hub {
        self
    }
}

pub fn kill(mut child: Child) {
    child.kill().unwrap();
    child.wait().unwrap();
}

/// The one line of standard output.
#[track_caller]
pub fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap().strip_suffix('\n').unwrap().to_owned()
}

/// Checks for exit status 1 and a last line that contains `expected`.
#[track_caller]
pub fn fails(command: &mut Command, expected: &str) {
    let Output { status, stdout, stderr } = command.output().unwrap();
    let stderr = String::from_utf8(stderr).unwrap();
    assert_eq!((status.code(), &stdout[..]), (Some(1), &[][..]), "wanted {expected:?}, got {stderr}");
    assert!(stderr.lines().last().unwrap().contains(expected), "wanted {expected:?}, got {stderr}");
    assert!(!stderr.contains(|letter: char| letter.is_control() && letter != '\n'), "{stderr:?}");
}

/// The name and store of each model.
pub fn listed(hub: &Hub) -> Value {
    let list: Value = serde_json::from_str(&succeeds(&mut hub.onecopy(&["list", "--json"]))).unwrap();
    list["models"].as_array().unwrap().iter().map(|model| json!([model["name"], model["store"]])).collect()
}
