//! `bench`, and what `plan` says with no file. No speed is expected, only the shape of the results.

use onecopy_testkit::home::Home;
use onecopy_testkit::tiny::{TinyModel, gpu};
use serde_json::{Value, json};

use crate::support::{AtHome, Saved, ends_with_status, fails, json, onecopy, scratch, stdout, succeeds, text, write};

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

/// The values at `pointer` in a sweep's reports.
fn each(results: &Value, pointer: &str) -> Value {
    results["reports"]
        .as_array()
        .unwrap()
        .iter()
        .map(|report| report.pointer(pointer).cloned().unwrap_or_default())
        .collect()
}

#[test]
fn one_run_reports_what_it_was_asked_for() {
    let model = TinyModel::small().write("bench [a]`b`");
    let command = || onecopy("bench", &model, &words("-p 20 -n 4 -r 2 --depth 9 --matmul narrow"));
    let report = json(command().args(["--device", &gpu(), "--profile"]));
    assert_eq!([&report["prefill"]["tokens"], &report["decode"]["tokens"], &report["depth"]], [20, 4, 9]);
    assert_eq!(report["decode"]["runs"].as_array().unwrap().len(), 2);
    assert_eq!(report["devices"][0]["matmul"], "narrow");
    assert!(report["ceilings"]["read_bytes_per_second"].as_f64().unwrap() > 0.0);
    let sum = |phase: &str, field: &str, name: &str| -> u64 {
        let kernels = report["profile"][phase].as_array().unwrap().iter();
        kernels
            .filter(|each| each["kernel"].as_str().unwrap().starts_with(name))
            .map(|each| each[field].as_u64().unwrap())
            .sum()
    };
    // For each token: the embedding, five a layer, the output, and two to sample.
    assert_eq!(sum("decode", "dispatches", ""), 4 * (1 + 2 * 5 + 1 + 2));
    // Each weight of the two layers and of the output is one multiply-add.
    assert_eq!(sum("decode", "flops", "mat"), 4 * 2 * (2 * (768 * 256 + 3 * 512 * 256) + 260 * 256));

    let bare = json(&mut onecopy("bench", &model, &words("-p 0 -n 2 --bare")));
    assert!(bare["prefill"].is_null() && bare["ceilings"].is_null() && bare["decode"]["tokens_per_second"].is_f64());
    let markdown = stdout(command().arg("--markdown"));
    assert!(markdown.starts_with("    onecopy bench 'bench [a]`b`.gguf' -p 20 -n 4"), "{markdown}");
    let expected =
        [r"| bench \[a]\`b\`.gguf | CPU | tg4 @ d9 |", "| Cache type | f16 |", "| System | ", "| Model size | "];
    assert!(expected.iter().all(|part| markdown.contains(part)), "{markdown}");
    assert!(!markdown.contains(model.parent().unwrap().to_str().unwrap()), "{markdown}");
}

#[test]
fn lists_sweep_in_llama_benchs_order_and_names() {
    let model = TinyModel::small().write("=sweep");
    let command = || onecopy("bench", &model, &words("-p 4-8*2 -n 2 -d 0,16 -np 1,3 -r 1 -ctk f16,q8_0"));
    let results = json(&mut command());
    let twice =
        |values: Value| Value::from([values.as_array().unwrap().clone(), values.as_array().unwrap().clone()].concat());
    assert_eq!(each(&results, "/prefill/test"), twice(json!(["pp4", "pp8", null, "pp4 @ d16", "pp8 @ d16", null])));
    assert_eq!(
        each(&results, "/decode/test"),
        twice(json!([null, "tg2", "tg2 x3", null, "tg2 @ d16", "tg2 x3 @ d16"]))
    );
    assert_eq!(each(&results, "/cache_type"), json!([["f16"; 6], ["q8_0"; 6]].concat()));
    assert_eq!(results["reports"][2]["decode"]["tokens"], 6);

    let csv = stdout(command().args(["-o", "csv"]));
    assert!(
        csv.lines().count() == 17 && csv.starts_with("test,tokens_per_second,") && csv.contains(",'=sweep.gguf,"),
        "{csv}"
    );
    let printed = stdout(&mut command());
    assert!(printed.contains("tg2 x3: q8_0\n  d0 ") && printed.contains('█'), "{printed}");
    ends_with_status(2, command().args(words("-t 1-999 -b 1-999")), &["more than 1000 loads"]);
}

#[test]
fn a_failed_load_costs_a_sweep_no_other_result() {
    let model = TinyModel::small().write("partly");
    let output = onecopy("bench", &model, &words("./absent.gguf -p 2 -n 0 -r 1 --json")).output().unwrap();
    assert!(output.status.code() == Some(1) && text(&output.stderr).contains("1 of 2 loads failed"));
    assert_eq!(each(&serde_json::from_slice(&output.stdout).unwrap(), "/model"), json!(["partly.gguf"]));
}

#[test]
fn saved_results_of_ours_and_of_llama_bench_are_compared() {
    let model = TinyModel::small().write("compared");
    let command = |saved: &[u8]| {
        let mut command = onecopy("bench", &model, &words("-p 4 -n 2 -r 1 -ctk f16,q8_0 --compare"));
        command.arg(write("saved.json", saved));
        command
    };
    let saved = |results: Value| {
        ["prefill", "decode"].map(|phase| each(&results, &format!("/{phase}/saved_tokens_per_second")))
    };
    // The fields that the first release wrote, as PowerShell saves them.
    let first = json!({
        "model": "a.gguf", "devices": [{ "name": "GPU" }], "batch": 256, "cache_type": "q8_0", "depth": 0,
        "prefill": { "tokens": 4, "tokens_per_second": 1e12 }, "decode": { "tokens": 3, "tokens_per_second": 5.0 },
    });
    let first = Vec::from_iter(format!("\u{feff}{first}").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(saved(json(&mut command(&first))), [json!([null, 1e12]), json!([null, null])]);
    let output = succeeds(&mut command(&first));
    assert!(text(&output.stdout).contains("-100.0%") && text(&output.stderr).contains("3 of these tests have none"));

    let row = |(n_gen, type_k, avg_ts): (u32, &str, f64)| {
        json!({
            "model_filename": "x/a.gguf", "gpu_info": "", "type_k": type_k, "n_ubatch": 512, "n_gpu_layers": -1,
            "n_threads": 2, "n_prompt": 4 - 2 * n_gen, "n_gen": n_gen, "n_depth": 0, "avg_ts": avg_ts,
        })
    };
    let rows = json!([(0, "q8_0", 1.5), (2, "f16", 2.5), (2, "f16", 3.5), (2, "q8_0", 4.5)].map(row));
    assert_eq!(saved(json(&mut command(rows.to_string().as_bytes()))), [json!([null, 1.5]), json!([3.5, 4.5])]);

    let ours = json(&mut command(&first));
    assert_eq!(saved(json(&mut command(ours.to_string().as_bytes())))[1], each(&ours, "/decode/tokens_per_second"));
    fails(&mut command(b"{}"), &["saved.json", "no results"]);
}

#[test]
fn a_plot_has_each_curve_and_kernel_and_names_stay_text() {
    let (model, path) = (TinyModel::small().write("plot <&>"), scratch("plot.svg"));
    let mut command = onecopy("bench", &model, &words("-p 20 -n 2 -d 0,9 -r 1 --matmul narrow --device"));
    succeeds(command.arg(gpu()).arg("--plot").arg(&path));
    let picture = std::fs::read_to_string(path).unwrap();
    let expected = [
        "plot &lt;&amp;&gt;.gguf",
        "not a GPU",
        "Kernels in pp20 @ d9",
        "Kernels in tg2 @ d9",
        "read ceiling",
        "attention",
    ];
    assert!(expected.iter().all(|part| picture.contains(part)), "{picture}");
}

#[test]
fn a_shape_is_planned_with_no_file() {
    let home = Home::with(&[]);
    let plan = json(&mut home.onecopy(&words("plan --shape 1b --quant Q8_0 -c 512")));
    // Llama 3.2 1B has 16 layers, each with keys and values of 8 heads of 64 halves.
    assert_eq!(
        (&plan["devices"][0]["bytes"]["cache"], &plan["estimate"]),
        (&json!(16 * 2 * 8 * 64 * 2 * 512), &Value::Null)
    );
    let overview = json(&mut home.onecopy(&words("plan --headroom 99.9")));
    assert!(overview["shapes"].as_array().unwrap().iter().all(|shape| shape["fit"] == "no"), "{overview}");
    assert!(stdout(&mut home.onecopy(&["plan"])).contains("7b       Q4_0"));
    assert_eq!(json(home.onecopy(&["plan"]).env("OLLAMA_CONTEXT_LENGTH", "99"))["shapes"][0]["context"], 99);
}

#[test]
fn an_estimate_follows_from_a_bandwidth_that_is_measured_once() {
    let (home, model) = (Home::with(&[]), TinyModel::small().write("estimate"));
    let command = || {
        let mut command = home.onecopy(&["plan", model.to_str().unwrap(), "--tune", "on", "-t", "1"]);
        command.env("ONECOPY_CACHE", home.path("cache"));
        command
    };
    assert!(stdout(&mut command()).contains("This is an estimate"));
    let file = std::fs::read_dir(home.path("cache/kernels")).unwrap().next().unwrap().unwrap().path();
    // The file is as version 1 writes it. A token reads two layers and the output, in halves.
    let bytes = 2 * (2 * (768 * 256 + 3 * 512 * 256) + 260 * 256);
    let record = json!({ "version": 1, "device": "CPU, 1 threads", "bytes_per_second": f64::from(bytes) * 64.0 });
    std::fs::write(file, record.to_string()).unwrap();
    assert_eq!(json(&mut command())["estimate"]["tokens_per_second"], 64.0);
}
