//! `--draft`, and what is said of it.

use onecopy_testkit::scripted::repeating;
use onecopy_testkit::tiny::TinyModel;

use crate::support::{Saved, ends_with_status, json, onecopy, scratch, stdout, succeeds, text, write};

#[test]
fn every_drafter_gives_the_same_text_and_verbose_says_what_it_gained() {
    let model = TinyModel::small().write("drafted");
    let run = |draft: &str| {
        let output =
            succeeds(&mut onecopy("run", &model, &["Hello", "--seed", "4", "-n", "40", "-v", "--draft", draft]));
        (output.stdout, text(&output.stderr).to_owned())
    };
    let ((expected, plain), (got, drafted)) = (run("OFF"), run(model.to_str().unwrap()));
    assert!([got, run("auto").0, run("lookup").0].iter().all(|got| *got == expected) && !plain.contains("draft"));
    assert!(drafted.contains("the small model drafts on the CPU") && drafted.contains("tokens a pass"), "{drafted}");
}

#[test]
fn a_named_drafter_that_does_not_match_is_refused_and_one_that_came_with_the_model_is_left_out() {
    std::fs::create_dir_all(scratch("paired")).unwrap();
    let (model, other) =
        (TinyModel::small().write("paired/tiny-Q8_0"), write("paired/mtp-tiny.gguf", &repeating("x y")));
    let words = "mtp-tiny.gguf\" cannot draft for this model: it has another vocabulary";
    for (command, more) in [("run", "Hello"), ("plan", "--json"), ("serve", "--port=0")] {
        ends_with_status(2, &mut onecopy(command, &model, &[more, "--draft", other.to_str().unwrap()]), &[words]);
    }
    let output = succeeds(&mut onecopy("run", &model, &["Hello", "-n", "2"]));
    assert!(text(&output.stderr).contains("warning: the drafter that came with the model is not used"));
}

#[test]
fn plan_counts_a_small_model() {
    let model = TinyModel::small().write("planned-drafter");
    let plan = |draft: &str| json(&mut onecopy("plan", &model, &["--draft", draft]))["drafter"].clone();
    let drafter = plan(model.to_str().unwrap());
    assert!(plan("auto").is_null() && drafter["bytes"].as_u64() > model.metadata().ok().map(|file| file.len() / 2));
    assert_eq!([&drafter["kind"], &drafter["device"]], ["model", "CPU"]);
}

#[test]
fn bench_speculates_only_when_asked() {
    let model = write("repeating.gguf", &repeating(" again"));
    let bench =
        |more: &[&str]| onecopy("bench", &model, &[&["-p", "0", "-n", "40", "-r", "1", "--bare"], more].concat());
    assert!(json(&mut bench(&[]))["speculation"].is_null());
    let tasks = json(&mut bench(&["--draft", "lookup"]))["speculation"].clone();
    assert_eq!([&tasks[0]["task"], &tasks[1]["task"]], ["new text", "an edit"]);
    assert!(tasks[0]["accepted_tokens"].as_u64() > Some(25) && tasks[0]["with"]["tokens"] == 39);
    assert!(stdout(&mut bench(&["--draft", "auto"])).contains("Drafts for an edit"));
}
