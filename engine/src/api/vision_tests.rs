//! Models that see: each tower against `transformers`, and what images do to the cache and to memory.

use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::adopted_tests::adopt;
use super::scheduler_tests::{alone, finish, in_frames, own_salt, request};
use super::tests::{options, prompt};
use crate::program::FIRST_VIEW_TOKEN;
use crate::runtime::planner::Planner;
use crate::schedule::Encoder;
use crate::state::{IDLE, Ledger};
use crate::synthetic::towers::{self, IMAGE_TOKENS, KINDS, image};
use crate::vision::Picture;
use crate::{
    Error, EventKind, Gguf, Image, LoaderError, Message, Model, Options, Projector, Request, Scheduler, Summary,
    testing,
};

static RECORDED: LazyLock<Value> = LazyLock::new(|| {
    serde_json::from_slice(&std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/src/synthetic/towers.json")).unwrap())
        .unwrap()
});

fn parsed<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_value(value.clone()).unwrap()
}

fn with_projector(projector: &towers::Projector, options: Options) -> Options {
    let projector = Projector::File(Gguf::from_bytes(projector.bytes()).unwrap().into());
    Options { projector, image_tokens: Some(IMAGE_TOKENS), batch: 16, context: Some(1000), ..options }
}

fn try_load(bytes: Vec<u8>, options: &Options) -> crate::Result<Model> {
    Model::load(Gguf::from_bytes(bytes).unwrap(), options, |_| ControlFlow::Continue(()))
}

fn load(kind: &str, options: Options) -> Model {
    try_load(towers::model(kind), &with_projector(&towers::Projector::of(kind), options)).unwrap()
}

/// A request to go on from `texts`, which have an image of one of `sizes` between each two.
fn showing(model: &Model, texts: &[&str], sizes: &[[usize; 2]]) -> (Vec<u32>, Request) {
    let ends = (1..).map(|count| texts[..count].concat().len());
    let images = Vec::from_iter(sizes.iter().zip(ends).map(|(&size, end)| image(size).at(end)));
    let prompt = model.tokenizer().unwrap().encode_with_images(&texts.concat(), &images).unwrap();
    let mut request = request(model, &prompt, 8);
    request.images = images;
    (prompt, request)
}

fn serve(model: &Model, request: Request) -> Summary {
    let mut scheduler = Scheduler::new(model, 1).unwrap();
    scheduler.submit(request).unwrap();
    finish(&mut scheduler, Scheduler::step).remove(0)
}

/// The logits at the prompt's end, and after each of the `forced` tokens.
fn logits(model: &Model, mut request: Request, forced: Vec<u32>) -> (Vec<Vec<f32>>, Summary) {
    let (sender, all) = mpsc::channel();
    request.limit = forced.len() + 1;
    request.mask = Some(Box::new(move |written: &[u32], logits: &mut [f32]| {
        sender.send(logits.to_vec()).unwrap();
        logits[forced.get(written.len()).map_or(5, |&token| token as usize)] = 1e9;
    }));
    let summary = serve(model, request);
    (all.try_iter().collect(), summary)
}

/// The largest relative error of `vectors`, of which numbers at even steps were `recorded`.
fn error(vectors: &[Vec<f32>], recorded: &Value) -> f32 {
    let recorded: Vec<Vec<f32>> = parsed(recorded);
    assert_eq!(vectors.len(), recorded.len());
    let each = vectors.iter().zip(&recorded).map(|(got, expected)| {
        let kept = (0..expected.len()).map(|index| got[index * (got.len() - 1) / (expected.len() - 1)]);
        let distance: f32 = kept.zip(expected).map(|(got, expected)| (got - expected).powi(2)).sum();
        (distance / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
    });
    each.max_by(f32::total_cmp).unwrap()
}

/// Each level of the features of all of the `images`' views.
fn features(model: &Model, images: &[Image]) -> Vec<Vec<f32>> {
    let eyes = model.0.eyes.as_ref().unwrap();
    let mut levels = vec![Vec::new(); eyes.resident.tower.design.levels.len()];
    for crop in images.iter().flat_map(|image| Picture::crops(image, eyes.layout())) {
        let (features, _) = pollster::block_on(eyes.encode(crop, None)).unwrap().unwrap();
        let len = features.len() / levels.len();
        levels.iter_mut().zip(features.chunks(len)).for_each(|(level, own)| level.extend(own));
    }
    levels
}

#[track_caller]
fn assert_is_as_in_transformers(model: &Model, kind: &str) {
    let texts: Vec<String> = parsed(&RECORDED["texts"]);
    let (texts, sizes) = (Vec::from_iter(texts.iter().map(String::as_str)), parsed::<Vec<_>>(&RECORDED["sizes"]));
    let (prompt, request) = showing(model, &texts, &sizes);
    // There an image's rows are the last token of the vocabulary.
    let spelled = Vec::from_iter(prompt.iter().map(|&token| token.min(332)));
    assert_eq!(spelled, parsed::<Vec<u32>>(&RECORDED[kind]["prompt"]), "{kind}");
    let of_features = error(&features(model, &request.images), &RECORDED[kind]["features"]);
    let of_logits = error(&logits(model, request, parsed(&RECORDED["forced"])).0, &RECORDED[kind]["logits"]);
    println!("{kind}: the features differ by {of_features:.1e}, and the logits by {of_logits:.1e}");
    assert!(of_features < 4e-3 && of_logits < 4e-3, "{kind}: {of_features}, {of_logits}");
}

#[test]
fn every_tower_and_its_model_agree_with_transformers_on_the_cpu() {
    KINDS.iter().for_each(|kind| assert_is_as_in_transformers(&load(kind, options(0)), kind));
}

#[test]
fn images_of_every_shape_have_as_many_tokens_as_in_transformers() {
    let sides: Vec<usize> = parsed(&RECORDED["sides"]);
    let images =
        Vec::from_iter(sides.iter().flat_map(|&width| sides.iter().map(move |&height| [image([width, height])])));
    for kind in KINDS {
        let model = load(kind, options(0));
        let length = |image: &[Image; 1]| model.tokenizer().unwrap().encode_with_images("", image).unwrap().len();
        assert_eq!(
            Vec::from_iter(images.iter().map(length)),
            parsed::<Vec<usize>>(&RECORDED[kind]["lengths"]),
            "{kind}"
        );
        for size in [[1, 1], [Image::MAX_SIDE, 1], [2, Image::MAX_SIDE]] {
            let encoded = serve(&model, showing(&model, &["a", "b"], &[size]).1).encoded_tokens;
            assert!((1..=model.tower().unwrap().image_tokens).contains(&encoded), "{kind}: {encoded} for {size:?}");
        }
    }
}

fn check_on_a_gpu(kind: &str) {
    let [cpu, gpu] = [0, 1].map(|gpus| load(kind, options(gpus)));
    assert_is_as_in_transformers(&gpu, kind);
    assert_eq!(gpu.tower().unwrap().device, Some(testing::gpu().info.name));
    // With no mask, the GPU runs ahead.
    let written = |model| serve(model, showing(model, &["a", "b"], &[[90, 20]]).1).written;
    assert_eq!(written(&gpu), written(&cpu), "{kind}");
}

#[test]
fn siglips_towers_agree_with_transformers_on_a_gpu() {
    ["gemma3", "smolvlm"].into_iter().for_each(check_on_a_gpu);
}

#[test]
fn gemma_4s_towers_agree_with_transformers_on_a_gpu() {
    ["gemma4", "gemma4-e", "gemma4-unified"].into_iter().for_each(check_on_a_gpu);
}

#[test]
fn qwens_towers_agree_with_transformers_on_a_gpu() {
    ["qwen3vl", "qwen35"].into_iter().for_each(check_on_a_gpu);
    // The further levels come in on both sides of the boundary.
    assert_is_as_in_transformers(&load("qwen3vl", Options { gpu_layers: Some(2), ..options(1) }), "qwen3vl");
}

#[test]
fn a_tower_in_ollamas_own_file_agrees_too() {
    for kind in ["gemma3", "gemma4", "gemma4-e", "qwen3vl", "qwen35"] {
        let bytes = towers::Projector::of(kind).into_ollamas(kind, &RECORDED[format!("{kind} in Ollama")]);
        let options = Options { image_tokens: Some(IMAGE_TOKENS), ..options(0) };
        assert_is_as_in_transformers(&try_load(bytes.clone(), &options).unwrap(), kind);

        let blind = try_load(bytes, &Options { projector: Projector::Off, ..options }).unwrap();
        let refusal = blind.tokenizer().unwrap().encode_with_images("", &[image([9, 9])]).unwrap_err();
        assert!(matches!(&refusal, LoaderError::NoVision(why) if why.contains("turned off")), "{refusal}");
    }
}

#[test]
fn an_older_projector_whose_matrices_have_each_others_names_agrees_too() {
    let mut projector = towers::Projector::of("gemma3");
    projector.rename(|name| name.replace("_up", "_was").replace("_down", "_up").replace("_was", "_down"));
    let model = try_load(towers::model("gemma3"), &with_projector(&projector, options(0))).unwrap();
    assert_is_as_in_transformers(&model, "gemma3");
}

/// Whatever has been cached, the logits are those of a model that has seen nothing.
#[test]
fn an_image_is_encoded_once_and_another_is_never_taken_for_it() {
    for kind in ["gemma3", "gemma4-e", "qwen35", "qwen3vl", "smolvlm"] {
        let (model, fresh) = (load(kind, options(0)), load(kind, options(0)));
        // It returns the tokens that were prefilled, and the share of the last image's that were encoded.
        let ask = |texts: &[&str], sizes: &[[usize; 2]], salt: Option<&str>| {
            let ((prompt, mut request), (_, mut same)) = (showing(&model, texts, sizes), showing(&fresh, texts, sizes));
            (request.cache_salt, same.cache_salt) = (salt.map(String::from), own_salt());
            let (got, summary) = logits(&model, request, vec![7]);
            super::tests::assert_close(&got.concat(), &logits(&fresh, same, vec![7]).0.concat());
            let rows = prompt.iter().filter(|&&token| token >= FIRST_VIEW_TOKEN).count();
            (prompt.len() - summary.reused_tokens, summary.encoded_tokens as f32 / rows as f32)
        };
        let (one, other) = ([60, 40], [60, 41]);
        let (whole, encoded) = ask(&["Look", "What is it?"], &[one], None);
        assert_eq!(encoded, 1.0, "{kind}");
        let (prefilled, encoded) = ask(&["Look", "Why?"], &[one], None);
        assert!(prefilled <= 7 && encoded == 0.0, "{kind}: {prefilled}");
        let (prefilled, encoded) = ask(&["Look", "What is it?"], &[other], None);
        assert!(prefilled >= whole - 9 && encoded == 1.0, "{kind}: {prefilled}");
        // After other text it is prefilled again, from the features that were kept.
        assert_eq!(ask(&["Now", "So?"], &[one], None).1, 0.0, "{kind}");
        assert_eq!(ask(&["Look", "Why?", "", "Same?"], &[one, other, one], None).1, 0.0, "{kind}");
        assert_eq!(ask(&["Look", "What is it?"], &[one], Some("a stranger's")), (whole, 1.0), "{kind}");
    }
}

#[test]
fn requests_with_and_without_images_get_what_they_would_alone() {
    for (kind, gpus) in [("qwen35", 0), ("gemma3", 1)] {
        let (model, reference) = (load(kind, options(gpus)), load(kind, options(0)));
        let asked = |model| [[30, 70], [70, 30]].map(|size| showing(model, &["a", "b"], &[size]).1);
        let mut scheduler = Scheduler::new(&model, 3).unwrap();
        scheduler.submit(request(&model, &prompt(20), 40)).unwrap();
        let cancelled = scheduler.submit(showing(&model, &["c", "d"], &[[50, 50]]).1).unwrap();
        asked(&model).into_iter().for_each(|request| _ = scheduler.submit(request).unwrap());
        scheduler.poll(Duration::from_micros(300));
        scheduler.cancel(cancelled);
        let written = Vec::from_iter(finish(&mut scheduler, in_frames).into_iter().map(|summary| summary.written));
        assert_eq!(written[0], alone(&reference, &prompt(20), 40));
        assert_eq!(written[1..], asked(&reference).map(|request| serve(&reference, request).written));
    }
}

#[test]
fn a_chat_has_an_image_encoded_in_its_first_turn_alone() {
    let model = load("qwen35", options(0));
    let (mut chat, mut message) = (model.chat().unwrap(), Message::user("What is it?"));
    message.images.push(image([64, 64]));
    chat.limit = 4;
    let turns = [message, Message::user("Why?")].map(|message| {
        chat.send(message).unwrap();
        chat.reply().for_each(|part| drop(part.unwrap()));
        chat.summary().map(|summary| (summary.encoded_tokens, summary.reused_tokens > 64))
    });
    assert_eq!(turns, [Some((64, false)), Some((0, true))]);
}

#[test]
fn a_tower_takes_the_planned_memory_when_an_image_comes_and_gives_it_back() {
    for gpus in [0, 1] {
        let model = load("gemma3", options(gpus));
        let held = || model.gpu_bytes() + model.cpu_bytes();
        serve(&model, request(&model, &prompt(20), 2));
        assert_eq!(model.tower_bytes(), [0; 2]);
        model.clear_cache();
        let (before, planned) = (held(), model.plan().tower.clone().unwrap());
        for _ in 0..2 {
            assert_eq!(serve(&model, showing(&model, &["a", "b"], &[[30, 30]]).1).encoded_tokens, 16);
            assert_eq!((model.tower_bytes().iter().sum(), model.tower().unwrap()), (planned.bytes, planned.clone()));
            assert!(held() >= before + planned.bytes);
            model.clear_cache();
            assert_eq!(held(), before);
        }
    }
}

#[test]
fn a_model_that_needs_the_room_takes_an_idle_towers() {
    let (ledger, options) = (Arc::<Ledger>::default(), with_projector(&towers::Projector::of("qwen3vl"), options(0)));
    let load = |ram: Option<u64>| {
        let file = Gguf::from_bytes(towers::model("qwen3vl")).unwrap();
        let mut planner = Planner::in_ledger(file.header(), &options, &ledger, &[]).unwrap();
        planner.machine.ram = ram.unwrap_or(planner.machine.ram);
        planner.load(file, &|_| ControlFlow::Continue(())).unwrap()
    };
    let first = load(None);
    serve(&first, showing(&first, &["a", "b"], &[[30, 30]]).1);
    assert!(first.tower_bytes()[1] > 0);
    let _second = load(Some(first.plan().reserved_bytes() + (1 << 20)));
    assert_eq!(first.tower_bytes(), [0; 2]);
}

#[test]
fn a_tower_waits_for_a_busy_models_spare_memory_and_leaves_the_cpu_once_it_can() {
    let (file, projector) = (Gguf::from_bytes(towers::model("gemma3")).unwrap(), towers::Projector::of("gemma3"));
    let usual = with_projector(&projector, options(1));
    let within = |budget| Options { gpus: vec![usual.gpus[0].clone().with_budget(budget)], ..usual.clone() };
    let holds_both =
        |&budget: &u64| crate::plan(file.header(), &within(budget)).unwrap().tower.unwrap().on_cpu_because.is_none();
    let least = (16..100).map(|step| step << 22).find(holds_both).unwrap();
    let model = load("gemma3", within(least + (4 << 20)));
    let is_on_the_cpu = || model.tower().unwrap().on_cpu_because.is_some();
    let sessions = Vec::from_iter(std::iter::from_fn(|| model.session().ok()));
    features(&model, &[image([31, 31])]);
    assert!(is_on_the_cpu());

    let busy = model.runner();
    drop(sessions);
    std::thread::sleep(IDLE);
    std::thread::scope(|scope| {
        scope.spawn(|| features(&model, &[image([32, 32])]));
        std::thread::sleep(Duration::from_millis(300));
        drop(busy);
    });
    assert!(!is_on_the_cpu());
}

#[test]
fn a_request_that_shares_only_text_does_not_wait_for_anothers_image() {
    let (model, opening) = (load("gemma3", options(0)), "x".repeat(100));
    let mut scheduler = Scheduler::new(&model, 2).unwrap();
    // The tower cannot load meanwhile.
    let held = model.0.eyes.as_ref().unwrap().resident.status();
    scheduler.submit(showing(&model, &[&opening, "b"], &[[30, 30]]).1).unwrap();
    (0..20).for_each(|_| assert!(scheduler.step().is_empty()));
    scheduler.submit(showing(&model, &[&format!("{}?", &opening[10..])], &[]).1).unwrap();
    let mut events = (0..100).flat_map(|_| scheduler.step());
    assert!(events.any(|event| matches!(event.kind, EventKind::Finished(summary) if summary.reused_tokens == 80)));
    drop(held);
    assert_eq!(finish(&mut scheduler, Scheduler::step)[0].encoded_tokens, 16);
}

#[test]
fn a_limit_of_tokens_past_a_towers_own_is_met_by_that() {
    let options = with_projector(&towers::Projector::of("gemma4"), options(0));
    let model = try_load(towers::model("gemma4"), &Options { image_tokens: Some(4096), ..options }).unwrap();
    assert_eq!(model.tower().unwrap().image_tokens, IMAGE_TOKENS);
}

#[test]
fn on_an_apps_device_the_tower_keeps_to_the_budget_or_says_why_it_is_on_the_cpu() {
    let expected = load("gemma3", options(0));
    let expected = serve(&expected, showing(&expected, &["a", "b"], &[[30, 30]]).1).written;
    let check = |budget| {
        let model = load("gemma3", adopt(budget).1);
        let mut scheduler = Scheduler::new(&model, 1).unwrap();
        scheduler.submit(showing(&model, &["a", "b"], &[[30, 30]]).1).unwrap();
        assert_eq!(finish(&mut scheduler, in_frames)[0].written, expected);
        assert!(model.gpu_bytes() <= budget);
        (model.gpu_bytes(), model.tower().unwrap())
    };
    let (both, roomy) = check(1 << 30);
    assert_eq!(roomy.on_cpu_because, None);
    assert!(check(both - (1 << 20)).1.on_cpu_because.unwrap().ends_with(" MiB short for it"));
}

#[test]
fn tokens_of_an_image_that_a_request_lacks_are_refused() {
    let model = load("qwen3vl", options(0));
    let (prompt, whole) = showing(&model, &["a", "b"], &[[30, 30]]);
    let images = whole.images.clone();
    serve(&model, whole);
    let mut scheduler = Scheduler::new(&model, 1).unwrap();
    let (cut, other) = ([&prompt[..10], &prompt[11..]].concat(), vec![image([30, 31])]);
    for (prompt, images) in
        [(&prompt[..], Vec::new()), (&prompt, other), (&cut, images.clone()), (&prompt[..20], images)]
    {
        let mut request = request(&model, prompt, 1);
        request.images = images;
        assert!(matches!(scheduler.submit(request), Err(Error::InvalidOption(_) | Error::NoSuchToken { .. })));
    }
    assert!(matches!(model.session().unwrap().feed(&prompt), Err(Error::NoSuchToken { .. })));
}

#[test]
fn a_projector_that_does_not_suit_is_refused_with_the_cause() {
    type Change = fn(&mut towers::Projector);
    let cases: [(&str, Change, &str); 7] = [
        ("qwen3vl", |_| (), r#"it is for a qwen3vl model, and this one is "gemma3""#),
        ("gemma3", |own| _ = own.keys.set("clip.projector_type", "mlp"), r#"vision tower "mlp""#),
        ("gemma3", |own| drop(own.take("v.blk.1.ln2.weight")), "blk.1.ln2.weight"),
        ("gemma3", |own| _ = own.set("image_size", 100_u32), "100 pixels are no whole number"),
        ("gemma3", |own| _ = own.set("image_std", vec![0_f32; 3]), "image_std is [0.0, 0.0, 0.0]"),
        ("gemma3", |own| (own.tensors, own.keys) = Default::default(), "it has no vision tower"),
        (
            "gemma3",
            |own| own.put("mm.input_projection.weight", &[64, 96], vec![0.0; 64 * 96]),
            "it is for a model of width 64, and this one has 160",
        ),
    ];
    for (kind, change, cause) in cases {
        let mut projector = towers::Projector::of(kind);
        change(&mut projector);
        let error = try_load(towers::model("gemma3"), &with_projector(&projector, options(0))).unwrap_err().to_string();
        assert!(error.contains("cannot be this model's projector") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_tower_that_computes_no_number_fails_its_request_alone() {
    let mut projector = towers::Projector::of("gemma3");
    projector.tensors.get_mut("v.patch_embd.weight").unwrap().values[0] = f32::NAN;
    let model = try_load(towers::model("gemma3"), &with_projector(&projector, options(0))).unwrap();
    let mut scheduler = Scheduler::new(&model, 1).unwrap();
    scheduler.submit(showing(&model, &["a", "b"], &[[30, 30]]).1).unwrap();
    let event = std::iter::repeat_with(|| scheduler.step()).flatten().next().unwrap();
    assert!(matches!(&event.kind, EventKind::Failed(error) if error.to_string().contains("not finite")), "{event:?}");
    assert_eq!(serve(&model, request(&model, &prompt(9), 3)).written, alone(&model, &prompt(9), 3));
}
