//! Plays an agent with 8 subtasks on one preamble of 4,000 tokens, against any server with OpenAI's completions.
//!
//! ```sh
//! cargo bench -p onecopy-benches --bench agent -- /path/to/onecopy serve m=/path/to/model.gguf --device cpu
//! cargo bench -p onecopy-benches --bench agent -- /path/to/llama-server -m /path/to/model.gguf --device none
//! ```
//!
//! Each scenario starts the command anew, with `--port` added. Each answer is one token. It needs Linux.

use std::error::Error;
use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use serde_json::{Value, json};

const PREAMBLE: usize = 4000;
const SUBTASKS: u64 = 8;
/// The tokens of the agent's own task, of each subtask, and of what each returns.
const TASK: usize = 300;
const SUBTASK: usize = 100;
const RESULT: usize = 50;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

struct Server {
    process: Child,
    address: String,
}

struct Answer {
    prefilled: u64,
    seconds: f64,
}

/// Token ids that any vocabulary has, and that differ for each `topic`.
fn text(topic: u64, len: usize) -> Vec<u64> {
    let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1));
    std::iter::successors(Some(topic), next).skip(2).take(len).map(|state| 1000 + (state >> 40) % 10_000).collect()
}

impl Server {
    /// Returns once the model is loaded.
    fn start(command: &[String]) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let mut process = Command::new(command.first().ok_or("give the command that starts the server")?);
        let process = process.args(&command[1..]).args(["--port", &port]).stdout(Stdio::null()).stderr(Stdio::null());
        let mut server = Self { process: process.spawn()?, address: format!("http://127.0.0.1:{port}") };
        while ureq::get(format!("{}/health", server.address)).call().is_err() {
            if let Some(status) = server.process.try_wait()? {
                return Err(format!("the server ended with {status}").into());
            }
            thread::sleep(Duration::from_millis(50));
        }
        server.ask(&[1000, 1001]).map(|_| server)
    }

    fn ask(&self, prompt: &[u64]) -> Result<Answer> {
        let (body, started) = (json!({ "model": "m", "prompt": prompt, "max_tokens": 1 }), Instant::now());
        let request = ureq::post(format!("{}/v1/completions", self.address)).content_type("application/json");
        let answer: Value = serde_json::from_str(&request.send(body.to_string())?.body_mut().read_to_string()?)?;
        let cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().ok_or("no cached_tokens")?;
        Ok(Answer { prefilled: prompt.len() as u64 - cached, seconds: started.elapsed().as_secs_f64() })
    }

    /// Prints a row of the table, and stops the server.
    fn report(self, scenario: &str, answers: &[Answer]) -> Result<()> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB"));
        let mib = peak.ok_or("no VmHWM")?.parse::<u64>()? >> 10;
        let prefilled: u64 = answers.iter().map(|answer| answer.prefilled).sum();
        let mut seconds = Vec::from_iter(answers.iter().map(|answer| answer.seconds));
        seconds.sort_by(f64::total_cmp);
        let (median, longest) = (seconds[seconds.len() / 2], seconds[seconds.len() - 1]);
        println!("| {scenario} | {prefilled} | {median:.3} s | {longest:.3} s | {mib} MiB |");
        Ok(())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = Command::new("kill").arg(self.process.id().to_string()).status();
        let _ = self.process.wait();
    }
}

fn main() -> Result<()> {
    let command = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    // Each run has other texts, so that it finds none of them in a cache on disk.
    let run = SystemTime::UNIX_EPOCH.elapsed()?.as_secs() << 8;
    let subtask = |preamble: &[u64], number| [preamble, &text(run + 10 + number, SUBTASK)].concat();
    println!(
        "| Scenario | Tokens prefilled | Median to first token | Longest | Peak resident |\n|---|---|---|---|---|"
    );

    let (server, preamble) = (Server::start(&command)?, text(run, PREAMBLE));
    let mut agent = [preamble.clone(), text(run + 1, TASK)].concat();
    let mut answers = vec![server.ask(&agent)?];
    for number in 0..SUBTASKS {
        agent.extend(text(run + 20 + number, RESULT));
        answers.extend([server.ask(&subtask(&preamble, number))?, server.ask(&agent)?]);
    }
    server.report("Subtasks in turn, each followed by the agent", &answers)?;

    let server = Server::start(&command)?;
    agent.extend(text(run + 2, RESULT));
    let answer = server.ask(&agent)?;
    server.report("The agent's next turn, after a restart", &[answer])?;

    let (server, preamble) = (Server::start(&command)?, text(run + 3, PREAMBLE));
    let answers = thread::scope(|scope| {
        let (server, prompts) = (&server, (0..SUBTASKS).map(|number| subtask(&preamble, number)));
        let asking = Vec::from_iter(prompts.map(|prompt| scope.spawn(move || server.ask(&prompt))));
        asking.into_iter().map(|asking| asking.join().expect("asking does not panic")).collect::<Result<Vec<_>>>()
    })?;
    server.report("Subtasks all at once, with nothing cached", &answers)
}
