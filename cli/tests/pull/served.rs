//! Listing, pulling and deleting by name, as the server's clients do.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};
use std::time::Duration;
use std::{fs, thread};

use onecopy_testkit::checkpoint::Checkpoint;
use onecopy_testkit::hub::{Files, Hub, MODEL, REPO, gguf, model, sha256};
use onecopy_testkit::registry::{self, TINY_MANIFEST, give_to_ollama};
use serde_json::{Value, json};

use super::process::{Processes, kill, succeeds};

struct Server {
    process: Child,
    url: String,
}

impl Server {
    fn new(hub: &Hub) -> Self {
        Self::offering(hub, &[])
    }

    fn offering(hub: &Hub, models: &[&str]) -> Self {
        let mut process = hub.onecopy(&["serve", "--port", "0"]).args(models).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let url = lines.find_map(|line| line.strip_prefix("listening on ").map(str::to_owned)).unwrap();
        Self { process, url }
    }

    /// The status, and each line of the answer as it comes.
    fn ask(&self, method: &str, route: &str, body: Value) -> (u16, impl Iterator<Item = Value> + use<>) {
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let request = ureq::http::Request::builder().method(method).uri(format!("{}/api/{route}", self.url));
        let response = agent.run(request.body(body.to_string()).unwrap()).unwrap();
        let status = response.status().as_u16();
        let lines = BufReader::new(response.into_body().into_reader()).lines();
        (status, lines.map(|line| serde_json::from_str(&line.unwrap()).unwrap()))
    }

    fn pull(&self, name: &str) -> impl Iterator<Item = Value> + use<> {
        self.ask("POST", "pull", json!({ "model": name })).1
    }

    fn status(&self, method: &str, route: &str, name: &str) -> u16 {
        self.ask(method, route, json!({ "model": name, "stream": false })).0
    }

    fn tags(&self) -> Vec<Value> {
        self.ask("GET", "tags", json!({})).1.next().unwrap()["models"].as_array().unwrap().clone()
    }

    fn names(&self) -> Vec<String> {
        let mut names = Vec::from_iter(self.tags().iter().map(|model| model["name"].as_str().unwrap().to_owned()));
        names.sort();
        names
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// The registry's models, and the same weights in the hub's repository.
fn hub() -> Hub {
    Hub::new(registry::files().into_iter().chain([("tiny-Q4_K_M.gguf".into(), MODEL.clone())]))
}

#[test]
fn a_pull_reports_as_ollamas_does_and_prints_nothing() {
    let (hub, weights) = (hub(), sha256(&MODEL));
    let mut server = Server::new(&hub);
    for (name, listed, digest) in [
        ("tiny", "tiny:latest", sha256(&registry::files()[TINY_MANIFEST])),
        ("hf.co/acme/tiny", "hf.co/acme/tiny:Q4_K_M", weights.clone()),
    ] {
        let lines = Vec::from_iter(server.pull(name));
        assert_eq!(lines[0], json!({ "status": "pulling manifest" }));
        assert_eq!(lines[lines.len() - 1], json!({ "status": "success" }));
        let (status, size) = (format!("pulling {}", &weights[..12]), MODEL.len());
        let at = |bytes| json!({ "status": status, "digest": format!("sha256:{weights}"), "total": size, "completed": bytes });
        assert!(lines.contains(&at(0)) && lines.contains(&at(size)), "{lines:?}");

        let model = server.tags().into_iter().find(|model| model["name"] == listed).unwrap();
        let details = ["family", "parameter_size", "quantization_level"].map(|field| &model["details"][field]);
        assert_eq!(json!([model["size"], details]), json!([size, ["llama", "25K", "F32"]]));
        // Without symbolic links, a file's hash is not known.
        assert!(model["digest"] == digest || (cfg!(windows) && name != "tiny"), "{model}");
        hub.requests();
        let again = Vec::from_iter(server.pull(&name.to_uppercase()));
        assert_eq!(
            json!([again[1]["total"], again[1]["completed"], again[2]["status"]]),
            json!([size, size, "success"])
        );
        assert!(hub.ranges().is_empty());
    }
    let (mut said, mut stderr) = (String::new(), server.process.stderr.take().unwrap());
    drop(server);
    stderr.read_to_string(&mut said).unwrap();
    assert_eq!(said, "");
}

#[test]
fn a_pull_updates_a_model_unless_the_new_one_cannot_run() {
    let hub = hub();
    let server = Server::new(&hub);
    let publish = |digit: &str, weights: &[u8]| {
        let mut files = Files::from([("tiny-Q4_K_M.gguf".into(), weights.to_vec())]);
        registry::push(&mut files, TINY_MANIFEST, &[("model", weights)]);
        hub.publish(&digit.repeat(40), files);
    };
    for (digit, family, title, status, expected) in
        [("1", "llama", "old", 200, "old"), ("2", "quagga", "odd", 400, "old"), ("3", "llama", "new", 200, "new")]
    {
        publish(digit, &model(family, title));
        for name in ["tiny", "hf.co/acme/tiny"] {
            assert_eq!(server.status("POST", "pull", name), status, "{name} {title}");
            let shown = server.ask("POST", "show", json!({ "model": name })).1.next().unwrap();
            assert_eq!(shown["model_info"]["general.name"], expected, "{name} {title}");
        }
    }
}

#[test]
fn the_operators_name_follows_the_operators_pull_and_not_a_clients() {
    for name in ["tiny", "hf.co/acme/tiny"] {
        let hub = hub();
        succeeds(&mut hub.pull(name));
        let server = Server::offering(&hub, &[&format!("chat={name}")]);
        let shown = || server.ask("POST", "show", json!({ "model": "chat" })).1.next().unwrap();
        let newer = model("llama", "new");
        let mut files = Files::from([("tiny-Q4_K_M.gguf".into(), newer.clone())]);
        registry::push(&mut files, TINY_MANIFEST, &[("model", &newer)]);
        hub.publish(&"1".repeat(40), files);
        assert_eq!(server.status("POST", "pull", name), 200);
        assert_eq!(shown()["model_info"]["general.name"], "tiny");
        succeeds(&mut hub.pull(name));
        assert_eq!(shown()["model_info"]["general.name"], "new");
        assert_eq!(server.status("DELETE", "delete", name), 403);
    }
}

#[test]
fn a_checkpoint_is_converted() {
    let hub = Checkpoint::runnable().hub();
    let server = Server::new(&hub);
    let lines = Vec::from_iter(server.pull("hf.co/acme/tiny:latest"));
    let converted = lines.iter().rfind(|line| line["status"] == "Converting acme/tiny to Q8_0").unwrap();
    assert!(converted["total"].is_u64() && converted["total"] == converted["completed"], "{converted}");
    assert_eq!(server.names(), ["hf.co/acme/tiny:Q8_0"]);
}

#[test]
fn every_listed_name_is_found_and_only_ours_are_deleted() {
    let hub = hub();
    for name in ["tiny", "tiny:Twin", REPO] {
        succeeds(&mut hub.pull(name));
    }
    give_to_ollama(&hub);
    let theirs = hub.write(".lmstudio/models/Them/Tiny-GGUF/tiny-Q8_0.gguf", &*MODEL);
    // One whose name is taken, one that is cut short, and one with no name.
    hub.write(".lmstudio/models/acme/tiny/tiny-Q4_K_M.gguf", &*MODEL);
    hub.write(".lmstudio/models/them/cut/cut-Q8_0.gguf", &MODEL[..1000]);
    hub.write(".lmstudio/models/loose.gguf", &*MODEL);
    let server = Server::new(&hub);
    let names = server.names();
    assert_eq!(names, ["hf.co/Them/Tiny-GGUF:Q8_0", "hf.co/acme/tiny:Q4_K_M", "tiny:Twin", "tiny:latest"]);
    for name in names.iter().flat_map(|name| [name.clone(), name.to_uppercase(), name.to_lowercase()]) {
        assert_eq!(server.status("POST", "show", &name), 200, "{name}");
    }

    let about = || server.tags().into_iter().find(|model| model["name"] == names[0]).unwrap();
    let before = about();
    assert_eq!(about(), before);
    fs::write(theirs, gguf("replaced", 3000)).unwrap();
    assert!(about()["digest"] != before["digest"] && about()["details"]["parameter_size"] == "3K");

    for (name, statuses) in names.iter().zip([[403, 403], [200, 403], [200, 404], [200, 403]]) {
        assert_eq!([(); 2].map(|()| server.status("DELETE", "delete", name)), statuses, "{name}");
    }
}

#[test]
fn each_failure_has_its_status_and_no_name_is_a_path() {
    let mut files = registry::files();
    files.insert("tiny-Q4_K_M.gguf".into(), MODEL.clone());
    registry::push(&mut files, "library/tiny/manifests/lora", &[("model", &MODEL), ("adapter", b"x")]);
    let hub = Hub::new(files);
    let (server, file) = (Server::new(&hub), hub.write("models/plain.gguf", &*MODEL));
    let elsewhere = format!("{}/library/tiny", hub.url.strip_prefix("http://").unwrap());
    for name in [file.to_str().unwrap(), "./models/plain.gguf", "../tiny", "tiny:../x", &"x".repeat(2000)] {
        assert_eq!(["show", "pull"].map(|route| server.status("POST", route, name)), [400; 2], "{name}");
    }
    assert_eq!(server.status("POST", "show", "models/plain.gguf"), 404);
    assert_eq!(server.status("POST", "pull", &elsewhere), 400);
    assert!(hub.requests().is_empty());

    for (name, status) in
        [("absent", 404), ("hf.co/acme/absent", 404), ("hf.co/acme/tiny:Q2_K", 404), ("tiny:lora", 400)]
    {
        assert_eq!(server.status("POST", "pull", name), status, "{name}");
    }
    assert!(server.pull(REPO).last().unwrap()["error"].as_str().unwrap().ends_with("write hf.co/acme/tiny"));
    hub.tamper_once(|reply| reply.body[0] ^= 1);
    assert_eq!(["tiny", "me/mine:1b"].map(|name| server.status("POST", "pull", name)), [500, 200]);
}

#[test]
fn a_file_of_ours_that_was_cut_short_is_pulled_again() {
    let hub = hub();
    let server = Server::new(&hub);
    for name in ["tiny", "hf.co/acme/tiny"] {
        let path = succeeds(&mut hub.pull(name));
        fs::write(&path, &MODEL[..1000]).unwrap();
        assert_eq!(["show", "pull", "show"].map(|route| server.status("POST", route, name)), [500, 200, 200]);
        assert!(fs::read(path).unwrap() == *MODEL);
    }
}

#[test]
fn a_client_that_leaves_cancels_its_pull() {
    let hub = hub();
    let server = Server::new(&hub);
    // The pull holds its own name's lock while it waits for the weights that another process is fetching.
    let other = hub.stalled_pull("tiny:Twin");
    let mut lines = server.pull("tiny");
    assert!(lines.any(|line| line["status"] == "Waiting for another process to finish pulling tiny:latest"));
    assert!(!hub.onecopy(&["rm", "tiny"]).output().unwrap().status.success());
    drop(lines);
    let is_released = (0..600).any(|_| {
        thread::sleep(Duration::from_millis(100));
        hub.onecopy(&["rm", "tiny"]).output().unwrap().status.success()
    });
    kill(other);
    assert!(is_released && server.names().is_empty());
}
